"""The differences between two sets of values, measured in chunks on the model's device."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from hotslice.chunks import iter_chunks
from hotslice.formats.decoding import decode_to_tensor, iter_row_chunks
from hotslice.formats.definition import TORCH_DTYPES
from hotslice.formats.elements import Element
from hotslice.formats.packed import PackedMatrix
from hotslice.live.memory import GPU_CHUNK_SIZE

# A chunk of this many values and its temporaries fit in the second-level cache.
CPU_CHUNK_SIZE = 1 << 17


@dataclass
class Distance:
    """NaN equals NaN, and is infinitely far from any other value."""

    max_error: float = 0.0
    error_sum: float = 0.0
    value_count: int = 0
    exceeding_count: int = 0

    @property
    def mean_error(self) -> float:
        return self.error_sum / max(self.value_count, 1)

    def add_values(
        self, before: torch.Tensor, after: torch.Tensor, tolerances: torch.Tensor | None = None
    ) -> None:
        """Add one chunk. `tolerances` is overwritten."""
        errors = _compute_errors(before, after)
        error_sum = float(errors.sum())
        if not math.isfinite(error_sum):
            before, after = _widen_dtype(before), _widen_dtype(after)
            is_equal = (before == after) | (before.isnan() & after.isnan())
            errors.nan_to_num_(math.inf, math.inf).masked_fill_(is_equal, 0)
            error_sum = float(errors.double().sum())
        # Floats are counted faster than booleans. A scale that is not finite allows no error.
        exceeds = errors.sign() if tolerances is None else tolerances.nan_to_num_(0, 0).lt_(errors)
        self.exceeding_count += int(exceeds.sum())
        self.max_error = max(self.max_error, float(errors.max()))
        self.error_sum += error_sum
        self.value_count += errors.numel()


def measure_tensor_distance(before: torch.Tensor, after: torch.Tensor) -> Distance:
    distance, size = Distance(), _get_chunk_size(after.device)
    for old, new in zip(iter_chunks(before, size), iter_chunks(after, size), strict=True):
        distance.add_values(old.to(new.device), new)
    return distance


def measure_matrix_distance(
    before: PackedMatrix, after: PackedMatrix, allow_quant_error: bool, device: torch.device
) -> Distance:
    def decode_rows(matrix: PackedMatrix, rows: slice, other: PackedMatrix) -> torch.Tensor:
        """Beside a dense matrix, a quantized one is rounded as a dequantizing loader rounds it."""
        is_rounded = other.is_dense and not matrix.is_dense
        dtype = TORCH_DTYPES[other.element.name] if is_rounded else torch.float32
        return decode_to_tensor(matrix.slice_rows(rows), dtype, device).float()

    distance = Distance()
    steps = [
        _build_step_matrix(m) for m in (before, after) if allow_quant_error and m.element.bits <= 8
    ]
    for rows in iter_row_chunks(before, _get_chunk_size(device)):
        old, new = decode_rows(before, rows, after), decode_rows(after, rows, before)
        tolerances = [decode_rows(step, rows, step).abs_() for step in steps]
        distance.add_values(old, new, sum(tolerances[1:], tolerances[0]) if steps else None)
    return distance


def _get_chunk_size(device: torch.device) -> int:
    return CPU_CHUNK_SIZE if device.type == "cpu" else GPU_CHUNK_SIZE


def _compute_errors(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    if before.dtype == after.dtype and _is_integer(before):
        # Integer subtraction is exact modulo 2**64, where float64 would lose the last digits.
        bias = torch.iinfo(torch.int64).min if before.dtype == torch.uint64 else 0
        before, after = (t.view(torch.int64) ^ bias if bias else t.long() for t in (before, after))
        errors = (torch.maximum(before, after) - torch.minimum(before, after)).double()
        return torch.where(errors < 0, errors + 2.0**64, errors)
    errors = _widen_dtype(before) - _widen_dtype(after)
    return errors.abs() if errors.is_complex() else errors.abs_()


def _is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _widen_dtype(tensor: torch.Tensor) -> torch.Tensor:
    if _is_integer(tensor):
        return tensor.double()
    return tensor.float() if tensor.itemsize < 4 else tensor


def _build_step_matrix(matrix: PackedMatrix) -> PackedMatrix:
    """Return the matrix of each value's quantization step, up to its sign."""
    return replace(matrix, element=_build_gap_element(matrix.element), zeros=None)


@cache
def _build_gap_element(element: Element) -> Element:
    """Map each code to its distance from the next larger magnitude, or the last such distance."""
    magnitudes = np.abs(element.values)
    levels = np.unique(magnitudes[np.isfinite(magnitudes)])
    indices = np.searchsorted(levels, magnitudes).clip(max=len(levels) - 2)
    # Quantizers compute in BF16, which has no more digits than INT8 and so adds a second step.
    step_count = 2 if element.name in ("INT8", "UINT8") else 1
    return replace(element, values=step_count * np.diff(levels)[indices])
