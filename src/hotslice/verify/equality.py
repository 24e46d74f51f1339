"""Whether unquantized values are equal, or differ only by a rounding to the coarser dtype."""

import ml_dtypes
import numpy as np

# A value of this magnitude is extreme: a sum of such squares may overflow float32. Attention masks
# hold infinities or their dtype's minimum, and no trained weight comes near it.
EXTREME_MAGNITUDE = 2.0**40

_FLOAT_INFO = {
    "BF16": ml_dtypes.finfo(ml_dtypes.bfloat16),
    "F16": ml_dtypes.finfo(np.float16),
    "F32": ml_dtypes.finfo(np.float32),
    "F64": ml_dtypes.finfo(np.float32),  # It is read as float32.
}


def find_differences(values: np.ndarray, expected: np.ndarray, *dtypes: str) -> np.ndarray:
    """A mask of the `values` a whole step of the coarsest of `dtypes` or more from `expected`.

    That admits any rounding mode, and requires equality between tensors of one dtype. NaN values
    of `expected` are skipped.
    """
    differs = (values != expected) & ~np.isnan(expected)
    values, expected = values[differs].astype(np.float64), expected[differs].astype(np.float64)
    smaller = np.minimum(np.abs(values), np.abs(expected))
    binade = np.where(smaller > 0, np.ldexp(0.5, np.frexp(smaller)[1]), 0)
    steps = [
        np.maximum(binade * float(info.eps), float(info.smallest_subnormal))
        for info in map(_FLOAT_INFO.__getitem__, dtypes)
    ]
    differs[differs.copy()] = ~(np.abs(values - expected) < np.max(steps, axis=0))
    return differs


def count_differences(values: np.ndarray, expected: np.ndarray, *dtypes: str) -> int:
    return int(find_differences(values, expected, *dtypes).sum())


def zero_shared_extremes(values: np.ndarray, expected: np.ndarray, *dtypes: str) -> None:
    """Set both arrays to zero where they have the same extreme value."""
    if (is_shared := np.abs(expected) >= EXTREME_MAGNITUDE).any():
        is_shared &= ~find_differences(values, expected, *dtypes)
        values[is_shared] = expected[is_shared] = 0


def is_shifted_by_one(values: np.ndarray, expected: np.ndarray) -> bool:
    """Gemma-style norms store `weight - 1`, and converters add or drop that offset by mistake."""
    tolerance = 2**-7 * np.maximum(np.abs(values), np.abs(expected)).clip(min=1)
    return any((np.abs(values - expected - shift) <= tolerance).all() for shift in (1, -1))
