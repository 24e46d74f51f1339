"""Dividing a planned model into the parts that jobs write, and each part into shards."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from hotslice.checkpoint.layer_groups import group_layers
from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.checkpoint.model_config import CONFIG_FILE, find_config_sections
from hotslice.checkpoint.shards import partition_shards
from hotslice.export.expert_map import ORIGINAL_EXPERT_MAP
from hotslice.export.model import TRUNK, CheckpointFiles, ExportPlan, PartPlan, Shard
from hotslice.export.model_card import CARD_FILE, find_free_card_name
from hotslice.export.small_files import select_small_files
from hotslice.export.variant import ModelVariant
from hotslice.formats.quantization_config import get_inline_settings

ROUTERS_FILE = "model-routers.safetensors"
_MAX_AUTO_PART_SIZE = 4 * 10**9
_QUANTIZER_FILES = ("quantize_config.json", "quant_config.json")


def assign_expert_parts(layout: Layout, parts: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """For a pruned model: the part of each expert's tensor, given the layers of each part."""
    return {
        name: part
        for part, numbers in parts.items()
        for number in numbers
        if number in layout.layers
        for name in layout.layers[number].tensor_names
    }


def assign_layer_parts(variant: ModelVariant, part_size: int | None) -> dict[str, str]:
    """The part of each tensor that is in a layer. `part_size` counts the bytes that are read."""
    names: dict[int, list[str]] = defaultdict(list)
    sizes: Counter[int] = Counter()
    for name, tensor in variant.tensors.items():
        if (layer := variant.layout.find_layer(name)) is not None:
            names[layer].append(name)
            sizes[layer] += sum(t.length for piece in tensor.pieces for t in piece.tensors.values())
    parts = group_layers(sizes, part_size, max_auto_size=_MAX_AUTO_PART_SIZE)
    return {
        name: part for part, layers in parts.items() for layer in layers for name in names[layer]
    }


def build_part_plans(
    plan: ExportPlan,
    variant: ModelVariant,
    checkpoints: Sequence[CheckpointMetadata],
    part_names: Mapping[str, str],
) -> dict[str, PartPlan]:
    """A tensor that `part_names` lacks is in the trunk. Adds the files left out to `plan`."""
    groups: dict[str, Shard] = defaultdict(dict, {TRUNK: {}})
    routers: Shard = {}
    for name, tensor in variant.tensors.items():
        # Sliced routers have a shard of their own, so that a new selection rewrites no other.
        is_router = tensor.selection and variant.layout.find_layer(name) is not None
        (routers if is_router else groups[part_names.get(name, TRUNK)])[name] = tensor
    shards = {part: partition_shards(part, tensors) for part, tensors in groups.items()}
    shards[TRUNK] |= {ROUTERS_FILE: routers} if routers else {}
    parts = {part: _build_part(shards[part], checkpoints) for part in shards}

    source = checkpoints[0]
    small_files = select_small_files(source.model_config, source.listing, source.files)
    files = {file.name: file for file in small_files.files if file.name != ORIGINAL_EXPERT_MAP}
    plan.omissions = small_files.omissions
    settings = get_inline_settings(find_config_sections(plan.configs.get(CONFIG_FILE, {})))
    if plan.dtype or settings != get_inline_settings(source.model_config.sections):
        for name in _QUANTIZER_FILES:  # GPTQModel and AutoAWQ read these before config.json.
            if files.pop(name, None):
                plan.omissions[name] = "it describes the quantization of the source"
    if CARD_FILE in files:
        plan.source_card = find_free_card_name(files)
        files[plan.source_card] = files.pop(CARD_FILE)
    parts[TRUNK].small_files = files
    return parts


def _build_part(shards: dict[str, Shard], checkpoints: Sequence[CheckpointMetadata]) -> PartPlan:
    """It names only the files that it reads, so that a change elsewhere leaves it alone."""
    part = PartPlan(shards, {0: CheckpointFiles(checkpoints[0].location, {})})
    for shard in shards.values():
        for index, stored in PartPlan.list_stored_tensors(shard).items():
            names = sorted({tensor.shard for tensor in stored})
            empty = CheckpointFiles(checkpoints[index].location, {})
            files = part.checkpoints.setdefault(index, empty).files
            files |= {name: checkpoints[index].files[name] for name in names}
    return part
