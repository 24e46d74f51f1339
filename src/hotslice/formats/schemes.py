"""The formats that hotslice decodes, as data.

A module's tensors are keyed by role: the suffix of the tensor's name, such as `weight_scale`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

Shape = tuple[int, ...]

FLOAT_DTYPES = ("F32", "BF16", "F16", "F64")
EXPONENTS = ("U8", "F8_E8M0")
FP8 = ("F8_E4M3", "F8_E5M2")

ACTIVATION_SCALES = ("input_scale", "input_global_scale", "activation_scale")
# These are fetched with a weight, but do not affect its values.
AUXILIARY_ROLES = {*ACTIVATION_SCALES, "bias", "input_zero_point", "output_scale"}


class TensorMetadata(Protocol):
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> Shape: ...


class Role(NamedTuple):
    name: str
    dtypes: tuple[str, ...]
    required: bool = True


@dataclass(frozen=True)
class Scheme:
    """value = (element[code] - zero) * (scale * multiplier / divisor) * column scale"""

    name: str
    codes: Role
    element: str | None = None  # None: the codes' own dtype
    scales: Role | None = None
    group: int | None = None  # columns per scale; None: derived from the shapes
    multiplier: Role | None = None
    divisor: Role | None = None
    zeros: Role | None = None
    column_groups: Role | None = None
    true_shape: Role | None = None
    packing: Literal["rows", "awq", "gptq"] = "rows"
    integer_bits: int | None = None  # if schemes of several widths have the same tensors

    @property
    def roles(self) -> dict[str, Role]:
        fields = (*vars(self).values(), COLUMN_SCALES)
        return {role.name: role for role in fields if isinstance(role, Role)}


COLUMN_SCALES = Role("pre_quant_scale", FLOAT_DTYPES, required=False)
_WORDS = ("I32",)
_NIBBLES = ("U8", "F4")


def _build_column_major_scheme(packing: Literal["awq", "gptq"]) -> Scheme:
    return Scheme(
        packing,
        Role("qweight", _WORDS),
        "INT4",
        Role("scales", FLOAT_DTYPES),
        zeros=Role("qzeros", _WORDS),
        column_groups=Role("g_idx", _WORDS, required=False),
        packing=packing,
        integer_bits=4,
    )


def _build_pack_quantized_scheme(element: str, bits: int) -> Scheme:
    return Scheme(
        f"int{bits}",
        Role("weight_packed", _WORDS),
        element,
        Role("weight_scale", FLOAT_DTYPES),
        zeros=Role("weight_zero_point", _WORDS, required=False),
        column_groups=Role("weight_g_idx", _WORDS, required=False),
        true_shape=Role("weight_shape", ("I64", "I32"), required=False),
        integer_bits=bits,
    )


SCHEMES = (
    *(Scheme(dtype.lower(), Role("weight", (dtype,))) for dtype in FLOAT_DTYPES),
    Scheme(
        "nvfp4",
        Role("weight", _NIBBLES),
        "E2M1",
        Role("weight_scale", ("F8_E4M3",)),
        group=16,
        multiplier=Role("weight_scale_2", FLOAT_DTYPES),
    ),
    Scheme(
        "nvfp4",
        Role("weight_packed", _NIBBLES),
        "E2M1",
        Role("weight_scale", ("F8_E4M3",)),
        group=16,
        divisor=Role("weight_global_scale", FLOAT_DTYPES),
    ),
    Scheme("mxfp4", Role("weight", _NIBBLES), "E2M1", Role("weight_scale", EXPONENTS), 32),
    Scheme("mxfp4", Role("weight_packed", _NIBBLES), "E2M1", Role("weight_scale", EXPONENTS), 32),
    Scheme("mxfp4", Role("blocks", _NIBBLES), "E2M1", Role("scales", EXPONENTS), 32),
    Scheme("mxfp4", Role("weight", ("I8", *_NIBBLES)), "E2M1", Role("scale", EXPONENTS), 32),
    Scheme("fp8", Role("weight", FP8), scales=Role("weight_scale", FLOAT_DTYPES)),
    Scheme("fp8", Role("weight", FP8), scales=Role("weight_scale_inv", FLOAT_DTYPES + EXPONENTS)),
    Scheme("fp8", Role("weight", FP8), scales=Role("scale", FLOAT_DTYPES + EXPONENTS)),
    Scheme("mxfp8", Role("weight", FP8), scales=Role("weight_scale", EXPONENTS), group=32),
    _build_pack_quantized_scheme("INT4", 4),
    _build_pack_quantized_scheme("UINT8", 8),
    Scheme(
        "int8",
        Role("weight", ("I8",)),
        "INT8",
        Role("weight_scale", FLOAT_DTYPES),
        zeros=Role("weight_zero_point", ("I8",), required=False),
        column_groups=Role("weight_g_idx", _WORDS, required=False),
    ),
    Scheme("w4afp8", Role("weight", ("I8",)), "SINT4", Role("weight_scale_inv", FLOAT_DTYPES), 128),
    _build_column_major_scheme("gptq"),
    _build_column_major_scheme("awq"),
)
ROLE_NAMES = frozenset(name for scheme in SCHEMES for name in scheme.roles)


class UnknownFormatError(Exception):
    """The tensors may be valid, but no scheme describes them."""


class MalformedWeightError(Exception):
    """The tensors belong to a known scheme, but one is missing or has an invalid shape or value."""


@dataclass(frozen=True)
class QuantizationSpec:
    """What a checkpoint's config declares for a module. It only breaks ties and raises warnings."""

    name: str | None = None  # as `Format.name`, or "dense"; None if unspecified
    bits: int | None = None
    block: tuple[int, int] | None = None
    static_activations: bool = False
    asymmetric: bool = False
    zero_offset: int = 1  # GPTQ subtracts this from each zero point
    folded: bool = False  # AWQ moved channel factors into neighbouring layers
    compensated: bool = False  # quantized by GPTQ, whatever the storage format
    method: str | None = None  # `quant_method`, for the formats that several libraries write


@dataclass(frozen=True)
class Format:
    """A scheme applied to one weight: its rows and columns, and those that share a scale."""

    scheme: Scheme
    name: str
    shape: tuple[int, int]
    block: tuple[int, int]


def get_matrix_shape(shape: Shape) -> tuple[int, int]:
    """A dense tensor of any rank as rows by columns. A vector or a scalar is one row."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def is_buffer(tensors: Mapping[str, TensorMetadata], declared: QuantizationSpec) -> bool:
    """Whether a weight is one integer, boolean, complex or empty tensor, which has no matrix.

    Under a quantized declaration, a matrix of integers is codes whose scales are missing.
    """
    if tensors.keys() - AUXILIARY_ROLES != {"weight"}:
        return False
    dtype, shape = tensors["weight"].dtype, tensors["weight"].shape
    if 0 in shape:
        return True
    is_codes = len(shape) == 2 and declared.name not in (None, "dense")
    return dtype not in (*FLOAT_DTYPES, *FP8) and not is_codes
