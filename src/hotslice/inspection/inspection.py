"""The result of `hotslice inspect`, as data and as text."""

from collections import Counter
from typing import Any

from tabulate import tabulate

from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.errors import escape_unprintable
from hotslice.formatting import format_count, format_list, format_ranges
from hotslice.inspection.config_warnings import format_layers, iter_config_warnings
from hotslice.inspection.groups import ModuleGroup, get_layer_number, group_modules
from hotslice.modeling.modules import Module, list_modules
from hotslice.sizes import format_size

MAX_ROWS = 200
_MAX_TEXT_LENGTH = 200


class Inspection:
    def __init__(self, metadata: CheckpointMetadata) -> None:
        self.layout = layout = metadata.layout
        self.location = metadata.location
        self.shard_count = len(metadata.files)
        self.modules = list_modules(layout)
        self.groups = group_modules(self.modules)
        self.warnings = list(iter_config_warnings(layout, self.modules))
        self.settings = layout.model_config.parse_quantization_config().settings
        family = layout.model_config.config.get("model_type")
        self.family = family if isinstance(family, str) else None
        self.expert_counts: dict[int, int] = {}
        self.expert_sizes: Counter[int] = Counter()
        for number in layout.layers:
            sizes = layout.get_expert_sizes(number)
            self.expert_counts[number] = len(sizes)
            self.expert_sizes.update(sizes.values())

    @property
    def size(self) -> int:
        return sum(module.size for module in self.modules)

    @property
    def declaration(self) -> dict[str, str]:
        keys = ("quant_method", "format", "quant_algo")
        return {key: self.settings[key] for key in keys if isinstance(self.settings.get(key), str)}

    def to_dict(self) -> dict[str, Any]:
        return {
            "location": str(self.location),
            "family": self.family,
            "layers": self.layout.layer_count,
            "mtp_layers": sorted(self.layout.mtp_layers),
            "experts": sum(self.expert_counts.values()),
            "experts_per_layer": self.expert_counts,
            "bytes_per_expert": [
                {"bytes": size, "experts": count} for size, count in self.expert_sizes.most_common()
            ],
            "bytes": self.size,
            "tensors": len(self.layout.tensors),
            "shards": self.shard_count,
            "declaration": self.declaration,
            "mismatches": sum(bool(module.comparison.mismatch) for module in self.modules),
            "warnings": self.warnings,
            "modules": [_serialize_module(module) for module in self.modules],
        }

    def format_text(self) -> str:
        tensors = format_count(len(self.layout.tensors), "tensor")
        shards = format_count(self.shard_count, "shard")
        fields = {
            "Location": str(self.location),
            "Family": self.family or "not named in the config",
            "Size": f"{format_size(self.size)}: {tensors} in {shards}",
            "Layers": str(self.layout.layer_count),
            "Experts": self.layout.unreadable_reason or "no routed experts",
            **self._describe_experts(),
            "Declared": ", ".join(map(" ".join, self.declaration.items())) or "no quantization",
        }
        # Beyond MAX_ROWS, the rows without a mismatch are omitted first.
        kept = {id(g) for g in sorted(self.groups, key=lambda g: not g.mismatch)[:MAX_ROWS]}
        shown = [group for group in self.groups if id(group) in kept]
        table = tabulate(
            map(_format_row, shown),
            ["", "modules", "layers", "count", "size", "stored", "declared"],
            colalign=("left",) * 3 + ("right",) * 2 if shown else None,
            disable_numparse=True,
        )
        if omitted_count := len(self.groups) - len(shown):
            table += (
                f"\n... and {format_count(omitted_count, 'more group')}; --json lists every module."
            )
        heading = "\n".join(
            f"{name:<12}{truncate_text(value, 2 * _MAX_TEXT_LENGTH)}"
            for name, value in fields.items()
        )
        return "\n\n".join([heading, table, "\n".join(self._format_mismatches(shown))])

    def _describe_experts(self) -> dict[str, str]:
        if not self.expert_sizes:
            return {}
        counts, mtp = self.expert_counts.values(), self.layout.mtp_layers
        count_range = " to ".join(map(str, sorted({min(counts), max(counts)})))
        separator = f": {count_range} in each of" if len(counts) > 1 else " in"
        experts = f"{sum(counts):,}{separator} {format_layers(list(self.expert_counts))}"
        sizes = sorted({min(self.expert_sizes), max(self.expert_sizes)})
        return {
            "Experts": experts
            + (f" (multi-token prediction: {format_ranges(mtp)})" if mtp else ""),
            "Per expert": " to ".join(map(format_size, sizes)),
        }

    def _format_mismatches(self, shown: list[ModuleGroup]) -> list[str]:
        lines = [f"! {truncate_text(warning, 2 * _MAX_TEXT_LENGTH)}" for warning in self.warnings]
        for group in (group for group in shown if group.mismatch):
            name = format_list((truncate_text(module.name) for module in group.modules), 1)
            lines.append(f"! {name}: {truncate_text(group.mismatch or '')}")
        if count := sum(len(group.modules) for group in self.groups if group.mismatch):
            return [f"Mismatch in {format_count(count, 'module')}:", *lines]
        if self.settings and not any(group.declared for group in self.groups):
            lines.append("hotslice does not understand the quantization config; nothing compared.")
        return lines or ["The tensors agree with the config."]


def truncate_text(text: str, limit: int = _MAX_TEXT_LENGTH) -> str:
    """A checkpoint's text, safe for a terminal."""
    return escape_unprintable(text if len(text) <= limit else f"{text[:limit]}...")


def _format_row(group: ModuleGroup) -> list[str]:
    return [
        "!" if group.mismatch else "",
        truncate_text(group.pattern),
        format_ranges(group.layers, 5) if group.layers else "",
        f"{len(group.modules):,}",
        format_size(group.size),
        group.stored,
        truncate_text(group.declared or "-"),
    ]


def _serialize_module(module: Module) -> dict[str, Any]:
    comparison = module.comparison
    return {
        "name": module.name,
        "layer": get_layer_number(module),
        "stored": comparison.stored,
        "declared": comparison.declared,
        "mismatch": comparison.mismatch,
        "shape": comparison.format.shape if comparison.format else None,
        "block": comparison.format.block if comparison.format and comparison.is_quantized else None,
        "bytes": module.size,
    }
