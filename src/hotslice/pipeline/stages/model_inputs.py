"""The stored bytes that one part of an output model is made from."""

import hashlib
import shutil
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from hotslice.checkpoint.shards import Segment, read_segment
from hotslice.checkpoint.store_entry import StoreEntry
from hotslice.checkpoint.weight import TensorInfo
from hotslice.checkpoint.weight_reader import WeightReader
from hotslice.errors import HotsliceError
from hotslice.export.model import PartPlan, Shard
from hotslice.pipeline.fetching import Links, fetch_links, open_reader, restore_links
from hotslice.pipeline.job import Job
from hotslice.pipeline.parts import Part
from hotslice.pipeline.results import JobId
from hotslice.pipeline.stages.experts import list_expert_links, release_link

# A kill loses the store entries that are incomplete, so each is small.
_ENTRY_SIZE, _MAX_ENTRY_TENSORS = 64 << 20, 2048


class PartInputs(ExitStack):
    """A directory is read in place. Other bytes are fetched, and linked from `link_directory`.

    With `is_releasing`, a store entry is deleted once the file that it was fetched for is written.
    """

    def __init__(self, job: Job, part: PartPlan, link_directory: Path, is_releasing: bool) -> None:
        super().__init__()
        self._job, self._part = job, part
        self._directory, self._is_releasing = link_directory, is_releasing
        self._local_readers: dict[int, WeightReader] = {}
        self._segments: dict[int, dict[TensorInfo, Segment]] = defaultdict(dict)
        self._links: dict[str, list[Path]] = defaultdict(list)  # by output file
        self._digests: dict[Path, str] = {}
        self._unread_bytes: Counter[Path] = Counter()  # of the links that `read` releases
        self._lock = threading.Lock()

    def fetch(
        self,
        shards: Mapping[str, Shard],
        small_files: Mapping[str, StoreEntry],
        fetched: Mapping[TensorInfo, Segment],
        superseded: Mapping[str, list[TensorInfo]],
    ) -> None:
        """`fetched` has tensors of the source that are on disk already.

        `superseded` has the tensors of calibration's store entries, by key. Those bytes are moved
        into the shards one entry at a time, so that they are never all on disk twice.
        """
        self._segments[0] |= fetched
        links: dict[int, dict[Path, StoreEntry]] = defaultdict(dict)
        entries = [(name, 0, entry) for name, entry in small_files.items()]
        entries += self._plan_entries(shards)
        for name, index, entry in entries:
            link = self._directory / entry.key
            links[index][link] = entry
            self._links[name].append(link)
            self._segments[index] |= _locate_tensors(link, entry)

        planned = {link for group in links.values() for link in group}
        for link in set(self._directory.glob("*")) - planned:  # Those of a killed job.
            release_link(self._job.run.store, link, link.name)
        for index, group in links.items():
            with open_reader(self._job, *self._part.checkpoints[index]) as reader:
                if index == 0:
                    self._move_entries(reader, group, superseded)
                digests = fetch_links(self._job, reader, group)
            self._digests |= {link: digest.sha256 for link, digest in digests.items()}
        if superseded and self._is_releasing:
            self._count_unread_bytes(shards, planned)

    def read(self, checkpoint: int, tensor: TensorInfo, start: int, length: int) -> np.ndarray:
        """A `ByteReader`."""
        if not length:  # Its link may have been released.
            return np.empty(0, np.uint8)
        if segment := self._segments[checkpoint].get(tensor):
            data = read_segment(Segment(segment.path, segment.start + start, length))
            self._record_read(segment.path, length)
            return np.frombuffer(data, np.uint8)
        span = TensorInfo("U8", (length,), tensor.shard, tensor.start + start, length)
        return self._local_readers[checkpoint].read_tensors({"": span})[""].data

    def read_file(self, name: str) -> bytes:
        (link,) = self._links[name]
        content = link.read_bytes()
        if hashlib.sha256(content).hexdigest() != self._digests[link]:
            raise HotsliceError(f"{link} changed while it was copied. Run the same command again.")
        return content

    def release(self, name: str) -> None:
        """Delete the links that only the finished file `name` needed."""
        links = set(self._links.pop(name, ())).difference(*self._links.values())
        for link in links:
            link.unlink(missing_ok=True)
            if self._is_releasing:
                release_link(self._job.run.store, link, link.name)
        if not self._links:
            shutil.rmtree(self._directory, ignore_errors=True)

    def _move_entries(
        self, reader: WeightReader, links: Links, superseded: Mapping[str, list[TensorInfo]]
    ) -> None:
        segments, store, pending = self._segments[0], self._job.run.store, dict(links)
        for key, tensors in superseded.items():
            if store.has_entry(key):
                paths = {segments[t].path for t in tensors if t in segments} & pending.keys()
                reader.link_entries({path: pending.pop(path) for path in paths})
                store.remove_if_unused(key)

    def _count_unread_bytes(self, shards: Mapping[str, Shard], links: set[Path]) -> None:
        for piece in (p for shard in shards.values() for t in shard.values() for p in t.pieces):
            for tensor in piece.tensors.values():
                segment = self._segments[piece.checkpoint].get(tensor)
                if segment and segment.path in links:
                    self._unread_bytes[segment.path] += tensor.length

    def _record_read(self, link: Path, length: int) -> None:
        if link in self._unread_bytes:
            with self._lock:
                self._unread_bytes[link] -= length
                if not self._unread_bytes[link]:
                    release_link(self._job.run.store, link, link.name)

    def _plan_entries(self, shards: Mapping[str, Shard]) -> Iterator[tuple[str, int, StoreEntry]]:
        for name, shard in shards.items():
            for index, tensors in self._part.list_stored_tensors(shard).items():
                location, files = self._part.checkpoints[index]
                missing = [tensor for tensor in tensors if tensor not in self._segments[index]]
                if location.kind != "folder":
                    for batch in _iter_batches(missing):
                        yield name, index, StoreEntry(location, files, batch)
                elif index not in self._local_readers:
                    reader = WeightReader(location, files, self._job.run.store)
                    self._local_readers[index] = self.enter_context(reader)


def locate_experts(job: Job, part: Part) -> dict[TensorInfo, Segment]:
    """Check the part's files in `experts/`, and give the position of each tensor in them."""
    links = list_expert_links(job.results, part)
    with open_reader(job, part.location, part.files) as reader:
        restore_links(job, JobId("download", job.id.scope), reader, links)
    return {t: s for link, entry in links.items() for t, s in _locate_tensors(link, entry).items()}


def _locate_tensors(link: Path, entry: StoreEntry) -> dict[TensorInfo, Segment]:
    return {t: Segment(link, entry.offsets[name], t.length) for name, t in entry.tensors.items()}


def _iter_batches(tensors: Iterable[TensorInfo]) -> Iterator[dict[str, TensorInfo]]:
    batch: dict[str, TensorInfo] = {}
    size = 0
    for tensor in sorted(tensors, key=lambda tensor: (tensor.shard, tensor.start)):
        batch[f"{len(batch):04}"] = tensor
        size += tensor.length
        if size >= _ENTRY_SIZE or len(batch) == _MAX_ENTRY_TENSORS:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch
