"""Preparing a config for transformers, without importing it."""

from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hotslice.checkpoint.model_config import find_config_sections
from hotslice.formats.quantization_config import QUANTIZATION_KEYS


def remove_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of `config` that describes the dense model."""
    config = deepcopy(config)
    for section in find_config_sections(config):
        for key in QUANTIZATION_KEYS:
            section.pop(key, None)
    return config


def find_transformers_directory() -> Path | None:
    spec = find_spec("transformers")
    return Path(spec.origin).parent if spec and spec.origin else None


def is_registered_model_type(model_type: object, transformers_directory: Path) -> bool:
    """Searches the source of transformers' registry, because importing it takes seconds."""
    directory = transformers_directory / "models" / "auto"
    paths = [*directory.glob("auto_mappings.py"), directory / "configuration_auto.py"]
    return isinstance(model_type, str) and any(
        f'"{model_type}"' in path.read_text(encoding="utf-8") for path in paths
    )
