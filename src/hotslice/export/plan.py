"""All that is decided about an output model before a weight is fetched."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.checkpoint.model_config import CONFIG_FILE
from hotslice.checkpoint.module_kinds import classify_module
from hotslice.errors import HotsliceError
from hotslice.export.dequantization import dequantize_variant
from hotslice.export.dequantized_stacks import stack_experts
from hotslice.export.expert_map import ExpertMap, trace_original_ids
from hotslice.export.experts import prune_variant
from hotslice.export.mixed_formats import list_expert_scheme_notes
from hotslice.export.model import ExportPlan, ReplacedModules
from hotslice.export.pruning_layout import PruningLayout
from hotslice.export.replacement import Replacement, group_replaced_names, replace_modules
from hotslice.export.truncation import truncate_variant
from hotslice.export.validation import require_prunable
from hotslice.export.variant import ModelVariant
from hotslice.formats.quantization_config import get_inline_settings
from hotslice.modeling.plan_check import check_planned_model


class ExportSettings(NamedTuple):
    dtype: str | None = None  # as torch names it
    layer_count: int | None = None
    replacements: Sequence[Replacement] = ()


def build_export_plan(
    checkpoints: Sequence[CheckpointMetadata],
    settings: ExportSettings,
    kept: ExpertMap | None = None,
) -> tuple[ExportPlan, ModelVariant]:
    """`checkpoints` starts with the source. With `kept`, the model is pruned to those experts.

    Raises HotsliceError if the result would be no model that a loader could run.
    """
    source = checkpoints[0]
    variant = _apply_settings(checkpoints, settings)
    layout = variant.layout
    plan = ExportPlan(
        location=source.location,
        source_size=sum(file.size for file in source.files.values()),
        source_layer_count=source.layout.layer_count,
        dtype=settings.dtype,
        layer_count=settings.layer_count,
    )
    ids = {number: layer.ids for number, layer in layout.layers.items()}
    if settings.replacements and ids:
        _require_same_expert_ids(variant, checkpoints, ids)
    if kept is not None:
        ids = plan.kept = _restrict_selection(kept, settings, source)
        pruning_layout = PruningLayout(layout)
        require_prunable(pruning_layout, ids)
        plan.expert_count = pruning_layout.expert_count
        plan.dropped_mtp = pruning_layout.list_dropped_mtp_layers(ids)
        variant = prune_variant(variant, pruning_layout, ids)
    if ids:
        plan.original_ids = trace_original_ids(source, ids)
    if settings.replacements:
        plan.replaced = _describe_replacements(variant, checkpoints)
        plan.has_replaced_experts = any(
            variant.tensors[name].checkpoint
            for layer in variant.layout.layers.values()
            for name in layer.tensor_names
        )
    if settings.dtype:
        variant = stack_experts(variant)
    plan.size = sum(tensor.length for tensor in variant.tensors.values())
    plan.configs = {name: dict(config) for name, config in variant.configs.items()}
    # It names a weight file of the source.
    plan.configs.get(CONFIG_FILE, {}).pop("transformers_weights", None)
    return plan, variant


def check_export_plan(plan: ExportPlan, variant: ModelVariant, source: CheckpointMetadata) -> None:
    """Compare the model with what transformers expects, and add the notes to `plan`.

    The comparison sees weights as dequantized, so `dtype` alone cannot change its result.
    """
    if plan.kept or plan.layer_count or plan.replaced:
        shapes = {name: (tensor.dtype, tensor.shape) for name, tensor in variant.tensors.items()}
        plan.loader_notes = check_planned_model(source, plan.configs, shapes)
    if plan.has_replaced_experts:
        settings = get_inline_settings(variant.layout.model_config.sections)
        plan.loader_notes += list_expert_scheme_notes(settings)


def _apply_settings(
    checkpoints: Sequence[CheckpointMetadata], settings: ExportSettings
) -> ModelVariant:
    variant = ModelVariant.from_layout(checkpoints[0].layout)
    if settings.layer_count:
        variant = truncate_variant(variant, settings.layer_count)
    if settings.replacements:
        variant = replace_modules(
            variant,
            [checkpoint.layout for checkpoint in checkpoints],
            settings.replacements,
            layer_count=settings.layer_count,
            keeps_formats=settings.dtype is None,
        )
    if settings.dtype:
        model_configs = [checkpoint.model_config for checkpoint in checkpoints]
        variant = dequantize_variant(variant, model_configs, settings.dtype)
    return variant


def _require_same_expert_ids(
    variant: ModelVariant, checkpoints: Sequence[CheckpointMetadata], ids: ExpertMap
) -> None:
    """Two pruned models can have the same shapes, with different experts under each id."""
    layout = variant.layout
    routers = [n for n in layout.non_expert_names if classify_module(layout, n).kind == "router"]
    names = [*routers, *(name for layer in layout.layers.values() for name in layer.tensor_names)]
    source = checkpoints[0]
    for index in sorted({variant.tensors[name].checkpoint for name in names} - {0}):
        taken = {layout.find_layer(n) for n in names if variant.tensors[n].checkpoint == index}
        shared = {n: ids[n] for n in ids.keys() & taken & source.layout.layers.keys()}
        expected, actual = (trace_original_ids(c, shared) for c in (source, checkpoints[index]))
        if expected and actual and expected != actual:
            raise HotsliceError(
                f"{source.location} and {checkpoints[index].location} kept different experts when "
                "they were pruned, so `export.replace` cannot exchange their experts or routers. "
                "Prune both with one assignment, or use the `pruned` target on the originals."
            )


def _restrict_selection(
    kept: Mapping[int, list[int]], settings: ExportSettings, source: CheckpointMetadata
) -> ExpertMap:
    count = settings.layer_count
    if count and source.layout.layers and min(source.layout.layers) >= count:
        raise HotsliceError(
            f"The first {count:,} layers of {source.location} have no experts to prune. "
            "Raise `export.num_layers`, or use the `export` target."
        )
    return {layer: ids for layer, ids in kept.items() if not count or layer < count}


def _describe_replacements(
    variant: ModelVariant, checkpoints: Sequence[CheckpointMetadata]
) -> list[ReplacedModules]:
    names = group_replaced_names(variant)
    for index, checkpoint in enumerate(checkpoints[1:], 1):
        if index not in names:
            raise HotsliceError(
                f"The model would have no module of {checkpoint.location}: a later pattern "
                "overrides them, or they are MTP layers that pruning leaves out. Remove it from "
                "`export.replace`, or export first and prune the result."
            )
    return [ReplacedModules(checkpoints[i].location, names[i]) for i in sorted(names)]
