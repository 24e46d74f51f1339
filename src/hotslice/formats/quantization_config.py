"""The format that a checkpoint's configs declare for each module."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from hotslice.formats.patterns import Patterns, Targets, strip_root_prefix
from hotslice.formats.schemes import QuantizationSpec

DENSE, UNSPECIFIED = QuantizationSpec("dense"), QuantizationSpec()
IGNORE_LISTS = ("ignore", "exclude", "exclude_modules", "modules_to_not_convert", "ignored_layers")
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
MAX_NAME_LENGTH = 1000  # The format of a module with a longer name is unspecified.

# The format, and whether activations have stored scales, by the name of a ModelOpt algorithm or a
# compressed-tensors preset.
_ALGORITHMS = {
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "NVFP4_SVD", "W4A8_NVFP4_FP8"), ("nvfp4", True)),
    **dict.fromkeys(("W4A16_NVFP4", "NVFP4A16"), ("nvfp4", False)),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "MXFP4A16"), ("mxfp4", False)),
    **dict.fromkeys(("MXFP8", "MXFP8A16"), ("mxfp8", False)),
    "FP8": ("fp8-tensor", True),
    **dict.fromkeys(("FP8_PER_CHANNEL_PER_TOKEN", "FP8_DYNAMIC"), ("fp8-channel", False)),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK", "FP8_BLOCK_SCALES"), ("fp8-block", False)),
    **dict.fromkeys(("W4A16", "W4A16_ASYM", "W4A8", "W4AFP8"), ("int4", False)),
    **dict.fromkeys(("W8A16", "W8A8", "INT8", "INT8_WO"), ("int8", False)),
    **dict.fromkeys(("INT8_SQ", "W8A8_SQ_PER_CHANNEL"), ("int8", True)),
    "UNQUANTIZED": ("dense", False),
}
_METHOD_KEYS = ("quant_method", "quant_algo", "quantized_layers")
_MODELOPT_KEYS = ("quant_algo", "config_groups", "ignore", "exclude_modules")
_EXPERT = re.compile(r"\.experts\.|\.(in|out)put_linear")
# The output layer, and the one that feeds a multi-token prediction layer.
_HEAD = re.compile(r"(?:^|\.)(?:lm_head|head|eh_proj)$")

# A router is a `Linear` in some families only, so it is declared only where it is named.
ModuleKind = Literal["Linear", "Embedding", "Router"]
Rule = Callable[[str, ModuleKind], QuantizationSpec]


class QuantizationConfig:
    """Parses the declarations of ModelOpt, compressed-tensors and transformers.

    A config is untrusted and often wrong, so any value that cannot be parsed is unspecified.
    `sections` are config.json and the configs nested in it, outermost first.
    """

    def __init__(self, sections: Sequence[dict[str, Any]], hf_quant_config: dict[str, Any]) -> None:
        separate = _get_section(hf_quant_config, "quantization") or hf_quant_config
        overrides = {key: value for key, value in separate.items() if value is not None}
        self.settings = get_inline_settings(sections) | overrides
        self._rule = _choose_rule(self.settings)

    @property
    def mentions_awq(self) -> bool:
        return any("awq" in str(self.settings.get(key)).lower() for key in _METHOD_KEYS)

    @property
    def has_ignore_list(self) -> bool:
        return any(_get_strings(self.settings, key) for key in IGNORE_LISTS)

    def get_spec(self, module: str, kind: ModuleKind = "Linear") -> QuantizationSpec:
        """The declaration for a module, such as `model.layers.3.mlp.experts.7.up_proj`."""
        if not self.settings or len(module) > MAX_NAME_LENGTH:
            return UNSPECIFIED
        return self._rule(module, kind)

    def targets_as_linear(self, module: str) -> bool:
        """Whether a module would be declared quantized if it were a `Linear`."""
        return self.get_spec(module).name not in (None, DENSE.name)


def get_inline_settings(sections: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The quantization settings of the outermost section of config.json that has any."""
    # DeepSeek-V4 declares its experts' format outside the quantization settings.
    outside = [{"expert_dtype": s["expert_dtype"]} for s in sections if "expert_dtype" in s]
    for section in sections:
        for key in QUANTIZATION_KEYS:
            if settings := _get_section(section, key):
                return next(iter(outside), {}) | settings
    return {}


def _choose_rule(settings: dict[str, Any]) -> Rule:
    algorithm = _get_string(settings, "quant_algo").upper()
    if algorithm == "MIXED_PRECISION" and _get_section(settings, "quantized_layers"):
        return _build_layer_rule(settings)
    if algorithm and algorithm != "MIXED_PRECISION":
        return _apply_ignore_lists(settings, _build_algorithm_rule(settings))
    if _get_section(settings, "config_groups"):
        return _build_group_rule(settings)
    return _apply_ignore_lists(settings, _build_method_rule(settings))


def _set_method(spec: QuantizationSpec, settings: dict[str, Any]) -> QuantizationSpec:
    method = _get_string(settings, "quant_method") or None
    return spec if spec in (DENSE, UNSPECIFIED) else replace(spec, method=method)


def _apply_ignore_lists(settings: dict[str, Any], rule: Rule) -> Rule:
    # GPTQModel marks the patterns that it skips with "-:".
    skipped = [f"re:{key[2:]}" for key in _get_section(settings, "dynamic") if key.startswith("-:")]
    ignored = Patterns(
        [*skipped, *(p for key in IGNORE_LISTS for p in _get_strings(settings, key))]
    )
    return lambda module, kind: DENSE if ignored.match(module) else rule(module, kind)


def _build_layer_rule(settings: dict[str, Any]) -> Rule:
    """ModelOpt's list, in which a name covers the linear modules inside it."""
    layers = _get_section(settings, "quantized_layers")
    listed = {
        strip_root_prefix(name): _set_method(_parse_algorithm(_get_section(layers, name)), settings)
        for name in layers
    }

    def find_spec(module: str, kind: ModuleKind) -> QuantizationSpec:
        name = strip_root_prefix(module)
        while name and name not in listed and kind == "Linear":
            name = name.rpartition(".")[0]
        return listed.get(name, DENSE)

    rule = _apply_ignore_lists(settings, find_spec)
    if settings.get("quant_method") != "fp8":
        return rule
    # ModelOpt converted part of an FP8 checkpoint; what it excludes stays as it was.
    original_rule = _choose_rule(settings | dict.fromkeys(_MODELOPT_KEYS))
    return lambda module, kind: (
        d if (d := rule(module, kind)) != DENSE else original_rule(module, kind)
    )


def _build_algorithm_rule(settings: dict[str, Any]) -> Rule:
    declared = _set_method(_parse_algorithm(settings), settings)
    sections = _get_section(settings, "config_groups")
    groups = [_get_section(sections, name) for name in sections]
    if groups and not any(map(_has_static_activations, groups)):
        declared = replace(declared, static_activations=False)
    kinds = {"Linear", *(target for group in groups for target in _get_strings(group, "targets"))}
    return lambda _, kind: declared if kind in kinds else DENSE


def _parse_algorithm(settings: dict[str, Any]) -> QuantizationSpec:
    algorithm = _get_string(settings, "quant_algo").upper()
    if not algorithm:
        return UNSPECIFIED
    name, static = _ALGORITHMS.get(algorithm, (algorithm.lower(), False))
    size = _get_int(settings, "group_size")
    block = _parse_block([size or 128] * 2 if name == "fp8-block" else [1, size])
    return QuantizationSpec(
        name,
        bits=8 if name == "int8" else None,
        block=None if name in ("fp8-tensor", "fp8-channel") else block,
        static_activations=static,
        asymmetric=algorithm.endswith("_ASYM"),
        folded="AWQ" in algorithm or "_SQ" in algorithm or algorithm.endswith("_SVD"),
    )


def _build_method_rule(settings: dict[str, Any]) -> Rule:
    method = _get_string(settings, "quant_method").lower()
    if method == "fp8":
        block = _parse_block(settings.get("weight_block_size"))
        static = settings.get("activation_scheme") == "static"
        experts = others = QuantizationSpec(
            "fp8-block" if block else "fp8-tensor", 8, block, static
        )
        if settings.get("expert_dtype") == "fp4":
            experts = QuantizationSpec("mxfp4")
    elif method in ("awq", "gptq"):
        version_2 = "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format"))
        experts = others = QuantizationSpec(
            method,
            _get_int(settings, "bits", "w_bit"),
            _parse_block([1, _get_int(settings, "group_size", "q_group_size")]),
            zero_offset=0 if version_2 else 1,
            folded=method == "awq",
        )
    elif method == "w4afp8":
        experts = QuantizationSpec(method, 4, _parse_block([1, _get_int(settings, "group_size")]))
        others = QuantizationSpec("fp8-block", 8, (128, 128))
    elif method == "mxfp8":
        experts = others = QuantizationSpec(method, block=(1, 32))
    elif method == "mxfp4":
        experts, others = QuantizationSpec(method), DENSE
    else:
        return lambda *_: UNSPECIFIED
    head = others if settings.get("lm_head") is True else DENSE

    def rule(module: str, kind: ModuleKind) -> QuantizationSpec:
        if kind != "Linear":
            return DENSE
        return experts if _EXPERT.search(module) else head if _HEAD.search(module) else others

    return rule


def _build_group_rule(settings: dict[str, Any]) -> Rule:
    """compressed-tensors. Of two groups with the same target, the later one applies."""
    groups = _get_section(settings, "config_groups")
    targets: dict[str, QuantizationSpec] = {}
    for name, group in groups.items():
        if isinstance(group, dict):
            declared = _parse_group(group, group.get("format") or settings.get("format"))
            targets |= dict.fromkeys(
                _get_strings(group, "targets"), _set_method(declared, settings)
            )
        else:  # A preset's name, and its targets.
            preset = _parse_algorithm({"quant_algo": name})
            targets |= dict.fromkeys(_get_strings(groups, name), _set_method(preset, settings))
    if not targets:
        return lambda *_: UNSPECIFIED
    schemes = Targets(targets)

    def find_spec(module: str, kind: ModuleKind) -> QuantizationSpec:
        return (
            schemes.find_by_name(module) if kind == "Router" else schemes.find(module, kind)
        ) or DENSE

    if settings.get("quant_method") == "modelopt":
        return _apply_ignore_lists(settings, find_spec)
    ignored = Targets(dict.fromkeys(_get_strings(settings, "ignore"), DENSE))
    return lambda module, kind: ignored.find(module, kind) or find_spec(module, kind)


def _parse_group(group: dict[str, Any], storage: Any) -> QuantizationSpec:
    weights = _get_section(group, "weights")
    if not weights or storage == "dense":
        return DENSE
    bits, size = _get_int(weights, "num_bits") or 8, _get_int(weights, "group_size")
    element = _get_string(weights, "type").lower() or "int"
    if element != "float":
        name = f"{element}{bits}"
    elif size == 32 and storage != "float-quantized":
        name = f"mxfp{bits}"
    elif bits == 4:
        name = "nvfp4"
    else:
        implied = "tensor" if size is None else "channel" if size == -1 else "group"
        strategy = _get_string(weights, "strategy").lower() or implied
        name = f"fp{bits}-{'block' if strategy == 'group' else strategy}"
    return QuantizationSpec(
        name,
        bits,
        _parse_block(weights.get("block_structure")) or _parse_block([1, size]),
        static_activations=_has_static_activations(group),
        asymmetric=weights.get("symmetric") is False,
        compensated=bool(weights.get("actorder")),
    )


def _has_static_activations(group: dict[str, Any]) -> bool:
    """NVFP4's `dynamic: local` counts, as it stores a global scale."""
    inputs = _get_section(group, "input_activations")
    return bool(inputs) and inputs.get("dynamic") is not True


def _parse_block(sizes: Any) -> tuple[int, int] | None:
    if isinstance(sizes, str) and (match := re.fullmatch(r"(\d{1,9})x(\d{1,9})", sizes)):
        sizes = [int(size) for size in match.groups()]
    match sizes:
        case [rows, columns] if all(type(n) is int and 0 < n < 1 << 31 for n in sizes):
            return rows, columns
    return None


def _get_section(config: dict[str, Any], key: str) -> dict[str, Any]:
    return config[key] if isinstance(config.get(key), dict) else {}


def _get_string(config: dict[str, Any], key: str) -> str:
    return config[key] if isinstance(config.get(key), str) else ""


def _get_int(config: dict[str, Any], *keys: str) -> int | None:
    return next((config[key] for key in keys if type(config.get(key)) is int), None)


def _get_strings(config: dict[str, Any], key: str) -> list[str]:
    items = config.get(key)
    return [item for item in items if isinstance(item, str)] if isinstance(items, list) else []
