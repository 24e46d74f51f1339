"""Load JSON, JSON Lines and YAML as lists and mappings, within size and depth limits."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from hotslice.errors import HotsliceError
from hotslice.selection.parsers.names import format_value, is_layer
from hotslice.storage.json_text import check_json_depth

MIB = 2**20
MAX_JSON_BYTES = 16 * MIB
MAX_YAML_BYTES = 2 * MIB
MAX_DEPTH = 32
MAX_VALUES = 2_000_000
MAX_KEYS = 100_000
MAX_KEY_LENGTH = 256

_DEPTH_MESSAGE = (
    f"it is nested more than {MAX_DEPTH} deep. Save the experts in a file of their own."
)


def require_size(size: int, limit: int) -> None:
    if size > limit:
        raise HotsliceError(
            f"it is larger than {limit // MIB} MiB, the limit for its format. "
            "Save only the ids, or one score for each expert."
        )


def read_text(path: Path, limit: int) -> str:
    require_size(path.stat().st_size, limit)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise HotsliceError(
            f"byte {error.start} is not UTF-8 text. "
            'Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8").'
        ) from None


def load_json(path: Path) -> Any:
    return require_limits(_parse_json(read_text(path, MAX_JSON_BYTES)))


def load_json_lines(path: Path) -> Any:
    lines = read_text(path, MAX_JSON_BYTES).split("\n")
    require_value_count(len(lines))
    records = [_parse_json(line, number) for number, line in enumerate(lines, 1) if line.strip()]
    return require_limits(records)


def _parse_json(text: str, first_line: int = 1) -> Any:
    # The decoder recurses in C until the stack is exhausted, so check the depth first.
    try:
        check_json_depth(text.encode())
    except ValueError:
        raise HotsliceError(_DEPTH_MESSAGE) from None
    try:
        return json.loads(text, object_pairs_hook=build_unique_mapping)
    except json.JSONDecodeError as error:
        raise HotsliceError(
            f"line {first_line + error.lineno - 1}, column {error.colno} is not valid JSON "
            f"({error.msg}). Correct it there; JSON has double quotes, no comments and no "
            "trailing commas."
        ) from None
    except ValueError:
        raise HotsliceError("it has a number with thousands of digits. Remove it.") from None


class _TextLoader(yaml.CBaseLoader):
    """Loads every scalar as a string: YAML 1.1 resolves 010 to 8, and 1e-3 to a string."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return build_unique_mapping(
            (self.construct_scalar(key), self.construct_object(value, deep))
            for key, value in node.value
        )


def load_yaml(path: Path) -> Any:
    text = read_text(path, MAX_YAML_BYTES)
    try:
        # libyaml builds nodes by recursion in C, so check the depth first.
        depth = 0
        for event in yaml.parse(text, _TextLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise HotsliceError(_DEPTH_MESSAGE)
        tree = yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f"line {mark.line + 1}, column {mark.column + 1}" if mark else "it"
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise HotsliceError(
            f"{location} is not valid YAML ({problem}). Correct it there; indent with spaces."
        ) from None
    return require_limits(tree)


def convert_to_tree(root: Any, *, skip_matrices: bool = False) -> Any:
    """Convert Python containers, arrays and tensors to the types of a JSON document.

    `skip_matrices` omits arrays with over two dimensions, or over one under an integer key.
    """
    value_count = 0

    def convert_node(node: Any, in_layer: bool) -> Any:
        nonlocal value_count
        if hasattr(node, "tolist"):
            shape = getattr(node, "shape", ())
            if skip_matrices and len(shape) > (1 if in_layer else 2):
                return None
            value_count += math.prod(max(size, 1) for size in shape)
            require_value_count(value_count)
            node = require_limits(node.tolist())
        if isinstance(node, dict):
            return build_unique_mapping(
                (str(key), convert_node(value, in_layer or isinstance(key, int)))
                for key, value in node.items()
            )
        if isinstance(node, set | frozenset):
            node = sorted(node, key=str)
        if isinstance(node, list | tuple | range):
            return [convert_node(item, in_layer) for item in node]
        return node if isinstance(node, str | int | float) else None

    return convert_node(require_limits(root), in_layer=False)


def build_unique_mapping(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict, and raise for a duplicate key, which parsers overwrite silently."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            kind = "layer or expert" if is_layer(key) else "key"
            raise HotsliceError(f"the {kind} {format_value(key)} is given twice. Merge the two.")
        if len(key) > MAX_KEY_LENGTH:
            raise HotsliceError(
                f"the key {format_value(key)} has over {MAX_KEY_LENGTH} characters. Shorten it."
            )
        if len(mapping) == MAX_KEYS:
            raise HotsliceError(
                f"a mapping has over {MAX_KEYS:,} keys. Save the experts in a file of their own."
            )
        mapping[key] = value
    return mapping


def require_limits(tree: Any) -> Any:
    """Return `tree`, or raise if it is too deep or too large. Each alias counts separately."""
    level, total = [tree], 0
    for _ in range(MAX_DEPTH + 1):
        parents = [node for node in level if isinstance(node, dict | list | tuple)]
        # A long string counts as several values, because aliases can repeat it.
        total += sum(len(node) // 64 for node in level if isinstance(node, str))
        total += sum(map(len, parents))
        require_value_count(total)
        if not parents:
            return tree
        level = [
            child
            for node in parents
            for child in (node.values() if isinstance(node, dict) else node)
        ]
    raise HotsliceError(_DEPTH_MESSAGE)


def require_value_count(count: int) -> None:
    if count > MAX_VALUES:
        raise HotsliceError(
            f"it contains more than {MAX_VALUES:,} values, with any aliases expanded. "
            "Save only the ids, or one score for each expert."
        )
