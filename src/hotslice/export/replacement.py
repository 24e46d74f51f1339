"""`export.replace`: modules taken from other checkpoints, byte for byte."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import translate
from typing import NamedTuple

from hotslice.checkpoint.families import MTP_KEYS
from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.model_config import CONFIG_FILE, find_mtp_sections
from hotslice.errors import HotsliceError
from hotslice.export.dequantization import ACTIVATION_PARAMETER
from hotslice.export.mixed_config import SourcedModule, build_mixed_configs
from hotslice.export.mixed_formats import require_servable_formats, require_unfolded_layers
from hotslice.export.truncation import is_in_first_layers
from hotslice.export.variant import Configs, ModelVariant, OutputTensor
from hotslice.formats.schemes import Shape
from hotslice.modeling.modules import Module, list_modules
from hotslice.modeling.shape_check import describe_dense_model

# Such as `[10-12]` or `[3, 40-42]`, which a glob would read as a set of single characters.
_NUMBER_RANGES = re.compile(r"\[(\d{1,4}(?:(?:-|, ?)\d{1,4})+)\]", re.ASCII)


class Replacement(NamedTuple):
    pattern: str
    checkpoint: int

    def compile_pattern(self) -> re.Pattern[str]:
        """Matches `<name>.` for each module that the glob names, and for all that is inside it."""
        glob = f"{self.pattern.removesuffix('.weight')}.*"
        groups = map(_build_number_group, _NUMBER_RANGES.findall(glob))
        template = translate(_NUMBER_RANGES.sub("\0", glob))  # The schema allows no NUL.
        return re.compile(re.sub("\0", lambda _: next(groups), template))


def _build_number_group(ranges: str) -> str:
    """A regular expression for the numbers of `ranges`, such as `3, 40-42`."""
    bounds = [list(map(int, item.split("-"))) for item in ranges.split(",")]
    numbers = {number for b in bounds for number in range(min(b), max(b) + 1)}
    return f"(?:{'|'.join(map(str, sorted(numbers, reverse=True)))})"


def replace_modules(
    variant: ModelVariant,
    layouts: Sequence[Layout],
    replacements: Sequence[Replacement],
    *,
    layer_count: int | None,
    keeps_formats: bool,
) -> ModelVariant:
    """`layouts` has each checkpoint's. Where patterns overlap, the later one applies.

    Without `keeps_formats`, the result is to be dequantized, so its formats need no config.
    """
    originals = list_modules(variant.layout)
    available = {index: list_modules(layouts[index]) for index in {r[1] for r in replacements}}
    selected = {module.name: SourcedModule(0, module) for module in originals}
    configs = copy.deepcopy(variant.configs)
    for replacement in replacements:
        layout, pattern = layouts[replacement.checkpoint], replacement.compile_pattern()
        candidates = [
            module
            for module in available[replacement.checkpoint]
            if not layer_count or is_in_first_layers(layout, module.name, layer_count)
        ]
        taken = [module for module in candidates if pattern.match(f"{module.name}.")]
        removed = [module for module in originals if pattern.match(f"{module.name}.")]
        if not taken:
            scope = f" in the first {layer_count:,} layers" if layer_count else ""
            example = f", such as {candidates[-1].name!r:.200}" if candidates else ""
            raise HotsliceError(
                f"The `export.replace` pattern {replacement.pattern!r} matches no module{scope} "
                f"of {layout.model_config.location}. Write a glob for whole names{example}."
            )
        added = _find_added_mtp_modules(variant.layout, layout, taken)
        existing = [module for module in taken if module.name not in added]
        _require_same_shapes(variant.layout, removed, layout, existing)
        if added:
            _declare_mtp_layers(configs, variant.layout, layout)
        selected = {n: m for n, m in selected.items() if not pattern.match(f"{n}.")}
        selected |= {m.name: SourcedModule(replacement.checkpoint, m) for m in taken}

    modules = list(selected.values())
    if not any(map(layouts[0].is_mtp, variant.tensors)):
        _require_whole_mtp_layers(modules, layouts)
    require_unfolded_layers(modules, layouts)
    _require_tied_pair(modules, layouts[0])
    if keeps_formats:
        require_servable_formats(modules, layouts)
        model_configs = [layout.model_config for layout in (variant.layout, *layouts[1:])]
        configs = build_mixed_configs(configs, modules, model_configs)
    tensors = {
        name: OutputTensor.from_stored(layouts[checkpoint].tensors[name], checkpoint)
        if checkpoint
        else variant.tensors[name]
        for checkpoint, module in modules
        for name in module.tensors.values()
    }
    return variant.derive(tensors, configs)


def _find_added_mtp_modules(source: Layout, other: Layout, taken: Iterable[Module]) -> set[str]:
    if any(map(source.is_mtp, source.non_expert_names)):
        return set()
    return {module.name for module in taken if other.is_mtp(module.name)}


def _require_whole_mtp_layers(modules: Sequence[SourcedModule], layouts: Sequence[Layout]) -> None:
    names = {module.name for _, module in modules}
    for index in {i for i, module in modules if i and layouts[i].is_mtp(module.name)}:
        for module in list_modules(layouts[index]):
            is_required = not ACTIVATION_PARAMETER.search(module.name)
            if is_required and layouts[index].is_mtp(module.name) and module.name not in names:
                raise HotsliceError(
                    f"`export.replace` takes a part of the MTP layers of "
                    f"{layouts[index].model_config.location}, which the source lacks, but not "
                    f"{module.name!r:.200}. Add a pattern for all of them, or for none."
                )


def _require_tied_pair(modules: Sequence[SourcedModule], source: Layout) -> None:
    """Some checkpoints store a tied `lm_head`, which engines then do not read."""
    is_tied = any(section.get("tie_word_embeddings") for section in source.model_config.sections)
    origins = {
        checkpoint
        for checkpoint, module in modules
        if module.name.endswith(("lm_head", "embed_tokens")) and not source.is_mtp(module.name)
    }
    if is_tied and len(origins) > 1:
        raise HotsliceError(
            f"{source.model_config.location} sets `tie_word_embeddings`, so `lm_head` and "
            "`embed_tokens` are one weight. Make `export.replace` take both, or neither."
        )


def _require_same_shapes(
    source: Layout, removed: list[Module], other: Layout, taken: list[Module]
) -> None:
    """Shapes are compared as if dequantized, because each format packs its codes differently."""

    def get_shapes(layout: Layout, modules: list[Module]) -> dict[str, Shape]:
        shapes = describe_dense_model(layout, modules).shapes
        return {n: shape for n, shape in shapes.items() if not ACTIVATION_PARAMETER.search(n)}

    expected, actual = get_shapes(source, removed), get_shapes(other, taken)
    for name in expected | actual:
        if expected.get(name) != actual.get(name):
            in_source, in_other = (
                f"has shape {list(shapes[name])}" if name in shapes else "is absent"
                for shapes in (expected, actual)
            )
            raise HotsliceError(
                f"{name!r:.200} {in_source} in {source.model_config.location}, but {in_other} in "
                f"{other.model_config.location}. Name a copy of the same model in "
                "`export.replace`, or use a narrower pattern."
            )


def _declare_mtp_layers(configs: Configs, source: Layout, other: Layout) -> None:
    """Copy the MTP settings, and the per-layer lists that continue through the MTP layers."""
    sizes = [
        (layout.layer_count, layout.model_config.hidden_size, layout.model_config.expert_count)
        for layout in (source, other)
    ]
    if sizes[0] != sizes[1]:
        raise HotsliceError(
            f"The MTP layers of {other.model_config.location} do not fit the source: its layer "
            f"count, hidden size and expert count are {sizes[1]}, not {sizes[0]}. Name a copy of "
            "the same model in `export.replace`."
        )
    sections = find_mtp_sections(configs.get(CONFIG_FILE, {}))
    other_sections = find_mtp_sections(other.model_config.config)
    for section, other_section in zip(sections, other_sections, strict=False):
        for key, value in other_section.items():
            is_longer = isinstance(value, list) and value[: source.layer_count] == section.get(key)
            if key in MTP_KEYS or key.startswith("mtp") or is_longer:
                section[key] = value


def group_replaced_names(variant: ModelVariant) -> dict[int, list[str]]:
    """For each other checkpoint, the outermost modules whose tensors all come from it."""
    origins: dict[str, set[int]] = defaultdict(set)
    for name, tensor in variant.tensors.items():
        while name and tensor.checkpoint not in origins[name]:
            origins[name].add(tensor.checkpoint)
            name = name.rpartition(".")[0]
    groups = defaultdict(list)
    for name, (checkpoint, *others) in origins.items():
        if checkpoint and not others and len(origins.get(name.rpartition(".")[0], ())) != 1:
            groups[checkpoint].append(name)
    return groups
