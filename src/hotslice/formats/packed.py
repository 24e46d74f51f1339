"""PackedMatrix, the row-major representation that every format is converted to."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from hotslice.formats.dtypes import DTYPE_BITS
from hotslice.formats.elements import ELEMENTS, Element
from hotslice.formats.pages import copy_columns, embed_rows
from hotslice.formats.schemes import Shape, UnknownFormatError

_TILE_HEIGHT = 64
_CACHE_LINE_SIZE = 64


class RawTensor(NamedTuple):
    """A tensor's bytes as a file stores them."""

    dtype: str
    shape: Shape
    data: np.ndarray  # flat uint8

    def to_float32(self) -> np.ndarray:
        """A flat copy of the values. The dtype must be a float type, or U8 for E8M0."""
        if self.dtype == "BF16":
            return (self.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if self.dtype in ("F16", "F32", "F64"):
            with np.errstate(over="ignore", invalid="ignore"):
                return self.data.view(f"<f{DTYPE_BITS[self.dtype] // 8}").astype(np.float32)
        return get_scale_table(self.dtype)[self.data]

    def to_integers(self) -> np.ndarray:
        return self.data.view(f"<i{DTYPE_BITS[self.dtype] // 8}")

    def slice_rows(self, rows: slice) -> "RawTensor":
        data = self.data.reshape(self.shape[0], -1)[rows]
        return RawTensor(self.dtype, (len(data), *self.shape[1:]), data.ravel())

    def transpose(self, window: range | None = None) -> "RawTensor":
        """With `window`, only those rows of the result are filled."""
        if len(self.shape) != 2 or not self.data.size:
            return self
        if DTYPE_BITS.get(self.dtype, 0) < 8:
            raise UnknownFormatError(f"unknown format: transposed {self.dtype}")
        items = self.data.view(f"<u{DTYPE_BITS[self.dtype] // 8}").reshape(self.shape)
        window = window or range(self.shape[1])
        rows = transpose_matrix(copy_columns(items, slice(window.start, window.stop)))
        data = embed_rows(rows, window, self.shape[1]).view(np.uint8).ravel()
        return RawTensor(self.dtype, self.shape[::-1], data)


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """value[r, c] = (element[code] - zero) * scale * column_scales[c]

    Zeros and scales are grids with a cell for each `block` of stored rows and columns.
    """

    format: str
    element: Element
    codes: np.ndarray  # uint8 [stored rows, bytes]; a byte's low nibble comes first
    rows: range  # the stored rows that make up the matrix
    columns: int
    block: tuple[int, int] = (1, 1)
    scales: np.ndarray | None = None  # float32, or uint8 to look up in `scale_table`
    scale_table: np.ndarray | None = None  # with the global scale applied
    global_scale: float | None = None  # the smaller, if fused projections have one each
    zeros: np.ndarray | None = None
    column_groups: np.ndarray | None = None  # each column's cell, if they are not in order
    column_scales: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.columns

    @property
    def is_dense(self) -> bool:
        return self.scales is None and self.column_scales is None

    def slice_rows(self, rows: slice) -> "PackedMatrix":
        """A view of some of the rows."""
        return replace(self, rows=self.rows[rows])

    def get_row_codes(self) -> np.ndarray:
        """A view of the codes of `rows`."""
        return self.codes[self.rows.start : self.rows.stop : self.rows.step]

    def get_scale_matrix(self) -> "PackedMatrix":
        """The matrix of each weight's scale."""
        return replace(self, element=_build_unit_element(self.element), zeros=None)


@cache
def _build_unit_element(element: Element) -> Element:
    return replace(element, values=np.ones_like(element.values))


def wrap_float_matrix(values: np.ndarray) -> PackedMatrix:
    codes = np.ascontiguousarray(values, np.float32).view(np.uint8)
    return PackedMatrix("f32", ELEMENTS["F32"], codes, range(len(values)), values.shape[1])


def get_scale_table(dtype: str) -> np.ndarray:
    return ELEMENTS["F8_E8M0" if dtype == "U8" else dtype].values


def transpose_matrix(matrix: np.ndarray) -> np.ndarray:
    """A transposed copy, made in tiles that fit the CPU cache."""
    row_count, column_count = matrix.shape
    transposed = np.empty((column_count, row_count), matrix.dtype)
    # Rows whose size is a power of two share their cache sets, which padding prevents.
    padded_width = column_count + _CACHE_LINE_SIZE // matrix.itemsize
    padded = np.empty((min(row_count, _TILE_HEIGHT), padded_width), matrix.dtype)
    for start in range(0, row_count, _TILE_HEIGHT):
        tile = padded[: row_count - start, :column_count]
        tile[:] = matrix[start : start + _TILE_HEIGHT]
        transposed[:, start : start + _TILE_HEIGHT] = tile.T
    return transposed
