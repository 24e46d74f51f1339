"""Working on some rows of a large array, so that the others take no resident memory."""

import math
import mmap
from collections.abc import Iterator

import numpy as np

BAND_SIZE = 16 << 20  # bytes


class _AnonymousMapping(mmap.mmap):
    """Unlike a file's pages, these cannot be read again once they are released."""


def allocate_zeros(size: int) -> np.ndarray:
    """Bytes whose pages take memory only once they are written."""
    return np.frombuffer(_AnonymousMapping(-1, size, mmap.MAP_PRIVATE), np.uint8)


def embed_rows(rows: np.ndarray, indices: range, row_count: int) -> np.ndarray:
    """An array with `rows` at `indices`. Its other rows are zeros whose pages are not touched."""
    if len(indices) == row_count:
        return rows
    # `np.zeros` clears memory that the allocator reuses, which makes every page resident.
    shape = (row_count, *rows.shape[1:])
    array = np.ndarray(shape, rows.dtype, allocate_zeros(math.prod(shape) * rows.itemsize or 1))
    array[indices.start : indices.stop] = rows
    return array


def iter_bands(matrix: np.ndarray) -> Iterator[np.ndarray]:
    """Yield consecutive rows. A file mapping is released between them, so must be unmodified."""
    owner: object = matrix
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    height = max(BAND_SIZE // matrix[0].nbytes, 1)
    for start in range(0, len(matrix), height):
        if start and type(owner) is mmap.mmap:
            owner.madvise(mmap.MADV_DONTNEED)
        yield matrix[start : start + height]


def copy_columns(matrix: np.ndarray, columns: slice) -> np.ndarray:
    """`matrix` itself if `columns` are all of them."""
    if (columns.start, columns.stop) == (0, matrix.shape[1]):
        return matrix
    copy, start = np.empty_like(matrix[:, columns]), 0
    for band in iter_bands(matrix):
        copy[start : start + len(band)] = band[:, columns]
        start += len(band)
    return copy
