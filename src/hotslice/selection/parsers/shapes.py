"""Classify each layer's values as ids, a mask or scores, and reject ambiguous ones."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hotslice.errors import HotsliceError
from hotslice.selection.assignment import Ids, ParsedAssignment, Scores
from hotslice.selection.inventory import Inventory
from hotslice.selection.parsers import names
from hotslice.selection.parsers.names import format_value, parse_number, split_words

Arrays = Mapping[int, Sequence[float]]

_BIT_WIDTHS = frozenset({1, 2, 3, 4, 5, 6, 8, 16})
SCORES_HINT = "If these are scores, put them under a key or column named `scores`."
# With fewer experts than this, true scores are often a near-permutation by chance.
_MIN_NEAR_PERMUTATION_LENGTH = 16


def parse_values(layers: Mapping[int, Any], name: str, inventory: Inventory) -> ParsedAssignment:
    """Parse each layer's list, or its mapping with expert ids as keys."""
    if any(isinstance(value, dict) and value for value in layers.values()):
        return _parse_expert_mappings(layers, name, inventory)
    arrays = {layer: parse_array(layer, value) for layer, value in layers.items()}
    for layer in arrays:
        inventory.require_experts(layer)
    return _parse_arrays(arrays, name, inventory)


def make_scores(layers: dict[int, dict[int, float]], name: str, inventory: Inventory) -> Scores:
    _reject_bit_widths([scores.values() for scores in layers.values()], name)
    for layer, scores in layers.items():
        inventory.require_experts(layer, scores)
    return Scores(layers)


def _parse_value(layer: int, value: Any) -> float:
    number = parse_number(value)
    if number is None:
        raise HotsliceError(
            f"layer {layer} has {format_value(value)} among its ids or scores. "
            "Write a plain, finite number."
        )
    return number


def parse_array(layer: int, value: Any) -> list[float]:
    if not isinstance(value, list) and value != {}:
        raise HotsliceError(
            f"layer {layer} has {format_value(value)}, not a list. "
            "Write ids as [0, 17], or [] for none."
        )
    return [_parse_value(layer, item) for item in value]


def _parse_expert_mappings(
    layers: Mapping[int, Any], name: str, inventory: Inventory
) -> ParsedAssignment:
    scores: dict[int, dict[int, float]] = {}
    for layer, values in layers.items():
        if not isinstance(values, dict):
            raise HotsliceError(
                f"layer {layer} has {format_value(values)}, but other layers have mappings. "
                "Write every layer the same way."
            )
        scores[layer] = {}
        for label, value in values.items():
            if not names.is_expert(label):
                raise HotsliceError(
                    f"layer {layer} has {format_value(label)} among its expert ids. Remove it."
                )
            expert = names.parse_expert(label)
            if expert in scores[layer]:
                raise HotsliceError(f"layer {layer} gives expert {expert} twice. Merge the two.")
            scores[layer][expert] = _parse_value(layer, value)
    if mask := _parse_mask(scores, name, inventory):
        return mask
    if split_words(name) & names.RANK and not split_words(name) & names.SCORE:
        raise HotsliceError(
            f"it looks like a rank for each expert. List the ids, best first. {SCORES_HINT}"
        )
    return make_scores(scores, name, inventory)


def _parse_arrays(arrays: Arrays, name: str, inventory: Inventory) -> ParsedAssignment:
    non_empty = {layer: array for layer, array in arrays.items() if array}
    is_full_length = all(
        len(array) == inventory.get_width(layer) for layer, array in non_empty.items()
    )
    named_scores = names.is_score_name(name)
    if is_full_length or split_words(name) & names.BITS:
        _reject_bit_widths(arrays.values(), name)
    if not non_empty or (not named_scores and (not is_full_length or _is_ranking(non_empty))):
        return _parse_ids(arrays, inventory)
    for layer, array in non_empty.items():
        if len(array) != inventory.get_width(layer):
            raise _make_length_error(layer, array, inventory)
    # A partial checkpoint lacks experts for which the array still has an index.
    scores = {
        layer: {e: score for e, score in enumerate(array) if score or e in inventory.experts[layer]}
        for layer, array in non_empty.items()
    }
    return _parse_mask(scores, name, inventory) or make_scores(scores, name, inventory)


def _parse_mask(layers: dict[int, dict[int, float]], name: str, inventory: Inventory) -> Ids | None:
    """Return the flagged ids, or None if the values are not a mask."""
    if split_words(name) & names.SCORE or any(set(v.values()) - {0, 1} for v in layers.values()):
        return None
    selected = {n: [expert for expert in flags if flags[expert]] for n, flags in layers.items()}
    return _validate_ids(Ids(selected, is_unordered=True), inventory)


def _is_ranking(arrays: Arrays) -> bool:
    """Return whether full-length arrays contain ids, including a ranking with a typo."""
    rows = list(arrays.values())
    permutation_count = sum(set(row) == set(range(len(row))) for row in rows)
    if any(isinstance(value, bool) for row in rows for value in row):
        return False
    if len(rows[0]) <= 2:
        return permutation_count == len(rows) and all(
            isinstance(x, int) for row in rows for x in row
        )
    if permutation_count == len(rows) and all(isinstance(x, float) for row in rows for x in row):
        raise HotsliceError(
            "it has every id, but as decimals, so it could be a ranking or scores. "
            f"Write a ranking as integers. {SCORES_HINT}"
        )
    is_near_permutation = all(
        len(row) >= _MIN_NEAR_PERMUTATION_LENGTH
        and len(set(row) & set(range(len(row)))) >= len(row) - 1
        for row in rows
    )
    in_range = all(set(row) <= set(range(len(row))) for row in rows)
    return (
        is_near_permutation
        or 2 * permutation_count > len(rows)
        or (permutation_count > 0 and in_range)
    )


def _parse_ids(arrays: Arrays, inventory: Inventory) -> Ids:
    for layer, array in arrays.items():
        if len(array) != inventory.get_width(layer) and (
            any(isinstance(value, bool) or value != int(value) for value in array)
            or (len(array) > 2 and set(array) <= {0, 1})
        ):
            raise _make_length_error(layer, array, inventory)
    for layer, array in arrays.items():
        if any(isinstance(value, bool) or value != int(value) for value in array):
            raise HotsliceError(
                f"layer {layer} has scores or flags, but other layers have ids. "
                "Write every layer the same way."
            )
        for value, count in Counter(array).most_common(1):
            if count > 1:
                may_be_bits = len(array) > 2 and set(array) <= _BIT_WIDTHS - {1}
                raise HotsliceError(
                    f"layer {layer} lists expert {format_value(int(value))} {count} times. Write "
                    f"each id once. Scores need one value for each of {inventory.get_width(layer)} "
                    "experts." + " A bit width for each expert is not an assignment." * may_be_bits
                )
    return _validate_ids(Ids({n: list(map(int, array)) for n, array in arrays.items()}), inventory)


def _validate_ids(ids: Ids, inventory: Inventory) -> Ids:
    for layer, experts in ids.layers.items():
        inventory.require_experts(layer, experts)
    return ids


def _make_length_error(layer: int, array: Sequence[float], inventory: Inventory) -> HotsliceError:
    return HotsliceError(
        f"layer {layer} looks like scores or a mask, {format_value(array)}, but has {len(array)} "
        f"values for {inventory.get_width(layer)} experts. Write one for each expert, or ids as "
        "integers."
    )


def _reject_bit_widths(arrays: Collection[Collection[float]], name: str) -> None:
    distinct = {value for array in arrays for value in array}
    is_repetitive = (
        distinct <= _BIT_WIDTHS
        and len(distinct) <= 4
        and distinct != {1}
        and all(len(array) > 2 and 3 * len(set(array)) <= 2 * len(array) for array in arrays)
    )
    keywords = split_words(name)
    if keywords & names.BITS and keywords & names.KEEP:
        keywords -= names.BITS  # As in `keep_4bit`, which lists ids.
    if distinct and (keywords & names.BITS or (is_repetitive and not keywords & names.SCORE)):
        raise HotsliceError(
            "it looks like a bit width for each expert, not ids or scores. "
            f"List the ids of the experts with the required width, each once. {SCORES_HINT}"
        )
