"""The constraints that routers and serving kernels put on a selection."""

import math
from collections.abc import Iterable, Mapping, Sequence

from hotslice.errors import HotsliceError
from hotslice.formatting import format_count, format_list
from hotslice.selection.inventory import Inventory

# The cases that vLLM's DeepSeek-V4 routing kernel is compiled for.
_DEEPSEEK_V4_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 576)
_UNIFORM_HINT = "or give scores with `keep` and `uniform: true`."


def split_by_group(ids: Iterable[int], expert_count: int, group_count: int) -> list[list[int]]:
    """Partition `ids` by router group, preserving their order."""
    if expert_count % group_count:
        raise HotsliceError(
            f"The checkpoint's {expert_count} experts do not form {group_count} equal router "
            "groups. Use the whole checkpoint as `source`."
        )
    groups: list[list[int]] = [[] for _ in range(group_count)]
    for expert in ids:
        groups[expert * group_count // expert_count].append(expert)
    return groups


def require_uniform(
    experts: Mapping[int, Sequence[int]], expert_count: int, group_count: int, subject: str
) -> None:
    """Raise if layers or router groups differ in size. `subject` starts the message."""
    layer_by_count = {len(ids): layer for layer, ids in experts.items()}
    if len(layer_by_count) > 1:
        low, high = min(layer_by_count), max(layer_by_count)
        raise HotsliceError(
            f"{subject} needs equal counts, but layer {layer_by_count[low]} has "
            f"{format_count(low, 'expert')} and layer {layer_by_count[high]} has {high}. "
            f"Make them equal, {_UNIFORM_HINT}"
        )
    for layer, ids in experts.items():
        sizes = list(map(len, split_by_group(ids, expert_count, group_count)))
        if len(set(sizes)) > 1:
            raise HotsliceError(
                f"The router needs {group_count} equal groups of contiguous ids, but layer {layer} "
                f"keeps {sizes[:64]}. Keep equally many of each group, {_UNIFORM_HINT}"
            )


def require_routable(
    experts: Mapping[int, Sequence[int]],
    *,
    expert_count: int,
    top_k: int,
    group_count: int | None,
    topk_group: int | None,
) -> None:
    """Raise if a model that is pruned to `experts` would not load, or would route incorrectly.

    `expert_count` is the count before pruning. `group_count` is 0 or None for an ungrouped router.
    """
    group_count = max(group_count or 0, 0)
    count = min(map(len, experts.values()))
    require_uniform(experts, expert_count, group_count or 1, "A pruned model")
    if count < top_k:
        raise HotsliceError(
            f"The router activates {top_k} experts for each token, but only {count} are selected "
            f"in a layer. Keep at least {top_k}."
        )
    if group_count:
        minimum = _get_min_group_size(top_k, topk_group or group_count)
        if count < minimum * group_count:
            raise HotsliceError(
                f"The router needs at least {minimum} experts in each group, and it has "
                f"{format_count(group_count, 'group')}. Keep at least {minimum * group_count} "
                "in a layer."
            )


def _get_min_group_size(top_k: int, topk_group: int) -> int:
    # A group's score is the sum of its top two, and the active groups must contain top-k experts.
    return max(2, math.ceil(top_k / max(topk_group, 1)))


def _find_kernel_violation(count: int, inventory: Inventory) -> str | None:
    """Return the first kernel constraint that `count` experts in a layer violate."""
    top_k, group_count = inventory.top_k, inventory.group_count
    topk_group = inventory.topk_group or group_count
    if inventory.model_type.startswith("deepseek_v4") and count not in _DEEPSEEK_V4_COUNTS:
        counts = format_list(_DEEPSEEK_V4_COUNTS, len(_DEEPSEEK_V4_COUNTS))
        return f"vLLM's DeepSeek-V4 router accepts only the counts {counts}"
    if count % 4:
        return "FlashInfer's MoE kernels require a multiple of 4"
    if count <= top_k:
        return f"FlashInfer's MoE kernels require more experts than top-k ({top_k})"
    if topk_group * (count // group_count) <= top_k:
        return (
            f"FlashInfer's MoE kernels require more than top-k ({top_k}) experts in "
            f"`topk_group` ({topk_group}) of the {group_count} groups"
        )
    return None


def list_servable_counts(inventory: Inventory) -> list[int]:
    """Return, in ascending order, the expert counts that the router and the kernels accept."""
    step = inventory.group_count
    return [
        count
        for count in range(2 * step, inventory.expert_count + 1, step)
        if not _find_kernel_violation(count, inventory)
    ]


def format_kernel_warning(count: int, inventory: Inventory) -> str | None:
    """Return a warning if serving kernels reject a model that is pruned to `count` experts."""
    violation = _find_kernel_violation(count, inventory)
    if not violation or count == inventory.expert_count:
        return None
    counts = list_servable_counts(inventory)
    nearest = [n for n in counts if n < count][-1:] + [n for n in counts if n > count][:1]
    remedy = f" Keep {' or '.join(map(str, nearest))} to satisfy this." if nearest else ""
    return (
        f"Some engines cannot serve a model with {format_count(count, 'expert')} in a layer: "
        f"{violation}.{remedy}"
    )
