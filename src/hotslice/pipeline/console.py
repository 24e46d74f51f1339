"""What the terminal shows of a run: its progress, its summary and its errors."""

import gc
import signal
import sys
import threading
from collections.abc import Sequence
from functools import cache
from types import FrameType
from typing import NoReturn

from hotslice.pipeline.invalidation import JobPlanner
from hotslice.pipeline.progress import ProgressDisplay
from hotslice.pipeline.summary import build_summary
from hotslice.report.terminal import print_summary


class Console:
    """The Snakefile's hooks and, if it is in use, the logger plugin both report to this."""

    def __init__(self) -> None:
        self.planner: JobPlanner | None = None  # set when Snakemake builds the DAG
        self.has_plugin = False
        self.is_executing = False  # set by the plugin; false for options such as `--dag`
        self.is_started = False  # false if no job is stale
        self.is_interrupted = False
        self.job_failures: list[str] = []  # shown only if no job has left a message
        self._errors: list[str] = []
        self._progress = ProgressDisplay()

    @property
    def is_aborted(self) -> bool:
        return bool(self._errors)

    def start(self, planner: JobPlanner) -> None:
        self.is_started = True
        self._progress.start(planner)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._handle_interrupt)

    def write(self, line: str) -> None:
        self._progress.write(line)

    def abort(self, message: str) -> NoReturn:
        """End the run. Snakemake would print a traceback for any exception but SystemExit."""
        self._errors.append(message)
        if not (self.is_started or self.has_plugin):
            self.print_outcome()
        sys.exit(1)

    def end(self) -> None:
        self._progress.stop()
        for timer in list_scheduler_timers():
            timer.cancel()
        gc.freeze()  # Collecting Snakemake's objects would only delay the exit.
        if not self.has_plugin:  # The plugin does it once it has received all log records.
            self.print_outcome()

    def print_outcome(self, snakemake_errors: Sequence[str] = ()) -> None:
        """Jobs that fail for one cause give one message, after all of Snakemake's output."""
        self._progress.stop()
        errors = self._list_errors() or self.job_failures[:1] or snakemake_errors
        if self.planner and (self.is_started or (self.is_executing and not errors)):
            if not self.is_started:
                self.write("Nothing to be done: the results are up to date.")
            if lines := build_summary(self.planner):
                print_summary(lines)
                print(end="", flush=True)
        for message in dict.fromkeys(errors):
            print(f"\nhotslice: {message}\n", file=sys.stderr)

    def print_dry_run_hint(self) -> None:
        if not self.is_aborted:
            print(end="", flush=True)
            self.write(
                "A dry run lists jobs. For bytes, requests and disk space, use `hotslice plan` "
                "or the `plan` target, which fetch no weights."
            )

    def _list_errors(self) -> list[str]:
        if self.is_interrupted:
            return ["Stopped. The same command resumes the run."]
        if self.is_started and self.planner:
            path = self.planner.graph.run.results.errors
            messages = path.read_text(encoding="utf-8").split("\0") if path.exists() else []
            return [*self._errors, *filter(None, messages)]
        return self._errors

    def _handle_interrupt(self, signal_number: int, frame: FrameType | None) -> None:
        self.is_interrupted = True
        signal.default_int_handler(signal_number, frame)


@cache
def get_console() -> Console:
    """The console of this process."""
    return Console()


def list_scheduler_timers() -> list[threading.Timer]:
    """Snakemake's rate limiter leaves these running, and they delay its exit by a second."""
    return [
        thread
        for thread in threading.enumerate()
        if isinstance(thread, threading.Timer)
        and getattr(thread.function, "__module__", "").startswith("snakemake.scheduling.")
    ]
