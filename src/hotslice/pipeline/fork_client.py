"""`fork_client.py SOCKET SCRIPT [ARGUMENT...]` runs a script in a fork server, and waits for it.

Every local job starts this file, so it imports as little as it can.
"""

import marshal
import os
import signal
import socket
import sys

if __name__ == "__main__":
    address, *arguments = sys.argv[1:]
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
    except OSError:  # There is no server.
        os.execv(sys.executable, [sys.executable, *arguments])
    # The job receives Ctrl-C too, and Snakemake must wait until it has cleaned up.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        connection.sendall(marshal.dumps((arguments, dict(os.environ), os.getcwd())))  # noqa: PTH109
        status = connection.recv(1)
    except ConnectionError:
        status = b""
    os._exit(status[0] if status else 1)
