"""Read the items in `.distcp` files, a few megabytes at a time."""

import io
import math
import pickle
import struct
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from zlib_ng import zlib_ng

from hotslice.chunks import iter_chunks
from hotslice.errors import HotsliceError
from hotslice.training.metadata import Count, Extent, SavedTensor, Shape
from hotslice.training.pickles import unpickle

# Small enough to stay in the processor's cache between the read and the cast.
BUFFER_SIZE = 1 << 20

# A zip member's header, which ends in the lengths of the two fields before its data.
_LOCAL_HEADER = struct.Struct("<26xHH")
_BYTE_ORDER = sys.byteorder.encode()
_BUILTIN_ERRORS = (EOFError, LookupError, OSError, RuntimeError, ValueError)
_READ_ERRORS = (*_BUILTIN_ERRORS, msgspec.ValidationError, struct.error, zipfile.BadZipFile)


class _Storage(msgspec.Struct, array_like=True):
    tag: str
    dtype: torch.dtype
    key: str


class _View(msgspec.Struct, array_like=True):
    """The arguments of torch's `_rebuild_tensor_v2` and `_v3`."""

    storage: _Storage
    offset: Count
    shape: Shape
    strides: Shape
    requires_grad: bool
    hooks: Any
    dtype: Any = None  # v2 has its flags here
    flags: Any = None


class _Window(io.RawIOBase):
    """A byte range of a file, as a file."""

    def __init__(self, file: io.BufferedReader, extent: Extent) -> None:
        self._file, self._start, self._end = file, extent.offset, extent.offset + extent.length
        self.seek(0)

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell() - self._start

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._end)[whence]
        return self._file.seek(min(max(origin + offset, self._start), self._end)) - self._start

    def read(self, size: int = -1) -> bytes:
        remaining = self._end - self._file.tell()
        return self._file.read(remaining if size < 0 else min(size, remaining))

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: self._end - self._file.tell()])


class _Member:
    """A zip member, read in order. The read that reaches its end checks its CRC-32.

    `ZipFile.open` makes a load 1.4 times as slow, and rejects a CRC that torch omitted.
    """

    def __init__(self, window: _Window, info: zipfile.ZipInfo) -> None:
        self._window, self.remaining = window, info.file_size
        self._expected_crc, self._crc = info.CRC, 0
        window.seek(info.header_offset)
        window.seek(sum(_LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size))), io.SEEK_CUR)

    def read_into(self, buffer: Any) -> Any:
        # Mapping the file would save a copy, but kill the process if a trainer truncated it.
        if (size := self._window.readinto(buffer)) != len(buffer):
            raise ValueError(f"it is truncated: expected {len(buffer)} bytes, read {size}")
        self.remaining, self._crc = self.remaining - size, zlib_ng.crc32(buffer, self._crc)
        # After `torch.serialization.set_crc32_options(False)`, every CRC is 0.
        if not self.remaining and self._expected_crc not in (0, self._crc):
            raise ValueError("it is damaged: its CRC-32 does not match")
        return buffer

    def read(self) -> bytes:
        return bytes(self.read_into(bytearray(self.remaining)))

    def skip(self, size: int) -> None:
        for start in range(0, size, BUFFER_SIZE):
            self.read_into(bytearray(min(BUFFER_SIZE, size - start)))


class ItemReader:
    """Reads the items of one save, and records their dtypes."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.dtypes: set[torch.dtype] = set()
        self._views: dict[bytes, _View] = {}  # Chunks of one shape have the same header.
        self._buffer = torch.empty(BUFFER_SIZE, dtype=torch.uint8, device="cpu")

    def iter_pieces(
        self, key: str, saved: SavedTensor, target: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Pairs of a view of `target` and its saved values, which are valid until the next pair."""
        for bounds, extent in saved.chunks:
            region = target
            for axis, (offset, size) in enumerate(zip(bounds.offsets, bounds.sizes, strict=True)):
                if size != saved.shape[axis]:
                    region = region.narrow(axis, offset, size)
            with self._open(key, extent) as (window, archive):
                yield from self._iter_chunk_pieces(window, archive, region)

    def read_object(self, key: str, extent: Extent) -> Any:
        """An item that is not a tensor. torch's own reader would run whatever it names."""
        with self._open(key, extent) as (window, archive):
            for info in archive.infolist():
                _Member(window, info).read()
            window.seek(0)
            content = io.BytesIO(window.read())
            try:
                return torch.load(content, map_location="cpu", weights_only=True, mmap=False)
            except pickle.UnpicklingError:
                raise HotsliceError(
                    f"{key!r} in {self.directory} is a pickled object, and loading it could run "
                    "code. Keep a module's extra state to tensors, numbers, text and containers."
                ) from None

    @contextmanager
    def _open(self, key: str, extent: Extent) -> Iterator[tuple[_Window, zipfile.ZipFile]]:
        path = self.directory / extent.relative_path
        try:
            with path.open("rb") as file:
                file.seek(extent.offset + 8)
                if file.read(2) == b'{"':
                    raise ValueError("it was saved in the safetensors serialization format")
                with zipfile.ZipFile(window := _Window(file, extent)) as archive:
                    for member in archive.infolist():
                        if member.compress_type or member.file_size > extent.length:
                            raise ValueError("it is compressed or truncated")
                    yield window, archive
        except _READ_ERRORS as error:
            raise HotsliceError(
                f"{key!r} at byte {extent.offset} of {path} cannot be read: {error}. Copy the file "
                "again, or save plain tensors in torch.distributed.checkpoint's default format."
            ) from None

    def _iter_chunk_pieces(
        self, window: _Window, archive: zipfile.ZipFile, region: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "byteorder" in members and _Member(window, members["byteorder"]).read() != _BYTE_ORDER:
            raise ValueError("it was written with another byte order")
        header = _Member(window, members["data.pkl"]).read()
        if header not in self._views:
            arguments = getattr(unpickle(header), "arguments", None)
            self._views[header] = msgspec.convert(arguments, _View)
        view = self._views[header]
        if view.shape != region.shape:
            raise ValueError(f"its shape is {list(view.shape)}, not {list(region.shape)}")
        if view.flags or isinstance(view.dtype, dict):
            raise ValueError("it is a lazily conjugated or negated view")
        dtype = view.dtype if isinstance(view.dtype, torch.dtype) else view.storage.dtype
        self.dtypes.add(dtype)

        steps = zip(view.shape, view.strides, strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps)
        member = _Member(window, members[f"data/{view.storage.key}"])
        if (view.offset + span) * dtype.itemsize > member.remaining:
            raise ValueError("it holds fewer values than its shape needs")
        member.skip(view.offset * dtype.itemsize)
        if _is_row_major(view):
            for band in iter_chunks(region, BUFFER_SIZE // dtype.itemsize):
                values = self._buffer[: band.numel() * dtype.itemsize]
                member.read_into(values.numpy())
                yield band, values.view(dtype).view(band.shape)
        else:
            values = self._buffer.new_empty(span * dtype.itemsize)
            member.read_into(values.numpy())
            yield region, values.view(dtype).as_strided(view.shape, view.strides)
        member.skip(member.remaining)


def _is_row_major(view: _View) -> bool:
    return all(
        view.shape[axis] == 1 or stride == math.prod(view.shape[axis + 1 :])
        for axis, stride in enumerate(view.strides)
    )
