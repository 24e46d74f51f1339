"""Sharing a number of connections among the jobs on one machine.

A running job waits for a slot, and acquires it as soon as another job releases it, so the link is
not idle while the next job starts. Where the file system has no locks, jobs do not wait.
"""

import fcntl
import threading
import time
from io import FileIO
from pathlib import Path

POLL_SECONDS = 0.01


class ConnectionSemaphore:
    """A job locks up to `job_limit` of the `count` slots at once, so jobs finish in sequence."""

    def __init__(self, directory: Path, count: int, job_limit: int) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._paths = [directory / str(index) for index in range(count)]
        self._limit, self._used_count = job_limit, 0
        self._locked: dict[Path, FileIO] = {}
        self._state_lock = threading.Lock()
        self._poll_lock = threading.Lock()  # so that only one of the waiting threads polls

    def acquire(self) -> None:
        """Wait for a slot."""
        with self._poll_lock:
            while self._limit:
                with self._state_lock:
                    self._lock_free_slots()
                    if self._used_count < len(self._locked):
                        self._used_count += 1
                        return
                time.sleep(POLL_SECONDS)

    def lower_limit(self, limit: int) -> None:
        """Release all but `limit` slots, permanently. With 0, `acquire` no longer waits."""
        with self._state_lock:
            self._limit = min(self._limit, limit)
            while len(self._locked) > self._limit:
                self._locked.popitem()[1].close()

    def _lock_free_slots(self) -> None:
        for path in self._paths:
            is_needed = path not in self._locked and len(self._locked) < self._limit
            if is_needed and (file := try_lock(path)):
                self._locked[path] = file


def try_lock(path: Path) -> FileIO | None:
    """A lock that lasts until its file is closed; None if another process holds it."""
    file = FileIO(path, "a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError:
        pass  # Some cluster file systems have no locks at all.
    return file
