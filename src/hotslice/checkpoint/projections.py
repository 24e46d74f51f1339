"""Grouping one expert's tensors into its gate, up and down projections."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from hotslice.checkpoint.expert_layers import AmbiguousLayoutError
from hotslice.checkpoint.families import DOWN, FUSED, GATE, PROJECTIONS, STEMS, UP, Family
from hotslice.checkpoint.naming import (
    format_projection_name,
    parse_suffix,
    parse_tail,
    split_expert_name,
)
from hotslice.checkpoint.weight import FusedRowLayout, ProjectionKey, TensorInfo, Weight
from hotslice.formats.schemes import AUXILIARY_ROLES, FLOAT_DTYPES


@dataclass(slots=True)
class _Module:
    name: str
    stem: str
    is_slice: bool
    tensors: dict[str, TensorInfo] = field(default_factory=dict)  # by role
    tensor_names: dict[str, str] = field(default_factory=dict)  # by role

    @property
    def matrix(self) -> TensorInfo | None:
        """Only a 2-D tensor with the role `weight` is ever stored transposed."""
        tensor = self.tensors.get("weight")
        return tensor if tensor and len(tensor.shape) == 2 else None


def build_projections(
    layer: int,
    expert: int,
    tensors: Mapping[str, TensorInfo],
    family: Family,
    input_size: int | None,
) -> dict[str, Weight]:
    """`input_size` is the width of the hidden state that the expert reads, if it is known."""
    modules = _group_modules(tensors, family)
    if _is_gateless(modules):
        modules[UP] = modules.pop(FUSED)
    transposed = _infer_transposition(modules, input_size)
    projections = {}
    for kind, module in modules.items():
        row_layouts: dict[str, FusedRowLayout] = {kind: "all"}
        if kind == FUSED and module.stem in family.interleaved_stems:
            row_layouts = {GATE: "even", UP: "odd"}
        elif kind == FUSED:
            row_layouts = {GATE: "first", UP: "second"}
        is_transposed = module.stem in family.transposed_stems if transposed is None else transposed
        for name, row_layout in row_layouts.items():
            key = ProjectionKey(layer, expert, name)
            projections[name] = Weight(
                format_projection_name(*key),
                module.name,
                module.tensors,
                module.tensor_names,
                key,
                row_layout,
                is_transposed and module.is_slice and module.matrix is not None,
            )
    order = [name for name in PROJECTIONS if name in projections] or sorted(projections)
    return {name: projections[name] for name in order}


def _group_modules(tensors: Mapping[str, TensorInfo], family: Family) -> dict[str, _Module]:
    """By projection. An unknown stem is a projection only in an expert that has no known stem."""
    known: dict[str, _Module] = {}
    unknown: dict[str, _Module] = {}
    for name, tensor in tensors.items():
        _, tail, is_slice = parse_suffix(split_expert_name(name)[1])
        stem, role = parse_tail(tail)
        kind = STEMS.get(stem) or family.stems.get(stem)
        modules = known if kind else unknown
        module = modules.get(kind or stem)
        # W4AFP8 names a projection's activation scale `w1`, and its weight `gate_proj`.
        if module is None or (stem != module.stem and role not in AUXILIARY_ROLES):
            renamed = _Module(name[: name.rindex(tail) + len(stem)], stem, is_slice)
            if module:
                renamed.tensors, renamed.tensor_names = module.tensors, module.tensor_names
            module = modules[kind or stem] = renamed
        if role in module.tensors:
            raise AmbiguousLayoutError(
                f"{module.tensor_names[role]!r} and {name!r} name the same tensor of one expert"
            )
        module.tensors[role], module.tensor_names[role] = tensor, name
    return known or unknown


def _is_gateless(modules: Mapping[str, _Module]) -> bool:
    """vLLM names the first matrix `w13` even without a gate; it is then as large as the second."""
    if FUSED not in modules or DOWN not in modules or modules[FUSED].stem != "w13":
        return False
    first, second = (
        module.tensors.get("weight") or module.tensors.get("weight_packed")
        for module in (modules[FUSED], modules[DOWN])
    )
    if first is None or second is None:
        return False
    return (first.dtype, math.prod(first.shape)) == (second.dtype, math.prod(second.shape))


def _infer_transposition(modules: Mapping[str, _Module], input_size: int | None) -> bool | None:
    """Whether stacks are stored [in, out]; None unless the shapes tell it for all projections."""
    shapes = {kind: matrix.shape for kind, module in modules.items() if (matrix := module.matrix)}
    if FUSED in shapes and DOWN in shapes:
        # [2F, H] and [H, F], or [H, 2F] and [F, H]: this holds for any H, F and packing.
        return shapes[FUSED][0] * shapes[DOWN][0] < shapes[FUSED][1] * shapes[DOWN][1]
    votes = set()
    for kind, (row_count, column_count) in shapes.items():
        # Packing changes the column count, so that of quantized codes tells nothing.
        is_unpacked = modules[kind].tensors["weight"].dtype in FLOAT_DTYPES
        if row_count == input_size != column_count:
            votes.add(kind != DOWN)
        elif is_unpacked and column_count == input_size != row_count:
            votes.add(kind == DOWN)
    return votes.pop() if len(votes) == 1 else None
