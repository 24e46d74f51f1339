"""Disagreements between a config and the tensors that belong to no single module."""

from collections.abc import Iterator

from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.routers import find_routers
from hotslice.formats.quantization_config import QuantizationConfig
from hotslice.formatting import format_count, format_ranges
from hotslice.inspection.candidates import describe_format_mismatch
from hotslice.modeling.modules import Module


def iter_config_warnings(layout: Layout, modules: list[Module]) -> Iterator[str]:
    model_config = layout.model_config
    expert_count = model_config.expert_count
    irregular = [n for n, layer in layout.layers.items() if len(layer.ids) != expert_count]
    if expert_count is not None and irregular:
        layers = format_layers(irregular)
        yield f"The config declares {expert_count} experts per layer, unlike {layers}."
    mtp_count = model_config.mtp_layer_count or 0
    if (
        mtp_count > 0
        and not layout.mtp_layers
        and not any(map(layout.is_mtp, layout.non_expert_names))
    ):
        yield (
            f"The config declares {format_count(mtp_count, 'multi-token prediction layer')}, "
            "but no tensor belongs to one."
        )
    quantization_config = model_config.parse_quantization_config()
    if mismatch := describe_format_mismatch(quantization_config.settings, modules):
        yield mismatch
    if routers := _list_unignored_routers(layout, modules, quantization_config):
        yield (
            f"The config's ignore list omits {format_count(len(routers), 'dense router')}, such as "
            f"{routers[0]}. An engine that builds routers as linear modules expects them quantized."
        )


def format_layers(numbers: list[int]) -> str:
    return f"layer{'s' if len(numbers) > 1 else ''} {format_ranges(numbers, 8)}"


def _list_unignored_routers(
    layout: Layout, modules: list[Module], config: QuantizationConfig
) -> list[str]:
    """A config with no ignore list, such as DeepSeek's, leaves every exclusion to the engine."""
    if not config.has_ignore_list:
        return []
    router_tensors = {name for tensors in find_routers(layout).values() for name in tensors}
    return [
        module.name
        for module in modules
        if module.kind == "Router"
        and module.tensors["weight"] in router_tensors
        and not module.comparison.mismatch
        and config.targets_as_linear(module.name)
    ]
