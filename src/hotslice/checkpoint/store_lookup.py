"""Finding the bytes of a location in the store, whichever entries hold them."""

import hashlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from operator import attrgetter
from pathlib import Path

import msgspec

from hotslice.checkpoint.store_entry import StoreEntry
from hotslice.storage.digests import BLOCK_SIZE, WINDOW_SIZE
from hotslice.storage.location import Location
from hotslice.storage.range_index import Extent, RangeIndex
from hotslice.storage.regions import Span
from hotslice.storage.source import RemoteFile
from hotslice.storage.store import Store
from hotslice.storage.store_file import StoredFile


class StoreLookup:
    """Every byte that it returns has been checked against its entry's digests."""

    def __init__(self, store: Store, location: Location) -> None:
        self._store = store
        self._get_file_id = cache(partial(compute_file_id, location))
        self._index = RangeIndex(store.range_directory)

    def index_entry(self, entry: StoreEntry) -> None:
        ranges = defaultdict(list)
        for span in _get_spans(entry):
            ranges[span.shard].append((span.start, span.end, span.offset))
        for shard, shard_ranges in ranges.items():
            self._index.add(self._get_file_id(entry.files[shard]), entry.key, shard_ranges)

    def map_tensors(self, entry: StoreEntry) -> dict[str, memoryview]:
        """The bytes, by name, of each tensor of `entry` that one intact entry holds whole."""
        files: dict[str, StoredFile | None] = {}
        used_keys = set()
        is_stored = self._store.has_entry(entry.key)

        def iter_extents(name: str, span: Span) -> Iterator[Extent]:
            if is_stored:
                yield Extent(span.start, span.end, entry.offsets[name], entry.key)
            yield from self._find_extents(entry, span)

        def map_span(name: str, span: Span) -> memoryview | None:
            if span.start == span.end:
                return memoryview(bytearray())
            for extent in iter_extents(name, span):
                if extent.start <= span.start and span.end <= extent.end:
                    if extent.key not in files:
                        files[extent.key] = self._store.open_entry(extent.key)
                    data = _map_extent(files[extent.key], extent, span.start, span.end)
                    if data is not None:
                        used_keys.add(extent.key)
                        return data
            return None

        mapped = {
            name: map_span(name, Span(tensor.shard, tensor.start, tensor.start + tensor.length))
            for name, tensor in entry.tensors.items()
        }
        for key in used_keys:
            self._store.record_use(key)
        return {name: data for name, data in mapped.items() if data is not None}

    def copy_ranges(
        self, entry: StoreEntry, write: Callable[[memoryview, int], None]
    ) -> list[Span]:
        """Call `write(data, offset)` for each range that other entries hold. Returns the rest."""
        open_entry = cache(self._store.open_entry)

        def copy(extent: Extent, span: Span) -> bool:
            if extent.key == entry.key or not (file := open_entry(extent.key)):
                return False
            data = _map_extent(file, extent, span.start, span.end)
            if span.end - span.start >= BLOCK_SIZE:  # Smaller ranges share their blocks.
                file.drop_mappings()
            if data is not None:
                write(data, span.offset)
            return data is not None

        return self._subtract_extents(entry, copy)

    def count_stored_bytes(self, entry: StoreEntry) -> int:
        """How many tensor bytes of `entry` the store holds, unless they are damaged."""
        exists = cache(self._store.has_entry)
        if exists(entry.key):
            return entry.size
        missing = self._subtract_extents(entry, lambda extent, _: exists(extent.key))
        return entry.size - sum(span.end - span.start for span in missing)

    def remove_conflicts(self, entry: StoreEntry, path: Path) -> None:
        """Remove the other entries whose bytes differ from `path`, a new download of `entry`."""
        open_entry = cache(self._store.open_entry)

        def compare(extent: Extent, span: Span) -> bool:
            if extent.key != entry.key and (file := open_entry(extent.key)):
                data = _map_extent(file, extent, span.start, span.end)
                file.drop_mappings()
                download.seek(span.offset)
                if data is not None and download.read(len(data)) != data.tobytes():
                    self._store.remove(extent.key)
            return False

        with path.open("rb") as download:
            self._subtract_extents(entry, compare)

    def _subtract_extents(
        self, entry: StoreEntry, consume: Callable[[Extent, Span], bool]
    ) -> list[Span]:
        """Offer each stored window of `entry` to `consume`. Returns the spans left unconsumed."""
        missing = []
        for span in _get_spans(entry):
            remaining = [span]
            for extent in self._find_extents(entry, span):
                first = bisect_right(remaining, extent.start, key=attrgetter("end"))
                stop = bisect_left(remaining, extent.end, key=attrgetter("start"))
                remaining[first:stop] = [
                    piece
                    for gap in remaining[first:stop]
                    for piece, is_inside in _split_span(gap, extent)
                    if not (is_inside and consume(extent, piece))
                ]
            missing += remaining
        return missing

    def _find_extents(self, entry: StoreEntry, span: Span) -> list[Extent]:
        return self._index.find(self._get_file_id(entry.files[span.shard]), span.start, span.end)


def compute_file_id(location: Location, *files: RemoteFile) -> str:
    """A name for these versions of `files`."""
    identity = [location.address, [(file.name, file.size, file.stamp) for file in files]]
    return hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:32]


def _get_spans(entry: StoreEntry) -> Iterable[Span]:
    return (span for span in entry.iter_spans() if span.end > span.start)


def _map_extent(file: StoredFile | None, extent: Extent, start: int, end: int) -> memoryview | None:
    return file.map_range(extent.offset + start - extent.start, end - start) if file else None


def _split_span(span: Span, extent: Extent) -> Iterator[tuple[Span, bool]]:
    """Yield (piece, whether `extent` covers it). They overlap; a covered piece fits a window."""
    start, end = max(span.start, extent.start), min(span.end, extent.end)
    if span.start < start:
        yield span.clip(span.start, start), False
    for position in range(start, end, WINDOW_SIZE):
        yield span.clip(position, min(position + WINDOW_SIZE, end)), True
    if end < span.end:
        yield span.clip(end, span.end), False
