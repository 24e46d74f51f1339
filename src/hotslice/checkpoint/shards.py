"""Writing a checkpoint: shards that are hashed as they are written, and an index."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from hotslice.checkpoint.header import build_header
from hotslice.errors import HotsliceError
from hotslice.files import replace_atomically

SHARD_SIZE = 4_000_000_000
CHUNK_SIZE = 2 << 20
_MIN_THREADED_SIZE = 256 << 10  # Handing over a smaller chunk costs more than hashing it.


class Segment(NamedTuple):
    path: Path
    start: int
    length: int


class TensorSegments(NamedTuple):
    """A tensor whose bytes are the concatenation of its segments."""

    dtype: str
    shape: tuple[int, ...]
    segments: list[Segment]

    @property
    def length(self) -> int:
        return sum(segment.length for segment in self.segments)


class _Sized(Protocol):
    @property
    def length(self) -> int: ...


class _Planned(_Sized, Protocol):
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


def partition_shards[T: _Sized](
    stem: str, tensors: Mapping[str, T], limit: int = SHARD_SIZE
) -> dict[str, dict[str, T]]:
    """Shards of similar size, by file name. Only a tensor over the limit makes a larger one.

    The names count within `stem` alone, so that a change elsewhere renames none of them.
    """
    total = sum(tensor.length for tensor in tensors.values())
    even_size = total / max(math.ceil(total / limit), 1)
    shards: list[dict[str, T]] = []
    size = 0
    for name, tensor in tensors.items():
        if not shards or (size and (size >= even_size or size + tensor.length > limit)):
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.length
    return {f"model-{stem}-{n:02}.safetensors": shard for n, shard in enumerate(shards, 1)}


def stream_shard(
    path: Path, tensors: Mapping[str, _Planned], iter_chunks: Callable[[str], Iterable[memoryview]]
) -> str:
    """Write the bytes that `iter_chunks` gives for each name, and return the file's SHA-256.

    One chunk is hashed while it is written and the next is made, so a chunk must not be reused.
    """
    prefix, starts = build_header((name, t.dtype, t.shape, t.length) for name, t in tensors.items())
    digest = hashlib.sha256()
    with (
        replace_atomically(path) as temporary,
        temporary.open("wb") as file,
        ThreadPoolExecutor(1) as pool,
    ):
        hashing = pool.submit(digest.update, prefix)
        file.write(prefix)
        for chunk in chain.from_iterable(map(iter_chunks, starts)):
            hashing.result()
            if len(chunk) < _MIN_THREADED_SIZE:
                digest.update(chunk)
            else:
                hashing = pool.submit(digest.update, chunk)
            file.write(chunk)
    return digest.hexdigest()


def write_shard(path: Path, tensors: Mapping[str, TensorSegments]) -> str:
    """`stream_shard` for tensors that are byte ranges of files."""

    def iter_chunks(name: str) -> Iterator[memoryview]:
        for file, start, length in tensors[name].segments:
            for offset in range(0, length, CHUNK_SIZE):
                size = min(CHUNK_SIZE, length - offset)
                yield memoryview(read_segment(Segment(file, start + offset, size)))

    return stream_shard(path, tensors, iter_chunks)


def read_segment(segment: Segment) -> bytearray:
    data = bytearray(segment.length)
    with segment.path.open("rb") as file:
        file.seek(segment.start)
        if file.readinto(data) < segment.length:
            raise HotsliceError(f"{segment.path} is truncated. Run the same command again.")
    return data


def encode_index(weight_map: Mapping[str, str], total_size: int) -> bytes:
    """The content of model.safetensors.index.json."""
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    return msgspec.json.format(msgspec.json.encode(index, order="sorted")) + b"\n"
