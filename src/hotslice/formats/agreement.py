"""Comparing a weight's stored format with the one that its config declares."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from hotslice.formats.identification import identify_format
from hotslice.formats.schemes import (
    ACTIVATION_SCALES,
    SCHEMES,
    Format,
    MalformedWeightError,
    QuantizationSpec,
    TensorMetadata,
    UnknownFormatError,
)

UNKNOWN, MALFORMED = "unknown", "malformed"
_DIFFERS, _NO_ACTIVATION_SCALE = "format differs from the config: ", "activation scale missing: "
_DECODED_NAMES = {"dense", "fp8-tensor", "fp8-channel", "fp8-block"}
_DECODED_NAMES |= {scheme.name for scheme in SCHEMES}


class FormatComparison(NamedTuple):
    stored: str  # a format's name, UNKNOWN or MALFORMED
    declared: str | None = None
    mismatch: str | None = None
    format: Format | None = None

    @property
    def lacks_activation_scale(self) -> bool:
        return (self.mismatch or "").startswith(_NO_ACTIVATION_SCALE)

    @property
    def mismatch_detail(self) -> str:
        """`mismatch` without the prefix that names its category."""
        return (self.mismatch or "").removeprefix(_DIFFERS).removeprefix(_NO_ACTIVATION_SCALE)

    @property
    def is_quantized(self) -> bool:
        if self.format is None:
            return self.stored in (UNKNOWN, MALFORMED)
        return self.format.scheme.scales is not None


def compare_formats(
    tensors: Mapping[str, TensorMetadata], declared: QuantizationSpec
) -> FormatComparison:
    """`tensors` is keyed by role, with shapes as if stored [out, in]."""
    try:
        stored = identify_format(tensors, declared)
    except MalformedWeightError as error:
        return FormatComparison(MALFORMED, declared.name, str(error))
    except UnknownFormatError:
        # An unknown format may be the declared one, unless hotslice would have recognized that.
        is_decoded = declared.name in _DECODED_NAMES and (
            declared.name not in ("awq", "gptq") or declared.bits in (None, 4)
        )
        mismatch = _describe_difference(UNKNOWN, declared.name) if is_decoded else None
        return FormatComparison(UNKNOWN, declared.name, mismatch)
    mismatch = _compare_with_spec(stored, tensors.keys(), declared) if declared.name else None
    return FormatComparison(stored.name, declared.name, mismatch, stored)


def describe_spec(declared: QuantizationSpec) -> str:
    suffix = f" in {_describe_block(declared.block)}" if declared.block else ""
    return f"{declared.name}{suffix}"


def _compare_with_spec(
    stored: Format, roles: Collection[str], declared: QuantizationSpec
) -> str | None:
    scheme = stored.scheme
    if not _is_same_format(stored, declared):
        return _describe_difference(stored.name, declared.name)
    if not scheme.scales:
        return None
    if declared.block not in (None, stored.block):
        return f"stored in {_describe_block(stored.block)}, declared {describe_spec(declared)}"
    if declared.method == "compressed-tensors" and scheme.multiplier:
        return f"has ModelOpt's {scheme.multiplier.name}, which compressed-tensors does not read"
    if declared.method == "modelopt" and scheme.divisor:
        return f"has compressed-tensors' {scheme.divisor.name}, which ModelOpt does not read"
    if "weight_zero_point" in roles and not declared.asymmetric:
        return "has zero points, but is declared symmetric"
    if declared.static_activations and not any(role in roles for role in ACTIVATION_SCALES):
        return f"{_NO_ACTIVATION_SCALE}the declared scheme needs one"
    return None


def _is_same_format(stored: Format, declared: QuantizationSpec) -> bool:
    if not stored.scheme.scales:
        return declared.name == "dense"
    if declared.name == "mxfp8" and (stored.name, stored.block) == ("fp8-block", (1, 32)):
        return True  # transformers stores MXFP8 under the tensor names of block FP8.
    if declared.name == "w4a8_awq" and stored.name == "w4afp8":
        return True  # TensorRT-LLM's name for it
    return stored.name == declared.name


def _describe_difference(stored_name: str, declared_name: str | None) -> str:
    return f"{_DIFFERS}stored {stored_name}, declared {declared_name}"


def _describe_block(block: tuple[int, int]) -> str:
    return f"groups of {block[1]}" if block[0] == 1 else f"blocks of {block[0]} x {block[1]}"
