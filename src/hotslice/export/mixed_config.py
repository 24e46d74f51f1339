"""The quantization config of a model whose modules come from several checkpoints."""

import copy
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hotslice.checkpoint.model_config import (
    CONFIG_FILE,
    QUANT_CONFIG_FILE,
    ModelConfig,
    find_config_sections,
)
from hotslice.checkpoint.naming import parse_block
from hotslice.errors import HotsliceError
from hotslice.export.renumbering import Section, get_subsections
from hotslice.export.variant import Configs
from hotslice.formats.patterns import Patterns, Targets, strip_root_prefix
from hotslice.formats.quantization_config import (
    DENSE,
    IGNORE_LISTS,
    QUANTIZATION_KEYS,
    QuantizationConfig,
)
from hotslice.modeling.configs import remove_quantization
from hotslice.modeling.modules import Module

_COMPRESSED_TENSORS, _MODELOPT = "compressed-tensors", "modelopt"
_KV_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")
_KEY_PROJECTION = re.compile(r"\.(?:k_proj|qkv_proj|kv_b_proj|wk|wkv)$")
# These settings do not say how a quantized module is stored.
_INCIDENTAL_KEYS = {
    *(*IGNORE_LISTS, *_KV_CACHE_KEYS),
    *("producer", "version", "global_compression_ratio"),
}
# An engine's name for a module can have another prefix than the stored name has.
_ANY_ROOT = r"((model|language_model|backbone)\.)*"


class SourcedModule(NamedTuple):
    checkpoint: int
    module: Module


def build_mixed_configs(
    configs: Configs, modules: Sequence[SourcedModule], model_configs: Sequence[ModelConfig]
) -> Configs:
    """`configs` with settings that declare each module as its own checkpoint does.

    The convention is that of the first checkpoint that supplies a quantized module.
    """
    config = remove_quantization(configs.get(CONFIG_FILE, {}))
    mixer = _Mixer([item for item in modules if item.module.kind], model_configs)
    if not mixer.origins:
        return {CONFIG_FILE: config}
    base = model_configs[mixer.origins[0]]
    quant_config = copy.deepcopy(base.hf_quant_config)
    separate = get_subsections(quant_config, "quantization") or [quant_config]
    sections, inline = find_config_sections(config), []
    for index, section in enumerate(base.sections):
        for key in section.keys() & QUANTIZATION_KEYS:
            target = sections[min(index, len(sections) - 1)]
            target[key] = copy.deepcopy(section[key])
            inline += get_subsections(target, key)

    for settings in filter(None, inline):
        mixer.update(settings, is_inline=True)
    for settings in filter(None, separate):
        mixer.update(settings, is_inline=False)
    if misdeclared := mixer.list_misdeclared(QuantizationConfig(sections, quant_config)):
        raise _build_error(f"it would misdeclare {misdeclared[0].name!r:.200}")
    return {CONFIG_FILE: config, QUANT_CONFIG_FILE: quant_config}


class _Mixer:
    def __init__(self, modules: list[SourcedModule], model_configs: Sequence[ModelConfig]) -> None:
        self._modules = modules
        self._configs = [model_config.parse_quantization_config() for model_config in model_configs]
        self._quantized = [item for item in modules if item.module.comparison.is_quantized]
        self.origins = sorted({item.checkpoint for item in self._quantized})
        methods = {i: _get_method(self._configs[i].settings) for i in self.origins}
        if len(set(methods.values())) > 1 or "" in methods.values():
            uses = (
                f"{model_configs[index].location} has the quant_method {method or None!r:.60}"
                for index, method in methods.items()
            )
            raise _build_error(", and ".join(uses))
        self._method = next(iter(methods.values()), "")

    def update(self, settings: Section, *, is_inline: bool) -> None:
        """Rewrite, in place, a copy of the settings of the first of `origins`."""
        self._copy_kv_cache_settings(settings)
        first, *others = (
            {k: v for k, v in self._configs[index].settings.items() if k not in _INCIDENTAL_KEYS}
            for index in self.origins
        )
        self._update_ignore_lists(settings, is_inline)
        if all(other == first for other in others) and not self._list_misdeclared(settings):
            return
        if self._method == _COMPRESSED_TENSORS:
            self._write_groups(settings)
        elif self._method == _MODELOPT:
            self._write_quantized_layers(settings)

    def list_misdeclared(self, config: QuantizationConfig) -> list[Module]:
        misdeclared = []
        for checkpoint, module in self._modules:
            kind = module.kind or "Linear"
            expected = DENSE
            if module.comparison.is_quantized:
                expected = self._configs[checkpoint].get_spec(module.name, kind)
            actual = config.get_spec(module.name, kind)
            is_same = replace(actual, method=None) == replace(expected, method=None)
            # An unknown quant_method declares nothing, so it cannot exempt a dense module.
            if not is_same or actual.name is None:
                misdeclared.append(module)
        return misdeclared

    def _list_misdeclared(self, settings: Section) -> list[Module]:
        return self.list_misdeclared(QuantizationConfig([], settings))

    def _copy_kv_cache_settings(self, settings: Section) -> None:
        """The scales of the KV cache are stored with the attention modules."""
        origins = {i for i, module in self._modules if _KEY_PROJECTION.search(module.name)}
        for key in _KV_CACHE_KEYS if origins else ():
            first, *others = (self._configs[index].settings.get(key) for index in origins)
            if any(other != first for other in others):
                raise _build_error(f"the attention modules need different values of `{key}`")
            if first != self._configs[self.origins[0]].settings.get(key):
                settings[key] = first

    def _update_ignore_lists(self, settings: Section, is_inline: bool) -> None:
        """Keep the entries that still apply, since they can name modules that have no tensors."""
        keys = [key for key in IGNORE_LISTS if isinstance(settings.get(key), list)]
        if self._method in (_COMPRESSED_TENSORS, _MODELOPT):
            keys = keys or ["ignore" if is_inline else "exclude_modules"]
        else:  # transformers reads the first, and vLLM's FP8 loader the second.
            keys += ["modules_to_not_convert", *(["ignored_layers"] * (self._method == "fp8"))]
        entries = [e for key in keys for e in settings.get(key) or () if isinstance(e, str)]
        ignored = Patterns(entries)
        wrong = [module.name for _, module in self._quantized if ignored.match(module.name)]
        entries = [e for e in entries if not any(map(Patterns([e]).match, wrong))]
        settings |= dict.fromkeys(keys, entries)
        exempt = QuantizationConfig([], settings)
        dense = [
            module
            for _, module in self._modules
            if not module.comparison.is_quantized and module.kind != "Embedding"
        ]
        if self._method == _COMPRESSED_TENSORS:
            entries += [module.name for module in dense if exempt.targets_as_linear(module.name)]
        else:
            # A list replaces the default one, which has the output layer.
            entries += ["lm_head"] * (not entries and not exempt.targets_as_linear("lm_head"))
            entries += [_get_entry(m) for m in dense if exempt.targets_as_linear(m.name)]
        settings |= {key: list(dict.fromkeys(entries)) for key in keys}

    def _write_groups(self, settings: Section) -> None:
        """A group for each scheme, with its own `format`."""
        schemes: list[Section] = []
        members: dict[int, list[Module]] = defaultdict(list)
        finders = {index: _index_groups(self._configs[index].settings) for index in self.origins}
        # transformers applies the first group whose targets mention experts to the routed ones.
        for checkpoint, module in sorted(self._quantized, key=lambda item: not item.module.experts):
            scheme = finders[checkpoint].find(module.name, module.kind or "Linear")
            if scheme is None:
                raise _build_error(f"`config_groups` has no scheme for {module.name!r:.200}")
            schemes += [] if scheme in schemes else [scheme]
            members[schemes.index(scheme)].append(module)
        settings["config_groups"] = {
            f"group_{index}": schemes[index] | {"targets": _build_targets(modules)}
            for index, modules in members.items()
        }
        first, *others = (scheme["format"] for scheme in schemes)
        settings["format"] = first if all(o == first for o in others) else "mixed-precision"

    def _write_quantized_layers(self, settings: Section) -> None:
        layers = {}
        for checkpoint, module in self._quantized:
            origin = self._configs[checkpoint]
            listed, name = origin.settings.get("quantized_layers") or {}, module.name
            while name and name not in listed:
                name = name.rpartition(".")[0]
            entry = listed[name] if name else {"quant_algo": origin.settings.get("quant_algo")}
            block = origin.get_spec(module.name).block
            layers[_get_entry(module)] = entry | ({"group_size": block[1]} if block else {})
        for key in ("config_groups", "group_size"):
            settings.pop(key, None)
        settings |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def _get_method(settings: Section) -> str:
    return str(settings.get("quant_method") or (_MODELOPT if "quant_algo" in settings else ""))


def _get_entry(module: Module) -> str:
    """The name that covers a module. A layer's experts share one, as they share a format."""
    block, found, _ = module.name.partition(".experts.")
    return f"{block}.experts" if found and module.experts else module.name


def _index_groups(settings: Section) -> Targets[dict[str, Any]]:
    """The scheme, without its `targets`, that applies to each module."""
    targets: dict[str, Section] = {}
    for groups in get_subsections(settings, "config_groups"):
        for group in get_subsections(groups, *groups):
            storage = group.get("format") or settings.get("format")
            scheme = group | {"targets": None, "format": storage}
            targets |= dict.fromkeys(map(str, group.get("targets") or ()), scheme)
    return Targets(targets)


def _build_targets(modules: Sequence[Module]) -> list[str]:
    """One regular expression for each path within a layer, with the layers that have it."""
    layers: dict[tuple[str, str], set[int]] = defaultdict(set)
    targets = []
    for module in modules:
        if block := parse_block(module.name):
            path = re.sub(r"(?<=experts\\\.)\d+\\\..*", r"\\d+\\..*", re.escape(block.path))
            layers[re.escape(strip_root_prefix(block.tower)), path].add(block.number)
        else:
            targets.append(f"re:{_ANY_ROOT}{re.escape(strip_root_prefix(module.name))}$")
    for (tower, path), numbers in layers.items():
        indices, suffix = "|".join(map(str, sorted(numbers))), rf"\.{path}" if path else ""
        targets.append(f"re:{_ANY_ROOT}{tower}({indices}){suffix}$")
    return targets


def _build_error(cause: str) -> HotsliceError:
    return HotsliceError(
        f"No single quantization config describes this `export.replace`: {cause}. Use checkpoints "
        "from one quantizer, or set `export.dtype`."
    )
