"""The shell command of a job, and the fork servers that start local jobs quickly."""

import atexit
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from hotslice.pipeline.preloads import KERNEL_SCRIPTS

# A stage has threads of its own, so its libraries need none.
THREAD_LIMITS = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class JobCommands:
    """A job whose server does not run, as on a cluster's node, starts Python itself."""

    def __init__(self) -> None:
        # Its mode keeps other users from the sockets.
        self._socket_directory = Path(tempfile.mkdtemp(prefix="hotslice-"))
        atexit.register(shutil.rmtree, self._socket_directory, ignore_errors=True)

    def format_command(self, script: Path, results_directory: Path) -> str:
        client = Path(__file__).with_name("fork_client.py")
        address = self._socket_directory / ("kernel" if script.stem in KERNEL_SCRIPTS else "common")
        variables = [f"{name}={value}" for name, value in THREAD_LIMITS.items()]
        arguments = client, address, script, results_directory
        return shlex.join([*variables, sys.executable, "-I", "-S", *map(str, arguments)])

    def start_server(self, name: str) -> None:
        """Start the server that has this key in `PRELOADS`. It ends with this process."""
        if sys.platform != "linux":  # Other systems' libraries do not survive a fork.
            return
        # TMPDIR can be too long for a socket's address.
        with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._socket_directory / name))
            listener.listen(socket.SOMAXCONN)
            script = Path(__file__).with_name("fork_server.py")
            server = subprocess.Popen(
                [sys.executable, "-P", script, str(listener.fileno()), name],
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                env=os.environ | THREAD_LIMITS,
            )
            atexit.register(server.communicate)
            atexit.register(server.kill)  # First, because it may be loading what no job needs.
