"""Find the candidates in nested lists and mappings, by their structure."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from hotslice.errors import HotsliceError
from hotslice.selection.assignment import ParsedAssignment
from hotslice.selection.inventory import Inventory
from hotslice.selection.parsers import names
from hotslice.selection.parsers.candidates import (
    IDS_HINT,
    ROOT_FIELD,
    CandidateField,
    make_invalid_candidate,
)
from hotslice.selection.parsers.columns import find_table_candidates
from hotslice.selection.parsers.layer_lists import LayerList, find_layer_list
from hotslice.selection.parsers.names import format_value, is_layer, parse_number, split_words
from hotslice.selection.parsers.rows import parse_layers, parse_rows
from hotslice.selection.parsers.table import Table

MAX_CANDIDATES = 10_000

KeyPath = tuple[str, ...]
LabeledValues = list[tuple[str, Any]]
Candidates = Iterator[CandidateField]

_PLACEMENT_MESSAGE = f"it looks like a placement of experts on devices, not a selection. {IDS_HINT}"


def find_tree_candidates(tree: Any, inventory: Inventory) -> list[CandidateField]:
    candidates = list(islice(_TreeVisitor(inventory).visit_node(tree, ()), MAX_CANDIDATES + 1))
    if len(candidates) > MAX_CANDIDATES:
        raise HotsliceError(
            f"it has more than {MAX_CANDIDATES:,} entries. Save the experts in their own file."
        )
    return candidates


class _TreeVisitor:
    """Yields candidates. `layer_list` is the innermost list of layer ids that is in scope."""

    def __init__(self, inventory: Inventory, layer_list: LayerList | None = None) -> None:
        self.inventory, self.layer_list = inventory, layer_list

    def visit_node(self, node: Any, path: KeyPath) -> Candidates:
        if isinstance(node, dict):
            annotation = _find_drop_annotation(node)
            visitor = _TreeVisitor(self.inventory, find_layer_list(node) or self.layer_list)
            for candidate in visitor._visit_mapping(node, path):
                yield replace(candidate, annotation=candidate.annotation or annotation)
        elif isinstance(node, list) and node:
            yield from self._visit_list(node, path)

    def _visit_mapping(self, node: dict[str, Any], path: KeyPath) -> Candidates:
        first = next((key for key in node if is_layer(key)), None)
        if not first and _find_layer_key(node) and any(isinstance(v, list) for v in node.values()):
            yield from self._visit_records([node], path)
            return
        # A value with the structure of the adjacent layers is a misspelled layer, and is an error.
        layers = {
            key: value
            for key, value in node.items()
            if is_layer(key) or (first and _is_similar(value, node[first]))
        }
        if layers:
            yield from self._visit_layers(list(layers.items()), path)
        for key, value in node.items():
            if key not in layers:
                yield from self.visit_node(value, (*path, key))

    def _visit_list(self, node: list[Any], path: KeyPath) -> Candidates:
        name = _join_path(path)
        if all(isinstance(row, list) for row in node):
            if split_words(name) & names.DEVICE:
                yield make_invalid_candidate(name, _PLACEMENT_MESSAGE)
            elif self.layer_list and len(self.layer_list.labels) == len(node):
                layers = list(zip(self.layer_list.labels, node, strict=True))
                yield from self._visit_layers(layers, path)
            else:
                yield self._make_candidate(name, partial(parse_rows, node, name, self.inventory))
        elif all(isinstance(record, dict) for record in node):
            if any(map(_find_layer_key, node)):
                yield from self._visit_records(node, path)
            elif any(map(names.is_event_name, node[0])):
                # Each record is one step, with a row for each layer.
                for key in filter(lambda key: _is_nested_list(node[0][key]), node[0]):
                    yield from self._visit_list([step.get(key) for step in node], (*path, key))
        elif _is_nested_list(node):
            yield make_invalid_candidate(name, f"it mixes rows with other values. {IDS_HINT}")
        elif parse_number(node[0]) is not None:
            yield make_invalid_candidate(
                name,
                "it is one list of numbers, which looks like a budget or a count for each layer, "
                f"or ids with no layer. {IDS_HINT}",
            )

    def _visit_records(self, records: list[dict[str, Any]], path: KeyPath) -> Candidates:
        """Visit records that name their layer: `{"layer": 9, "keep": [1, 5]}`, or table rows."""
        keys = list(map(_find_layer_key, records))
        if None in keys:
            yield _make_error(path, f"record {keys.index(None) + 1} has no `layer`. Add it.")
        elif any(isinstance(v, list | dict) for record in records for v in record.values()):
            layers = [
                (str(record[key or ""]), {k: v for k, v in record.items() if k != key})
                for key, record in zip(keys, records, strict=True)
            ]
            annotation = next(filter(None, map(_find_drop_annotation, records)), "")
            has_events = any(map(names.is_event_name, records[0]))
            for candidate in self._visit_layers(layers, path, has_events):
                yield replace(candidate, annotation=annotation)
        elif any(record.keys() != records[0].keys() for record in records):
            yield _make_error(path, "its records have different keys. Give all the same keys.")
        else:
            header = list(records[0])
            rows = [["" if r[key] is None else str(r[key]) for key in header] for r in records]
            for each in find_table_candidates(Table(header, rows), self.inventory):
                # Nested records are identified by their parent key, as well as by their own keys.
                name = _join_path((*path, each.name))
                yield replace(each, name=name, is_unambiguous=each.is_unambiguous and not path)

    def _visit_layers(
        self, layers: LabeledValues, path: KeyPath, has_events: bool = False
    ) -> Candidates:
        name = _join_path(path)
        values = [value for _, value in layers]
        if split_words(name) & names.DEVICE and any(map(_is_nested_list, values)):
            yield make_invalid_candidate(name, _PLACEMENT_MESSAGE)
        elif any(isinstance(v, dict) and v and not any(map(names.is_expert, v)) for v in values):
            yield from self._visit_layer_fields(layers, path, has_events)
        elif any(isinstance(value, list | dict) for value in values):
            parse = partial(parse_layers, layers, name, self.inventory, has_events=has_events)
            annotation = next(filter(names.has_drop_keyword, dict(layers)), "")
            yield replace(self._make_candidate(name, parse), annotation=annotation)
        else:
            # A flag such as `"enabled": false` may exclude the layer's experts.
            is_flag = names.is_flag_name(_join_path(path[-1:])) and 0 in map(parse_number, values)
            yield make_invalid_candidate(
                name,
                f"it has one value for each layer ({format_value(layers[0][0])}: "
                f"{format_value(values[0])}), which looks like a count or a bit width and names "
                f"no experts. {IDS_HINT}",
                is_blocking=is_flag and not names.has_keep_keyword(name),
            )

    def _visit_layer_fields(
        self, layers: LabeledValues, path: KeyPath, has_events: bool
    ) -> Candidates:
        """Yield candidates for each inner key of `{"3": {"kept": [1, 5], "n": 2}}`."""
        layers_by_key: dict[str, LabeledValues] = defaultdict(list)
        for label, fields in layers:
            if not isinstance(fields, dict):
                message = f"layer {format_value(label)} is not a mapping. Write all layers alike."
                yield _make_error(path, message)
                return
            for key, value in fields.items():
                layers_by_key[key].append((label, value))
        for key, values in layers_by_key.items():
            for candidate in self._visit_layers(values, (*path, key), has_events):
                if len(values) < len(layers) and not candidate.requires_field:
                    label = next(label for label, fields in layers if key not in fields)
                    message = (
                        f"layer {format_value(label)} has no {format_value(key)}. "
                        "Add it, as [] if it is empty."
                    )
                    candidate = make_invalid_candidate(candidate.name, message, is_blocking=True)
                yield candidate

    def _make_candidate(self, name: str, parse: "partial[ParsedAssignment]") -> CandidateField:
        if layer_list := self.layer_list:
            return CandidateField(name, lambda: layer_list.validate_layers(parse(), self.inventory))
        return CandidateField(name, parse)


def _join_path(path: KeyPath) -> str:
    return ".".join(key for key in path if key != ROOT_FIELD) or ROOT_FIELD


def _find_drop_annotation(mapping: dict[str, Any]) -> str:
    """Find a setting such as `"action": "drop"`, which marks adjacent lists as drop lists."""
    texts = (value.strip() for value in mapping.values() if isinstance(value, str))
    return next((text for text in texts if len(text) < 32 and text.lower() in names.DROP), "")


def _find_layer_key(record: dict[str, Any]) -> str | None:
    keys = filter(names.is_layer_column, record)
    return next((key for key in keys if not isinstance(record[key], list | dict)), None)


def _is_similar(value: Any, layer_value: Any) -> bool:
    if isinstance(value, dict) and isinstance(layer_value, dict):
        return any(key in layer_value for key in value)
    return isinstance(value, list) and any(parse_number(item) is not None for item in value)


def _is_nested_list(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, list | dict) for item in value)


def _make_error(path: KeyPath, message: str) -> CandidateField:
    return make_invalid_candidate(_join_path(path), message, is_blocking=True)
