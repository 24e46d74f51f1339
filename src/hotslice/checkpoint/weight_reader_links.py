"""Making files outside the store links to its entries."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from hotslice.checkpoint.store_entry import StoreEntry
from hotslice.checkpoint.weight_reader_session import ReaderSession, TransferCounts, map_in_threads
from hotslice.files import count_hashing_threads, link_or_copy
from hotslice.sizes import format_size
from hotslice.storage.digests import EntryDigest, compute_digests
from hotslice.storage.flusher import Flusher
from hotslice.storage.store import Store

log = logging.getLogger(__name__)

PROGRESS_INTERVAL = 0.5


class LinkResult(NamedTuple):
    digests: dict[Path, EntryDigest]
    counts: TransferCounts


class EntryLinker:
    """One call of `WeightReader.link_entries`."""

    def __init__(
        self, store: Store, session: ReaderSession, links: Mapping[Path, StoreEntry]
    ) -> None:
        self._store, self._session, self._links = store, session, links
        self._digests: dict[Path, EntryDigest] = {}

    def link_stored(self, known: Mapping[Path, EntryDigest]) -> None:
        def link(path: Path) -> EntryDigest | None:
            digest = path in known and _check_file(path, known[path])
            return digest or self._link_entry(self._links[path], path)

        digests = zip(self._links, map_in_threads(link, list(self._links)), strict=True)
        self._digests = {path: digest for path, digest in digests if digest}

    def fetch_missing(
        self, refresh: bool, report_progress: Callable[[TransferCounts], None]
    ) -> LinkResult:
        paths_by_key = defaultdict(list)
        for path, entry in self._links.items():
            if path not in self._digests:
                paths_by_key[entry.key].append(path)
        entries = [self._links[paths[0]] for paths in paths_by_key.values()]
        session, flusher, start_time = self._session, Flusher(), time.monotonic()
        initial_counts = session.get_counts()

        # On the thread that fetched it, hashing an entry would leave a connection idle.
        hashing_pool = ThreadPoolExecutor(count_hashing_threads(), "hotslice-hash")

        def commit(entry: StoreEntry, partial_file: Path) -> None:
            first, *others = paths = paths_by_key[entry.key]
            try:
                digests = compute_digests(partial_file, sha256=True)
                self._store.add_entry(entry.key, partial_file, digests, first)
            finally:
                partial_file.unlink(missing_ok=True)
            for path in others:
                link_or_copy(first, path)
            flusher.add(first, entry.size)
            self._digests.update(dict.fromkeys(paths, EntryDigest(digests.sha256, digests.xxh3)))

        def start_commit(entry: StoreEntry, partial_file: Path) -> Future[None]:
            return hashing_pool.submit(commit, entry, partial_file)

        try:
            futures, copied_bytes = session.start_entries(entries, start_commit, refresh=refresh)
            requested_bytes = sum(entry.size for entry in self._links.values())
            reused_bytes = requested_bytes - sum(entry.size for entry in entries) + copied_bytes
            session.count_request(requested_bytes, reused_bytes)
            counts = TransferCounts(requested_bytes, reused_bytes)
            pending: set[Future] = set(futures)
            log.info("%s is in the store", format_size(reused_bytes))
            report_progress(counts)
            while pending:
                done, pending = wait(pending, PROGRESS_INTERVAL, FIRST_EXCEPTION)
                # The result of a fetch is the future of its commit, and the result of that is None.
                pending.update(filter(None, [future.result() for future in done]))
                totals = session.get_counts()
                # Coalesced gaps that were read from a local copy could exceed what was requested.
                reused_bytes = totals.reused_bytes - initial_counts.reused_bytes
                counts.reused_bytes = min(reused_bytes, requested_bytes)
                counts.fetched_bytes = totals.fetched_bytes - initial_counts.fetched_bytes
                counts.request_count = totals.request_count - initial_counts.request_count
                report_progress(counts)
        except BaseException:
            session.close()
            raise
        finally:
            hashing_pool.shutdown()  # What has arrived whole is kept, also after a failure.
            flusher.close()
        if counts.request_count:
            size = format_size(counts.fetched_bytes)
            rate = format_size(counts.fetched_bytes / (time.monotonic() - start_time))
            log.info("fetched %s in %d requests, %s/s", size, counts.request_count, rate)
        return LinkResult({path: self._digests[path] for path in self._links}, counts)

    def _link_entry(self, entry: StoreEntry, path: Path) -> EntryDigest | None:
        # An entry of version 0.1 may have no digest, which leaves its header and size to check.
        if not entry.matches_layout(self._store.get_path(entry.key)):
            return None
        self._session.lookup.index_entry(entry)
        return self._store.link_entry(entry.key, path)


def _check_file(path: Path, expected: EntryDigest) -> EntryDigest | None:
    """The digest of `path` if it is `expected`, whose `xxh3` may be empty."""
    try:
        actual = compute_digests(path, sha256=not expected.xxh3)
    except OSError:
        return None
    is_equal = actual.xxh3 == expected.xxh3 if expected.xxh3 else actual.sha256 == expected.sha256
    return EntryDigest(expected.sha256, actual.xxh3) if is_equal else None
