"""Apply `keep` (a count, a share or a size) to scores or a ranking."""

import re
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

from hotslice.errors import HotsliceError
from hotslice.selection.assignment import LayerExperts, Ranking, Scores
from hotslice.selection.inventory import Inventory
from hotslice.selection.router import list_servable_counts, split_by_group
from hotslice.sizes import format_size, parse_size


@dataclass(frozen=True)
class ByteBudget:
    size: int


# A count for each layer, a share of each layer, or a total size.
Budget = int | Fraction | ByteBudget


def parse_keep(keep: int | str) -> Budget:
    text = str(keep).strip()
    if re.fullmatch(r"\d{1,9}", text) and int(text) > 0:
        return int(text)
    if (match := re.fullmatch(r"(\d{1,3}(?:\.\d{1,20})?)\s*%", text)) and (
        0 < (share := Fraction(match[1]) / 100) <= 1
    ):
        return share
    if text[-1:].isalpha():  # A number without a unit is never a size.
        with suppress(HotsliceError):
            return ByteBudget(parse_size(text))
    raise HotsliceError(
        f"`keep: {keep}` is not a budget. Write a count for each layer (96), "
        'a share up to 100% ("30%") or a size ("120GB").'
    )


def select_by_scores(
    scores: Mapping[int, Mapping[int, float]],
    keep: int | str,
    inventory: Inventory,
    *,
    uniform: bool = False,
) -> LayerExperts:
    """Return the ascending ids that `keep` selects from `scores` (layer -> expert -> score).

    A count or a share gives the same result one layer at a time. A size needs every layer.
    """
    assignment = Scores({layer: dict(values) for layer, values in scores.items()})
    return apply_budget(assignment, parse_keep(keep), inventory, uniform)


def apply_budget(
    assignment: Ranking | Scores, budget: Budget, inventory: Inventory, uniform: bool
) -> LayerExperts:
    """Return the ascending ids of the best experts in each layer that fit in `budget`."""
    rankings = {n: _rank_experts(assignment, n, inventory) for n in sorted(assignment.layers)}
    if uniform:
        selected = _select_uniformly(rankings, budget, inventory)
    elif isinstance(budget, ByteBudget):
        selected = _select_within_byte_budget(rankings, assignment, budget.size, inventory)
    elif isinstance(budget, Fraction):
        selected = {n: ids[: _round_share(budget, len(ids))] for n, ids in rankings.items()}
    else:
        _require_available(budget, max(map(len, rankings.values())))
        selected = {layer: ids[:budget] for layer, ids in rankings.items()}
    if not (isinstance(budget, Fraction) and budget == 1):
        _require_ranked(selected, assignment)
    return {layer: sorted(ids) for layer, ids in selected.items()}


def _rank_experts(assignment: Ranking | Scores, layer: int, inventory: Inventory) -> list[int]:
    """Order all experts of `layer`: best first, ties by id, and unlisted experts last."""
    if isinstance(assignment, Ranking):
        ranked = assignment.layers[layer]
    else:
        scores = assignment.layers[layer]
        ranked = sorted(scores, key=lambda expert: (-scores[expert], expert))
    return ranked + sorted(inventory.experts[layer].keys() - set(ranked))


def _require_ranked(selected: LayerExperts, assignment: Ranking | Scores) -> None:
    for layer, ids in selected.items():
        if unranked := set(ids).difference(assignment.layers[layer]):
            raise HotsliceError(
                f"The assignment cannot fill `keep`: layer {layer} needs {len(ids)} experts, but "
                f"only {len(ids) - len(unranked)} of them have a score or a rank. "
                "Lower `keep`, or score every expert (0 if it is unused)."
            )


def _round_share(share: Fraction, total: int) -> int:
    """Round `share` of `total` half up, to at least 1."""
    return max(1, int(share * total + Fraction(1, 2)))


def _require_available(count: int, available: int) -> None:
    if count > available:
        raise HotsliceError(
            f"`keep: {count}` is more than the {available} experts available in a layer. "
            f"Set it to {available} or less; a size needs its unit, as in 120GB."
        )


def _select_within_byte_budget(
    rankings: LayerExperts, assignment: Ranking | Scores, size: int, inventory: Inventory
) -> LayerExperts:
    """Select listed experts greedily by score. Ties are resolved round-robin over the layers."""
    scores = assignment.layers if isinstance(assignment, Scores) else {}
    queue = sorted(
        (-scores.get(layer, {}).get(expert, 0), rank, layer, expert)
        for layer, ids in rankings.items()
        for rank, expert in enumerate(ids[: len(assignment.layers[layer])])
    )
    selected: LayerExperts = {layer: [] for layer in rankings}
    remaining = size
    for *_, layer, expert in queue:
        if inventory.experts[layer][expert] <= remaining:
            remaining -= inventory.experts[layer][expert]
            selected[layer].append(expert)
    if not any(selected.values()):
        smallest = min(inventory.experts[layer][expert] for *_, layer, expert in queue)
        raise _make_size_error(size, "one expert", smallest)
    return selected


def _make_size_error(size: int, subject: str, required_size: int) -> HotsliceError:
    return HotsliceError(
        f"`keep` allows {format_size(size)}, but {subject} takes {format_size(required_size)} "
        f"({required_size} bytes). Increase `keep`."
    )


def _select_uniformly(rankings: LayerExperts, budget: Budget, inventory: Inventory) -> LayerExperts:
    expert_count, group_count = inventory.expert_count, inventory.group_count
    grouped = {n: split_by_group(ids, expert_count, group_count) for n, ids in rankings.items()}
    max_group_size = min(len(group) for groups in grouped.values() for group in groups)
    max_count = max_group_size * group_count

    def select_top(count: int) -> LayerExperts:
        return {
            layer: sorted(expert for group in groups for expert in group[: count // group_count])
            for layer, groups in grouped.items()
        }

    def compute_size(count: int) -> int:
        layers = select_top(count)
        if inventory.model_bytes:
            return inventory.model_bytes(layers)
        return sum(inventory.experts[n][expert] for n, ids in layers.items() for expert in ids)

    if isinstance(budget, int):
        _require_available(budget, max_count)
        if remainder := budget % group_count:
            nearest = filter(None, (budget - remainder, budget - remainder + group_count))
            raise HotsliceError(
                f"`keep: {budget}` is not divisible by the router's {group_count} groups. "
                f"Set it to {' or '.join(map(str, nearest))}."
            )
        return select_top(budget)
    if isinstance(budget, Fraction):
        limit = int(budget * max_count)
        fallback = _round_share(budget, max_group_size) * group_count
    else:
        counts = range(group_count, max_count + 1, group_count)
        limit = fallback = group_count * bisect_right(counts, budget.size, key=compute_size)
        if not limit:
            smallest = compute_size(group_count)
            raise _make_size_error(budget.size, "the smallest uniform model", smallest)
    # A model that keeps all its experts is as servable as the source.
    servable = [*list_servable_counts(inventory), expert_count]
    return select_top(max((count for count in servable if count <= limit), default=fallback))
