"""A link that many connections share, paced by one clock."""

import math
import threading
import time
from collections.abc import Iterator

CHUNK_SECONDS = 0.01
MAX_CHUNK_SIZE = 4 << 20
# A sender that wakes late may make up this much, as a router's buffer would let it.
CATCH_UP_SECONDS = 0.05


class Link:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free_at = 0.0

    def iter_chunks(
        self, length: int, connection_rate: float | None, link_rate: float | None
    ) -> Iterator[tuple[int, int]]:
        """Yield (offset, size) of each chunk of a body, at the time when it would have arrived.

        Chunks wait for their whole slot, so a transfer never exceeds either rate.
        """
        connection_rate, link_rate = connection_rate or math.inf, link_rate or math.inf
        step = math.ceil(min(min(connection_rate, link_rate) * CHUNK_SECONDS, MAX_CHUNK_SIZE))
        due = time.monotonic()
        for offset in range(0, length, step):
            size = min(step, length - offset)
            ready = max(due, time.monotonic() - CATCH_UP_SECONDS)
            with self._lock:
                self._free_at = max(self._free_at, ready) + size / link_rate
                due = max(self._free_at, ready + size / connection_rate)
            if (wait := due - time.monotonic()) > 0:
                time.sleep(wait)
            yield offset, size
