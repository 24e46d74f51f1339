"""Giving kept experts their new ids, in tensor names and in quantization configs."""

import re
from functools import cached_property
from typing import Any

from hotslice.checkpoint.expert_layers import is_other_tower
from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.naming import parse_block
from hotslice.errors import HotsliceError
from hotslice.export.pruning_layout import KeptExperts
from hotslice.formats.quantization_config import IGNORE_LISTS, Patterns

MAX_PATTERN_MATCHES = 5_000_000
_MODULE_LISTS = {*IGNORE_LISTS, "llm_int8_skip_modules", "targets"}
_MODULE_TABLES = ("quantized_layers", "layer_quant_config", "extra_config")
_SINGLE_EXPERT = re.compile(r"([\w.]+)\.experts\.(\d{1,6})((?:\.[\w.*]*)?)", re.ASCII)
_ID_PATTERN = re.compile(r"[\d\[?]")

Section = dict[str, Any]


def renumber_expert(name: str, old: int, new: int) -> str:
    return name.replace(f".experts.{old}.", f".experts.{new}.", 1)


def get_subsections(section: Section, *keys: str) -> list[Section]:
    return [section[key] for key in keys if isinstance(section.get(key), dict)]


class SettingsRenumberer:
    """Makes each entry of a quantization config match the same experts under their new ids."""

    def __init__(self, layout: Layout, kept: KeptExperts) -> None:
        self._layout, self._match_count = layout, 0
        self._new_ids = {n: {old: new for new, old in enumerate(ids)} for n, ids in kept.items()}
        self._layers = {
            (layer.block.is_mtp, layer.block.number): number
            for number, layer in layout.layers.items()
        }

    def update(self, settings: Section) -> None:
        """Rewrite `settings` in place."""
        for section in (settings, *get_subsections(settings, "sparsity_config")):
            self._update_lists(section)
        for key in _MODULE_TABLES:
            for table in get_subsections(settings, key):
                settings[key] = {new: table[old] for old in table for new in self._renumber(old)}
        for table in get_subsections(settings, "dynamic"):
            settings["dynamic"] = {
                new: table[old] for old in table for new in self._renumber_expression(old)
            }
        for groups in get_subsections(settings, "config_groups"):
            for name, group in list(groups.items()):
                if isinstance(group, dict) and group.get("targets"):
                    self._update_lists(group)
                    if not group["targets"]:
                        del groups[name]

    def _update_lists(self, settings: Section) -> None:
        for key in _MODULE_LISTS:
            if isinstance(settings.get(key), list):
                settings[key] = [new for old in settings[key] for new in self._renumber(old)]

    def _renumber_expression(self, key: str) -> list[str]:
        """A key of GPTQModel's `dynamic` is a regular expression after an optional sign."""
        sign = key[:2] if key.startswith(("-:", "+:")) else ""
        pattern = f"re:{key.removeprefix(sign)}"
        entries = self._renumber(pattern)
        return [key] if entries == [pattern] else [f"{sign}{re.escape(e)}$" for e in entries]

    def _renumber(self, entry: Any) -> list[Any]:
        """The entries that replace a module's name or a pattern."""
        if not isinstance(entry, str) or not _ID_PATTERN.search(entry.partition("experts")[2]):
            return [entry]
        single = _SINGLE_EXPERT.fullmatch(entry)
        if single and is_other_tower(single[1]):
            return [entry]
        layer = self._find_layer(entry)
        if single and layer is not None:
            new = self._new_ids.get(layer, {}).get(int(single[2]))
            return [] if new is None else [f"{single[1]}.experts.{new}{single[3]}"]
        # A name that starts inside a layer, such as `mlp.experts.7`, applies to every layer.
        pattern = f"*.{entry}" if single and not parse_block(single[1]) else entry
        layers = [number for number in self._new_ids if layer in (None, number)]
        patterns = Patterns([pattern])
        before, after = self._match_modules(patterns, layers)
        if before == after:
            return [entry]
        # A regular expression can also match modules outside the experts.
        return before + (self._match_non_expert_modules(patterns) if not single else [])

    def _find_layer(self, entry: str) -> int | None:
        """By index alone, as a config can spell the layers' prefix as the live model does."""
        head = entry.partition(".experts.")[0]
        block = parse_block(head) if re.fullmatch(r"[\w.]+", head) else None
        return self._layers.get((block.is_mtp, block.number)) if block else None

    def _match_modules(self, pattern: Patterns, layers: list[int]) -> tuple[list[str], list[str]]:
        """The new names of the modules that `pattern` matches before and after renumbering."""
        modules = [pair for layer in layers for pair in self._modules[layer]]
        self._count_matches(2 * len(modules))
        before = [new for old, new in modules if pattern.match(old)]
        return before, [new for _, new in modules if pattern.match(new)]

    def _match_non_expert_modules(self, pattern: Patterns) -> list[str]:
        self._count_matches(len(self._layout.non_expert_names))
        modules = dict.fromkeys(name.rpartition(".")[0] for name in self._layout.non_expert_names)
        return list(filter(pattern.match, modules))

    def _count_matches(self, count: int) -> None:
        self._match_count += count
        if self._match_count > MAX_PATTERN_MATCHES:
            raise HotsliceError(
                f"The quantization config of {self._layout.model_config.location} has too many "
                "patterns for single experts to renumber. Write them as plain module names."
            )

    @cached_property
    def _modules(self) -> dict[int, list[tuple[str, str]]]:
        """Each layer's kept modules, under their old and new names."""
        modules: dict[int, list[tuple[str, str]]] = {layer: [] for layer in self._new_ids}
        for layer, ids in self._new_ids.items():
            for old, new in ids.items():
                projections = self._layout.get_expert(layer, old).projections.values()
                for module in dict.fromkeys(projection.module for projection in projections):
                    modules[layer].append((module, renumber_expert(module, old, new)))
        return modules
