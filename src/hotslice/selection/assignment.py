"""The three kinds of parsed assignment: ids, a ranking and scores."""

from dataclasses import dataclass

LayerExperts = dict[int, list[int]]


@dataclass(frozen=True)
class Ids:
    """Expert ids by layer, in file order."""

    layers: LayerExperts
    # True for a mask, whose order cannot be a ranking.
    is_unordered: bool = False


@dataclass(frozen=True)
class Ranking:
    """Expert ids by layer, best first. The lowest-ranked experts may be missing."""

    layers: LayerExperts


@dataclass(frozen=True)
class Scores:
    """A score for each expert by layer; higher is better. Unused experts may be missing."""

    layers: dict[int, dict[int, float]]


ParsedAssignment = Ids | Ranking | Scores
