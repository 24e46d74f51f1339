"""Aborting slow connections. A socket's timeout detects only a connection that sends nothing."""

import socket
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hotslice.storage.sockets import unwrap_socket

WINDOW = 6.0
CHECKS_PER_WINDOW = 6
MIN_FRACTION_OF_MEDIAN = 0.1
MIN_RATE = 1024
# A shorter body arrives in one burst, so its rate does not measure the link.
MIN_SAMPLE_SIZE = 1 << 17


class MonitoredSocket:
    """One socket, and its rate over the last `WINDOW` seconds that it spent reading bodies.

    The window spans responses, because a slow connection may finish each one within it.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.is_aborted = False
        self.seconds, self._byte_count = 0.0, 0
        self._samples: deque[tuple[float, int]] = deque()

    @property
    def rate(self) -> float:
        return self._byte_count / max(self.seconds, 1e-6)

    def add_sample(self, seconds: float, byte_count: int) -> None:
        self._samples.append((seconds, byte_count))
        self.seconds += seconds
        self._byte_count += byte_count
        while self.seconds - self._samples[0][0] >= WINDOW:
            seconds, byte_count = self._samples.popleft()
            self.seconds -= seconds
            self._byte_count -= byte_count

    def abort(self) -> None:
        self.is_aborted = True
        # SSLSocket.shutdown, which urllib3 also calls, turns decryption off, and the reader
        # would then receive the queued ciphertext as the body.
        with suppress(OSError):
            socket.socket.shutdown(unwrap_socket(self.sock), socket.SHUT_RDWR)


class Transfer:
    """The bytes of one body, and the time spent reading them. Time spent writing is excluded."""

    def __init__(self, connection: MonitoredSocket) -> None:
        self.connection = connection
        # Seconds and bytes of finished reads, and the start of the current read. It is one tuple
        # so that the watchdog's thread sees a consistent state without a lock.
        self._state: tuple[float, int, float | None] = (0.0, 0, None)
        self._sampled = (0.0, 0)

    @property
    def byte_count(self) -> int:
        return self._state[1]

    @property
    def is_reading(self) -> bool:
        return self._state[2] is not None

    @property
    def is_stalled(self) -> bool:
        return self.byte_count < 2 * MIN_RATE * WINDOW

    def begin_read(self) -> None:
        self._state = (*self._get_totals(), time.monotonic())

    def end_read(self, chunk_size: int) -> None:
        seconds, byte_count = self._get_totals()
        self._state = (seconds, byte_count + chunk_size, None)

    def record_sample(self) -> None:
        (old_seconds, old_count), (seconds, byte_count) = self._sampled, self._get_totals()
        self._sampled = (seconds, byte_count)
        self.connection.add_sample(seconds - old_seconds, byte_count - old_count)

    def _get_totals(self) -> tuple[float, int]:
        seconds, byte_count, read_start = self._state
        return seconds + (0 if read_start is None else time.monotonic() - read_start), byte_count


class Watchdog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._transfers: set[Transfer] = set()
        self._deadlines: dict[MonitoredSocket, float] = {}
        # A job's last connection has no busy connections to be compared with.
        self._recent_connections: deque[MonitoredSocket] = deque(maxlen=16)
        self._is_running = self._is_stopped = False

    @contextmanager
    def monitor_headers(self, connection: MonitoredSocket, timeout: float) -> Iterator[None]:
        """Raise TimeoutError if a response's headers take more than `timeout` seconds in all."""
        with self._lock:
            self._deadlines[connection] = time.monotonic() + timeout
            self._start_monitoring(connection)
        try:
            yield
        finally:
            with self._lock:
                del self._deadlines[connection]
            # http.client accepts truncated headers as complete.
            if connection.is_aborted:
                raise TimeoutError

    @contextmanager
    def monitor_body(self, connection: MonitoredSocket) -> Iterator[Transfer]:
        transfer = Transfer(connection)
        with self._lock:
            self._transfers.add(transfer)
            self._start_monitoring(connection)
        try:
            yield transfer
        finally:
            with self._lock:
                self._transfers.remove(transfer)
                if transfer.byte_count >= MIN_SAMPLE_SIZE or connection.is_aborted:
                    transfer.record_sample()
                    if connection not in self._recent_connections:
                        self._recent_connections.append(connection)

    def stop(self) -> None:
        """Abort every connection that is in use, now or later."""
        with self._lock:
            self._is_stopped = True
            for connection in (*self._deadlines, *(t.connection for t in self._transfers)):
                connection.abort()

    def _start_monitoring(self, connection: MonitoredSocket) -> None:
        if self._is_stopped:
            connection.abort()
        elif not self._is_running:
            self._is_running = True
            threading.Thread(target=self._monitor_connections, daemon=True).start()

    def _monitor_connections(self) -> None:
        while True:
            time.sleep(WINDOW / CHECKS_PER_WINDOW)
            with self._lock:
                if not (self._transfers or self._deadlines):
                    self._is_running = False
                    return
                now = time.monotonic()
                expired = [key for key, deadline in self._deadlines.items() if now > deadline]
                for connection in (*expired, *self._find_slow_connections()):
                    connection.abort()

    def _find_slow_connections(self) -> Iterator[MonitoredSocket]:
        for transfer in self._transfers:
            transfer.record_sample()
        reading = {transfer.connection for transfer in self._transfers if transfer.is_reading}
        peers = {peer for peer in reading if peer.seconds > WINDOW / 10}
        peers.update(self._recent_connections)
        for connection in reading:
            if connection.seconds >= WINDOW:
                median = statistics.median([peer.rate for peer in peers - {connection}] or [0])
                if connection.rate < max(MIN_RATE, MIN_FRACTION_OF_MEDIAN * median):
                    yield connection
