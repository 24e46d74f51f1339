"""Map labeled or positional rows to layers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from hotslice.errors import HotsliceError
from hotslice.formatting import format_ranges
from hotslice.selection.assignment import ParsedAssignment
from hotslice.selection.inventory import Inventory
from hotslice.selection.parsers import names
from hotslice.selection.parsers.candidates import IDS_HINT
from hotslice.selection.parsers.names import format_value, parse_number
from hotslice.selection.parsers.shapes import SCORES_HINT, make_scores, parse_array, parse_values
from hotslice.selection.parsers.traces import sum_events

UNLABELED_PAIRS_MESSAGE = (
    "it looks like unlabelled layer and expert pairs, which could be kept or dropped. Make it a "
    "table whose first line is `layer expert`, separated as its rows are, and set `invert: true` "
    "if they are dropped."
)


def parse_layers(
    values: Iterable[tuple[str, Any]], name: str, inventory: Inventory, *, has_events: bool = False
) -> ParsedAssignment:
    """Parse (layer label, value) pairs. A value is a list, or a mapping with expert ids as keys.

    The pairs are a routing trace if `has_events` is set, or if every label is repeated with lists
    of one length.
    """
    labels: dict[int, list[str]] = defaultdict(list)
    rows: dict[int, list[Any]] = defaultdict(list)
    for label, value in values:
        layer = names.parse_layer(label, inventory)
        is_dense = layer not in inventory.experts and 0 <= layer < (inventory.layer_count or 0)
        if not (is_dense and _is_blank(value)):
            labels[layer].append(label)
            rows[layer].append(value)
    if repeated := [layer for layer in labels if len(labels[layer]) > 1]:
        lengths = {len(row) for each in rows.values() for row in each if isinstance(row, list)}
        is_trace = all(len(each) > 1 == len(set(each)) for each in labels.values())
        if not (has_events or (is_trace and len(lengths) == 1)):
            first, second = map(format_value, labels[repeated[0]][:2])
            raise HotsliceError(
                f"layer {repeated[0]} is given twice, as {first} and {second}. Merge the two."
            )
        for layer in rows:
            inventory.require_experts(layer)
        events = {n: [parse_array(n, row) for row in each] for n, each in rows.items()}
        return make_scores(sum_events(events, name, inventory).layers, "count", inventory)
    return parse_values({layer: each[0] for layer, each in rows.items()}, name, inventory)


def parse_rows(rows: Sequence[Sequence[Any]], name: str, inventory: Inventory) -> ParsedAssignment:
    """Parse one row for each layer, or one such matrix for each token or step."""
    if not all(row and isinstance(row[0], list) for row in rows):
        return parse_layers(_label_rows(rows, inventory), name, inventory)
    if len(rows) == len(rows[0]) and not names.is_score_name(name):
        raise HotsliceError(f"either of its first two axes could be the layers. {SCORES_HINT}")
    labeled = [pair for step in rows for pair in _label_rows(step, inventory, is_step=True)]
    return parse_layers(labeled, name, inventory, has_events=True)


def _label_rows(
    rows: Sequence[Any], inventory: Inventory, is_step: bool = False
) -> list[tuple[str, Any]]:
    """Label a row for each MoE layer, or a row for every layer with the dense ones blank."""
    main_layers, moe_layers = inventory.main_layers, sorted(inventory.experts)
    layer_count = inventory.layer_count or max(main_layers, default=-1) + 1
    has_pairs = not (is_step or _has_two_experts(inventory)) and all(len(r) == 2 for r in rows)
    layers: Sequence[int]
    if len(rows) in (layer_count, layer_count + len(inventory.mtp_layers)) and all(
        layer in inventory.experts or _is_blank(row) for layer, row in enumerate(rows)
    ):
        layers = range(len(rows))
    elif len(rows) in (len(main_layers), len(moe_layers)):
        layers = main_layers if len(rows) == len(main_layers) else moe_layers
    elif has_pairs:
        raise HotsliceError(UNLABELED_PAIRS_MESSAGE)
    else:
        raise HotsliceError(
            f"it has {len(rows)} rows, but the checkpoint has {len(main_layers)} MoE layers "
            f"({format_ranges(main_layers)}). Write a row for each, or name the layers: with keys, "
            'as in {"3": [0, 17]}, or in a table with a header that has a `layer` column.'
        )
    if has_pairs and _could_be_pairs(rows, inventory):
        raise HotsliceError(f"{UNLABELED_PAIRS_MESSAGE} If each row is a layer's ids: {IDS_HINT}")
    return [(str(n), row) for n, row in zip(layers, rows, strict=True) if n in inventory.experts]


def _has_two_experts(inventory: Inventory) -> bool:
    return all(inventory.get_width(layer) == 2 for layer in inventory.experts)


def _could_be_pairs(rows: Sequence[Sequence[Any]], inventory: Inventory) -> bool:
    first_column = [parse_number(row[0]) for row in rows]
    layers = [first for first in first_column if first in inventory.experts and first is not None]
    return len(rows) > 1 and sorted(layers) == first_column


def _is_blank(value: Any) -> bool:
    # [0] alone is expert 0.
    return isinstance(value, list) and len(value) != 1 and all(parse_number(x) == 0 for x in value)
