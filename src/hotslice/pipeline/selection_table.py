"""What later stages need of the selection, without the parsers of assignments."""

import csv
from collections import defaultdict
from pathlib import Path

import msgspec


class SelectionNotes(msgspec.Struct):
    assignment_sha256: str | None
    score_share: float | None
    kernel_warning: str | None = None
    pruned_size: int = 0
    pruning_refusal: str | None = None
    scores: dict[int, dict[int, float]] = {}  # by layer and id, for unselected experts too


def read_selection(path: Path) -> dict[int, list[int]]:
    """The experts of each layer in a table with the columns `layer` and `expert`."""
    selection: dict[int, dict[int, None]] = defaultdict(dict)
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file, dialect="excel-tab"):
            selection[int(row["layer"])][int(row["expert"])] = None
    return {layer: list(experts) for layer, experts in selection.items()}
