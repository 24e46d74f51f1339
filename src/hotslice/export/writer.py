"""Writing planned tensors as a shard, a few megabytes at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from hotslice.checkpoint.shards import CHUNK_SIZE, stream_shard
from hotslice.checkpoint.weight import TensorInfo
from hotslice.errors import HotsliceError
from hotslice.export.variant import Arrangement, AxisSelection, OutputTensor, Piece
from hotslice.formats.dtypes import DTYPE_BITS
from hotslice.formats.packed import PackedMatrix, RawTensor
from hotslice.formats.parsing import parse_weight
from hotslice.formats.schemes import MalformedWeightError, QuantizationSpec, UnknownFormatError

# Takes a checkpoint's index, one of its tensors, and a range of that tensor's bytes.
ByteReader = Callable[[int, TensorInfo, int, int], np.ndarray]
_CheckpointReader = Callable[[TensorInfo, int, int], np.ndarray]


def write_tensors(path: Path, tensors: Mapping[str, OutputTensor], read: ByteReader) -> str:
    """Returns the SHA-256 of the shard."""

    def iter_chunks(name: str) -> Iterator[memoryview]:
        try:
            yield from (chunk.data for chunk in _iter_tensor(tensors[name], read))
        except (MalformedWeightError, UnknownFormatError) as error:
            raise HotsliceError(
                f"Cannot write {name!r:.200} as {tensors[name].dtype}: {error}. "
                "Choose another `export.dtype`, or remove it."
            ) from None

    return stream_shard(path, tensors, iter_chunks)


def _iter_tensor(tensor: OutputTensor, read: ByteReader) -> Iterator[np.ndarray]:
    chunks = _iter_pieces(tensor, read)
    if tensor.arrangement:
        chunks = _iter_arranged(chunks, tensor.arrangement, tensor.dtype)
    if tensor.selection:
        chunks = _iter_selected(chunks, tensor.selection, tensor)
    size = 0
    for chunk in chunks:
        size += len(chunk)
        yield chunk
    if size != tensor.length:
        raise UnknownFormatError("its rows are padded, so its shape differs from the planned one")


def _iter_pieces(tensor: OutputTensor, read: ByteReader) -> Iterator[np.ndarray]:
    for piece in tensor.pieces:
        iter_chunks = _iter_decoded if piece.spec else _iter_dense
        yield from iter_chunks(piece, tensor.dtype, partial(read, piece.checkpoint))


def _iter_arranged(
    chunks: Iterator[np.ndarray], arrangement: Arrangement, dtype: str
) -> Iterator[np.ndarray]:
    """No chunk spans two matrices, since each is made of whole pieces."""
    shape = arrangement.shape
    pending, matrix_size = [], math.prod(shape) * DTYPE_BITS[dtype] // 8
    for chunk in chunks:
        pending.append(chunk)
        if sum(map(len, pending)) == matrix_size:
            data, pending = np.concatenate(pending), []
            if arrangement.interleaves:
                data = data.reshape(2, shape[0] // 2, -1).swapaxes(0, 1).ravel()
            yield (
                RawTensor(dtype, shape, data).transpose().data if arrangement.transposes else data
            )


def _iter_selected(
    chunks: Iterator[np.ndarray], selection: AxisSelection, tensor: OutputTensor
) -> Iterator[np.ndarray]:
    """A row here is all the entries of the axis, for one index of the axes before it."""
    axis, length, indices = selection
    entry_size = tensor.length // math.prod(tensor.shape[: axis + 1])
    pending = bytearray()
    for chunk in chunks:
        pending += chunk.data
        if size := len(pending) - len(pending) % (length * entry_size):
            rows = np.frombuffer(pending[:size], np.uint8).reshape(-1, length, entry_size)
            del pending[:size]
            yield rows[:, indices].ravel()


def _iter_dense(piece: Piece, dtype: str, read: _CheckpointReader) -> Iterator[np.ndarray]:
    stored = piece.tensors["weight"]
    for start in range(0, stored.length, CHUNK_SIZE):
        data = read(stored, start, min(CHUNK_SIZE, stored.length - start))
        if stored.dtype != dtype:
            row = RawTensor(stored.dtype, (len(data) * 8 // DTYPE_BITS[stored.dtype],), data)
            data = _decode(parse_weight({"weight": row}, QuantizationSpec()), dtype)
        yield data


def _iter_decoded(piece: Piece, dtype: str, read: _CheckpointReader) -> Iterator[np.ndarray]:
    stored = {
        r: RawTensor(t.dtype, t.shape, read(t, 0, t.length)) for r, t in piece.tensors.items()
    }
    matrix = parse_weight(stored, piece.spec or QuantizationSpec(), transposed=piece.is_transposed)
    row_count = max(CHUNK_SIZE * 8 // DTYPE_BITS[dtype] // matrix.columns, 1)
    for start in range(0, len(matrix.rows), row_count):
        yield _decode(matrix.slice_rows(slice(start, start + row_count)), dtype)


def _decode(matrix: PackedMatrix, dtype: str) -> np.ndarray:
    """The bytes of the matrix in `dtype`."""
    from hotslice.formats.kernel import decode_matrix  # A plain copy does not need numba.

    values = decode_matrix(matrix, bfloat16=dtype == "BF16")
    if dtype == "F16":
        try:
            with np.errstate(over="raise"):
                values = values.astype(np.float16)
        except FloatingPointError:
            raise MalformedWeightError("it has a value beyond the range of float16") from None
    return values.ravel().view(np.uint8)
