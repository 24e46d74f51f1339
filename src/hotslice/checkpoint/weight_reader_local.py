"""Reading a directory's tensors in place, with as few system calls as a private copy allows."""

import os
import weakref
from collections.abc import Mapping
from functools import lru_cache
from io import FileIO

import numpy as np

from hotslice.checkpoint.weight import TensorInfo
from hotslice.formats.packed import RawTensor
from hotslice.storage.directory import DirectorySource
from hotslice.storage.location import Location
from hotslice.storage.mapping import map_range
from hotslice.storage.source import RemoteFile

_MAX_OPEN_SHARDS = 8
# Up to this size, copying a tensor is faster than mapping and unmapping it.
_MAX_COPY_SIZE = 64 << 10


class _OpenShard:
    def __init__(self, directory: DirectorySource, file: RemoteFile) -> None:
        directory.map_range(file, 0, 0)  # Raises the error for a file that is missing.
        self.handle = FileIO(directory.get_path(file.name))
        weakref.finalize(self, self.handle.close)
        self.version = self.read_version()
        directory.map_range(file, 0, 0)  # Raises the error for one that has changed.

    def read_version(self) -> tuple[int, int, int]:
        stat = os.fstat(self.handle.fileno())
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class LocalShards:
    """Keeps the most recently used shards open, and checks on each read that they are unchanged."""

    def __init__(self, location: Location, files: Mapping[str, RemoteFile]) -> None:
        directory = DirectorySource(location)
        self._open_shard = lru_cache(_MAX_OPEN_SHARDS)(lambda n: _OpenShard(directory, files[n]))

    def read_tensor(self, tensor: TensorInfo) -> RawTensor:
        shard = self._open_shard(tensor.shard)
        if shard.read_version() != shard.version:
            self.close()
            shard = self._open_shard(tensor.shard)
        if tensor.length <= _MAX_COPY_SIZE:
            data = np.empty(tensor.length, np.uint8)
            if os.preadv(shard.handle.fileno(), [data], tensor.start) == tensor.length:
                return RawTensor(tensor.dtype, tensor.shape, data)
        mapping = map_range(shard.handle, tensor.start, tensor.length)
        return RawTensor(tensor.dtype, tensor.shape, np.frombuffer(mapping, np.uint8))

    def close(self) -> None:
        self._open_shard.cache_clear()
