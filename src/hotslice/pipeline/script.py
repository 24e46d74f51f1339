"""The process of a stage's script: its arguments, its log, its signals and its exit status."""

import argparse
import gc
import logging
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from hotslice.errors import HotsliceError, format_error
from hotslice.files import read_json
from hotslice.pipeline.graph import JobGraph
from hotslice.pipeline.job import Job, StageFunction
from hotslice.pipeline.results import JobId, Results
from hotslice.pipeline.run import Invocation, Run

log = logging.getLogger("hotslice")

# A connection has a slot's lock, sockets to the Hub and to its CDN, and the file that it writes.
DESCRIPTORS_PER_CONNECTION, RESERVED_DESCRIPTORS = 4, 16
_SLURM_TERMINATION = (
    "Slurm stopped a `{stage}` job: it reached its time limit, or was cancelled. Run the same "
    "command again; finished work is kept. For a higher limit, add "
    "`--set-resources {stage}:runtime=MINUTES` to Snakemake's options."
)


def run_stage(stage: str, main: StageFunction, finalize: StageFunction | None = None) -> NoReturn:
    arguments = _parse_arguments(sys.modules[main.__module__].__doc__)
    results = Results(arguments.results.resolve())
    # Stages build millions of objects that live to the end; collecting would double their time.
    gc.set_threshold(200_000)
    signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        _start_log(arguments.log)
        run, invocation = read_json(results.run, Run), read_json(results.invocation, Invocation)
        if arguments.token:
            _exit_when_superseded(results.invocation, arguments.token)
        else:
            invocation = replace(invocation, forced_stages=frozenset({stage}))
        job = Job(
            JobGraph(replace(run, results_directory=str(results.root)), invocation),
            JobId(stage, arguments.scope),
            connections=_limit_connections(
                arguments.connections or run.config.download.connections
            ),
            threads=min(max(arguments.threads, 1), os.process_cpu_count() or 1),
        )
        log.info("started with %d connections and %d threads", job.connections, job.threads)
        job.execute(main, finalize)
    except (HotsliceError, OSError) as error:
        _report_error(format_error(error), results.errors if arguments.token else None)
        _exit(1)
    except KeyboardInterrupt:
        _exit(130)
    except _TerminatedError:
        if "SLURM_JOB_ID" in os.environ and _is_current(results.invocation, arguments.token):
            _report_error(_SLURM_TERMINATION.format(stage=stage), results.errors)
        _exit(143)
    _exit(0)


def _parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("results", type=Path, help="a directory that the workflow has run on")
    parser.add_argument("scope", nargs="?", default="", help="a part, `source` or `reference`")
    parser.add_argument("--token", help="set by the workflow; without it, the job always reruns")
    parser.add_argument("--log", type=Path)
    parser.add_argument("--connections", type=int)
    parser.add_argument("--threads", type=int, default=os.process_cpu_count() or 1)
    return parser.parse_args()


def _limit_connections(connections: int) -> int:
    """Raise the soft limit on open files if `connections` needs it, and stay within the limit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = RESERVED_DESCRIPTORS + DESCRIPTORS_PER_CONNECTION * connections
    allowed = needed if hard_limit == resource.RLIM_INFINITY else min(needed, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard_limit))
    return max((allowed - RESERVED_DESCRIPTORS) // DESCRIPTORS_PER_CONNECTION, 1)


class _TerminatedError(BaseException):
    pass


def _raise_terminated(*_: object) -> NoReturn:
    """Unwind, so that a job that a scheduler stops leaves no partial files in the store."""
    raise _TerminatedError


def _start_log(path: Path | None) -> None:
    terminal = logging.StreamHandler()
    terminal.setLevel(logging.WARNING if path else logging.INFO)
    terminal.setFormatter(logging.Formatter("hotslice: %(message)s"))
    log.addHandler(terminal)
    log.setLevel(logging.INFO)
    logging.raiseExceptions = False  # A full disk must not turn each line into a traceback.
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = logging.FileHandler(path, "w", encoding="utf-8")
        file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        log.addHandler(file)


def _exit_when_superseded(invocation_path: Path, token: str) -> None:
    """A job outlives a Snakemake that is killed. It must not write beside the next run's jobs."""
    if not _is_current(invocation_path, token):
        _exit(143)

    def monitor() -> None:
        while True:
            time.sleep(0.1)
            with suppress(OSError):
                if not _is_current(invocation_path, token):
                    os.kill(os.getpid(), signal.SIGTERM)
                    time.sleep(1)  # The unwinding may be waiting for threads.
                    os._exit(143)

    threading.Thread(target=monitor, daemon=True).start()


def _is_current(invocation_path: Path, token: str | None) -> bool:
    return read_json(invocation_path, Invocation).token == token


def _report_error(message: str, errors_path: Path | None) -> None:
    """The workflow prints the messages in `errors_path` last, after Snakemake's own output."""
    log.info("failed: %s", message)
    if errors_path:
        with suppress(OSError):
            with errors_path.open("a", encoding="utf-8") as errors:
                errors.write(f"{message}\0")
            return
    print(f"hotslice: {message}", file=sys.stderr)


def _exit(status: int) -> NoReturn:
    """Exit without waiting for stalled connections, or freeing each object in turn."""
    logging.shutdown()
    os._exit(status)
