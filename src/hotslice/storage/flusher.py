"""Flushing finished files to disk in the background.

By default, Linux writes nothing until a tenth of memory is dirty, and then so much at once that
a job which only creates a file blocks for seconds.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# A smaller file is not worth a journal commit, and a larger one would delay the job's exit.
_FLUSHED_SIZES = range(4 << 20, 128 << 20)


class Flusher:
    """Nothing waits for it or depends on it: a file's digest shows whether it is intact."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "hotslice-flush")

    def add(self, path: Path, size: int) -> None:
        if size in _FLUSHED_SIZES:
            self._thread.submit(_flush, path)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
