"""Checks of stored tensors that no kernel reads: biases, and weights that cannot be decoded."""

from collections.abc import Iterator, Mapping

import numpy as np

from hotslice.formats.packed import RawTensor
from hotslice.formats.schemes import ACTIVATION_SCALES, FLOAT_DTYPES, FP8
from hotslice.verify.equality import count_differences
from hotslice.verify.reasons import Reason, ReasonCode
from hotslice.verify.sampled_weight import SampledWeight


def check_bias_values(source: SampledWeight, reference: SampledWeight | None) -> Reason | None:
    """A bias may hold an infinity only where the reference's does."""
    values, _ = _load_bias(source)
    is_invalid = ~np.isfinite(values)
    if reference and is_invalid.any():
        expected, _ = _load_bias(reference)
        if values.shape == expected.shape:
            is_invalid &= values != expected
    return Reason("fail", ReasonCode.BIAS_NOT_FINITE) if is_invalid.any() else None


def compare_biases(source: SampledWeight, reference: SampledWeight) -> Reason | None:
    """For the bias that belongs to a routed expert's projection."""
    if not any("bias" in side.weight.tensors for side in (source, reference)):
        return None
    (values, dtype), (expected, expected_dtype) = _load_bias(source), _load_bias(reference)
    if values.shape != expected.shape:
        if not (values.any() or expected.any()):  # AutoGPTQ adds biases of zeros.
            return None
        detail = f"{values.size:,} values here, {expected.size:,} there"
    elif count := count_differences(values, expected, dtype, expected_dtype):
        detail = f"{count:,} of {values.size:,} values"
    else:
        return None
    return Reason("fail", ReasonCode.BIAS_DIFFERS, detail)


def scan_raw_floats(source: SampledWeight, *, allow_infinity: bool) -> Reason | None:
    """Finds NaN and infinity in the float tensors of a weight whose format is unknown."""
    is_invalid = np.isnan if allow_infinity else lambda values: ~np.isfinite(values)
    for tensors in _iter_raw_chunks(source, source):
        for role, tensor in tensors.items():
            is_float = tensor.dtype in (*FLOAT_DTYPES, *FP8) and role not in ACTIVATION_SCALES
            if is_float and is_invalid(tensor.to_float32()).any():
                return Reason("fail", ReasonCode.NOT_FINITE, f"in {role}")
    return None


def is_stored_identically(source: SampledWeight, reference: SampledWeight) -> bool | None:
    """Whether the sampled bytes are equal. None if dtypes or shapes differ."""
    signatures = [
        {role: (tensor.dtype, tensor.shape) for role, tensor in side.sampler.tensors.items()}
        for side in (source, reference)
    ]
    if signatures[0] != signatures[1] or reference.sampler.format:
        return None
    narrower = reference if source.is_whole else source
    chunks = zip(*(_iter_raw_chunks(side, narrower) for side in (source, reference)), strict=True)
    return all(np.array_equal(a[role].data, b[role].data) for a, b in chunks for role in a)


def _iter_raw_chunks(
    weight: SampledWeight, sample: SampledWeight
) -> Iterator[Mapping[str, RawTensor]]:
    """The tensors of `weight`, limited to the rows that `sample` holds."""
    banded = weight.sampler.banded_roles if weight.sampler.error else ()
    for rows in sample.chunks if banded else sample.chunks[:1]:
        tensors, window = weight.load_tensors(rows), weight.to_weight_slice(rows)
        yield {
            role: tensors[role].slice_rows(window) if role in banded else tensors[role]
            for role in weight.sampler.tensors
        }


def _load_bias(side: SampledWeight) -> tuple[np.ndarray, str]:
    bias = side.load_tensors(side.chunks[0]).get("bias") if "bias" in side.weight.tensors else None
    if bias is None or bias.dtype not in FLOAT_DTYPES:
        return np.empty(0, np.float32), "F32"
    values = bias.to_float32()
    return values[side.weight.get_row_slice(len(values))], bias.dtype
