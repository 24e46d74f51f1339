"""An index from a byte range of a file version to the store entries that hold it.

Each file version has an append-only log, with one checksummed line per entry. A key determines
its entry's layout, so a line never becomes false: at worst its entry is gone. A lost or damaged
line costs a download, and never a wrong byte.
"""

import threading
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from hotslice.files import write_bytes

_Line = tuple[str, list[tuple[int, int, int]]]


class Extent(NamedTuple):
    """Bytes `start` to `end` of a file version, which entry `key` holds at `offset`."""

    start: int
    end: int
    offset: int
    key: str


class RangeIndex:
    """Threads may share one. It sees what other processes append."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._logs: dict[str, _Log] = {}
        self._lock = threading.Lock()

    def add(self, file_id: str, key: str, ranges: Iterable[tuple[int, int, int]]) -> None:
        """Record the (start, end, offset) of each range of `file_id` that entry `key` holds."""
        with self._lock:
            log = self._load_log(file_id)
            if key in log.keys:
                return
        body = msgspec.json.encode([key, list(ranges)])
        with suppress(OSError):  # The store may be another user's.
            self._directory.mkdir(parents=True, exist_ok=True)
            with log.path.open("ab", buffering=0) as file:
                # The first newline ends any line that a crashed writer left incomplete.
                file.write(b"\n%s %s\n" % (_compute_checksum(log.path, body), body))

    def find(self, file_id: str, start: int, end: int) -> list[Extent]:
        """The extents that overlap the range, those that cover most of it first."""
        with self._lock:
            extents = list(self._load_log(file_id).find(start, end))
        return sorted(extents, key=lambda extent: max(extent.start, start) - min(extent.end, end))

    def compact(self, keys: Container[str]) -> None:
        """Drop the lines of all entries but `keys`."""
        for path in self._directory.glob("*.log"):
            with suppress(OSError):
                lines = _parse_lines(path, path.read_bytes())
                if kept := [line + b"\n" for line, (key, _) in lines if key in keys]:
                    write_bytes(path, b"".join(kept))
                else:
                    path.unlink()

    def _load_log(self, file_id: str) -> "_Log":
        if file_id not in self._logs:
            self._logs[file_id] = _Log(self._directory / f"{file_id}.log")
        self._logs[file_id].read_new_lines()
        return self._logs[file_id]


class _Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._reset(inode=None)

    def read_new_lines(self) -> None:
        try:
            stat = self.path.stat()
            if stat.st_ino != self._inode or stat.st_size < self._position:
                self._reset(stat.st_ino)
            if stat.st_size == self._position:
                return
            with self.path.open("rb") as file:
                file.seek(self._position)
                content = file.read()
        except OSError:
            self._reset(inode=None)
            return
        self._position += content.rfind(b"\n") + 1
        for _, (key, ranges) in _parse_lines(self.path, content):
            if key not in self.keys:
                self.keys.add(key)
                for start, end, offset in ranges:
                    bit_count = (end - start).bit_length()
                    insort(self._extents[bit_count], Extent(start, end, offset, key))

    def find(self, start: int, end: int) -> Iterator[Extent]:
        for bit_count, extents in self._extents.items():
            first = bisect_left(extents, (start - (1 << bit_count),))
            candidates = extents[first : bisect_left(extents, (end,))]
            yield from (extent for extent in candidates if extent.end > start)

    def _reset(self, inode: int | None) -> None:
        self._inode, self._position = inode, 0
        self.keys: set[str] = set()
        # Sorted, and grouped by the bit count of their lengths, which bounds each search.
        self._extents: dict[int, list[Extent]] = defaultdict(list)


def _parse_lines(path: Path, content: bytes) -> Iterator[tuple[bytes, _Line]]:
    for line in filter(None, content.split(b"\n")):
        checksum, _, body = line.partition(b" ")
        if checksum == _compute_checksum(path, body):
            yield line, msgspec.json.decode(body, type=_Line)


def _compute_checksum(path: Path, body: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(path.name.encode() + body).encode()
