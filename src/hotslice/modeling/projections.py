"""A linear map with loaded weights, computed in the fastest way that the hardware has."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch.nn import functional

if TYPE_CHECKING:
    from hotslice.modeling.int16_matrix import Int16Matrix

# With fewer rows, packing the weight costs more than the int16 product saves.
MIN_INT16_ROWS = 256


@dataclass(frozen=True)
class Projection:
    weight: torch.Tensor  # [out, in]
    bias: torch.Tensor | None
    allows_int16: bool  # only for float32 on a CPU

    def apply(self, inputs: torch.Tensor) -> torch.Tensor:
        if not self.allows_int16 or inputs.shape[:-1].numel() < MIN_INT16_ROWS:
            return functional.linear(inputs, self.weight, self.bias)
        outputs = self._int16_matrix.multiply_rows(inputs.flatten(0, -2))
        if self.bias is not None:
            outputs += self.bias
        return outputs.unflatten(0, inputs.shape[:-1])

    @cached_property
    def _int16_matrix(self) -> "Int16Matrix":
        from hotslice.modeling.int16_matrix import Int16Matrix

        return Int16Matrix(self.weight)
