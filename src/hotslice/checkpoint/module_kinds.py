"""The kind of module that a weight belongs to, and its layer."""

import re
from typing import Literal, NamedTuple

from hotslice.checkpoint.expert_layers import is_other_tower
from hotslice.checkpoint.families import ROUTER_IN_LAYER
from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.weight import Weight
from hotslice.formats.schemes import AUXILIARY_ROLES

ModuleKind = Literal[
    "embedding",
    "attention",
    "norm",
    "router",
    "shared expert",
    "dense MLP",
    "head",
    "routed expert",
    "other",
]

# Searched for in a module's name, in this order.
_PATTERNS: dict[ModuleKind, re.Pattern[str]] = {
    "norm": re.compile(r"norm|(?:^|\.)ln(?:_[^.]*)?$"),
    "embedding": re.compile(r"(?:^|[._])(?:emb(?:ed(?:dings?)?)?(?:_[^.]*)?|wte|wpe)$"),
    "head": re.compile(r"(?:^|[._])(?:head|unembed)$|^output$"),
    "shared expert": re.compile(r"shared?_(?:expert|mlp)"),
    "attention": re.compile(r"attn|attention|\.mixer\.[qkvo]_proj"),
    "router": re.compile(rf"\.gate(?:_kernel)?\b|{ROUTER_IN_LAYER.pattern}"),
    "dense MLP": re.compile(r"\.(?:mlp|mlps|ffn|feed_forward)\.|\.mixer\.(?:up|down)_proj"),
}


class ModuleClass(NamedTuple):
    kind: ModuleKind
    layer: int | None  # None outside the decoder and MTP layers


def classify_weight(layout: Layout, weight: Weight) -> ModuleClass:
    if weight.key:
        return ModuleClass("routed expert", weight.key.layer)
    return classify_module(layout, weight.module)


def classify_module(layout: Layout, module: str) -> ModuleClass:
    """For a module outside the routed experts. All of a vision or audio tower is `other`."""
    layer = layout.find_layer(module)
    if layer is None and is_other_tower(module):
        return ModuleClass("other", None)
    kinds = (kind for kind, pattern in _PATTERNS.items() if pattern.search(module))
    return ModuleClass(next(kinds, "other"), layer)


def find_declaration_kind(
    layout: Layout, weight: Weight
) -> Literal["Linear", "Embedding", "Router"] | None:
    """The `kind` for `QuantizationConfig.get_spec`; None for a weight that no config declares."""
    if weight.key:
        return "Linear"
    ranks = [len(t.shape) for role, t in weight.tensors.items() if role not in AUXILIARY_ROLES]
    is_single = len(ranks) == 1 and "weight" in weight.tensors
    if weight.name == weight.module or (is_single and ranks != [2]):
        return None
    kind = classify_module(layout, weight.module).kind
    if kind == "embedding" or (kind == "other" and "embed" in weight.module):
        return "Embedding"
    is_router = kind == "router" or weight.module.endswith("expert_gate")
    return "Router" if is_single and is_router else "Linear"
