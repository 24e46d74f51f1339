"""The checks that need no reference."""

import math

import numpy as np

from hotslice.formats.agreement import compare_formats
from hotslice.formats.packed import PackedMatrix, RawTensor
from hotslice.formats.schemes import ACTIVATION_SCALES, FLOAT_DTYPES, MalformedWeightError
from hotslice.verify.blanks import find_zeroed_rows
from hotslice.verify.reasons import Reason, ReasonCode, format_rows
from hotslice.verify.sampled_weight import SampledWeight
from hotslice.verify.sampling import FormatError, WeightSampler

# Calibration gives an activation's range over a format's, or the inverse: 1e-8 to 1e8 at most.
MIN_ACTIVATION_SCALE, MAX_ACTIVATION_SCALE = 1e-12, 1e12


def describe_format_error(error: FormatError) -> Reason:
    if isinstance(error, MalformedWeightError):
        return Reason("fail", ReasonCode.MALFORMED, str(error))
    detail = str(error).removeprefix(f"{ReasonCode.UNKNOWN_FORMAT}: ")
    return Reason("unverified", ReasonCode.UNKNOWN_FORMAT, detail)


def check_global_scale(matrix: PackedMatrix) -> Reason | None:
    """`matrix` is any chunk of the weight."""
    if matrix.global_scale is not None and not 0 < matrix.global_scale < math.inf:
        return Reason("fail", ReasonCode.BAD_GLOBAL_SCALE, f"{matrix.global_scale:g}")
    is_per_tensor = matrix.format == "fp8-tensor" and matrix.scale_table is None
    if is_per_tensor and (scale := np.asarray(matrix.scales).min()) <= 0:
        return Reason("fail", ReasonCode.BAD_GLOBAL_SCALE, f"{scale:g}")
    return None


def check_blank_rows(source: SampledWeight) -> Reason | None:
    if not source.blank.any():
        return None
    zeroed = [
        source.rows[rows[row]]
        for rows in source.chunks
        for row in find_zeroed_rows(source.load_matrix(rows), source.blank[rows.start : rows.stop])
    ]
    if zeroed:
        return Reason(
            "fail", ReasonCode.ROWS_BLANKED, f"{format_rows(zeroed)}, whose scales are not zero"
        )
    rows = format_rows(source.rows.start + np.flatnonzero(source.blank))
    detail = f"{rows}; only a reference can show whether that is damage"
    return Reason("warn", ReasonCode.BLANK_DATA, detail)


def check_declared_format(sampler: WeightSampler) -> Reason | None:
    """A mismatch leaves the values right, and breaks the engines that follow the config."""
    comparison = compare_formats(sampler.weight.get_upright_tensors(), sampler.spec)
    if comparison.mismatch is None or isinstance(sampler.error, MalformedWeightError):
        return None
    if comparison.lacks_activation_scale:
        return Reason("warn", ReasonCode.ACTIVATION_SCALE_MISSING, comparison.mismatch_detail)
    return Reason("warn", ReasonCode.FORMAT_DIFFERS, comparison.mismatch_detail)


def list_activation_scales(sampler: WeightSampler) -> list[str]:
    """The roles that an engine reads. A weight-only scheme ignores them, whatever they hold."""
    is_used = sampler.spec.static_activations or sampler.spec.name is None
    return [role for role in ACTIVATION_SCALES if is_used and role in sampler.weight.tensors]


def check_activation_scale(role: str, tensor: RawTensor) -> Reason | None:
    values = tensor.to_float32() if tensor.dtype in FLOAT_DTYPES else np.ones(1)
    if not ((values > 0) & np.isfinite(values)).all():
        detail = f"{role} is zero, negative or not finite"
    elif len(bad := values[(values < MIN_ACTIVATION_SCALE) | (values > MAX_ACTIVATION_SCALE)]):
        detail = f"{role} is {bad[0]:g}, which no calibration gives"
    else:
        return None
    return Reason("warn", ReasonCode.BAD_ACTIVATION_SCALE, detail)
