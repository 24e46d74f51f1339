"""Read a run's YAML and JSON files as plain data."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import yaml

from hotslice.errors import HotsliceError
from hotslice.files import read_json
from hotslice.formatting import format_single_line
from hotslice.sizes import format_size

MAX_DOCUMENT_BYTES = 4 * 10**6


class _Loader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # Merges of merges would otherwise repeat their pairs exponentially.
        node.value = list(dict.fromkeys(node.value[::-1]))[::-1]


def _construct_tuple(loader: _Loader, node: Any) -> tuple[Any, ...]:
    return tuple(loader.construct_sequence(node))


# yaml.dump writes this tag for every tuple in a config.
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _construct_tuple)


@contextmanager
def convert_os_errors() -> Iterator[None]:
    """Raise a HotsliceError in place of an OSError."""
    try:
        yield
    except OSError as error:
        raise HotsliceError(f"Cannot read: {error}. Check the path and its permissions.") from None


@convert_os_errors()
def read_mapping(file: Path) -> dict[str, Any]:
    if file.stat().st_size > MAX_DOCUMENT_BYTES:
        raise HotsliceError(
            f"{file} is over the limit of {format_size(MAX_DOCUMENT_BYTES)}. "
            "Move its large values to another file."
        )
    try:
        value = read_json(file) if file.suffix == ".json" else yaml.load(file.read_bytes(), _Loader)
        copy.deepcopy(value)  # Aliases can nest deeper than the loader's copy could recurse.
    except (yaml.YAMLError, msgspec.DecodeError, ValueError, LookupError, RecursionError) as error:
        raise HotsliceError(
            f"{file} is not plain data: {format_single_line(error)}. Correct it."
        ) from None
    if not isinstance(value, dict | None):
        raise HotsliceError(f"{file} is not a mapping of keys to values. Correct the file.")
    return value or {}


def get_field(mapping: dict[str, Any], key: str, kind: Any, file: Path | str) -> Any:
    """The value at `key` as a `kind`, or None if it is absent or null."""
    try:
        return msgspec.convert(mapping.get(key), kind | None, strict=False)
    except msgspec.ValidationError as error:
        raise HotsliceError(f"`{key}` in {file} is wrong: {error}. Correct the file.") from None
