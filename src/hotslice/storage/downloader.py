"""Fetching regions in parallel, straight into the files that they belong to."""

import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from weakref import WeakSet

from hotslice.storage.partial_file import PartialFile
from hotslice.storage.regions import Coalescing, Region, Span, plan_regions, schedule_requests
from hotslice.storage.semaphore import ConnectionSemaphore
from hotslice.storage.source import RemoteFile, Source


class Downloader:
    """With `semaphore`, a connection waits for a slot, and frees it when no request is left."""

    def __init__(
        self,
        source: Source,
        connections: int,
        coalescing: Coalescing,
        semaphore: ConnectionSemaphore | None = None,
    ) -> None:
        self.request_count = self.received_bytes = 0
        self.local_bytes = 0  # read from a local copy, and not part of `received_bytes`
        self._semaphore, self._pending_count = semaphore, 0
        self.source, self._connections, self._coalescing = source, connections, coalescing
        initializer = semaphore.acquire if semaphore else None
        self._pool = ThreadPoolExecutor(connections, "hotslice-fetch", initializer=initializer)
        self._partial_files: WeakSet[PartialFile] = WeakSet()
        self._has_started = False
        self._lock = threading.Lock()

    def fill_files(
        self,
        partial_files: Sequence[PartialFile],
        files: Mapping[str, RemoteFile],
        spans: Iterable[Span],
        connections: int | None = None,
    ) -> None:
        """Start to fetch each span into `partial_files[span.owner]`, the first file first.

        The work is split for `connections`, which is fewer than all if other work runs beside it.
        """
        regions = schedule_requests(
            plan_regions(spans, self._coalescing), connections or self._connections
        )
        with self._lock:
            self._partial_files.update(partial_files)
        if self._semaphore and self._has_started:
            # The limit has only fallen since the first call, and would starve this one.
            self._semaphore.lower_limit(0)
        self._has_started = True
        self._count_pending(len(regions))
        for region in regions:
            request = self._pool.submit(
                self._fetch_region, files[region.shard], region, partial_files
            )
            request.add_done_callback(lambda _: self._count_pending(-1))

    def close(self) -> None:
        """Stop at once, and delete the partial files."""
        # First, because a queued request may be all that references a partial file.
        with self._lock:
            partial_files = list(self._partial_files)
        self._pool.shutdown(wait=False, cancel_futures=True)
        for partial_file in partial_files:
            partial_file.abandon(CancelledError())
        self.source.close()

    def _count_pending(self, change: int) -> None:
        """The job keeps no more slots than it has requests left."""
        with self._lock:
            self._pending_count += change
        if self._semaphore:
            self._semaphore.lower_limit(self._pending_count)

    def _fetch_region(
        self, file: RemoteFile, region: Region, partial_files: Sequence[PartialFile]
    ) -> None:
        owners = {partial_files[span.owner] for span in region.spans}
        if all(partial_file.done.done() for partial_file in owners):
            return
        try:
            self._write_region(file, region, partial_files)
        except BaseException as error:
            for partial_file in owners:
                partial_file.abandon(error)

    def _write_region(
        self, file: RemoteFile, region: Region, partial_files: Sequence[PartialFile]
    ) -> None:
        is_local = None
        later_spans, open_spans, start = deque(region.spans), [], region.start
        with closing(self.source.stream_range(file, region.start, region.length)) as chunks:
            for chunk in chunks:
                end = start + len(chunk)
                if is_local is None:  # The source knows once it has begun to read.
                    is_local = self.source.find_local_path(file) is not None
                with self._lock:
                    if is_local:
                        self.local_bytes += len(chunk)
                    else:
                        self.received_bytes += len(chunk)
                        self.request_count += start == region.start
                while later_spans and later_spans[0].start < end:
                    open_spans.append(later_spans.popleft())
                for span in open_spans:
                    first = max(span.start, start)
                    data = chunk[first - start : span.end - start]
                    partial_files[span.owner].write(data, span.offset + first - span.start)
                open_spans, start = [span for span in open_spans if span.end > end], end
