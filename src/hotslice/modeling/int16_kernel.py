"""The CPU kernels of `Int16Matrix`: rounding rows to int16, and multiplying them."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from hotslice.formats.intrinsics import intrinsic
from hotslice.formats.kernel_compiler import compile_exact, compile_reduction

_LANES = 8
_INTEGERS = ir.VectorType(ir.IntType(32), _LANES)
# A block of the output takes twelve of AVX2's sixteen registers.
BLOCK_ROWS, BLOCK_COLUMNS = 6, 2 * _LANES
_BLOCKS_IN_CACHE = 16
# With this Euclidean norm, no value of a row overflows int16, and by the Cauchy-Schwarz inequality
# no dot product of two rows overflows int32.
CODE_NORM = 32767


@compile_reduction
def quantize_rows(
    values: np.ndarray,
    column_factors: np.ndarray,
    codes: np.ndarray,
    scales: np.ndarray,
    mean_codes: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Approximate `values * column_factors` by `codes * scales[:, None]`, in rows `start:stop`.

    `mean_codes` gets the mean magnitude of each row's codes.
    A row with NaN or infinity gets a scale that is not finite.
    """
    for row in range(start, stop):
        squares = magnitudes = np.float32(0)
        for column in range(len(column_factors)):
            value = values[row, column] * column_factors[column]
            squares += value * value
            magnitudes += abs(value)
        scales[row] = np.sqrt(squares) / np.float32(CODE_NORM)
        factor = np.float32(1) / scales[row] if squares > 0 else np.float32(0)
        mean_codes[row] = magnitudes * factor / len(column_factors)
        for column in range(len(column_factors)):
            value = values[row, column] * column_factors[column]
            codes[row, column] = np.int32(np.rint(value * factor))


@compile_exact
def multiply_panels(
    blocks: np.ndarray,  # [block, BLOCK_ROWS, pair]
    row_scales: np.ndarray,  # [block, BLOCK_ROWS]
    panels: np.ndarray,  # [panel, pair, BLOCK_COLUMNS]
    column_scales: np.ndarray,  # [panel, BLOCK_COLUMNS]
    output: np.ndarray,  # [block, BLOCK_ROWS, panel, BLOCK_COLUMNS]
    start: int,
    stop: int,
) -> None:
    """Fill `output` for the panels `start:stop`. Each int32 of an operand is a pair of codes."""
    for first in range(0, len(blocks), _BLOCKS_IN_CACHE):
        for panel in range(start, stop):
            for block in range(first, min(first + _BLOCKS_IN_CACHE, len(blocks))):
                _multiply_block(
                    blocks[block],
                    row_scales[block],
                    panels[panel],
                    column_scales[panel],
                    output[block, :, panel],
                )


@intrinsic
def _multiply_block(
    _: Any, block: Any, row_scales: Any, panel: Any, column_scales: Any, output: Any
) -> Any:
    """Compute one [BLOCK_ROWS, BLOCK_COLUMNS] `output`, with all of its sums in registers."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        block, row_scales, panel, column_scales, output = (
            _Array(context, builder, *pair) for pair in zip(signature.args, arguments, strict=True)
        )
        zeros, columns = _INTEGERS(None), range(0, BLOCK_COLUMNS, _LANES)
        sums = {
            (row, column): cgutils.alloca_once_value(builder, zeros)
            for row in range(BLOCK_ROWS)
            for column in columns
        }
        with cgutils.for_range(builder, panel.shape[0]) as loop:
            for (row, column), total in sums.items():
                left = block.broadcast_item(row, loop.index)
                products = _multiply_pairs(builder, left, panel.load_vector(loop.index, column))
                builder.store(builder.add(builder.load(total), products), total)
        for (row, column), total in sums.items():
            scales = builder.fmul(row_scales.broadcast_item(row), column_scales.load_vector(column))
            values = builder.fmul(builder.sitofp(builder.load(total), scales.type), scales)
            builder.store(values, output.get_vector_pointer(row, column), align=4)

    return types.void(block, row_scales, panel, column_scales, output), generate_ir


def _multiply_pairs(builder: Any, left: Any, right: Any) -> Any:
    """The dot product of the two int16 in each lane, as portable IR that becomes `vpmaddwd`."""
    narrow, wide = (ir.VectorType(ir.IntType(bits), 2 * _LANES) for bits in (16, 32))
    products = builder.mul(*(builder.sext(builder.bitcast(v, narrow), wide) for v in (left, right)))
    masks = (_INTEGERS(list(range(parity, 2 * _LANES, 2))) for parity in (0, 1))
    return builder.add(*(builder.shuffle_vector(products, products, mask) for mask in masks))


class _Array:
    """Emits vector accesses to an array whose last axis is contiguous."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        self._context, self._builder, self._type = context, builder, array_type
        self._array = context.make_array(array_type)(context, builder, value)
        self.shape = cgutils.unpack_tuple(builder, self._array.shape)

    def get_vector_pointer(self, *indices: Any) -> Any:
        pointer = self._get_item_pointer(indices)
        return self._builder.bitcast(
            pointer, ir.VectorType(pointer.type.pointee, _LANES).as_pointer()
        )

    def load_vector(self, *indices: Any) -> Any:
        return self._builder.load(self.get_vector_pointer(*indices), align=4)

    def broadcast_item(self, *indices: Any) -> Any:
        item = self._builder.load(self._get_item_pointer(indices))
        vector = ir.VectorType(item.type, _LANES)(ir.Undefined)
        vector = self._builder.insert_element(vector, item, cgutils.int32_t(0))
        return self._builder.shuffle_vector(vector, vector, _INTEGERS(None))

    def _get_item_pointer(self, indices: tuple[Any, ...]) -> Any:
        values = [cgutils.intp_t(index) if isinstance(index, int) else index for index in indices]
        return cgutils.get_item_pointer(
            self._context, self._builder, self._type, self._array, values
        )
