"""Refusing a selection whose pruned model would not load, or would route wrongly."""

from hotslice.checkpoint.families import COUNT_KEYS
from hotslice.checkpoint.routers import (
    find_unassigned_expert_tensor,
    find_unknown_expert_vector,
    find_unsliceable_reason,
)
from hotslice.errors import HotsliceError
from hotslice.export.pruning_layout import KeptExperts, PruningLayout
from hotslice.formatting import format_ranges
from hotslice.selection.router import require_routable

_FETCH_ONLY = "Use another checkpoint as `source`, or fetch the experts without pruning."


def require_prunable(pruning_layout: PruningLayout, kept: KeptExperts) -> None:
    model_config = pruning_layout.layout.model_config
    pruning_layout.layout.require_experts()
    if problem := _find_source_problem(pruning_layout, kept):
        raise HotsliceError(f"{model_config.location} cannot be pruned: {problem}")
    _require_every_layer(pruning_layout, kept)
    require_routable(
        kept,
        expert_count=pruning_layout.expert_count,
        top_k=model_config.top_k or 1,
        group_count=model_config.group_count or 0,
        topk_group=model_config.top_k_groups,
    )


def _find_source_problem(pruning_layout: PruningLayout, kept: KeptExperts) -> str | None:
    """Why no selection of the layers in `kept` can be pruned, with the remedy."""
    layout, count = pruning_layout.layout, pruning_layout.expert_count
    if layout.family.unprunable_reason:
        return f"{layout.family.unprunable_reason}. {_FETCH_ONLY}"
    if not layout.model_config.config:
        return "it has no config.json. Use a copy in transformers' format as `source`."
    if count < 1:
        return (
            f"its config.json has no expert count ({', '.join(COUNT_KEYS)}). "
            "Use the whole model as `source`."
        )
    for number in kept:
        layer = layout.layers[number]
        if layer.ids[-1] >= count or layer.stacked_count not in (0, count):
            return (
                f"layer {number} holds experts {format_ranges(layer.ids)}, but config.json "
                f"declares {count}. Correct the config, or use another copy."
            )
        router, axes = pruning_layout.routers[number], pruning_layout.get_router_axes(number)
        if reason := find_unsliceable_reason(router, axes, count, layout.model_config.hidden_size):
            return f"in layer {number}, {reason}. {_FETCH_ONLY}"
    name = find_unassigned_expert_tensor(layout)
    if name and not (layout.is_mtp(name) and pruning_layout.list_dropped_mtp_layers(kept)):
        return (
            f"{name!r} is in no supported layout, so its layer would keep all of its experts "
            f"under a smaller expert count. {_FETCH_ONLY}"
        )
    if name := find_unknown_expert_vector(layout, pruning_layout.routers):
        return f"{name!r} may have an entry for each expert, but its role is unknown. {_FETCH_ONLY}"
    return None


def _require_every_layer(pruning_layout: PruningLayout, kept: KeptExperts) -> None:
    layout = pruning_layout.layout
    if missing := layout.layers.keys() - layout.mtp_layers - kept.keys():
        raise HotsliceError(
            "A pruned model needs experts in every MoE layer, but none are selected in layer "
            f"{format_ranges(missing)}. Add them to the assignment, and leave "
            f"them out of `skip_layers`."
        )
    dropped = pruning_layout.list_dropped_mtp_layers(kept)
    if 0 < len(dropped) < len(layout.mtp_layers):
        raise HotsliceError(
            "A pruned model keeps every MTP layer or none, but no experts are selected in layer "
            f"{format_ranges(dropped)}. Add them, or put "
            f"{format_ranges(layout.mtp_layers)} in `skip_layers`."
        )
