"""`export.num_layers`: the first decoder layers, with configs that describe those alone."""

import copy
import re
from typing import Any

from hotslice.checkpoint.expert_layers import is_other_tower
from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.model_config import CONFIG_FILE, QUANT_CONFIG_FILE, find_config_sections
from hotslice.checkpoint.naming import parse_block
from hotslice.errors import HotsliceError
from hotslice.export.configs import remove_mtp_layers
from hotslice.export.renumbering import Section, get_subsections
from hotslice.export.variant import ModelVariant
from hotslice.formats.patterns import strip_root_prefix
from hotslice.formats.quantization_config import QUANTIZATION_KEYS
from hotslice.formats.schemes import FLOAT_DTYPES
from hotslice.formatting import format_list

LAYER_COUNT_KEYS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer")
# Counts of layers from the first one on, and from the last one back.
_LEADING_COUNT_KEYS = (
    *("first_k_dense_replace", "max_window_layers", "num_dense_layers", "num_hash_layers"),
    "num_first_full_attention_layers",
)
_TRAILING_COUNT_KEYS = ("num_kv_shared_layers", "num_last_full_attention_layers")
_NESTED_KEYS = ("linear_attn_config", "sparse_attention_config", "attn_config")
# Lists of layer indices, as opposed to lists with a value for each layer.
_INDEX_LIST = re.compile(r"(?<!no_rope)_layers$|layer_(?:ids|indices|idxs?)$|_layers_enum$")
_ONE_BASED_KEYS = ("kda_layers", "full_attn_layers", "ple_layer_ids")
# These can have as many items as there are layers by coincidence.
_NOT_PER_LAYER = re.compile(
    r"token|architectures|vocab|rope_section|vis(?:ion|ual)|image|audio|mtp|time_step|_dims$"
    r"|_plan$|keys_to|^layers_to|encoder"
)
# Lists of per-layer parameters outside the layers, in Inkling and DiffusionGemma, with the layer
# that the first item belongs to.
_OUTSIDE_LISTS = {
    "model.llm.attn_res.attn_queries.": 1,
    "model.llm.attn_res.mlp_queries.": 0,
    "model.encoder.language_model.layers.": 0,
}
# Gemma's per-layer inputs, and the axis that has a block of entries for each layer.
_LAYER_AXES = {"embed_tokens_per_layer.weight": 1, "per_layer_model_projection.weight": 0}
# transformers gives the last layer of these full attention, whatever `layer_types` says.
_FULL_ATTENTION_LAST = ("gemma4", "diffusion_gemma")


def is_in_first_layers(layout: Layout, name: str, layer_count: int) -> bool:
    """Whether a truncated model keeps a tensor or module. It keeps all that is in no layer."""
    layer = layout.find_layer(name)
    if (block := parse_block(name)) and block.tower in _OUTSIDE_LISTS:
        layer = block.number + _OUTSIDE_LISTS[block.tower]
    return (layer or 0) < layer_count and not layout.is_mtp(name)


def truncate_variant(variant: ModelVariant, layer_count: int) -> ModelVariant:
    """Multi-token prediction layers go too, because they read the last layer's output."""
    layout, configs = variant.layout, copy.deepcopy(variant.configs)
    location, old_count = layout.model_config.location, layout.layer_count
    sections = find_config_sections(configs.get(CONFIG_FILE, {}))
    if layer_count > old_count:
        raise HotsliceError(
            f"`export.num_layers` is {layer_count:,}, but {location} has {old_count:,} decoder "
            "layers. Use that number or a smaller one."
        )
    if sections[0].get("is_encoder_decoder"):
        raise HotsliceError(
            f"{location} has an encoder and a decoder, so `export.num_layers` is ambiguous. "
            "Remove it."
        )

    _require_full_attention_last(sections, layer_count)

    remove_mtp_layers(sections[0], old_count, layout.model_config.mtp_layer_count or 0)
    original = copy.deepcopy(sections)
    for section in sections:
        for settings in (section, *get_subsections(section, *_NESTED_KEYS)):
            settings |= {
                k: _truncate_value(k, v, old_count, layer_count) for k, v in settings.items()
            }
    if layer_count < old_count and sections == original:
        raise HotsliceError(
            f"The config of {location} has no layer count ({', '.join(LAYER_COUNT_KEYS)}) that "
            f"equals its {old_count:,} layers. Correct the config, or remove `export.num_layers`."
        )
    inline = (s for section in sections for s in get_subsections(section, *QUANTIZATION_KEYS))
    for settings in (*inline, *get_subsections(configs, QUANT_CONFIG_FILE)):
        _remove_module_entries(settings, layout, layer_count)
    tensors = {
        n: t for n, t in variant.tensors.items() if is_in_first_layers(layout, n, layer_count)
    }
    for name, tensor in tensors.items():
        axis = _LAYER_AXES.get(".".join(name.split(".")[-2:]))
        if axis is not None and tensor.dtype in FLOAT_DTYPES and len(tensor.shape) == 2:
            size = tensor.shape[axis] // old_count * layer_count
            tensors[name] = tensor.select_entries(axis, list(range(size))) if size else tensor
    return variant.derive(tensors, configs)


def _require_full_attention_last(sections: list[Section], layer_count: int) -> None:
    for section in sections:
        model_type, types = str(section.get("model_type")), section.get("layer_types")
        if model_type.startswith(_FULL_ATTENTION_LAST) and isinstance(types, list):
            counts = [index + 1 for index, kind in enumerate(types) if kind == "full_attention"]
            if layer_count not in counts:
                raise HotsliceError(
                    f"The last layer of a {model_type!r:.60} model must have full attention. "
                    f"Set `export.num_layers` to one of {format_list(counts, 20)}."
                )


def _truncate_value(key: str, value: Any, old_count: int, new_count: int) -> Any:
    match value:
        case int() if key in LAYER_COUNT_KEYS and value == old_count:
            return new_count
        case int() if key in _LEADING_COUNT_KEYS:
            return min(value, new_count)
        case int() if key in _TRAILING_COUNT_KEYS:
            return max(value - (old_count - new_count), 0)
        case int() if key == "moe_layer_end_index":
            return min(value, new_count - 1)
        case dict() if key == "per_layer_config":
            return {k: v for k, v in value.items() if not _is_index_past(k, new_count)}
        case _ if _NOT_PER_LAYER.search(key):
            return value
        case str() if _INDEX_LIST.search(key):
            return ",".join(i for i in value.split(",") if not _is_index_past(i, new_count))
        case str() if key.endswith("override_pattern") and len(value) == old_count:
            return value[:new_count]
        case list() if _INDEX_LIST.search(key) and _has_distinct_integers(value):
            return [index for index in value if index < new_count + (key in _ONE_BASED_KEYS)]
        case list() if len(value) == old_count:
            return value[:new_count]
    return value


def _is_index_past(text: str, layer_count: int) -> bool:
    return bool(re.fullmatch(r" *\d{1,9} *", text, re.ASCII)) and int(text) >= layer_count


def _has_distinct_integers(items: list[Any]) -> bool:
    return all(type(item) is int for item in items) and len(set(items)) == len(items)


def _remove_module_entries(settings: Section, layout: Layout, layer_count: int) -> None:
    """Delete the list items and the keys, at any depth, that name a module of a removed layer."""
    tower = strip_root_prefix(layout.tower)

    def is_removed(entry: Any) -> bool:
        if not isinstance(entry, str):
            return False
        block = parse_block(entry.replace("\\.", ".").removeprefix("re:").rstrip("*$"))
        if block is None or is_other_tower(block.tower) or "|" in entry:
            return False
        # `layers.1*` also matches layer 10, which is removed whenever layer 1 is.
        is_decoder_layer = strip_root_prefix(block.tower) == tower
        return block.is_mtp or (is_decoder_layer and block.number >= layer_count)

    for key, value in list(settings.items()):
        if is_removed(key):
            del settings[key]
        elif isinstance(value, list):
            settings[key] = [entry for entry in value if not is_removed(entry)]
        elif isinstance(value, dict):
            had_targets = bool(value.get("targets"))
            _remove_module_entries(value, layout, layer_count)
            if had_targets and not value["targets"]:
                del settings[key]
