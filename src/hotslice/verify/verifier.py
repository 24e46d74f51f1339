"""Verifying one weight."""

import math
from dataclasses import dataclass

from hotslice.formats.schemes import is_buffer
from hotslice.verify import checks, raw_checks
from hotslice.verify.backends.cpu import Backend
from hotslice.verify.comparer import ROW_SMOOTHED, WeightComparer
from hotslice.verify.measuring import Overlap, find_invalid_rows, find_overlap, scan_weight
from hotslice.verify.pairing import compare_shapes
from hotslice.verify.reasons import Reason, ReasonCode, format_rows
from hotslice.verify.result import VerificationResult
from hotslice.verify.sampled_weight import SampledWeight

_OFTEN_ZERO_KINDS = ("bias", "router bias", "scale")
_BYTES_DIFFER = Reason("fail", ReasonCode.VALUES_DIFFER, "its bytes are not equal")


@dataclass(frozen=True)
class WeightVerifier:
    backend: Backend
    min_cosine: float
    compute_digests: bool = False

    def verify(
        self,
        result: VerificationResult,
        source: SampledWeight,
        reference: SampledWeight | None,
        *,
        is_smoothed: bool = False,
    ) -> None:
        """Fill in `result`. If a reference was expected and is None, `result` already says why."""
        sampler = source.sampler
        if error := source.find_format_error():
            reason = checks.describe_format_error(error)
            self._verify_raw(result, source, reference, reason)
        else:
            is_smoothed |= any(side.spec.folded for side in (source, reference) if side)
            for section in source.iter_sections():
                known_reasons = list(result.reasons)
                expected = reference and reference.get_section(section.rows)
                self._verify_section(result, section, expected, is_smoothed)
                result.drop_repeated_reasons(known_reasons)
        result.add_reason(raw_checks.check_bias_values(source, reference))
        for role in checks.list_activation_scales(sampler):
            tensor = source.load_tensors(source.chunks[-1])[role]
            result.add_reason(checks.check_activation_scale(role, tensor))
        if result.kind != "buffer":
            result.add_reason(checks.check_declared_format(sampler))
        result.weight_only = result.format == "nvfp4" and not (
            sampler.spec.static_activations or checks.list_activation_scales(sampler)
        )
        result.mark_checked()

    def _verify_section(
        self,
        result: VerificationResult,
        source: SampledWeight,
        reference: SampledWeight | None,
        is_smoothed: bool,
    ) -> None:
        result.rows, result.columns = source.get_shape(source.chunks[0])
        overlap = find_overlap(source, reference) if reference else None
        is_unsampled = bool(overlap and not overlap.row_mask.any())
        if overlap and (is_unsampled or not _check_comparable(result, overlap)):
            overlap = None
        hashed = self.compute_digests and source.is_whole and len(source.rows) == result.rows
        sums, result.digest = scan_weight(self.backend, source, overlap, hashed=hashed)
        matrix = source.load_matrix(source.chunks[-1])
        result.format = matrix.format
        result.weights_scanned += sum(map(len, source.chunks)) * len(
            source.columns or range(result.columns)
        )
        if matrix.global_scale is not None and math.isfinite(matrix.global_scale):
            result.global_scale = matrix.global_scale

        if fault := checks.check_global_scale(matrix):
            result.add_reason(fault)
        elif len(rows := find_invalid_rows(sums, overlap)):
            result.add_reason(
                Reason("fail", ReasonCode.NOT_FINITE, format_rows(source.rows.start + rows))
            )
        elif overlap:
            WeightComparer(self.backend, self.min_cosine, overlap, result, is_smoothed, sums).run()
            reason = raw_checks.compare_biases(source, overlap.reference)
            if reason and is_smoothed and ROW_SMOOTHED.search(result.name):
                reason = Reason("warn", ReasonCode.SMOOTHED, "smoothing may have rescaled its bias")
            result.add_reason(reason)
        elif not is_unsampled and result.kind not in _OFTEN_ZERO_KINDS:
            result.add_reason(checks.check_blank_rows(source))
        if result.kind == "scale" and result.name.endswith("scale"):
            tensor = source.load_tensors(source.chunks[0])[source.sampler.codes_role]
            result.add_reason(checks.check_activation_scale(result.name.rpartition(".")[2], tensor))

    def _verify_raw(
        self,
        result: VerificationResult,
        source: SampledWeight,
        reference: SampledWeight | None,
        format_reason: Reason,
    ) -> None:
        """A weight that cannot be decoded is still scanned, and compared byte for byte."""
        is_equal = reference and raw_checks.is_stored_identically(source, reference)
        is_confirmed = bool(reference and is_equal and (reference.is_whole or not source.is_whole))
        result.add_reason(raw_checks.scan_raw_floats(source, allow_infinity=is_confirmed))
        tensors = source.sampler.tensors
        if is_buffer(tensors, source.spec) and result.key is None:
            result.kind, result.format = "buffer", tensors["weight"].dtype.lower()
        elif format_reason.status == "fail":
            result.add_reason(format_reason)
            return
        if reference and is_equal:
            result.add_reason(raw_checks.compare_biases(source, reference))
            result.rows, result.columns = source.sampler.shape
            result.rows_compared = min(source.sample.length, reference.sample.length)
            result.weights_compared = result.rows_compared * result.columns
        elif result.kind != "buffer":
            if is_equal is False:  # Two runs of one quantizer can differ, so it does not fail.
                result.add_reason(_BYTES_DIFFER._replace(status="warn"))
            result.add_reason(format_reason)
        elif reference and is_equal is None:
            expected = reference.weight.tensors[reference.sampler.codes_role]
            result.add_reason(
                compare_shapes(tensors["weight"].shape, expected.shape) or format_reason
            )
        elif reference:
            result.add_reason(_BYTES_DIFFER)


def _check_comparable(result: VerificationResult, overlap: Overlap) -> bool:
    source, reference = overlap.source, overlap.reference
    rows = next(rows for rows in source.chunks if overlap.row_mask[rows.start : rows.stop].any())
    if error := reference.find_format_error(rows):
        result.add_reason(Reason("unverified", ReasonCode.REFERENCE_UNREADABLE, str(error)))
    elif reason := compare_shapes((result.rows, result.columns), reference.get_shape(rows)):
        result.add_reason(reason)
    else:
        return True
    return False
