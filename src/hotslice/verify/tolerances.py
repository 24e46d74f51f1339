"""Whether a comparison is within the tolerances of its formats, and if not, the likely cause.

docs/verification.md gives the margin of each threshold on real weights.
"""

import math
from typing import NamedTuple

import numpy as np

from hotslice.verify.comparison import Comparison
from hotslice.verify.reasons import Reason, ReasonCode, format_rows

WARN_EXCESS = 1.2
MAX_EXCESS = 2.5
MAX_ROW_EXCESS = 5.0
# GPTQ moves weights away from the original on purpose, to keep the layer's output near it.
GPTQ_FACTOR = 1.5
MAX_SCALE_ERROR = 0.06
UNRELATED_COSINE = 0.5
DEFAULT_MIN_COSINE = 0.98
# With fewer effective values, the rounding of one outlier determines the cosine.
MIN_EFFECTIVE_COUNT = 48
# Columns whose expected error is above this share their scales with far larger columns.
COARSE_ERROR = 0.15


class ToleranceOptions(NamedTuple):
    """What a comparison must allow for, in the source or in the reference."""

    min_cosine: float
    is_gptq: bool
    integer_bits: int | None  # of the narrower integer format, if there is one
    is_column_band: bool


def diagnose_comparison(
    comparison: Comparison, options: ToleranceOptions, blank: np.ndarray
) -> Reason | None:
    """`blank` marks those of `comparison.rows` that hold blank data."""
    is_coarse = options.is_column_band and comparison.expected_error > COARSE_ERROR
    if fault := _find_fault(comparison, blank, options, is_coarse):
        return Reason("fail", *fault)
    if comparison.is_low_magnitude:
        return None
    if comparison.cosine < options.min_cosine:
        return _diagnose_low_cosine(comparison, options, is_coarse)
    # Noise in the reference raises the excess of most rows, and an outlier that of few.
    limit = WARN_EXCESS + 3 / math.sqrt(comparison.effective_count)
    is_noisy = comparison.excess > limit and np.median(comparison.row_excess) > limit
    if is_noisy and not (options.is_gptq or is_coarse):
        detail = f"{_format_error(comparison)}; the reference may be another fine-tune"
        return Reason("warn", ReasonCode.EXCESS_ERROR, detail)
    return None


def _diagnose_low_cosine(
    comparison: Comparison, options: ToleranceOptions, is_coarse: bool
) -> Reason:
    detail = f"{comparison.cosine:.5f} is under verify.min_cosine, {options.min_cosine:g}"
    # Healthy weights can fall below the default, and fail only for a user who has raised it.
    if options.min_cosine <= DEFAULT_MIN_COSINE:
        # Integers have no relative precision: one outlier coarsens its whole group.
        if options.integer_bits:
            detail = f"cosine {detail}, as these INT{options.integer_bits} steps explain"
            return Reason("warn", ReasonCode.COARSE_QUANTIZATION, detail)
        if is_coarse or comparison.effective_count < MIN_EFFECTIVE_COUNT:
            return Reason("warn", ReasonCode.COARSE_SAMPLE, f"cosine {detail}, as outliers explain")
    return Reason("fail", ReasonCode.COSINE_TOO_LOW, detail)


def _find_fault(
    comparison: Comparison, blank: np.ndarray, options: ToleranceOptions, is_coarse: bool
) -> tuple[ReasonCode, str] | None:
    factor = GPTQ_FACTOR if options.is_gptq else 1
    is_bad = comparison.row_excess > factor * np.where(blank, MAX_EXCESS, MAX_ROW_EXCESS)
    bad_rows = comparison.rows[is_bad]
    is_too_large = comparison.excess > factor * MAX_EXCESS
    # Where most values may round to zero, only the size of the error is meaningful.
    is_imprecise = comparison.is_low_magnitude or (is_coarse and not is_too_large)
    scale_error = 0 if is_imprecise else abs(comparison.scale - 1)
    is_scale_off = scale_error > _compute_scale_tolerance(comparison, options)
    scale_fault = ReasonCode.SCALE_OFF, f"by a factor of {comparison.scale:.3g}"

    if len(bad_rows) and blank[is_bad].all() and (not is_bad.all() or comparison.scale == 0):
        return ReasonCode.ROWS_BLANKED, f"{format_rows(bad_rows)}, where the reference has values"
    is_rescaled = abs(comparison.cosine) > 0.97 and scale_error > comparison.relative_error / 2
    if is_rescaled and (is_too_large or is_scale_off):
        return scale_fault
    if len(bad_rows) and is_bad.mean() <= 0.5:
        return ReasonCode.ROWS_DAMAGED, (
            f"{format_rows(bad_rows)}, with up to "
            f"{comparison.row_excess.max():.0f} times the error that the format should give"
        )
    if abs(comparison.cosine) < UNRELATED_COSINE and not is_imprecise:
        return ReasonCode.UNRELATED, f"cosine {comparison.cosine:.3f}"
    if len(bad_rows) or is_too_large:
        return ReasonCode.ERROR_TOO_LARGE, (
            f"{_format_error(comparison)}; the scales may be misplaced, or the reference differs"
        )
    return scale_fault if is_scale_off else None


def _compute_scale_tolerance(comparison: Comparison, options: ToleranceOptions) -> float:
    """A fit to few values is noisy, and a coarse format shrinks what it rounds to zero."""
    # Under one scale for a whole tensor, an outlier can make most integers zero.
    noise = min(comparison.expected_error, 0.7 if options.integer_bits else 0.3)
    return max(MAX_SCALE_ERROR, 5 * noise / math.sqrt(comparison.effective_count), 1.5 * noise**2)


def _format_error(comparison: Comparison) -> str:
    return (
        f"{comparison.relative_error:.3g} where the format should give "
        f"{comparison.expected_error:.3g}"
    )
