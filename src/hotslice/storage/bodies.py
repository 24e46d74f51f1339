"""Reading response bodies on many threads with little CPU time."""

import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse

import requests

from hotslice.storage.responses import classify_network_error, get_host
from hotslice.storage.retry import TransientError
from hotslice.storage.session import get_connection_state
from hotslice.storage.sockets import READ_BUFFER_SIZE, TLS_RECORD_SIZE, wait_for_bytes
from hotslice.storage.watchdog import MonitoredSocket, Watchdog

MAX_BUFFER_SIZE, MAX_TOTAL_BUFFER_SIZE = 4 << 20, 256 << 20
# A thread sleeps until this many bytes have arrived, which is cheaper than waking for each packet.
BATCH_SIZE, BATCH_TIMEOUT = 2 << 20, 0.05
# The most that http.client and OpenSSL may have read from the socket already.
MAX_READ_AHEAD = READ_BUFFER_SIZE + 2 * TLS_RECORD_SIZE
MIN_READ_SIZE, MIN_LOCKED_READ_SIZE = 1 << 12, 1 << 16
# A thread that holds the read lock for longer is blocked on its socket, so others skip the lock.
READ_LOCK_TIMEOUT = 0.25


class StalledError(TransientError):
    """The connection was too slow for the bytes that it delivered to count as progress."""


class BodyReader:
    def __init__(self, watchdog: Watchdog, connections: int) -> None:
        self._watchdog = watchdog
        self._read_lock = threading.Lock()
        size_per_connection = max(MAX_TOTAL_BUFFER_SIZE // connections, MIN_LOCKED_READ_SIZE)
        self._buffer_size = min(size_per_connection, MAX_BUFFER_SIZE)
        self._free_buffers: list[mmap.mmap] = []

    def iter_chunks(self, response: requests.Response) -> Iterator[memoryview]:
        """Each memoryview is valid until the next iteration."""
        connection, body = get_connection_state(response)
        with self._watchdog.monitor_body(connection) as transfer:
            try:
                while not body.isclosed():
                    transfer.begin_read()
                    with self._read_chunk(connection, body) as chunk:
                        if chunk:
                            transfer.end_read(len(chunk))
                            yield chunk
            except (OSError, HTTPException) as error:
                if not connection.is_aborted:
                    raise classify_network_error(error, get_host(response.url)) from None
        if connection.is_aborted and body.length != 0:
            error_type = StalledError if transfer.is_stalled else TransientError
            raise error_type(f"the connection to {get_host(response.url)} stalled")
        if body.length:
            raise TransientError("the response was truncated")
        response.raw.release_conn()

    @contextmanager
    def _read_chunk(self, connection: MonitoredSocket, body: HTTPResponse) -> Iterator[memoryview]:
        batch_size = min((body.length or 0) - MAX_READ_AHEAD, BATCH_SIZE)
        queued_size = wait_for_bytes(connection.sock, batch_size, BATCH_TIMEOUT)
        # Concurrent reads contend for the GIL, so a lock serializes them. A read under the lock
        # must not block, so its size excludes the framing and one incomplete TLS record.
        ready_size = queued_size * 31 // 32 - TLS_RECORD_SIZE
        is_large = ready_size >= MIN_LOCKED_READ_SIZE
        size = ready_size if is_large else max(queued_size, MIN_READ_SIZE)
        is_locked = is_large and self._read_lock.acquire(timeout=READ_LOCK_TIMEOUT)
        try:
            buffer = self._acquire_buffer()
            byte_count = body.readinto(memoryview(buffer)[:size])
        finally:
            if is_locked:
                self._read_lock.release()
        with memoryview(buffer)[:byte_count] as chunk:
            yield chunk
        self._free_buffers.append(buffer)

    def _acquire_buffer(self) -> mmap.mmap:
        """Reuse the buffer that was released last, which is still in the CPU's cache."""
        try:
            return self._free_buffers.pop()
        except IndexError:
            return mmap.mmap(-1, self._buffer_size, mmap.MAP_PRIVATE)  # Pages are allocated lazily.
