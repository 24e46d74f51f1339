"""Matrix products in 16-bit fixed point, for CPUs on which that is faster than float32.

The relative error of an output row is about 1.3e-5 times the square root of the input's width:
0.04% at 1,024 and 0.1% at 6,144. BF16 has about 0.3%. An input row in which a few outliers would
take the precision of all other values is multiplied in float32.
"""

from functools import partial

import torch

from hotslice.modeling.int16_kernel import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    CODE_NORM,
    multiply_panels,
    quantize_rows,
)
from hotslice.modeling.openmp import run_in_parallel

# A row's root mean square over its mean magnitude. It is 1.25 for normal values, and 5 if one
# outlier has about five times the norm of the rest.
_MAX_PEAKEDNESS = 5


class Int16Matrix:
    """A float32 `weight` of shape [out, in], packed for `multiply_panels`."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight
        # Each column's norm moves to the inputs. Otherwise a large activation with small weights,
        # which is common, would take the precision of all the others.
        self._column_norms = torch.linalg.vector_norm(weight, dim=0)
        inverses = self._column_norms.reciprocal().masked_fill_(self._column_norms == 0, 0)
        codes, self._scales, _ = _quantize_blocks(weight, inverses, BLOCK_COLUMNS)
        self._panels = codes.transpose(1, 2).contiguous()

    def multiply_rows(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return `inputs @ weight.T`, for float32 `inputs` of shape [rows, in]."""
        blocks, scales, mean_codes = _quantize_blocks(inputs, self._column_norms, BLOCK_ROWS)
        output = scales.new_empty(*scales.shape, *self._scales.shape)
        arrays = (t.numpy() for t in (blocks, scales, self._panels, self._scales, output))
        run_in_parallel(partial(multiply_panels, *arrays), len(self._panels))
        output = output.view(scales.numel(), -1)[: len(inputs), : len(self._weight)].contiguous()
        rms_code = CODE_NORM / inputs.shape[1] ** 0.5
        if len(rows := (mean_codes < rms_code / _MAX_PEAKEDNESS).nonzero()[:, 0]):
            output[rows] = inputs[rows] @ self._weight.T
        return output


def _quantize_blocks(
    values: torch.Tensor, column_factors: torch.Tensor, block_rows: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return zero-padded code pairs [block, row, pair] and scales [block, row], and mean codes."""
    row_count, width = values.shape
    if width != len(column_factors):
        raise ValueError(f"`inputs` has {width} columns, and the weight has {len(column_factors)}")
    padded_count = row_count + -row_count % block_rows
    codes = values.new_empty(padded_count, width + width % 2, dtype=torch.int16)
    codes[row_count:] = codes[:, width:] = 0
    scales, mean_codes = values.new_zeros(padded_count), values.new_empty(row_count)
    arrays = (t.numpy() for t in (values.contiguous(), column_factors, codes, scales, mean_codes))
    run_in_parallel(partial(quantize_rows, *arrays), row_count)
    pairs = codes.view(torch.int32).unflatten(0, (-1, block_rows))
    return pairs, scales.view(-1, block_rows), mean_codes
