"""A process that imports hotslice once, and forks for each local job.

Starting Python and importing takes 0.3 s for a job, or 1 s with the kernel, which is longer than
most jobs work. A job is still a process of its own, with its client's arguments, environment and
working directory. It has Snakemake's process group and output streams.
"""

import gc
import marshal
import os
import runpy
import select
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from hotslice.pipeline.preloads import PRELOADS

# False if Snakemake was started in the background.
_IS_INTERRUPTIBLE = signal.getsignal(signal.SIGINT) is not signal.SIG_IGN


def serve(listener: socket.socket, preloads: Iterator[None]) -> None:
    """Serve until standard input closes, which it does however Snakemake ends."""

    def start_jobs(timeout: float | None) -> bool:
        """Returns whether standard input is still open."""
        while listener in (ready := select.select([sys.stdin, listener], [], [], timeout)[0]):
            with listener.accept()[0] as connection:
                gc.freeze()  # A collection would make each job copy the pages that it shares.
                if os.fork() == 0:
                    listener.close()
                    _supervise_job(connection)
        return not ready

    signal.signal(signal.SIGCHLD, _reap_supervisors)
    with suppress(Exception):  # A job that needs what failed reports the error itself.
        for _ in preloads:
            if not start_jobs(timeout=0):
                return
    start_jobs(timeout=None)


def _reap_supervisors(*_: object) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _supervise_job(connection: socket.socket) -> NoReturn:
    """Send the job's exit status to the client, and terminate the job if the client dies."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        request = marshal.load(connection.makefile("rb"))
        if (pid := os.fork()) == 0:
            os.close(connection.detach())
            _run_script(*request)
        signal.signal(signal.SIGINT, signal.SIG_IGN)

        def terminate_on_disconnect() -> None:
            select.select([connection], [], [])
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

        threading.Thread(target=terminate_on_disconnect, daemon=True).start()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        connection.sendall(bytes([status if status >= 0 else 128 - status]))
    finally:
        os._exit(0)


def _run_script(arguments: list[str], environment: dict[str, str], directory: str) -> NoReturn:
    """A stage's script ends its own process, unless it has a fault."""
    try:
        sys.argv = arguments
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        with suppress(OSError):  # The name that `top` shows.
            Path("/proc/self/comm").write_text(Path(arguments[0]).stem)
        if _IS_INTERRUPTIBLE:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        gc.enable()
        runpy.run_path(arguments[0], run_name="__main__")
    except KeyboardInterrupt:
        os._exit(130)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    gc.disable()
    if _IS_INTERRUPTIBLE:  # A library that is loading could print the KeyboardInterrupt.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    server_socket = socket.socket(fileno=int(sys.argv[1]))
    serve(server_socket, PRELOADS[sys.argv[2]]())
    shutil.rmtree(Path(server_socket.getsockname()).parent, ignore_errors=True)
