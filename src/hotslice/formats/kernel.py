"""The CPU kernel: decodes any `PackedMatrix` one row at a time, and computes row statistics.

A row stays in the first-level cache from its decoding to its last use, so memory is read once.
"""

from typing import NamedTuple

import numpy as np

from hotslice.formats.elements import build_pair_table
from hotslice.formats.intrinsics import (
    LANES,
    convert_to_float,
    decode_lanes,
    has_byte_shuffle,
    look_up_lanes,
    prefetch_item,
    round_lanes,
)
from hotslice.formats.kernel_compiler import compile_exact, compile_kernel, compile_reduction
from hotslice.formats.packed import PackedMatrix

# numba's cache depends on this file only: revision 5 of intrinsics.py and kernel_compiler.py.

# The columns of a table of row sums. v is a value, r the reference's, s the scale of either.
(
    SOURCE_SQUARES,
    SOURCE_SQUARED_SCALES,
    REFERENCE_SQUARES,
    REFERENCE_SQUARED_SCALES,
    DOT_PRODUCT,
    SQUARED_ERROR,
    ABSOLUTE_ERROR,
    LARGEST_ERROR,
) = range(8)
STATISTIC_COUNT = 8
BFLOAT16_NAN = 0x7FC0


class Operand(NamedTuple):
    """A `PackedMatrix` with one type for all formats, so that one compiled kernel serves them."""

    codes: np.ndarray
    bits: int
    table: np.ndarray
    pairs: np.ndarray
    first_row: int
    row_step: int
    columns: int
    block_rows: int
    block_columns: int
    scales: np.ndarray
    scale_codes: np.ndarray
    scale_table: np.ndarray
    zeros: np.ndarray
    column_groups: np.ndarray
    column_scales: np.ndarray


def build_operand(matrix: PackedMatrix) -> Operand:
    def require_array(array: np.ndarray | None, dtype: type, dimensions: int) -> np.ndarray:
        if array is None:
            return np.empty((0,) * dimensions, dtype)
        return np.require(array, dtype, ["C", "A", "W"])

    has_scale_codes = matrix.scale_table is not None
    return Operand(
        require_array(matrix.codes, np.uint8, 2),
        matrix.element.bits,
        matrix.element.values,
        build_pair_table(matrix.element),
        matrix.rows.start,
        matrix.rows.step,
        matrix.columns,
        *matrix.block,
        require_array(None if has_scale_codes else matrix.scales, np.float32, 2),
        require_array(matrix.scales if has_scale_codes else None, np.uint8, 2),
        require_array(matrix.scale_table, np.float32, 1),
        require_array(matrix.zeros, np.float32, 2),
        require_array(matrix.column_groups, np.int32, 1),
        require_array(matrix.column_scales, np.float32, 1),
    )


def decode_matrix(matrix: PackedMatrix, *, bfloat16: bool = False) -> np.ndarray:
    """Return the matrix as float32, or as the bits of its rounding to BF16 with -0 as 0."""
    values = np.empty(matrix.shape, np.uint16 if bfloat16 else np.float32)
    source, rows = build_operand(matrix), len(values)
    compute_row_statistics(
        source,
        source,
        0,
        np.zeros(rows, bool),
        np.empty((rows, STATISTIC_COUNT)),
        values.view(np.uint8),
    )
    return values


@compile_reduction
def _sum_squares(values: np.ndarray) -> float:
    total = np.float32(0)
    for i in range(len(values)):
        total += values[i] * values[i]
    return float(total)


@compile_reduction
def _accumulate_statistics(totals: tuple, v: np.float32, r: np.float32) -> tuple:
    vv, rr, vr, squared, absolute, largest = totals
    error = abs(v - r)
    # Positive floats order as their bits do, and a maximum of integers vectorizes.
    largest = max(largest, np.float32(error).view(np.int32))
    return vv + v * v, rr + r * r, vr + v * r, squared + error * error, absolute + error, largest


@compile_reduction
def _compare_rows(values: np.ndarray, reference: np.ndarray, sums: np.ndarray) -> None:
    # Two halves at once, so that no addition waits for the one before.
    half, zero = len(values) // 2, np.float32(0)
    second_values, second_reference = values[half:], reference[half:]
    first_half = second_half = (zero, zero, zero, zero, zero, np.int32(0))
    for i in range(half):
        first_half = _accumulate_statistics(first_half, values[i], convert_to_float(reference[i]))
        second_half = _accumulate_statistics(
            second_half, second_values[i], convert_to_float(second_reference[i])
        )
    if len(values) % 2:
        second_half = _accumulate_statistics(
            second_half, second_values[half], convert_to_float(second_reference[half])
        )
    sums[SOURCE_SQUARES], sums[REFERENCE_SQUARES], sums[DOT_PRODUCT] = (
        first_half[0] + second_half[0],
        first_half[1] + second_half[1],
        first_half[2] + second_half[2],
    )
    sums[SQUARED_ERROR], sums[ABSOLUTE_ERROR] = (
        first_half[3] + second_half[3],
        first_half[4] + second_half[4],
    )
    sums[LARGEST_ERROR] = np.int32(max(first_half[5], second_half[5])).view(np.float32)


@compile_exact
def _convert_to_float32(items: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(items)):
        values[i] = convert_to_float(items[i])


@compile_exact
def _look_up_codes(codes: np.ndarray, table: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(codes)):
        values[i] = table[codes[i]]


@compile_exact
def _round_to_bfloat16(padded: np.ndarray, rounded: np.ndarray, last_lanes: np.ndarray) -> None:
    """`padded` has LANES extra values at its end; `rounded` has none."""
    vector_count = len(rounded) // LANES
    for vector in range(vector_count):
        round_lanes(padded, rounded, vector * LANES)
    round_lanes(padded[vector_count * LANES :], last_lanes, 0)
    for i in range(vector_count * LANES, len(rounded)):
        rounded[i] = last_lanes[i % LANES]


@compile_exact
def _decode_cells(
    codes: np.ndarray,
    table: np.ndarray,
    zeros: np.ndarray,
    scales: np.ndarray,
    width: int,
    values: np.ndarray,
    prefetched: np.ndarray,
) -> None:
    """The vectorized path, for a row and cells whose widths are multiples of LANES."""
    if width == LANES and not len(zeros):
        for cell in range(len(scales)):
            decode_lanes(codes, table, values, cell * LANES, np.float32(0), scales[cell])
            prefetch_item(prefetched, cell * LANES * 2)
        return
    for cell in range(len(scales)):
        zero, scale = zeros[cell] if len(zeros) else np.float32(0), scales[cell]
        start, stop = cell * width, min((cell + 1) * width, len(values))
        while start < stop:
            decode_lanes(codes, table, values, start, zero, scale)
            prefetch_item(prefetched, start * 2)
            start += LANES


@compile_exact
def _decode_row(
    matrix: Operand, index: int, values: np.ndarray, scratch: np.ndarray, prefetched: np.ndarray
) -> float:
    """Fill `values` with a row, and return the sum of its weights' squared scales.

    The BF16 row `prefetched` is prefetched meanwhile.
    """
    row = matrix.first_row + index * matrix.row_step
    codes, squared_scale = matrix.codes[row], 1.0
    if matrix.bits == 32:
        _convert_to_float32(codes.view(np.float32), values)
    elif matrix.bits == 16 and len(matrix.table):
        _look_up_codes(codes.view(np.uint16), matrix.table, values)
    elif matrix.bits == 16:
        _convert_to_float32(codes.view(np.uint16), values)
    else:
        cell_row, width = row // matrix.block_rows, matrix.block_columns
        if len(matrix.scale_codes):
            scales = scratch[: matrix.scale_codes.shape[1]]
            _look_up_codes(matrix.scale_codes[cell_row], matrix.scale_table, scales)
        else:
            scales = matrix.scales[cell_row]
        zeros = matrix.zeros[cell_row] if len(matrix.zeros) else scales[:0]
        squared_scale = _sum_squares(scales) / len(scales)
        if len(matrix.column_groups) or width % LANES or len(values) % LANES:
            for i in range(len(values)):
                code = codes[i] if matrix.bits == 8 else codes[i >> 1] >> (i & 1) * 4 & 15
                cell = matrix.column_groups[i] if len(matrix.column_groups) else i // width
                zero = zeros[cell] if len(zeros) else np.float32(0)
                values[i] = (matrix.table[code] - zero) * scales[cell]
        elif matrix.bits == 4:
            _decode_cells(codes, matrix.pairs, zeros, scales, width, values, prefetched)
        else:
            _decode_cells(codes, matrix.table, zeros, scales, width, values, prefetched)

    if len(matrix.column_scales):
        for i in range(len(values)):
            values[i] *= matrix.column_scales[i]
        squared_scale *= _sum_squares(matrix.column_scales) / len(values)
    return squared_scale * len(values)


@compile_kernel
def _build_lookup_tables(matrix: Operand) -> np.ndarray:
    """For each scale code, three rows with an item for each four-bit code; none for other formats.

    Two rows hold the bytes of the value in BF16. The third holds (2 * the unscaled value)^2.
    """
    terms = (2 * matrix.table[:LANES]) ** 2
    is_supported = (
        has_byte_shuffle()
        and matrix.bits == 4
        and not len(matrix.zeros) + len(matrix.column_groups) + len(matrix.column_scales)
        and matrix.block_columns % LANES == matrix.columns % matrix.block_columns == 0
        and (terms == terms.astype(np.uint8)).all()
    )
    tables = np.empty((len(matrix.scale_table) if is_supported else 0, 3, LANES), np.uint8)
    values, rounded = np.empty(LANES, np.float32), np.empty(LANES, np.uint16)
    for index in range(len(tables)):
        for code in range(LANES):
            values[code] = matrix.table[code] * matrix.scale_table[index]
        round_lanes(values, rounded, 0)
        for code in range(LANES):
            tables[index, 0, code], tables[index, 1, code] = rounded[code] & 255, rounded[code] >> 8
            tables[index, 2, code] = terms[code]
    return tables


@compile_reduction
def _look_up_row(
    matrix: Operand,
    index: int,
    tables: np.ndarray,
    rounded: np.ndarray,
    scratch: np.ndarray,
    sums: np.ndarray,
) -> bool:
    """Write a row in BF16, with no float32 step. Returns False if it is not finite."""
    row, width = matrix.first_row + index * matrix.row_step, matrix.block_columns
    codes, scale_codes = matrix.codes[row], matrix.scale_codes[row // matrix.block_rows]
    count = matrix.columns // width
    scales, terms = scratch[:count], scratch[count : 2 * count].view(np.int32)
    _look_up_codes(scale_codes[:count], matrix.scale_table, scales)
    if width == LANES:
        for cell in range(count):
            terms[cell] = look_up_lanes(codes, tables, scale_codes[cell], rounded, cell * LANES)
    else:
        for cell in range(count):
            terms[cell] = 0
            for start in range(cell * width, (cell + 1) * width, LANES):
                terms[cell] += look_up_lanes(codes, tables, scale_codes[cell], rounded, start)
    total = np.float32(0)
    for cell in range(count):
        total += np.float32(terms[cell]) * scales[cell] * scales[cell]
    sums[SOURCE_SQUARES], sums[SOURCE_SQUARED_SCALES] = total / 4, _sum_squares(scales) * width
    return bool(np.isfinite(total))


@compile_kernel
def compute_row_statistics(
    source: Operand,
    reference: Operand,
    first_row: int,
    compared: np.ndarray,
    sums: np.ndarray,
    output: np.ndarray,
) -> None:
    """Fill `sums` for the rows from `first_row` on, using `reference` where `compared` is true.

    `output` is bytes: two per column for BF16, four for float32, or none.
    """
    columns = source.columns
    lanes, last_lanes = np.zeros(columns + LANES, np.float32), np.empty(LANES, np.uint16)
    values, expected = lanes[:columns], np.empty(columns, np.float32)
    scratch = np.empty(columns + 8, np.float32)
    is_bfloat16 = reference.bits == 16 and not len(reference.table) + len(reference.column_scales)
    tables = _build_lookup_tables(source)
    is_looked_up = len(tables) > 0 and output.shape[1] != 4 * columns
    for i in range(len(sums)):
        if is_looked_up and not compared[i]:
            rounded = output[i].view(np.uint16) if output.shape[1] else expected.view(np.uint16)
            if _look_up_row(source, i + first_row, tables, rounded, scratch, sums[i]):
                continue
        row = reference.first_row + (first_row + i) * reference.row_step
        stored = reference.codes[row] if compared[i] and is_bfloat16 else values.view(np.uint8)
        sums[i, SOURCE_SQUARED_SCALES] = _decode_row(source, first_row + i, values, scratch, stored)
        if not compared[i]:
            sums[i, SOURCE_SQUARES] = _sum_squares(values)
        elif is_bfloat16:
            sums[i, REFERENCE_SQUARED_SCALES] = columns
            _compare_rows(values, stored.view(np.uint16), sums[i])
        else:
            sums[i, REFERENCE_SQUARED_SCALES] = _decode_row(
                reference, first_row + i, expected, scratch, stored
            )
            _compare_rows(values, expected, sums[i])
        if output.shape[1] == 2 * columns:
            rounded = output[i].view(np.uint16)
            _round_to_bfloat16(lanes, rounded, last_lanes)
            if np.isnan(sums[i, SOURCE_SQUARES]):
                rounded[np.isnan(values)] = BFLOAT16_NAN
        elif output.shape[1] == 4 * columns:
            _convert_to_float32(values, output[i].view(np.float32))
