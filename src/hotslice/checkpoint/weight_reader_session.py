"""The state that a `WeightReader` has in one process: connections, counts and downloads."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec

from hotslice.checkpoint.store_entry import StoreEntry
from hotslice.checkpoint.store_lookup import StoreLookup
from hotslice.checkpoint.weight import TensorInfo
from hotslice.checkpoint.weight_reader_local import LocalShards
from hotslice.files import count_hashing_threads
from hotslice.storage.downloader import Downloader
from hotslice.storage.location import Location
from hotslice.storage.partial_file import PartialFile
from hotslice.storage.regions import Span
from hotslice.storage.source import RemoteFile
from hotslice.storage.store import Store


class TransferCounts(msgspec.Struct):
    requested_bytes: int = 0
    reused_bytes: int = 0  # found in the store, or in the Hugging Face cache
    fetched_bytes: int = 0  # received, the gaps that were coalesced included
    request_count: int = 0


class ReaderSession:
    def __init__(
        self,
        store: Store,
        location: Location,
        files: Mapping[str, RemoteFile],
        open_downloader: Callable[[], Downloader],
    ) -> None:
        self.lookup = StoreLookup(store, location)
        self.local_shards = LocalShards(location, files) if location.kind == "folder" else None
        self._store, self._open_downloader = store, open_downloader
        self._downloader: Downloader | None = None
        self._counts = TransferCounts()
        # For each entry that this session wrote, the tensors that have not been released.
        self._unreleased: dict[str, set[TensorInfo]] = {}
        self._keys_by_tensor: dict[TensorInfo, set[str]] = defaultdict(set)
        self._lock = threading.Lock()

    def start_entries[T](
        self,
        entries: Sequence[StoreEntry],
        commit: Callable[[StoreEntry, Path], T],
        *,
        connections: int | None = None,
        refresh: bool = False,
    ) -> tuple[list[Future[T]], int]:
        """Start to write `entries`, copying what the store holds and fetching the rest.

        `commit` gets each complete partial file. Also returns the number of bytes copied.
        """

        def finish(entry: StoreEntry, path: Path) -> T:
            if refresh:
                self.lookup.remove_conflicts(entry, path)
            self.lookup.index_entry(entry)
            self._record_entry(entry)
            return commit(entry, path)

        def copy_stored_ranges(index: int) -> list[Span]:
            entry, file = entries[index], partial_files[index]
            if not entry.size:
                file.write(memoryview(b""), 0)
            missing = entry.iter_spans() if refresh else self.lookup.copy_ranges(entry, file.write)
            return [span._replace(owner=index) for span in missing]

        partial_files = [
            PartialFile(self._store.make_partial_path(e.key), e.prefix, e.size, partial(finish, e))
            for e in entries
        ]
        try:
            missing = map_in_threads(copy_stored_ranges, range(len(entries)))
            spans = [span for spans in missing for span in spans if span.end > span.start]
            if spans:
                files = {name: file for entry in entries for name, file in entry.files.items()}
                downloader = self._get_downloader()
                if refresh:
                    downloader.source.bypass_local_copies(files)
                downloader.fill_files(partial_files, files, spans, connections)
        except BaseException:
            for file in partial_files:
                file.abandon(CancelledError())
            raise
        copied_bytes = sum(e.size for e in entries) - sum(s.end - s.start for s in spans)
        return [file.done for file in partial_files], copied_bytes

    def find_local_path(self, file: RemoteFile) -> Path | None:
        return self._get_downloader().source.find_local_path(file)

    def count_request(self, requested_bytes: int, reused_bytes: int) -> None:
        with self._lock:
            self._counts.requested_bytes += requested_bytes
            self._counts.reused_bytes += reused_bytes

    def get_counts(self) -> TransferCounts:
        with self._lock:
            return self._sum_counts()

    def release(self, tensors: Iterable[TensorInfo]) -> int:
        released_keys = []
        with self._lock:
            for tensor in tensors:
                for key in self._keys_by_tensor.pop(tensor, ()):
                    self._unreleased[key].remove(tensor)
                    if not self._unreleased[key]:
                        del self._unreleased[key]
                        released_keys.append(key)
        return sum(self._store.remove_if_unused(key) or 0 for key in released_keys)

    def close(self) -> None:
        with self._lock:
            self._counts = self._sum_counts()
            downloader, self._downloader = self._downloader, None
        if downloader:
            downloader.close()
        if self.local_shards:
            self.local_shards.close()

    def _sum_counts(self) -> TransferCounts:
        counts = msgspec.structs.replace(self._counts)
        if self._downloader:
            counts.reused_bytes += self._downloader.local_bytes
            counts.fetched_bytes += self._downloader.received_bytes
            counts.request_count += self._downloader.request_count
        return counts

    def _record_entry(self, entry: StoreEntry) -> None:
        with self._lock:
            self._unreleased[entry.key] = set(entry.tensors.values())
            for tensor in entry.tensors.values():
                self._keys_by_tensor[tensor].add(entry.key)

    def _get_downloader(self) -> Downloader:
        with self._lock:
            self._downloader = self._downloader or self._open_downloader()
            return self._downloader


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """For hashing and copying, which release the GIL."""
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(count_hashing_threads()) as pool:
        return list(pool.map(function, items))
