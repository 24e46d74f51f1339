"""Candidate pairs of `quant_method` and `format` for a checkpoint, each with a full config."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from hotslice.formats.schemes import ACTIVATION_SCALES, Format
from hotslice.inspection.groups import get_layer_number
from hotslice.modeling.modules import Module, mask_numbers

COMPRESSED_TENSORS = "compressed-tensors"
MIXED = "mixed-precision"

# By a scheme's name: compressed-tensors' formats for it, the usual one first; then other methods.
_CANDIDATES_BY_SCHEME: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "nvfp4": (("nvfp4-pack-quantized",), ("nvfp4",)),
    "mxfp4": (("mxfp4-pack-quantized",), ("mxfp4", "fp8")),
    "mxfp8": (("mxfp8-quantized",), ("mxfp8",)),
    "fp8": (("float-quantized", "naive-quantized"), ("fp8",)),
    "int4": (("pack-quantized",), ()),
    "int8": (("pack-quantized",), ()),
    "w4afp8": ((), ()),
    "awq": ((), ("awq",)),
    "gptq": ((), ("gptq",)),
}
_PER_ROW_FORMATS = ("fp8-tensor", "fp8-channel", "int4", "int8")
_FALLBACK_FORMATS = ("int-quantized", "pack-quantized")
# Settings that cannot be derived from the tensors, and are copied from the declared config.
_COPIED_KEYS = ("kv_cache_scheme", "transform_config")


class QuantizationCandidate(NamedTuple):
    method: str | None  # None: no quantization config
    format: str | None
    settings: dict[str, Any]
    origin: str  # "declared", "renamed" (the declared groups) or "derived" (from the tensors)

    @property
    def name(self) -> str:
        """Safe as a directory's name, for any method and format."""
        parts = [self.method or "unquantized", *filter(None, [self.format])]
        name = "_".join(re.sub(r"[^\w-]", "-", part, flags=re.ASCII)[:40] for part in parts)
        return f"declared_{name}" if self.origin == "declared" else name


def iter_candidates(
    declared: dict[str, Any], modules: list[Module]
) -> Iterator[QuantizationCandidate]:
    """The declared pair, then the others that the stored formats suggest."""
    method, storage = (
        value if isinstance(value := declared.get(key), str) else None
        for key in ("quant_method", "format")
    )
    yield QuantizationCandidate(
        method, storage, _mark_compressed(declared) if declared else {}, "declared"
    )

    quantized = [module for module in modules if module.comparison.is_quantized]
    if declared and not quantized:
        yield QuantizationCandidate(None, None, {}, "derived")
    identified = [(m, m.comparison.format) for m in quantized if m.comparison.format]
    schemes = sorted({stored_format.scheme.name for _, stored_format in identified})
    storages = sorted({_list_storage_formats(stored_format) for _, stored_format in identified})
    formats = [name for names in storages for name in names]
    formats += [MIXED] if len(storages) > 1 else []
    formats += _FALLBACK_FORMATS if len(identified) < len(quantized) else []

    groups = declared.get("config_groups")
    has_groups = isinstance(groups, dict) and all(isinstance(g, dict) for g in groups.values())
    for name in dict.fromkeys(formats):
        pair = {"quant_method": COMPRESSED_TENSORS, "format": name}
        if groups and has_groups and name != MIXED:
            renamed = {key: group | {"format": name} for key, group in groups.items()}
            settings = declared | pair | {"config_groups": renamed}
            yield QuantizationCandidate(
                COMPRESSED_TENSORS, name, _mark_compressed(settings), "renamed"
            )
        if derived := _derive_groups(identified, name):
            carried = {key: declared[key] for key in _COPIED_KEYS if declared.get(key)}
            settings = carried | pair | {"config_groups": derived, "ignore": []}
            yield QuantizationCandidate(
                COMPRESSED_TENSORS, name, _mark_compressed(settings), "derived"
            )
    for other in dict.fromkeys(
        name for scheme in schemes for name in _CANDIDATES_BY_SCHEME[scheme][1]
    ):
        yield QuantizationCandidate(
            other, None, _mark_compressed(_derive_method(other, declared, modules)), "derived"
        )


def describe_format_mismatch(declared: dict[str, Any], modules: list[Module]) -> str | None:
    """A warning, if a compressed-tensors config names a `format` that no module has."""
    storage = declared.get("format")
    if declared.get("quant_method") != COMPRESSED_TENSORS or storage in (None, MIXED):
        return None
    formats = {module.comparison.format for module in modules if module.comparison.is_quantized}
    if None in formats:
        return None
    matching = sorted(
        {_list_storage_formats(stored_format) for stored_format in formats if stored_format} - {()}
    )
    if not matching or any(storage in names for names in matching):
        return None
    stored = " and ".join(names[0] for names in matching)
    return f"The tensors are {stored}, but the config's format is {storage}."


def _list_storage_formats(stored: Format) -> tuple[str, ...]:
    """compressed-tensors' names for a format, the usual one first."""
    if stored.scheme.element == "INT8":
        return "int-quantized", "naive-quantized"
    return _CANDIDATES_BY_SCHEME[stored.scheme.name][0]


def _mark_compressed(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {"quantization_status": "compressed"}


def _derive_groups(identified: list[tuple[Module, Format]], storage: str) -> dict[str, Any]:
    kinds: dict[tuple[str, tuple[int, int] | None, bool, bool, str], list[Module]]
    kinds = defaultdict(list)
    # transformers gives fused experts the scheme of the first group that mentions experts.
    for module, stored_format in sorted(identified, key=lambda entry: entry[0].experts is None):
        if storages := _list_storage_formats(stored_format):
            whole_rows = stored_format.block in (stored_format.shape, (1, stored_format.shape[1]))
            block = (
                None
                if whole_rows and stored_format.name in _PER_ROW_FORMATS
                else stored_format.block
            )
            static = any(role in module.tensors for role in ACTIVATION_SCALES)
            asymmetric = "weight_zero_point" in module.tensors
            kinds[stored_format.name, block, static, asymmetric, storages[0]].append(module)

    groups: dict[str, Any] = {}
    for (name, block, static, asymmetric, own_storage), members in kinds.items():
        weights = _build_weight_settings(name, block) | {"symmetric": not asymmetric}
        input_type = "int" if name == "int8" else "float"
        inputs = {"num_bits": 8, "type": input_type, "strategy": "tensor", "dynamic": False}
        if name == "nvfp4":
            inputs = weights | {"dynamic": "local"}
        groups[f"group_{len(groups)}"] = {
            "targets": _build_targets(members),
            "format": own_storage if storage == MIXED else storage,
            "weights": weights,
            "input_activations": inputs if static else None,
        }
    return groups


def _build_weight_settings(name: str, block: tuple[int, int] | None) -> dict[str, Any]:
    weights: dict[str, Any] = {
        "num_bits": 8 if "8" in name else 4,
        "type": "int" if name.startswith("int") else "float",
    }
    if block is None:
        return weights | {"strategy": "tensor" if name == "fp8-tensor" else "channel"}
    if block[0] > 1:
        return weights | {"strategy": "block", "block_structure": list(block)}
    weights |= {"strategy": "group", "group_size": block[1]}
    if name == "nvfp4":
        return weights | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    return weights | ({"scale_dtype": "torch.uint8"} if name.startswith("mx") else {})


def _build_targets(modules: list[Module]) -> list[str]:
    """Patterns that leave the start of a name open, since transformers may rename it."""
    layers: dict[str, set[int]] = defaultdict(set)
    for module in modules:
        layers[mask_numbers(module.name)].add(get_layer_number(module) or 0)
    targets = []
    for pattern, numbers in layers.items():
        tower, numbered, rest = pattern.partition("*")
        start = re.escape(".".join(tower.split(".")[-2:]))
        numbers_text = f"({'|'.join(map(str, sorted(numbers)))})" if numbered else ""
        end = r"\d+".join(map(re.escape, rest.split("*")))
        targets.append(rf"re:(.*\.)?{start}{numbers_text}{end}$")
    return targets


def _derive_method(method: str, declared: dict[str, Any], modules: list[Module]) -> dict[str, Any]:
    matrices = [module for module in modules if module.kind]
    formats = [
        m.comparison.format for m in matrices if m.comparison.format and m.comparison.is_quantized
    ]
    settings: dict[str, Any] = {
        "quant_method": method,
        "modules_to_not_convert": [
            m.name for m in matrices if not m.comparison.is_quantized and m.experts is None
        ],
    }
    if method in ("awq", "gptq"):
        # Only the config distinguishes GPTQ's two conventions for zero points.
        if "gptq_v2" in (declared.get("format"), declared.get("checkpoint_format")):
            settings["format"] = "gptq_v2"
        return settings | {"bits": 4, "group_size": formats[0].block[1]}
    if method in ("fp8", "mxfp8"):
        blocks = (
            stored_format.block
            for stored_format in formats
            if stored_format.name in ("fp8-block", "mxfp8")
        )
        static = any("activation_scale" in module.tensors for module in matrices)
        settings["weight_block_size"] = next(blocks, None)
        settings["activation_scheme"] = "static" if static else "dynamic"
        if any(stored_format.name == "mxfp4" for stored_format in formats):
            settings |= {"expert_dtype": "fp4", "scale_fmt": "ue8m0"}
    return settings
