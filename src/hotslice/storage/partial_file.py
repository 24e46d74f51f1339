"""A file that several connections fill at once."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

# Linux allocates pages in blocks as large as a write, and large blocks cost more CPU time in a VM.
MAX_WRITE_SIZE = 128 << 10


class PartialFile:
    """Once `size` bytes are written after the prefix, `commit` gives `done` its result."""

    def __init__(self, path: Path, prefix: bytes, size: int, commit: Callable[[Path], Any]) -> None:
        self.path, self.size = path, size
        self.done: Future[Any] = Future()
        self.done.set_running_or_notify_cancel()
        self._prefix, self._commit = prefix, commit
        self._missing_size = size
        self._is_created = self._is_closed = False
        self._lock = threading.Lock()

    def write(self, data: memoryview, offset: int) -> None:
        """Write `data` at `offset` in the file. The last write commits the file."""
        # One writer at a time: the kernel allows no more, and would have the others spin.
        with self._lock:
            if self._is_closed:
                return
            try:
                self._write_at(data, offset)
            except OSError as error:
                error.filename = str(self.path.parent)
                raise
            self._missing_size -= len(data)
            if self._missing_size:
                return
            self._is_closed = True
        try:
            self.done.set_result(self._commit(self.path))
        except Exception as error:
            self._discard(error)

    def abandon(self, error: BaseException) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        self._discard(error)

    def _write_at(self, data: memoryview, offset: int) -> None:
        if not self._is_created:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._is_created = True
            self.path.write_bytes(self._prefix)
        # Never created twice: a removed file must fail, and not reappear with holes.
        descriptor = os.open(self.path, os.O_WRONLY)
        try:
            written = 0
            while written < len(data):
                piece = data[written : written + MAX_WRITE_SIZE]
                written += os.pwrite(descriptor, piece, offset + written)
        finally:
            os.close(descriptor)

    def _discard(self, error: BaseException) -> None:
        # Before the future completes, because its waiter may exit at once.
        with suppress(OSError):
            self.path.unlink()
        self.done.set_exception(error)
