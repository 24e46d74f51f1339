"""Comparing the values that a source weight and its reference share."""

import re
from dataclasses import dataclass, replace

import numpy as np

from hotslice.formats import kernel
from hotslice.verify.backends.cpu import Backend
from hotslice.verify.comparison import (
    Comparison,
    count_effective_values,
    estimate_typical_energy,
    summarize_sums,
)
from hotslice.verify.equality import EXTREME_MAGNITUDE, count_differences, is_shifted_by_one
from hotslice.verify.measuring import Overlap, measure_decoded
from hotslice.verify.reasons import Reason, ReasonCode
from hotslice.verify.result import VerificationResult
from hotslice.verify.tolerances import ToleranceOptions, diagnose_comparison

# In a larger sample, outliers are numerous too.
SMALL_SAMPLE_SIZE = 1 << 18
MIN_TRANSPOSE_SIZE = 4
# Smoothing divides the next module's column factors out of these modules' rows.
ROW_SMOOTHED = re.compile(r"up_proj|v_proj|qkv|kv_b_proj|query_key_value|c_attn|\.(?:w3|wv|fc1)\.")
_FITTED = Reason("warn", ReasonCode.SMOOTHED, "AWQ's channel factors were fitted first")


@dataclass
class WeightComparer:
    """Adds the reasons and the statistics of one comparison to `result`."""

    backend: Backend
    min_cosine: float
    overlap: Overlap
    result: VerificationResult
    is_smoothed: bool
    scan_sums: np.ndarray

    def __post_init__(self) -> None:
        source, reference, row_mask, columns = self.overlap
        self._rows = np.flatnonzero(row_mask)
        matrix, expected = next(self.overlap.iter_windows())
        prior = source.prior_rounding
        self._elements = (prior or matrix).element, expected.element
        self._column_count = len(columns or range(matrix.columns))
        self._is_unquantized = matrix.is_dense and expected.is_dense and not prior
        self._options = ToleranceOptions(
            self.min_cosine,
            is_gptq="gptq" in (matrix.format, expected.format)
            or bool(prior and prior.is_gptq)
            or source.spec.compensated
            or reference.spec.compensated,
            integer_bits=min((e.bits for e in self._elements if "INT" in e.name), default=None),
            is_column_band=columns is not None,
        )

    def run(self) -> None:
        sums, omitted_count = self.scan_sums[self._rows], 0
        needs_values = self.overlap.columns or self.overlap.source.prior_rounding
        if needs_values or not np.isfinite(sums[:, kernel.REFERENCE_SQUARES]).all():
            sums, omitted_count = measure_decoded(self.backend, self.overlap)
        if omitted_count and self._is_unquantized and (reason := self._find_lost_extremes()):
            self.result.add_reason(reason)
            return
        is_unreadable = omitted_count == len(sums) * self._column_count
        if is_unreadable or not np.isfinite(sums[:, kernel.REFERENCE_SQUARES]).all():
            self._add_unreadable("it holds NaN or infinite values")
            return
        comparison, reason = self._diagnose(sums)
        if self._is_unquantized:
            reason = self._compare_exactly(comparison, reason)
        if reason and self.is_smoothed and self.result.rows > 1:
            fit_rows = bool(ROW_SMOOTHED.search(self.result.name))
            sums, _ = measure_decoded(
                self.backend, self.overlap, fit_columns=True, fit_rows=fit_rows
            )
            comparison, reason = self._diagnose(sums)
            self.result.add_reason(_FITTED)
        if reason and reason.code == ReasonCode.UNRELATED and self._is_transposed():
            reason = Reason("fail", ReasonCode.TRANSPOSED, "its rows are the reference's columns")
        self.result.add_reason(reason)
        if omitted_count:
            self._add_unreadable("it holds NaN or infinite values; the others were compared")
        _record_statistics(comparison, self.result)

    def _diagnose(self, sums: np.ndarray) -> tuple[Comparison, Reason | None]:
        source = self.overlap.source
        if source.columns:  # The scan's sums include columns that were not read.
            energy = estimate_typical_energy(sums, self._column_count)
        else:
            energy = estimate_typical_energy(self.scan_sums, self.result.columns)
        rows, blank = source.rows.start + self._rows, source.blank[self._rows]
        comparison = summarize_sums(sums, rows, self._column_count, self._elements, energy)
        reason = diagnose_comparison(comparison, self._options, blank)
        if reason and comparison.value_count <= SMALL_SAMPLE_SIZE:
            windows = (
                np.nan_to_num(expected, False, 0, 0, 0)
                for _, expected in self.overlap.iter_values()
            )
            comparison = replace(comparison, effective_count=count_effective_values(windows))
            reason = diagnose_comparison(comparison, self._options, blank)
        return comparison, reason

    def _compare_exactly(self, comparison: Comparison, diagnosis: Reason | None) -> Reason | None:
        """Unquantized values must be equal, or a rounding to the coarser dtype."""
        if comparison.max_abs_error == 0:
            return None
        is_vector = self.result.rows == 1
        dtypes = [element.name for element in self._elements]
        if self.result.kind == "router bias":  # Loaders may round it to BF16 and save it as F32.
            values, _ = next(self.overlap.iter_values())
            dtypes += [] if (values.view(np.uint32) & 0xFFFF).any() else ["BF16"]
        count = sum(count_differences(*pair, *dtypes) for pair in self.overlap.iter_values())
        largest = f"by up to {comparison.max_abs_error:.3g}"
        if count == 0:
            if self.result.kind != "router bias":
                return None
            detail = f"it differs {largest}, which can change the experts that a token gets"
            return Reason("warn", ReasonCode.ROUTER_BIAS_ROUNDED, detail)
        if self.result.kind == "norm" and is_shifted_by_one(*next(self.overlap.iter_values())):
            detail = "one checkpoint stores the weight, and the other the weight minus one"
            return Reason("fail", ReasonCode.SHIFTED_BY_ONE, detail)
        if is_vector and self.is_smoothed and comparison.scale > 0:
            return Reason("warn", ReasonCode.SMOOTHED, "the declared smoothing rescales it")
        if diagnosis and diagnosis.status == "fail" and not is_vector:
            return diagnosis
        # Two calibrations of one model give different activation scales.
        return Reason(
            "warn" if self.result.kind == "scale" else "fail",
            ReasonCode.VALUES_DIFFER,
            f"{count:,} of {comparison.value_count:,} compared, {largest}",
        )

    def _find_lost_extremes(self) -> Reason | None:
        windows = (expected for _, expected in self.overlap.iter_values())
        count = sum(int((np.abs(window) >= EXTREME_MAGNITUDE).sum()) for window in windows)
        detail = f"{count:,} of the reference's infinite or extreme values are not in the source"
        return Reason("fail", ReasonCode.VALUES_DIFFER, detail) if count else None

    def _is_transposed(self) -> bool:
        """Tests a square matrix on a block of its diagonal, which holds its own transpose."""
        if self.result.rows != self.result.columns or self.overlap.columns:
            return False
        values, expected = next(self.overlap.iter_values())
        first = self.overlap.source.rows[self._rows[0]]
        block = np.s_[:, first : first + len(values)]
        difference = np.linalg.norm(values[block] - expected[block].T)
        is_close = bool(difference < 0.3 * np.linalg.norm(expected[block]))
        return is_close and len(values) >= MIN_TRANSPOSE_SIZE

    def _add_unreadable(self, detail: str) -> None:
        self.result.add_reason(Reason("unverified", ReasonCode.REFERENCE_UNREADABLE, detail))


def _record_statistics(comparison: Comparison, result: VerificationResult) -> None:
    """Of several sections, the one with the worst row gives the statistics."""
    result.rows_compared += len(comparison.rows)
    result.weights_compared += comparison.value_count
    result.max_abs_error = max(comparison.max_abs_error, result.max_abs_error or 0.0)
    if comparison.row_excess.max() < (result.worst_row_excess or 0):
        return
    result.cosine, result.scale = comparison.cosine, comparison.scale
    result.relative_error = comparison.relative_error
    result.expected_error = comparison.expected_error
    result.worst_row = int(comparison.rows[comparison.row_excess.argmax()])
    result.worst_row_excess = float(comparison.row_excess.max())
    result.mean_abs_error = comparison.mean_abs_error
