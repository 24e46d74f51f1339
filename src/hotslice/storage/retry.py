"""The retry policy: which failures are retried, after what delay, and how many times."""

import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError

from hotslice.errors import HotsliceError

log = logging.getLogger(__name__)

MAX_FAILURES = 10
# Applies until one range has been read, to failures that suggest a wrong setting.
MAX_MISCONFIGURATION_FAILURES = 4
FIRST_WAIT = 0.25
LONGEST_WAIT = 8.0
MAX_PAUSE = 1800


class TransientError(Exception):
    """A failure that a retry may not meet. `remedy` is shown if it persists.

    With a `pause`, all connections wait for that many seconds, or for this one's backoff.
    """

    def __init__(
        self,
        cause: str,
        remedy: str = "Run the same command again later; finished work is kept.",
        *,
        suggests_misconfiguration: bool = False,
        pause: float | None = None,
    ) -> None:
        super().__init__(cause)
        self.remedy = remedy
        self.suggests_misconfiguration = suggests_misconfiguration
        self.pause = pause


class SharedBackoff:
    """The state that all connections of one source share: a pause, and cancellation."""

    def __init__(self) -> None:
        self.has_succeeded = False
        self.cancelled = threading.Event()
        self._resume_time = 0.0

    def pause(self, seconds: float, cause: str) -> None:
        if seconds > MAX_PAUSE:
            raise HotsliceError(
                f"Stopped because {cause}, and asks for a wait of {seconds / 60:,.0f} minutes. "
                "Run the same command again then; finished work is kept."
            ) from None
        now = time.monotonic()
        resume_time, self._resume_time = self._resume_time, max(self._resume_time, now + seconds)
        if seconds >= 1 and resume_time < now:
            log.warning("%s; waiting %.0f s", cause, seconds)

    def wait(self, min_seconds: float = 0.0) -> None:
        while not self.cancelled.wait(min_seconds):
            min_seconds = self._resume_time - time.monotonic()
            if min_seconds <= 0:
                return
        raise CancelledError


class RetryCounter:
    """Counts the consecutive failures of one read."""

    def __init__(self, description: str, backoff: SharedBackoff) -> None:
        self.failure_count = self._misconfiguration_count = 0
        self._description = description
        self._backoff = backoff

    def record_progress(self) -> None:
        self.failure_count = 0

    def record_failure(self, error: TransientError) -> None:
        """Wait until the next attempt is due, or raise the error that ends the read."""
        self.failure_count += 1
        self._misconfiguration_count += error.suggests_misconfiguration
        is_misconfigured = (
            self._misconfiguration_count >= MAX_MISCONFIGURATION_FAILURES
            and not self._backoff.has_succeeded
        )
        if is_misconfigured or self.failure_count >= MAX_FAILURES:
            raise HotsliceError(
                f"Cannot read {self._description} after {self.failure_count} failures in a row: "
                f"{error}. {error.remedy}"
            ) from None
        log.info("retrying %s: %s", self._description, error)
        delay: float = min(FIRST_WAIT * 2 ** (self.failure_count - 1), LONGEST_WAIT)
        delay *= random.uniform(0.5, 1)
        if error.pause is not None:
            self._backoff.pause(delay, str(error))
        self._backoff.wait(delay)


def run_with_retries[T](description: str, backoff: SharedBackoff, attempt: Callable[[int], T]) -> T:
    """Call `attempt` with the number of failures so far, until it raises no TransientError."""
    retries = RetryCounter(description, backoff)
    while True:
        try:
            return attempt(retries.failure_count)
        except TransientError as error:
            retries.record_failure(error)
