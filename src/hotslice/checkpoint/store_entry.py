"""The key and the file layout of a store entry."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from hotslice.checkpoint.header import build_header
from hotslice.checkpoint.weight import TensorInfo
from hotslice.storage.location import Location
from hotslice.storage.regions import Span
from hotslice.storage.source import RemoteFile


class StoreEntry:
    """Named byte ranges of one version of a location, saved as one safetensors file."""

    def __init__(
        self, location: Location, files: Mapping[str, RemoteFile], tensors: Mapping[str, TensorInfo]
    ) -> None:
        self.tensors = tensors
        self.files = {tensor.shard: files[tensor.shard] for tensor in tensors.values()}
        identity = msgspec.json.encode([location.address, self.files, tensors], order="sorted")
        self.key = hashlib.sha256(identity).hexdigest()[:32]

    @property
    def size(self) -> int:
        return sum(tensor.length for tensor in self.tensors.values())

    @property
    def prefix(self) -> bytes:
        """The bytes of the file that come before the tensors."""
        return self._layout[0]

    @property
    def offsets(self) -> Mapping[str, int]:
        """Where each tensor starts in the file."""
        return self._layout[1]

    def matches_layout(self, path: Path) -> bool:
        """Whether `path` is a file with this entry's header and size."""
        with suppress(OSError), path.open("rb") as file:
            has_size = path.stat().st_size == len(self.prefix) + self.size
            return has_size and file.read(len(self.prefix)) == self.prefix
        return False

    def iter_spans(self) -> Iterator[Span]:
        for name, offset in self.offsets.items():
            tensor = self.tensors[name]
            yield Span(tensor.shard, tensor.start, tensor.start + tensor.length, offset=offset)

    @cached_property
    def _layout(self) -> tuple[bytes, Mapping[str, int]]:
        return build_header((name, t.dtype, t.shape, t.length) for name, t in self.tensors.items())


class RangeEntry(StoreEntry):
    """One byte range, saved as it is."""

    def __init__(self, location: Location, file: RemoteFile, start: int, length: int) -> None:
        super().__init__(
            location, {file.name: file}, {"": TensorInfo("", (), file.name, start, length)}
        )

    @cached_property
    def _layout(self) -> tuple[bytes, Mapping[str, int]]:
        return b"", {"": 0}
