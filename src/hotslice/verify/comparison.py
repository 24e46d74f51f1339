"""From the kernel's row sums to the statistics of a comparison."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hotslice.formats import kernel
from hotslice.formats.elements import Element

# Fractions of the matrix's typical magnitude. Any format may round a row below the first to zero,
# and rows below the second have too few significant bits for a cosine or a scale.
NEGLIGIBLE_MAGNITUDE = 0.002
LOW_MAGNITUDE = 0.05


@dataclass(frozen=True)
class Comparison:
    rows: np.ndarray
    value_count: int
    effective_count: float  # lower than `value_count` where outliers dominate the sums
    cosine: float
    relative_error: float
    expected_error: float
    scale: float
    excess: float  # the error, as a multiple of the expected rounding error
    row_excess: np.ndarray
    max_abs_error: float
    mean_abs_error: float
    is_low_magnitude: bool


def estimate_typical_energy(sums: np.ndarray, column_count: int) -> float:
    """The mean square value in a row at the 90th percentile, as most rows may be nearly zero."""
    energies = sums[:, kernel.SOURCE_SQUARES]
    energies = np.sort(energies[(energies > 0) & np.isfinite(energies)])
    if not len(energies):
        return 0.0
    positions = np.arange(len(energies))
    return float(np.interp(0.9 * positions[-1], positions, energies)) / column_count


def count_effective_values(windows: Iterable[np.ndarray]) -> float:
    """How many normally distributed values would give a fit with the same variance."""
    squares = np.square(np.concatenate(list(windows)), dtype=np.float64)
    count = _divide(3 * float(squares.sum()) ** 2, float(np.square(squares).sum()))
    return min(count, squares.size) or squares.size


def summarize_sums(
    sums: np.ndarray,
    rows: np.ndarray,
    column_count: int,
    elements: tuple[Element, Element],
    typical_energy: float,
) -> Comparison:
    """`sums` has a line for each of `rows`, and `elements` are the source's and the reference's."""
    source, reference = elements
    expected_errors = (
        (source.relative**2 + reference.relative**2) * sums[:, kernel.REFERENCE_SQUARES]
        + source.absolute**2 * sums[:, kernel.SOURCE_SQUARED_SCALES]
        + reference.absolute**2 * sums[:, kernel.REFERENCE_SQUARED_SCALES]
        + NEGLIGIBLE_MAGNITUDE**2 * typical_energy * column_count
    )
    errors = sums[:, kernel.SQUARED_ERROR]
    total, value_count = sums.sum(axis=0), len(rows) * column_count
    vv, rr, vr = total[
        [kernel.SOURCE_SQUARES, kernel.REFERENCE_SQUARES, kernel.DOT_PRODUCT]
    ].tolist()
    error, expected = float(errors.sum()), float(expected_errors.sum())
    both_zero = vv == rr == 0
    return Comparison(
        rows=rows,
        value_count=value_count,
        effective_count=value_count,
        cosine=1.0 if both_zero else min(_divide(vr, math.sqrt(vv * rr)), 1.0),
        relative_error=math.sqrt(_divide(error, rr)),
        expected_error=math.sqrt(_divide(expected, rr)),
        scale=1.0 if both_zero else _divide(vr, rr),
        excess=math.sqrt(_divide(error, expected)),
        row_excess=np.sqrt(errors / np.maximum(expected_errors, np.finfo(np.float32).tiny)),
        max_abs_error=float(sums[:, kernel.LARGEST_ERROR].max()),
        mean_abs_error=float(total[kernel.ABSOLUTE_ERROR]) / value_count,
        is_low_magnitude=max(vv, rr) < LOW_MAGNITUDE**2 * typical_energy * value_count,
    )


def _divide(numerator: float, denominator: float) -> float:
    if denominator:
        return numerator / denominator
    return math.inf if numerator > 0 else 0.0
