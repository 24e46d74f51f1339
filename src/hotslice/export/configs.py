"""The configs of the pruned model."""

import copy

from hotslice.checkpoint.families import COUNT_KEYS, MTP_KEYS
from hotslice.checkpoint.model_config import (
    CONFIG_FILE,
    QUANT_CONFIG_FILE,
    find_config_sections,
    find_mtp_sections,
)
from hotslice.export.pruning_layout import KeptExperts, PruningLayout
from hotslice.export.renumbering import Section, SettingsRenumberer, get_subsections
from hotslice.formats.quantization_config import QUANTIZATION_KEYS


def build_pruned_configs(pruning_layout: PruningLayout, kept: KeptExperts) -> dict[str, Section]:
    """By file name."""
    layout = pruning_layout.layout
    model_config = layout.model_config
    config, quant_config = copy.deepcopy((model_config.config, model_config.hf_quant_config))
    renumberer = SettingsRenumberer(layout, kept)
    for section in find_mtp_sections(config):
        _replace_expert_count(section, pruning_layout.expert_count, len(next(iter(kept.values()))))
    for section in find_config_sections(config):
        for settings in get_subsections(section, *QUANTIZATION_KEYS):
            renumberer.update(settings)
    for settings in get_subsections(quant_config, "quantization") or [quant_config]:
        renumberer.update(settings)
    if not pruning_layout.keeps_mtp(kept):
        remove_mtp_layers(config, layout.layer_count, model_config.mtp_layer_count or 0)
    return {CONFIG_FILE: config} | ({QUANT_CONFIG_FILE: quant_config} if quant_config else {})


def remove_mtp_layers(config: Section, layer_count: int, mtp_layer_count: int) -> None:
    """Make `config` declare no multi-token prediction layers."""
    for section in find_mtp_sections(config):
        for key, value in section.items():
            if key in MTP_KEYS and value:
                section[key] = False if isinstance(value, bool) else 0
            # Some configs continue their per-layer lists through the MTP layers.
            elif isinstance(value, list) and len(value) == layer_count + mtp_layer_count:
                section[key] = value if "token" in key else value[:layer_count]


def _replace_expert_count(section: Section, old: int, new: int) -> None:
    for key in section.keys() & {*COUNT_KEYS, "moe_capacity"}:
        if isinstance(section[key], list):
            section[key] = [new if count == old else count for count in section[key]]
        elif section[key] == old and key in COUNT_KEYS:
            section[key] = new
    for overrides in get_subsections(section, "per_layer_config"):
        for layer_section in get_subsections(overrides, *overrides):
            _replace_expert_count(layer_section, old, new)
