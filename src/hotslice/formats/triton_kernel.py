"""The GPU kernel: decoding, row statistics and BF16 rounding of any format in one launch.

One program handles one row, in tiles of [TILE_SIZE, VECTOR_SIZE] values. The values of a vector
are consecutive, belong to one thread and share one scale. Triton resolves a field that is None at
compile time, so each format gets its own specialization.
"""

# The arguments of a Triton function are compiler values, which have no Python type.
# mypy: allow-untyped-defs

import math
import threading
from typing import NamedTuple

import torch
import triton
import triton.language as tl

WARP_COUNT = 4
STATISTIC_COUNT = 8
# Triton's interpreter is not thread-safe, and concurrent first launches would each compile.
LAUNCH_LOCK = threading.Lock()


class DeviceMatrix(NamedTuple):
    """Rows of a `PackedMatrix` in device memory. `scales` and `zeros` have a row for each."""

    bits: tl.constexpr
    row_stride: int  # of `codes`, in bytes
    cell_count: int  # in a row of `scales`
    block_columns: int
    codes: torch.Tensor
    table: torch.Tensor | None = None
    scales: torch.Tensor | None = None
    scale_table: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    column_groups: torch.Tensor | None = None
    column_scales: torch.Tensor | None = None
    row_indices: torch.Tensor | None = None  # of a reference: per source row, its row here or -1


@triton.jit
def _load_floats(array, table, index, mask):
    values = tl.load(array + index, mask, 0)
    if table is not None:
        values = tl.load(table + values.to(tl.int32), mask, 0)
    return values


@triton.jit
def _decode_tile(matrix, row, first_column, mask, VECTOR_SIZE: tl.constexpr):
    """Return float32 values, which are 0 where `mask` is false."""
    lane = tl.arange(0, VECTOR_SIZE)[None, :]
    column, codes = first_column[:, None] + lane, matrix.codes + row * matrix.row_stride
    if matrix.bits == 4 and VECTOR_SIZE == 8:
        words = tl.load(codes.to(tl.pointer_type(tl.int32)) + (first_column >> 3), mask, 0)
        code = (words[:, None] >> (4 * lane)) & 15
    elif matrix.bits == 4:
        code = (tl.load(codes + (column >> 1), mask[:, None], 0) >> (4 * (column & 1))) & 15
    elif matrix.bits == 8:
        code = tl.load(codes + column, mask[:, None], 0).to(tl.int32)
    elif matrix.bits == 16:
        code = tl.load(codes.to(tl.pointer_type(tl.uint16)) + column, mask[:, None], 0).to(tl.int32)
    else:
        code = tl.load(codes.to(tl.pointer_type(tl.int32)) + column, mask[:, None], 0)

    if matrix.table is not None:
        values = tl.load(matrix.table + code)
    else:
        values = (code << (32 - matrix.bits)).to(tl.float32, bitcast=True)
    if matrix.scales is not None:
        if matrix.column_groups is not None:
            cell = tl.load(matrix.column_groups + first_column, mask, 0)
        else:
            cell = first_column // matrix.block_columns
        cell = row * matrix.cell_count + cell
        if matrix.zeros is not None:
            values -= tl.load(matrix.zeros + cell, mask, 0)[:, None]
        values *= _load_floats(matrix.scales, matrix.scale_table, cell, mask)[:, None]
    if matrix.column_scales is not None:
        values *= tl.load(matrix.column_scales + column, mask[:, None], 0)
    if matrix.scales is None and matrix.table is not None:
        values = tl.where(mask[:, None], values, 0)
    return values


@triton.jit
def _compute_mean_square(array, table, count, TILE_SIZE: tl.constexpr):
    total = tl.zeros([TILE_SIZE], tl.float32)
    for start in range(0, count, TILE_SIZE):
        index = start + tl.arange(0, TILE_SIZE)
        values = _load_floats(array, table, index, index < count)
        total += values * values
    return tl.sum(total) / count


@triton.jit
def _sum_squared_scales(matrix, row, column_count, TILE_SIZE: tl.constexpr):
    """As in the CPU kernel: the mean over the row's cells, times `column_count`."""
    total = column_count * 1.0
    if matrix.scales is not None:
        scales = matrix.scales + row * matrix.cell_count
        total *= _compute_mean_square(scales, matrix.scale_table, matrix.cell_count, TILE_SIZE)
    if matrix.column_scales is not None:
        total *= _compute_mean_square(matrix.column_scales, None, column_count, TILE_SIZE)
    return total


@triton.jit
def _round_to_bfloat16(values):
    """Round to nearest even, with -0 as 0 and one NaN. Integer steps are the same on any device."""
    bits = values.to(tl.uint32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where(values != values, 0x7FC0, tl.where(rounded == 0x8000, 0, rounded)).to(tl.int16)


@triton.jit
def process_rows(
    source,
    reference,
    statistics,
    output,
    column_count,
    TILE_SIZE: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    source_squares = tl.zeros([TILE_SIZE], tl.float32)
    if reference.row_indices is not None:
        reference_row = tl.load(reference.row_indices + row).to(tl.int64)
        is_compared = reference_row >= 0
        reference_row = tl.maximum(reference_row, 0)
        compared_count = tl.where(is_compared, column_count, 0)
        reference_squares, products = source_squares, source_squares
        squared_errors, absolute_errors = source_squares, source_squares
        largest_errors = tl.zeros([TILE_SIZE], tl.int32)

    for start in range(0, column_count, TILE_SIZE * VECTOR_SIZE):
        first_column = start + tl.arange(0, TILE_SIZE) * VECTOR_SIZE
        mask = first_column < column_count
        values = _decode_tile(source, row, first_column, mask, VECTOR_SIZE)
        source_squares += tl.sum(values * values, 1)
        if reference.row_indices is not None:
            expected = _decode_tile(
                reference, reference_row, first_column, first_column < compared_count, VECTOR_SIZE
            )
            errors = tl.abs(values - expected)
            reference_squares += tl.sum(expected * expected, 1)
            products += tl.sum(values * expected, 1)
            squared_errors += tl.sum(errors * errors, 1)
            absolute_errors += tl.sum(errors, 1)
            # Non-negative floats order as their bits do, and an integer maximum keeps a NaN.
            error_bits = errors.to(tl.int32, bitcast=True)
            largest_errors = tl.maximum(largest_errors, tl.max(error_bits, 1))
        if output is not None:
            if output.dtype.element_ty == tl.int16:
                values = _round_to_bfloat16(values)
            column = first_column[:, None] + tl.arange(0, VECTOR_SIZE)[None, :]
            tl.store(output + row * column_count + column, values, mask[:, None])

    if statistics is not None:
        # The order is that of the CPU kernel's columns.
        sums = statistics + row * 8
        tl.store(sums, tl.sum(source_squares))
        tl.store(sums + 1, _sum_squared_scales(source, row, column_count, TILE_SIZE))
        for index in tl.static_range(2, 8):
            tl.store(sums + index, 0.0)
        if reference.row_indices is not None:  # noqa: SIM102 (resolved at compile time)
            if is_compared:
                scales = _sum_squared_scales(reference, reference_row, column_count, TILE_SIZE)
                tl.store(sums + 2, tl.sum(reference_squares))
                tl.store(sums + 3, scales)
                tl.store(sums + 4, tl.sum(products))
                tl.store(sums + 5, tl.sum(squared_errors))
                tl.store(sums + 6, tl.sum(absolute_errors))
                tl.store(sums + 7, tl.max(largest_errors).to(tl.float32, bitcast=True))


def launch_kernel(
    source: DeviceMatrix,
    shape: tuple[int, int],
    *,
    reference: DeviceMatrix | None = None,
    statistics: torch.Tensor | None = None,
    output: torch.Tensor | None = None,
) -> None:
    """Fill `statistics`, float32 [rows, 8], and `output`, float32 or the int16 bits of BF16."""
    row_count, column_count = shape
    # `source` has no `row_indices`, so as a reference it is never read.
    reference = reference or source
    is_vectorized = column_count % 8 == 0 and _can_vectorize(source) and _can_vectorize(reference)
    with LAUNCH_LOCK, torch.cuda.device_of(source.codes):
        process_rows[(row_count,)](
            source,
            reference,
            statistics,
            output,
            column_count,
            TILE_SIZE=32 * WARP_COUNT,
            VECTOR_SIZE=8 if is_vectorized else 1,
            num_warps=WARP_COUNT,
            # A fused multiply-subtract would find an error between equal matrices.
            enable_fp_fusion=False,
        )


def _can_vectorize(matrix: DeviceMatrix) -> bool:
    is_aligned = math.gcd(matrix.codes.data_ptr(), matrix.row_stride) % 4 == 0
    shares_scale = matrix.scales is None or matrix.block_columns % 8 == 0
    return is_aligned and shares_scale and matrix.column_groups is None
