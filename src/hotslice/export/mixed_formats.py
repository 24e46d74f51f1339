"""Refusing a mix of modules that an engine would not serve, or would compute wrongly."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from hotslice.checkpoint.layout import Layout
from hotslice.errors import HotsliceError
from hotslice.export.mixed_config import SourcedModule
from hotslice.export.renumbering import Section, get_subsections
from hotslice.modeling.modules import Module

# vLLM and SGLang concatenate the projections that match one of these.
_FUSED_PROJECTIONS = tuple(
    re.compile(rf"\.(?:{stems})$")
    for stems in (
        "[qkv]_proj",
        "gate_proj|up_proj|w1|w3",
        "q_a_proj|kv_a_proj_with_mqa",
        "in_proj_qkv|in_proj_z",
        "in_proj_a|in_proj_b",
    )
)


def require_servable_formats(modules: Sequence[SourcedModule], layouts: Sequence[Layout]) -> None:
    """One layer's experts share a format, and so do the projections that engines fuse."""
    experts, fused = defaultdict(list), defaultdict(list)
    for item in modules:
        name = item.module.name
        if item.module.experts:
            experts[layouts[item.checkpoint].find_layer(name)].append(item)
        for index, pattern in enumerate(_FUSED_PROJECTIONS):
            if pattern.search(name):
                fused[name.rpartition(".")[0], index].append(item)

    for groups, subject in ((experts, "the experts of a layer"), (fused, "fused projections")):
        for (checkpoint, first), *others in groups.values():
            for other in (module for index, module in others if index != checkpoint):
                stored = first.comparison.format
                if _get_signature(first) != _get_signature(other):
                    cause = f"are in different formats ({_describe(first)}, and {_describe(other)})"
                elif groups is fused and stored and stored.name == "nvfp4":
                    cause = "would have different global scales"
                else:
                    continue
                raise HotsliceError(
                    f"{first.name!r:.200} and {other.name!r:.200} {cause}, which vLLM and SGLang "
                    f"do not serve for {subject}. Make `export.replace` take both from one "
                    "checkpoint, or set `export.dtype`."
                )


def require_unfolded_layers(modules: Sequence[SourcedModule], layouts: Sequence[Layout]) -> None:
    """AWQ and rotations change a module's weights, and undo that in its neighbours'."""
    configs = [layout.model_config.parse_quantization_config() for layout in layouts]
    transforms = [config.settings.get("transform_config") or None for config in configs]
    if any(transform != transforms[0] for transform in transforms):
        raise HotsliceError(
            "The checkpoints of `export.replace` and the source differ in `transform_config`, so "
            "their weights are rotated differently. Use checkpoints with the same rotations."
        )
    origins = defaultdict(set)
    for checkpoint, module in modules:
        origins[layouts[checkpoint].find_layer(module.name)].add(checkpoint)
    for index, layout in enumerate(layouts):
        mixed = [n for n, found in origins.items() if n is not None and {index} < found]
        if mixed and configs[index].mentions_awq:
            raise HotsliceError(
                f"{layout.model_config.location} was quantized with AWQ, which moves factors "
                f"between the modules of a layer, so layer {mixed[0]} would compute wrong values "
                "with modules from two checkpoints. Make `export.replace` take whole layers."
            )


def list_expert_scheme_notes(settings: Section) -> list[str]:
    """transformers decodes the experts of all layers with one of compressed-tensors' groups."""
    groups = [g for s in get_subsections(settings, "config_groups") for g in s.values()]
    targets = (str(group.get("targets")) for group in groups if isinstance(group, dict))
    if sum(".experts" in text for text in targets) < 2:
        return []
    return [
        "transformers will not load this model correctly: it applies one scheme to the experts "
        "of every layer. Use an engine that chooses it by layer, or set `export.dtype`."
    ]


def _get_signature(module: Module) -> Any:
    stored = module.comparison.format
    if not module.comparison.is_quantized:
        return None
    group_size = stored.block[1] if stored and stored.block[1] < stored.shape[1] else None
    return module.comparison.stored, group_size, module.tensors.keys() - {"bias"}


def _describe(module: Module) -> str:
    return f"{module.comparison.stored} with {', '.join(sorted(module.tensors))}"
