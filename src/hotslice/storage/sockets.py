"""Reading sockets in bulk. In Python, the cost is in the number of calls and of wake-ups."""

import fcntl
import select
import socket
import ssl
import sys
import termios
from contextlib import suppress
from typing import Any

TLS_RECORD_SIZE = 1 << 14
# For response headers. Bodies are read past this buffer, so a larger one only adds a copy.
READ_BUFFER_SIZE = 1 << 13


def wait_for_bytes(sock: socket.socket, byte_count: int, timeout: float) -> int:
    """Sleep until `byte_count` bytes are queued or `timeout` expires. Return the number queued."""
    sock, queued_size = unwrap_socket(sock), 0
    with suppress(OSError, ValueError):  # The next read reports a closed socket.
        if (queued_size := _get_queued_size(sock)) < byte_count:
            poller = select.poll()
            poller.register(sock, select.POLLIN)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, byte_count)
            try:
                poller.poll(1000 * timeout)
            finally:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
            queued_size = _get_queued_size(sock)
    return queued_size


def unwrap_socket(sock: socket.socket) -> socket.socket:
    """Through an HTTPS proxy, urllib3 wraps the socket in an `SSLTransport`."""
    return getattr(sock, "socket", sock)


def _get_queued_size(sock: socket.socket) -> int:
    return int.from_bytes(fcntl.ioctl(sock, termios.FIONREAD, bytes(4)), sys.byteorder)


class BulkTLSSocket(ssl.SSLSocket):
    """Fills a large buffer in one call, where `SSLSocket` returns after each TLS record."""

    def recv_into(self, buffer: Any, nbytes: int | None = None, flags: int = 0) -> int:
        # A buffered reader that fills its own buffer must not block for more than has arrived.
        if nbytes or len(buffer) <= READ_BUFFER_SIZE:
            return super().recv_into(buffer, nbytes, flags)
        remaining: Any = memoryview(buffer)
        while remaining and (byte_count := self.read(TLS_RECORD_SIZE, remaining)):
            remaining = remaining[byte_count:]
        return len(buffer) - len(remaining)
