"""Reading tensors and weights from any location, through the store."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from io import FileIO
from pathlib import Path
from typing import Any, Self

import numpy as np

from hotslice.checkpoint.mapping import map_file
from hotslice.checkpoint.store_entry import StoreEntry
from hotslice.checkpoint.weight import TensorInfo, Weight
from hotslice.checkpoint.weight_reader_batches import RawTensors, TensorSet, iter_batched_tensors
from hotslice.checkpoint.weight_reader_links import EntryLinker, LinkResult
from hotslice.checkpoint.weight_reader_session import ReaderSession, TransferCounts
from hotslice.formats.packed import RawTensor
from hotslice.storage.digests import EntryDigest, compute_digests
from hotslice.storage.downloader import Downloader
from hotslice.storage.location import Location
from hotslice.storage.lru_index import LruIndex
from hotslice.storage.mapping import map_range
from hotslice.storage.opening import open_source
from hotslice.storage.regions import Coalescing
from hotslice.storage.semaphore import ConnectionSemaphore
from hotslice.storage.source import RemoteFile
from hotslice.storage.store import Store

__all__ = [
    "EntryDigest",
    "LinkResult",
    "RawTensors",
    "TensorSet",
    "TransferCounts",
    "WeightReader",
    "get_named_tensors",
]

DEFAULT_COALESCING = Coalescing(max_gap=4 << 20, max_waste=0.005)


class WeightReader:
    """Fetches only the bytes that no entry of `store` holds, and checks those that one does.

    Safe to use from threads, to fork and to pickle: each process has its own connections.
    `cache_size` caps the store entries that nothing links to; with None, nothing is evicted.
    """

    def __init__(
        self,
        location: Location,
        files: Mapping[str, RemoteFile],
        store: Store,
        *,
        connections: int = 32,
        coalescing: Coalescing = DEFAULT_COALESCING,
        cache_size: int | None = None,
        semaphore: ConnectionSemaphore | None = None,
    ) -> None:
        self.location, self.files = location, files
        self._store, self._connections = store, connections
        self._coalescing, self._semaphore = coalescing, semaphore
        self._lru_index = None if cache_size is None else LruIndex(store, cache_size)
        self._sessions: dict[int, ReaderSession] = {}

    def request_tensors(
        self, tensors: TensorSet, connections: int | None = None, *, refresh: bool = False
    ) -> Future[RawTensors]:
        """Start to read `tensors`. For a row band, pass `tensor.slice_rows(start, stop)`.

        The results are copy-on-write mappings of the store, a directory or the Hugging Face cache.
        The tensors that those lack become one entry. With `refresh`, all are fetched again.
        """
        return self.request_tensor_sets([tensors], connections, refresh=refresh)[0]

    def request_tensor_sets(
        self, sets: Sequence[TensorSet], connections: int | None = None, *, refresh: bool = False
    ) -> list[Future[RawTensors]]:
        """`request_tensors` for each of `sets`, with the requests coalesced across them."""
        session = self._get_session()
        size = sum(tensor.length for tensors in sets for tensor in tensors.values())
        futures: dict[int, Future[RawTensors]] = {}
        incomplete: dict[StoreEntry, tuple[int, RawTensors]] = {}
        for index, tensors in enumerate(sets):
            found = self._map_available(session, tensors, refresh)
            if len(found) == len(tensors):
                futures[index] = Future()
                futures[index].set_result(found)
                continue
            entry = StoreEntry(self.location, self.files, tensors)
            # An entry that exists is damaged, and is replaced whole.
            if found and not self._store.has_entry(entry.key):
                missing = {name: tensor for name, tensor in tensors.items() if name not in found}
                entry = StoreEntry(self.location, self.files, missing)
            incomplete[entry] = index, found

        def commit(entry: StoreEntry, partial_file: Path) -> RawTensors:
            index, found = incomplete.pop(entry)
            # A mapping outlives its file, so eviction cannot invalidate these tensors.
            found |= map_file(partial_file)
            add_entry = (self._lru_index or self._store).add_entry
            add_entry(entry.key, partial_file, compute_digests(partial_file))
            return {name: found[name] for name in sets[index]}

        entries, indices = list(incomplete), [index for index, _ in incomplete.values()]
        started, copied_bytes = session.start_entries(
            entries, commit, connections=connections, refresh=refresh
        )
        futures.update(zip(indices, started, strict=True))
        session.count_request(size, size - sum(entry.size for entry in entries) + copied_bytes)
        return [futures[index] for index in range(len(sets))]

    def read_tensors(self, tensors: TensorSet, *, refresh: bool = False) -> RawTensors:
        """`request_tensors`, and wait for the result."""
        session = self._get_session()
        found = self._map_available(session, tensors, refresh)
        if len(found) < len(tensors):
            return self.request_tensors(tensors, refresh=refresh).result()
        size = sum([tensor.length for tensor in tensors.values()])
        session.count_request(size, size)
        return found

    def read_weight(self, weight: Weight, *, refresh: bool = False) -> RawTensors:
        """The tensors of `weight` by role, as `build_matrix` takes them."""
        tensors = self.read_tensors(get_named_tensors(weight), refresh=refresh)
        return {role: tensors[weight.tensor_names[role]] for role in weight.tensors}

    def iter_tensors(
        self, tensor_sets: Iterable[TensorSet], *, ahead: int = 256 << 20, keep: bool = True
    ) -> Iterator[RawTensors]:
        """Yield the tensors of each set in order, with about `ahead` bytes in flight.

        Consecutive sets share one entry, and their ranges are coalesced. Without `keep`, that entry
        is released as soon as it has arrived.
        """
        release = None if keep else self.release
        return iter_batched_tensors(tensor_sets, ahead, self.request_tensors, release)

    def link_entries(
        self,
        links: Mapping[Path, StoreEntry],
        *,
        known: Mapping[Path, EntryDigest] | None = None,
        refresh: bool = False,
        report_progress: Callable[[TransferCounts], None] = lambda _: None,
    ) -> LinkResult:
        """Make each path a link to its entry. A path that is right already is not modified.

        A file that matches its `known` digest is kept without a store lookup. With `refresh`,
        every entry is fetched again, and stored bytes that differ are removed.
        """
        self._store.remove_abandoned_files()
        linker = EntryLinker(self._store, self._get_session(), links)
        if not refresh:
            linker.link_stored(known or {})
        return linker.fetch_missing(refresh, report_progress)

    def release(self, tensors: Iterable[TensorInfo]) -> int:
        """Remove each entry that this reader wrote, once all of its `tensors` have been released.

        Entries that something links to stay, and mappings stay valid. Returns the bytes freed.
        """
        return self._get_session().release(tensors)

    def count_stored_bytes(self, entry: StoreEntry) -> int:
        """The bytes of `entry` that would not be fetched. Nothing is hashed or written."""
        return self._get_session().lookup.count_stored_bytes(entry)

    def get_counts(self) -> TransferCounts:
        """The totals of every call in this process so far."""
        return self._get_session().get_counts()

    def close(self) -> None:
        """Cancel the pending requests, and close the connections."""
        self._get_session().close()
        if self._semaphore:
            self._semaphore.lower_limit(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sessions": {}, "_semaphore": None}

    def _map_available(
        self, session: ReaderSession, tensors: TensorSet, refresh: bool
    ) -> RawTensors:
        """Those of `tensors` that need no download."""
        if local_shards := session.local_shards:
            return {name: local_shards.read_tensor(tensor) for name, tensor in tensors.items()}
        if refresh:
            return {}
        mapped = session.lookup.map_tensors(StoreEntry(self.location, self.files, tensors))
        for name, tensor in tensors.items():
            if name not in mapped and (path := session.find_local_path(self.files[tensor.shard])):
                with FileIO(path) as file:
                    mapped[name] = map_range(file, tensor.start, tensor.length)
        return {
            name: RawTensor(tensor.dtype, tensor.shape, np.frombuffer(mapped[name], np.uint8))
            for name, tensor in tensors.items()
            if name in mapped
        }

    def _get_session(self) -> ReaderSession:
        return self._sessions.get(os.getpid()) or self._sessions.setdefault(
            os.getpid(),
            ReaderSession(self._store, self.location, self.files, self._open_downloader),
        )

    def _open_downloader(self) -> Downloader:
        source = open_source(self.location, self._connections)
        return Downloader(source, self._connections, self._coalescing, self._semaphore)


def get_named_tensors(weight: Weight) -> TensorSet:
    """The tensors of `weight` by their stored names."""
    return {weight.tensor_names[role]: tensor for role, tensor in weight.tensors.items()}
