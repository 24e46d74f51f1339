"""The layout of a heat map with a row for each MoE layer and a column for each expert."""

from collections.abc import Mapping
from typing import Any

from hotslice.report.labels import round_value

# Past this many columns, a grid that is mostly absent ids is drawn without its gaps.
SPARSE_WIDTH = 1024

ExpertScores = Mapping[int, Mapping[int, float]]  # by layer and expert id


def describe_grid(layer_widths: Mapping[int, int], expert_count: int) -> dict[str, Any]:
    width = max(layer_widths.values())
    return {
        "layers": sorted(layer_widths),
        "width": width,
        "packed": width > SPARSE_WIDTH and len(layer_widths) * width > 2 * expert_count,
    }


def build_score_grid(criteria: Mapping[str, ExpertScores]) -> dict[str, Any]:
    """A column of values for each of the `criteria`, which all score the same experts."""
    first = next(iter(criteria.values()))
    experts = [(layer, expert) for layer in sorted(first) for expert in sorted(first[layer])]
    return {
        **describe_grid({layer: expert + 1 for layer, expert in experts}, len(experts)),
        "layer": [layer for layer, _ in experts],
        "expert": [expert for _, expert in experts],
        "criteria": {
            name: [_round_score(scores[layer][expert]) for layer, expert in experts]
            for name, scores in criteria.items()
        },
    }


def find_criterion(grid: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    """The criterion of `grid` that includes every score of the grid `other`."""
    (values,) = other["criteria"].values()
    expected = set(zip(other["layer"], other["expert"], values, strict=True))
    for name, values in grid["criteria"].items():
        if expected.issubset(zip(grid["layer"], grid["expert"], values, strict=True)):
            return name
    return None


def _round_score(score: float) -> float:
    """A count keeps all of its digits."""
    return score if float(score).is_integer() else round_value(score) or 0
