"""A checkpoint's config.json and hf_quant_config.json."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from hotslice.checkpoint import families
from hotslice.storage.location import Location

if TYPE_CHECKING:
    from hotslice.formats.quantization_config import QuantizationConfig

CONFIG_FILE = "config.json"
QUANT_CONFIG_FILE = "hf_quant_config.json"
FLOAT_MARKER = "__float__"


class ModelConfig(msgspec.Struct):
    """The configs of a checkpoint, without its large weight map."""

    location: Location
    config: dict[str, Any]
    hf_quant_config: dict[str, Any]

    def parse_quantization_config(self) -> "QuantizationConfig":
        # Imported here because most stages never need it.
        from hotslice.formats.quantization_config import QuantizationConfig

        return QuantizationConfig(self.sections, self.hf_quant_config)

    @property
    def sections(self) -> list[dict[str, Any]]:
        return find_config_sections(self.config)

    @property
    def family(self) -> families.Family | None:
        """None unless the family table has an entry for a section's `model_type`."""
        model_types = [str(section.get("model_type")) for section in self.sections]
        entries = families.FAMILIES.items()
        return next((f for name in model_types for key, f in entries if name.startswith(key)), None)

    @property
    def hidden_size(self) -> int | None:
        return self.get_int(*families.HIDDEN_SIZE_KEYS)

    @property
    def expert_input_size(self) -> int | None:
        return self.get_int(*families.LATENT_SIZE_KEYS) or self.hidden_size

    @property
    def expert_count(self) -> int | None:
        """The number of routed experts in a layer."""
        flags = (section.get(key) for section in self.sections for key in families.ENABLE_KEYS)
        return None if any(flag is False for flag in flags) else self.get_int(*families.COUNT_KEYS)

    @property
    def top_k(self) -> int | None:
        """The number of experts that the router selects for a token."""
        return self.get_int(*families.TOP_K_KEYS)

    @property
    def group_count(self) -> int | None:
        """The number of equal ranges of expert ids that the router scores first."""
        return self.get_int(*families.GROUP_KEYS)

    @property
    def top_k_groups(self) -> int | None:
        """The number of groups that the router selects for a token."""
        return self.get_int("topk_group")

    @property
    def mtp_layer_count(self) -> int | None:
        return _find_int(find_mtp_sections(self.config), families.MTP_KEYS)

    def get_int(self, *keys: str) -> int | None:
        """The first integer under one of `keys`, searching from the innermost section outwards.

        A list with a value for each layer gives its maximum.
        """
        return _find_int(self.sections, keys)


def _find_int(sections: list[dict[str, Any]], keys: Sequence[str]) -> int | None:
    for value in (section.get(key) for section in reversed(sections) for key in keys):
        values = value if isinstance(value, list) else [value]
        if values and all(type(item) is int for item in values):
            return max(values)
    return None


def find_config_sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """`config` and its nested sections that describe the language model, outermost first.

    The sections are not copies. Those of vision, audio and speech towers are excluded.
    """
    sections = [config]
    for section in sections:
        sections += [
            section[key] for key in families.SECTION_KEYS if isinstance(section.get(key), dict)
        ]
    return sections


def find_mtp_sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The sections that can hold the number of multi-token prediction layers."""
    sections = find_config_sections(config)
    nested = (section.get(families.MTP_SECTION_KEY) for section in sections)
    return sections + [section for section in nested if isinstance(section, dict)]


def serialize_config(config: dict[str, Any]) -> bytes:
    """The content of a config file, with `FLOAT_MARKER` entries restored to floats."""

    def restore_float(entry: dict[str, Any]) -> Any:
        constants = ("Infinity", "-Infinity", "NaN")
        return float(entry[FLOAT_MARKER]) if entry.get(FLOAT_MARKER) in constants else entry

    restored = json.loads(json.dumps(config), object_hook=restore_float)
    return json.dumps(restored, indent=2).encode() + b"\n"
