"""Identifying a weight's format from its tensors' roles, dtypes and shapes."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from hotslice.formats.dtypes import DTYPE_BITS
from hotslice.formats.elements import ELEMENTS
from hotslice.formats.schemes import (
    AUXILIARY_ROLES,
    COLUMN_SCALES,
    SCHEMES,
    Format,
    MalformedWeightError,
    QuantizationSpec,
    Role,
    Scheme,
    Shape,
    TensorMetadata,
    UnknownFormatError,
    get_matrix_shape,
)

Tensors = Mapping[str, TensorMetadata]
Size = tuple[int, int]  # rows and columns

_SCHEME_ROLES = [(scheme, scheme.roles) for scheme in SCHEMES]


class _Header(NamedTuple):
    dtype: str
    shape: Shape


def identify_format(tensors: Tensors, declared: QuantizationSpec) -> Format:
    """The format of one weight. Raises UnknownFormatError or MalformedWeightError."""
    signature = [(r, t.dtype, t.shape) for r, t in tensors.items() if r not in AUXILIARY_ROLES]
    return _identify_signature(tuple(signature), declared)


@lru_cache(maxsize=1024)
def _identify_signature(
    signature: tuple[tuple[str, str, Shape], ...], declared: QuantizationSpec
) -> Format:
    """A model's weights share a few signatures."""
    tensors = {role: _Header(dtype, shape) for role, dtype, shape in signature}
    candidates = [
        (scheme, [name for name, role in roles.items() if role.required and name not in tensors])
        for scheme, roles in _SCHEME_ROLES
        if all(name in roles and t.dtype in roles[name].dtypes for name, t in tensors.items())
    ]
    for scheme, missing in candidates:
        if not missing and _matches_packing(scheme, tensors, declared):
            return _build_format(scheme, tensors, declared)

    # One integer tensor could hold anything, unless the config declares its format.
    is_opaque = len(tensors) == 1 and all(t.dtype in ("U8", "I8", "I32") for t in tensors.values())
    expected = [entry for entry in candidates if (declared.name or "").startswith(entry[0].name)]
    _, missing = min(expected or candidates, key=lambda entry: len(entry[1]), default=(None, []))
    if missing and (expected or not is_opaque):
        raise MalformedWeightError(f"{' and '.join(missing)} missing")
    listing = ", ".join(f"{role} {tensor.dtype}" for role, tensor in sorted(tensors.items()))
    raise UnknownFormatError(f"unknown format: {listing}")


def compute_grid_shape(shape: Size, block: Size) -> Size:
    """The number of blocks along each axis, counting partial blocks at the edges."""
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def _matches_packing(scheme: Scheme, tensors: Tensors, declared: QuantizationSpec) -> bool:
    """Distinguishes integer widths and layouts that use the same tensor names and dtypes."""
    if scheme.name == "w4afp8" and declared.name != scheme.name:
        # Block-wise INT8 has the same tensors, with one value per byte.
        codes, scales = tensors["weight"].shape, tensors["weight_scale_inv"].shape
        return len(scales) == 2 and codes == (scales[0], scales[1] * 64)
    if scheme.integer_bits not in (None, declared.bits or 4):
        return False
    if scheme.packing == "rows":
        return True
    codes, scales, zeros = (tensors[role].shape[-1:] for role in ("qweight", "scales", "qzeros"))
    outputs = tuple(8 * word_count for word_count in zeros)
    return scales == outputs and codes == (zeros if scheme.packing == "awq" else outputs)


def _build_format(scheme: Scheme, tensors: Tensors, declared: QuantizationSpec) -> Format:
    rows, columns = shape = _get_decoded_shape(scheme, tensors[scheme.codes.name])

    def build_shape_error(role: Role) -> MalformedWeightError:
        actual = list(tensors[role.name].shape)
        return MalformedWeightError(
            f"{role.name} has shape {actual}, which does not fit {rows} x {columns}"
        )

    def check_size(role: Role | None, *valid_sizes: int) -> None:
        if role and role.name in tensors and math.prod(tensors[role.name].shape) not in valid_sizes:
            raise build_shape_error(role)

    check_size(COLUMN_SCALES, columns)
    if scheme.scales is None:
        return Format(scheme, scheme.name, shape, shape)

    # ModelOpt writes a grid of block scales as [rows, 1, columns, 1].
    scale_shape = tensors[scheme.scales.name].shape or (1,)
    grid = scale_shape[0], math.prod(scale_shape[1:])
    grid = grid if scheme.packing == "rows" else grid[::-1]
    blocks = _list_candidate_blocks(scheme, shape, grid, declared)
    block = next((block for block in blocks if compute_grid_shape(shape, block) == grid), None)
    if block is None:
        raise build_shape_error(scheme.scales)

    # Fused gate and up projections keep one global scale each.
    check_size(scheme.multiplier or scheme.divisor, 1, 1 if rows % 2 else 2)
    check_size(scheme.column_groups, columns)
    check_size(scheme.true_shape, 2)
    if scheme.zeros and scheme.zeros.name in tensors:
        per_item = _count_codes_per_item(scheme, tensors[scheme.zeros.name].dtype)
        check_size(scheme.zeros, -(-grid[0] // per_item) * grid[1])
    elif scheme.zeros and declared.asymmetric:
        raise MalformedWeightError(f"{scheme.zeros.name} missing")
    return Format(scheme, _get_format_name(scheme, shape, block, declared), shape, block)


def _count_codes_per_item(scheme: Scheme, dtype: str) -> int:
    return DTYPE_BITS[dtype] // ELEMENTS[scheme.element].bits if scheme.element else 1


def _get_decoded_shape(scheme: Scheme, codes: TensorMetadata) -> Size:
    rank = 3 if scheme.codes.name == "blocks" else 2
    if 0 in codes.shape or (scheme.scales and len(codes.shape) < rank):
        raise MalformedWeightError(
            f"{scheme.codes.name} has shape {list(codes.shape)}, which is no matrix"
        )
    if scheme.scales and len(codes.shape) > rank:
        raise UnknownFormatError(f"unknown format: quantized tensor of rank {len(codes.shape)}")
    rows, columns = get_matrix_shape(codes.shape)
    if codes.dtype == "F4" and columns % 2:
        raise UnknownFormatError("unknown format: rows of F4 that end within a byte")
    per_item = _count_codes_per_item(scheme, codes.dtype)
    if scheme.packing == "awq":
        return columns * per_item, rows
    if scheme.packing == "gptq":
        return columns, rows * per_item
    return rows, columns * per_item


def _list_candidate_blocks(
    scheme: Scheme, shape: Size, grid: Size, declared: QuantizationSpec
) -> list[Size]:
    """In order of preference. With partial edge blocks, division cannot give the block size."""
    rows, columns = shape
    declared_blocks = [declared.block] if declared.block else []
    declared_groups = [block for block in declared_blocks if block[0] == 1]
    if scheme.group:
        return [(1, scheme.group), *declared_groups]
    even_groups = [(1, columns // grid[1])] if grid[1] and columns % grid[1] == 0 else []
    if scheme.zeros:
        per_tensor = [shape] if scheme.packing == "rows" else []
        return [*declared_groups, *even_groups, (1, 128), (1, 64), (1, 32), *per_tensor]
    halves = [] if rows % 2 else [(rows // 2, columns)]
    if declared.name == "fp8-tensor":
        declared_blocks += halves
    return [*declared_blocks, shape, (128, 128), *even_groups, (64, 64), (32, 32), *halves]


def _get_format_name(scheme: Scheme, shape: Size, block: Size, declared: QuantizationSpec) -> str:
    if scheme.element == "INT8" and declared.name == "int4":
        return "int4"  # compressed-tensors' int-quantized stores any width in one byte.
    if scheme.name != "fp8":
        return scheme.name
    rows, columns = shape
    if block == declared.block:
        return "fp8-block"
    if block == (1, columns) and rows > 1:
        return "fp8-channel"
    return "fp8-tensor" if block in (shape, (rows / 2, columns)) else "fp8-block"
