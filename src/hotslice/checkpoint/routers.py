"""The tensors outside a layer's experts that have an entry for each of them."""

import math
from collections.abc import Mapping

from hotslice.checkpoint import families
from hotslice.checkpoint.expert_layers import is_other_tower
from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.weight import TensorInfo

# The roles of a quantized router's tensors that have an entry for each input column.
_COLUMN_ROLES = ("pre_quant_scale", "g_idx", "weight_g_idx")
# The roles whose words each hold the zero points of several experts.
_PACKED_ZERO_ROLES = ("qzeros", "weight_zero_point")


def find_routers(layout: Layout) -> dict[int, dict[str, TensorInfo]]:
    """By layer: the router's weights and biases, and other tensors named for routed experts."""
    routers: dict[int, dict[str, TensorInfo]] = {number: {} for number in layout.layers}
    for name in layout.non_expert_names:
        number = layout.find_layer(name)
        if number in routers and _is_router_tensor(name, layout, number):
            routers[number][name] = layout.tensors[name]
    return routers


def count_extra_router_outputs(layout: Layout) -> int:
    """The router outputs that follow the routed experts', such as LongCat's zero experts."""
    extra = layout.family.extra_router_outputs
    return extra if isinstance(extra, int) else max(layout.model_config.get_int(extra) or 0, 0)


def find_expert_axis(
    tensor: TensorInfo, experts: int, name: str = "", extra_outputs: int = 0
) -> int | None:
    """The axis of `experts` entries, or of `extra_outputs` more; None unless each is whole bytes.

    `name` decides where the shape cannot: scales have entries for experts only on their first axis.
    """
    axes, role = list(range(len(tensor.shape))), name.rpartition(".")[2]
    if role in _COLUMN_ROLES:
        return None
    if families.EXPERT_AXIS_IS_LAST.search(name):
        axes.reverse()
    elif "scale" in role:
        axes = axes[:1]
    axis = next((a for a in axes if tensor.shape[a] in (experts, experts + extra_outputs)), None)
    if axis is None or not tensor.length or tensor.length % math.prod(tensor.shape[: axis + 1]):
        return None
    return axis


def find_unsliceable_reason(
    router: Mapping[str, TensorInfo], axes: Mapping[str, int], experts: int, hidden: int | None
) -> str | None:
    """Why copying bytes along `axes` does not prune `router`; None if it does."""
    for name, tensor in router.items():
        if name.endswith(_PACKED_ZERO_ROLES) and tensor.dtype == "I32":
            return f"{name!r} packs several experts into each word, so it cannot be sliced"
    for name, tensor in router.items():
        if name.endswith(families.HASH_TABLE):
            return f"{name!r} maps each token id to fixed experts, so there is no router to mask"
        if name not in axes and math.prod(tensor.shape) > 1 and tensor.shape != (hidden,):
            return f"{name!r}, with shape {list(tensor.shape)}, has no axis of {experts} experts"
    if not any(len(router[name].shape) == 2 for name in axes):
        return "it has no router that hotslice recognises"
    return None


def find_unknown_expert_vector(
    layout: Layout, routers: Mapping[int, Mapping[str, TensorInfo]]
) -> str | None:
    """A parameter of an experts' block that is not in `routers`, but is shaped like their bias."""
    count = layout.model_config.expert_count
    if count == layout.model_config.hidden_size:
        return None
    known = {name for router in routers.values() for name in router}
    blocks = {layer.block.name for layer in layout.layers.values()}
    for name in layout.non_expert_names:
        is_unknown = name.rpartition(".")[0] in blocks and name not in known
        if is_unknown and layout.tensors[name].shape in ((count,), (1, count)):
            return name
    return None


def find_unassigned_expert_tensor(layout: Layout) -> str | None:
    """A tensor of the language model's routed experts that belongs to none of `layout.layers`."""
    blocks = {layer.block.name for layer in layout.layers.values()}
    for name in layout.non_expert_names:
        block, found, _ = name.partition(".experts.")
        is_unassigned = found and block not in blocks
        if is_unassigned and not (is_other_tower(block) or _is_shared_or_attention(block)):
            return name
    return None


def _is_shared_or_attention(path: str) -> bool:
    return bool(families.ATTENTION.search(path) or families.SHARED_EXPERT.search(path))


def _is_router_tensor(name: str, layout: Layout, layer: int) -> bool:
    block = layout.layers[layer].block
    if not name.startswith(block.tower):
        return False
    path = name[len(block.tower) :]
    if _is_shared_or_attention(path) or families.NO_EXPERT_AXIS.search(path):
        return False
    is_in_block = name.startswith(f"{block.name}.")
    return bool(
        families.ROUTER_IN_LAYER.search(path)
        or (is_in_block and families.ROUTER_IN_BLOCK.match(name, len(block.name) + 1))
    )
