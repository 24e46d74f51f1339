"""Stacking dequantized experts again, for the families that transformers loads only as stacks.

Quantizers split such a family's experts into a linear module for each projection.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hotslice.checkpoint.families import DOWN, GATE, PROJECTIONS, UP
from hotslice.checkpoint.model_config import CONFIG_FILE
from hotslice.checkpoint.weight import Expert
from hotslice.export.variant import Arrangement, ModelVariant, OutputTensor


class _StackLayout(NamedTuple):
    fused_name: str = "experts.gate_up_proj"  # within the experts' block
    down_name: str = "experts.down_proj"
    is_transposed: bool = False
    is_interleaved: bool = False


# By the start of a `model_type`.
_STACK_LAYOUTS = {
    "gemma4": _StackLayout(),
    "gpt_oss": _StackLayout(is_transposed=True, is_interleaved=True),
    "granitemoe": _StackLayout("input_linear.weight", "output_linear.weight"),
    "llama4": _StackLayout(is_transposed=True),
    "qwen3_vl_moe": _StackLayout(),
}


def stack_experts(variant: ModelVariant) -> ModelVariant:
    """`variant` is dequantized. A layer that lacks some of its experts stays as it is."""
    model_type = str(variant.configs.get(CONFIG_FILE, {}).get("model_type"))
    target = next((v for key, v in _STACK_LAYOUTS.items() if model_type.startswith(key)), None)
    if target is None:
        return variant
    layout, tensors = variant.layout, dict(variant.tensors)
    for number, layer in layout.layers.items():
        if layer.stacks or layer.ids != list(range(layout.model_config.expert_count or 0)):
            continue
        experts = [layout.get_expert(number, id_) for id_ in layer.ids]
        if _can_stack(experts):
            for name, stack in _iter_stacks(experts, tensors, target):
                tensors[f"{layer.block.name}.{name}"] = stack
    return variant.derive(tensors, variant.configs)


def _can_stack(experts: Sequence[Expert]) -> bool:
    """Whether all experts have the same three matrices, with gate and up alike."""
    first, *others = (
        {
            name: {role: (tensor.dtype, tensor.shape) for role, tensor in weight.tensors.items()}
            for name, weight in expert.projections.items()
            if weight.row_layout == "all" and not weight.transposed
        }
        for expert in experts
    )
    is_complete = first.keys() == set(PROJECTIONS) and first[GATE] == first[UP]
    return is_complete and all(other == first for other in others)


def _iter_stacks(
    experts: Sequence[Expert], tensors: dict[str, OutputTensor], target: _StackLayout
) -> Iterator[tuple[str, OutputTensor]]:
    """Removes the experts' own tensors from `tensors`."""
    for name, projections in ((target.fused_name, (GATE, UP)), (target.down_name, (DOWN,))):
        for role in experts[0].projections[projections[0]].tensors:
            members = [
                tensors.pop(expert.projections[projection].tensor_names[role])
                for expert in experts
                for projection in projections
            ]
            row_count, *rest = members[0].shape
            shape = (row_count * len(projections), *rest)
            interleaves = target.is_interleaved and len(projections) > 1
            transposes = target.is_transposed and bool(rest)
            arrangement = Arrangement((shape[0], rest[0] if rest else 1), interleaves, transposes)
            stack = OutputTensor(
                members[0].dtype,
                (len(experts), *(shape[::-1] if transposes else shape)),
                sum(member.length for member in members),
                [piece for member in members for piece in member.pieces],
                arrangement if interleaves or transposes else None,
            )
            yield (name if role == "weight" else f"{name}_{role}"), stack
