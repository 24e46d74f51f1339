"""Modules that differ only in their numbers, grouped to keep a table of them short."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from hotslice.checkpoint.naming import parse_block
from hotslice.modeling.modules import Module, mask_numbers

OTHER_PARAMETERS = "norms, convolutions and other parameters"


@dataclass
class ModuleGroup:
    pattern: str  # `model.layers.*.mlp.experts.*.{gate_proj,up_proj}`
    stored: str
    declared: str | None
    mismatch: str | None
    layers: set[int] = field(default_factory=set)
    modules: list[Module] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(module.size for module in self.modules)


def get_layer_number(module: Module) -> int | None:
    # Truncated at `.experts.`, most names are equal and hit parse_block's cache.
    block = parse_block(module.name.partition(".experts.")[0])
    return block.number if block else None


def group_modules(modules: Iterable[Module]) -> list[ModuleGroup]:
    groups: dict[tuple[str, str, str | None, str | None], ModuleGroup] = {}
    for module in modules:
        key = (
            mask_numbers(module.name) if module.kind else OTHER_PARAMETERS,
            *module.comparison[:3],
        )
        group = groups.get(key) or groups.setdefault(key, ModuleGroup(*key))
        group.modules.append(module)
        if module.kind and (layer := get_layer_number(module)) is not None:
            group.layers.add(layer)

    siblings = defaultdict(list)
    for (pattern, *comparison), group in groups.items():
        parent = pattern.rpartition(".")[0] or pattern
        siblings[parent, *comparison, frozenset(group.layers)].append(group)
    merged = map(_merge_groups, siblings.values())
    return sorted(
        merged, key=lambda g: (g.pattern == OTHER_PARAMETERS, g.pattern, min(g.layers, default=0))
    )


def _merge_groups(siblings: list[ModuleGroup]) -> ModuleGroup:
    first = siblings[0]
    if len(siblings) == 1:
        return first
    leaves = ",".join(sorted(group.pattern.rpartition(".")[2] for group in siblings))
    return ModuleGroup(
        f"{first.pattern.rpartition('.')[0]}.{{{leaves}}}",
        first.stored,
        first.declared,
        first.mismatch,
        first.layers,
        [module for group in siblings for module in group.modules],
    )
