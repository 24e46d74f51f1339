"""Converting a weight's stored tensors to a `PackedMatrix`."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hotslice.formats.dtypes import DTYPE_BITS
from hotslice.formats.elements import ELEMENTS
from hotslice.formats.identification import compute_grid_shape, identify_format
from hotslice.formats.packed import PackedMatrix, RawTensor, get_scale_table, transpose_matrix
from hotslice.formats.pages import copy_columns, embed_rows
from hotslice.formats.schemes import (
    COLUMN_SCALES,
    Format,
    MalformedWeightError,
    QuantizationSpec,
    Role,
    Scheme,
    UnknownFormatError,
)

# The output that each nibble of an AWQ word belongs to is 0, 2, 4, 6, 1, 3, 5, 7.
_AWQ_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
_NIBBLES_PER_WORD = 8


def parse_weight(
    tensors: Mapping[str, RawTensor],
    declared: QuantizationSpec,
    *,
    transposed: bool = False,
    window: range | None = None,
) -> PackedMatrix:
    """A weight as [out, in], given its tensors by role. Row-major codes are not copied.

    `transposed` tensors are stored [in, out]. With `window`, only those rows of the result are
    valid, and the others take no memory.
    """
    if declared.bits is None and _is_packed_int8(tensors):
        declared = replace(declared, bits=8)
    if transposed:
        tensors = _transpose_tensors(tensors, declared, window)
    weight_format = identify_format(tensors, declared)
    scheme, (rows, columns) = weight_format.scheme, weight_format.shape
    window = window or range(rows)
    codes = tensors[scheme.codes.name]
    element = ELEMENTS[scheme.element or codes.dtype.replace("F64", "F32")]
    column_scales = _get_optional(tensors, COLUMN_SCALES)
    true_shape = _get_optional(tensors, scheme.true_shape)
    matrix = PackedMatrix(
        weight_format.name,
        element,
        _to_row_major(codes, weight_format, _find_cells(window, 1, rows)),
        range(rows),
        _count_unpadded_columns(true_shape, rows, columns, element.bits),
        weight_format.block,
        column_scales=column_scales.to_float32() if column_scales else None,
    )
    return (
        _add_scales(matrix, tensors, weight_format, declared, window) if scheme.scales else matrix
    )


def _add_scales(
    matrix: PackedMatrix,
    tensors: Mapping[str, RawTensor],
    weight_format: Format,
    declared: QuantizationSpec,
    window: range,
) -> PackedMatrix:
    scheme = weight_format.scheme
    assert scheme.scales
    cell_count, group_count = compute_grid_shape(weight_format.shape, matrix.block)
    cells = _find_cells(window, matrix.block[0], cell_count)
    grid = len(cells), group_count

    def cut_grid(tensor: RawTensor, cells_per_item: int = 1) -> RawTensor:
        if scheme.packing != "rows":
            return _cut_columns(tensor, cells, cell_count, group_count)
        data = tensor.data.reshape(-(-cell_count // cells_per_item), -1)
        data = data[cells.start // cells_per_item : -(-cells.stop // cells_per_item)]
        return tensor._replace(data=data.ravel())

    stored = cut_grid(tensors[scheme.scales.name])
    table = get_scale_table(stored.dtype) if DTYPE_BITS[stored.dtype] == 8 else None
    scales = stored.to_float32() if table is None else stored.data
    is_row_major = scheme.packing == "rows"
    scales = scales.reshape(grid) if is_row_major else transpose_matrix(scales.reshape(grid[::-1]))

    # Scales are combined before they multiply a code; any other order rounds differently.
    global_scale = None
    if global_scales := _get_optional(tensors, scheme.multiplier or scheme.divisor):
        assert table is not None
        factors, operation = (
            global_scales.to_float32(),
            np.multiply if scheme.multiplier else np.divide,
        )
        global_scale = float(factors.min())
        with np.errstate(all="ignore"):
            if len(factors) == 1:
                table = operation(table, factors[0])
            else:
                row_factors = factors[np.asarray(cells) * len(factors) // cell_count, None]
                scales, table = operation(table[scales], row_factors), None

    zeros = None
    if stored_zeros := _get_optional(tensors, scheme.zeros):
        stored_zeros = cut_grid(stored_zeros, DTYPE_BITS[stored_zeros.dtype] // matrix.element.bits)
        zeros = embed_rows(
            _unpack_zero_points(stored_zeros, scheme, grid, declared), cells, cell_count
        )
    g_idx = _get_optional(tensors, scheme.column_groups)
    return replace(
        matrix,
        scales=embed_rows(scales, cells, cell_count),
        scale_table=table,
        global_scale=global_scale,
        zeros=zeros,
        column_groups=_parse_column_groups(g_idx, matrix.block[1], group_count),
    )


def _get_optional(tensors: Mapping[str, RawTensor], role: Role | None) -> RawTensor | None:
    return tensors.get(role.name) if role else None


def _find_cells(window: range, height: int, cell_count: int) -> range:
    """The cells of `height` rows that cover `window`, extended to whole words of packed cells."""
    size = height * _NIBBLES_PER_WORD
    start, stop = window.start // size, -(-window.stop // size)
    return range(start * _NIBBLES_PER_WORD, min(stop * _NIBBLES_PER_WORD, cell_count))


def _cut_columns(tensor: RawTensor, outputs: range, output_count: int, row_count: int) -> RawTensor:
    """The bytes of some `outputs` of a tensor that has all of them in each of its rows."""
    data = tensor.data.reshape(row_count, -1)
    start, stop = (i * data.shape[1] // output_count for i in (outputs.start, outputs.stop))
    return tensor._replace(data=copy_columns(data, slice(start, stop)).ravel())


def _transpose_tensors(
    tensors: Mapping[str, RawTensor], declared: QuantizationSpec, window: range | None
) -> dict[str, RawTensor]:
    row_count = None
    if window:
        headers = {
            r: t._replace(shape=t.shape[::-1]) if len(t.shape) == 2 else t
            for r, t in tensors.items()
        }
        weight_format = identify_format(headers, declared)
        row_count = weight_format.shape[0] if weight_format.scheme.packing == "rows" else None
    return {
        role: tensor.transpose(window if tensor.shape[1:] == (row_count,) else None)
        for role, tensor in tensors.items()
    }


def _unpack_nibbles(words: RawTensor, row_count: int) -> np.ndarray:
    """uint8 [rows, words, 8], lowest bits first."""
    return np.stack([words.data & 15, words.data >> 4], axis=-1).reshape(row_count, -1, 8)


def _to_row_major(codes: RawTensor, weight_format: Format, window: range) -> np.ndarray:
    (row_count, column_count), packing = weight_format.shape, weight_format.scheme.packing
    if packing == "rows":
        rows = codes.data.reshape(row_count, -1)
        if codes.dtype != "F64":
            return rows
        values = codes._replace(data=rows[window.start : window.stop]).to_float32()
        return embed_rows(values.view(np.uint8), window, row_count)
    words = _cut_columns(codes, window, row_count, codes.shape[0])
    if packing == "gptq":
        rows = transpose_matrix(words.data.view(np.uint32).reshape(-1, len(window))).view(np.uint8)
    elif column_count % 2:
        raise UnknownFormatError("unknown format: AWQ with an odd number of inputs")
    else:
        by_input = _unpack_nibbles(words, column_count)
        pairs = by_input[0::2] | by_input[1::2] << 4
        rows = transpose_matrix(pairs[:, :, _AWQ_NIBBLE_OF_OUTPUT].reshape(-1, len(window)))
    return embed_rows(rows, window, row_count)


def _is_packed_int8(tensors: Mapping[str, RawTensor]) -> bool:
    """Headers do not give the width of packed integers, but the value of `weight_shape` does."""
    codes, shape = tensors.get("weight_packed"), tensors.get("weight_shape")
    if not (codes and shape and shape.shape == (2,) and shape.dtype in ("I32", "I64")):
        return False
    rows, columns = map(int, shape.to_integers())
    return columns > 4 and codes.shape == (rows, -(-columns // 4))


def _count_unpadded_columns(shape: RawTensor | None, rows: int, columns: int, bits: int) -> int:
    """The last word of a row may be padded. `columns` includes that padding."""
    if shape is None:
        return columns
    true_rows, true_columns = map(int, shape.to_integers())
    word_count = columns * bits // 32
    widths = [width for width in range(1, 9) if -(-true_columns * width // 32) == word_count]
    if true_rows != rows or not widths:
        raise MalformedWeightError(
            f"weight_shape is {[true_rows, true_columns]}, not {[rows, columns]}"
        )
    if bits not in widths:
        raise UnknownFormatError(f"unknown format: packed integers of {widths[-1]} bits")
    return true_columns


def _unpack_zero_points(
    zeros: RawTensor, scheme: Scheme, grid: tuple[int, int], declared: QuantizationSpec
) -> np.ndarray:
    """Zero points are codes of the weight's element type, packed along the rows."""
    rows, groups = grid
    if zeros.dtype == "I8":
        codes = zeros.data.reshape(grid)
    elif scheme.packing == "rows":
        items = _unpack_nibbles(zeros, 1) if scheme.integer_bits == 4 else zeros.data
        by_word = items.reshape(-1, groups, 8 if scheme.integer_bits == 4 else 4)
        codes = by_word.transpose(0, 2, 1).reshape(-1, groups)[:rows]
    elif scheme.packing == "awq":
        codes = _unpack_nibbles(zeros, groups)[:, :, _AWQ_NIBBLE_OF_OUTPUT].reshape(groups, -1).T
    else:
        codes = (_unpack_nibbles(zeros, groups).reshape(groups, -1).T + declared.zero_offset) & 15
    return ELEMENTS[str(scheme.element)].values[np.ascontiguousarray(codes)]


def _parse_column_groups(
    g_idx: RawTensor | None, group_size: int, group_count: int
) -> np.ndarray | None:
    """None if each group is a run of consecutive columns."""
    if g_idx is None:
        return None
    groups = g_idx.to_integers()
    if groups.min() < 0 or groups.max() >= group_count:
        raise MalformedWeightError(f"g_idx names a group outside 0-{group_count - 1}")
    is_sequential = np.array_equal(groups, np.arange(len(groups)) // group_size)
    return None if is_sequential else groups.astype(np.int32)
