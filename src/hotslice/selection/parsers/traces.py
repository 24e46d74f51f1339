"""Aggregate routing traces, which have one record for each layer and token or step."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from hotslice.errors import HotsliceError
from hotslice.selection.assignment import Scores
from hotslice.selection.inventory import Inventory
from hotslice.selection.parsers import names


def count_routes(pairs: Iterable[tuple[int, int]]) -> Scores:
    """Score each (layer, expert) pair by its number of occurrences."""
    counts = Counter(pairs)
    if set(counts.values()) == {1}:
        raise HotsliceError(
            "it looks like a routing trace, but no expert occurs twice, so all counts tie. "
            "Record more tokens, or give the columns layer, expert and rank."
        )
    layers: dict[int, dict[int, float]] = defaultdict(dict)
    for (layer, expert), count in counts.items():
        layers[layer][expert] = count
    return Scores(dict(layers))


def sum_events(
    layers: Mapping[int, Sequence[Sequence[float]]], name: str, inventory: Inventory
) -> Scores:
    """Sum each layer's rows if they have one value for each expert, or else count their ids."""
    rows = [(layer, row) for layer, events in layers.items() for row in events]
    if all(len(row) == inventory.get_width(layer) for layer, row in rows):
        if all(sorted(row) == list(range(len(row))) for _, row in rows):
            raise HotsliceError("it ranks a layer more than once. Give one ranking for each layer.")
        totals = {layer: map(sum, zip(*events, strict=True)) for layer, events in layers.items()}
        return Scores({layer: dict(enumerate(row)) for layer, row in totals.items()})
    is_named_scores = names.is_score_name(name)
    for layer, row in rows:
        if is_named_scores or any(value % 1 for value in row):
            raise HotsliceError(
                f"layer {layer} has a row of {len(row)} scores for {inventory.get_width(layer)} "
                "experts. Write one score for each expert, or ids as integers."
            )
    return count_routes((layer, int(value)) for layer, row in rows for value in row if value != -1)
