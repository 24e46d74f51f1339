"""The header of a safetensors file: reading one that cannot be trusted, and writing one."""

import math
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Annotated

import msgspec

from hotslice.errors import HotsliceError
from hotslice.formats.dtypes import DTYPE_BITS
from hotslice.storage.json_text import check_json_depth
from hotslice.storage.source import RemoteFile, Source, join_chunks

MAX_HEADER = 100_000_000
_REMEDY = "Fetch the file again, or use another copy of the checkpoint."

_get_offsets = attrgetter("data_offsets")
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]


class HeaderEntry(msgspec.Struct, frozen=True, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=16)]
    data_offsets: tuple[_Count, _Count]


class ShardHeader(msgspec.Struct):
    header_len: int
    header: dict[str, HeaderEntry]
    size: int
    stamp: str

    def get_file(self, name: str) -> RemoteFile:
        return RemoteFile(name, self.size, self.stamp)


def read_header(source: Source, name: str) -> ShardHeader:
    prefix, file = source.read_start(name, 8)
    description = f"{name!r} in {source.location}"
    if prefix == b"version ":
        raise HotsliceError(
            f"{description} is a Git LFS pointer, not the weights. "
            "Run `git lfs pull` in that directory."
        )
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER:
        raise HotsliceError(
            f"{description} is not a safetensors file: it claims a header of {length:,} bytes, "
            f"and the limit is {MAX_HEADER:,}. {_REMEDY}"
        )
    if 8 + length > file.size:
        raise HotsliceError(f"{description} is truncated: it ends inside its header. {_REMEDY}")
    try:
        header = parse_header(
            join_chunks(source.stream_range(file, 8, length)), file.size - 8 - length
        )
    except ValueError as error:
        raise HotsliceError(f"{description} is damaged: {error}. {_REMEDY}") from None
    return ShardHeader(length, header, file.size, file.stamp)


def parse_header(text: bytes, data_size: int) -> dict[str, HeaderEntry]:
    """The tensors of a header, which must tile the data exactly, as safetensors requires."""
    try:
        check_json_depth(text)
        raw = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        # As one list, because a call for each entry would take twice as long.
        entries = msgspec.json.decode(msgspec.json.encode([*raw.values()]), type=list[HeaderEntry])
    except (msgspec.DecodeError, ValueError) as error:
        raise ValueError(f"its header is not valid ({error})") from None

    position = 0
    for (start, end), name, entry in sorted(
        zip(map(_get_offsets, entries), raw, entries, strict=True)
    ):
        if start != position:
            problem = "overlaps the tensor before it" if start < position else "follows a gap"
            raise ValueError(f"{name!r:.200} {problem}")
        bits = DTYPE_BITS.get(entry.dtype)
        if end < start or (bits and math.prod(entry.shape) * bits != (end - start) * 8):
            raise ValueError(f"the size of {name!r:.200} contradicts its shape")
        position = end
    if position > data_size:
        raise ValueError(f"it is truncated, with {data_size:,} of {position:,} bytes of data")
    if position < data_size:
        raise ValueError(f"it has {data_size - position:,} bytes after its last tensor")
    return dict(zip(raw, entries, strict=True))


def build_header(
    tensors: Iterable[tuple[str, str, tuple[int, ...], int]],
) -> tuple[bytes, Mapping[str, int]]:
    """Plan a file of (name, dtype, shape, bytes): its header, and the offset of each tensor."""
    entries, position = {}, 0
    # Widest first, so that every tensor is aligned for its dtype.
    for name, dtype, shape, length in sorted(tensors, key=lambda t: (-DTYPE_BITS.get(t[1], 8), t)):
        entries[name] = HeaderEntry(dtype, shape, (position, position + length))
        position += length
    text = msgspec.json.encode({"__metadata__": {"format": "pt"}, **entries})
    text += b" " * (-len(text) % 8)
    prefix = len(text).to_bytes(8, "little") + text
    return prefix, {name: len(prefix) + entry.data_offsets[0] for name, entry in entries.items()}
