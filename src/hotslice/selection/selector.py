"""Compute a selection from an assignment and its options."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hotslice.errors import HotsliceError
from hotslice.formatting import format_ranges
from hotslice.selection.assignment import Ids, LayerExperts, ParsedAssignment, Scores
from hotslice.selection.budgets import apply_budget, parse_keep
from hotslice.selection.inventory import Inventory
from hotslice.selection.parsers.files import parse_assignment
from hotslice.selection.router import format_kernel_warning, require_uniform


@dataclass(frozen=True)
class Selection:
    """The experts to fetch.

    Attributes:
        experts: Layer -> ids, both ascending. No layer is empty.
        scores: (layer, expert) -> score for the selected experts; empty without scores.
        score_share: Their share of the total score, excluding skipped layers. None without
            scores, and if a score is negative or all are zero.
        all_scores: Layer -> id -> score, for unselected experts too; empty without scores.
        kernel_warning: For equal counts in every MoE layer, a sentence that names the constraint
            of a serving kernel that this count violates, if any.
    """

    experts: LayerExperts
    scores: dict[tuple[int, int], float]
    score_share: float | None
    all_scores: dict[int, dict[int, float]]
    kernel_warning: str | None = None


def select_experts(
    assignment: str | Path | Mapping[Any, Any],
    inventory: Inventory,
    *,
    keep: int | str | None = None,
    field: str | None = None,
    invert: bool = False,
    uniform: bool = False,
    skip_layers: Collection[int] = (),
) -> Selection:
    """Select experts of a checkpoint, as docs/assignments.md describes.

    Args:
        assignment: A file's path, the string `all`, or a mapping such as `{3: [0, 17]}`, which
            is validated like the content of a JSON file.
        inventory: The checkpoint's experts.
        keep: The budget for scores or a ranking: 96, "30%" or "120GB".
        field: The entry or column to read, as a dotted path.
        invert: Select the complement in every MoE layer except MTP layers.
        uniform: Select equally many experts from every layer and router group.
        skip_layers: Layers to exclude. They do not count towards a `keep` given in bytes.
    """
    budget = None if keep is None else parse_keep(keep)
    for layer in skip_layers:
        try:
            inventory.require_experts(layer)
        except HotsliceError as error:
            raise HotsliceError(f"In `skip_layers`: {error}") from None
    included_layers = [layer for layer in inventory.main_layers if layer not in skip_layers]

    source = assignment if isinstance(assignment, Mapping) else Path(assignment)
    label = "The assignment" if isinstance(assignment, Mapping) else f"Assignment {assignment}"
    parsed: ParsedAssignment
    if assignment == "all":
        parsed = _list_all_experts(inventory, keep=keep, field=field)
    else:
        parsed = parse_assignment(
            source, label, inventory, field=field, invert=invert, has_keep=budget is not None
        )
    layers = {n: value for n, value in parsed.layers.items() if value and n not in skip_layers}
    parsed = replace(parsed, layers=layers)  # type: ignore[arg-type]

    selected: LayerExperts = {}
    if isinstance(parsed, Ids):
        selected = parsed.layers
    elif budget is not None and parsed.layers:
        selected = apply_budget(parsed, budget, inventory, uniform)
    if invert:
        selected = {
            n: list(inventory.experts[n].keys() - selected.get(n, ())) for n in included_layers
        }
    experts = {layer: sorted(ids) for layer, ids in sorted(selected.items()) if ids}

    if not experts:
        causes = " and ".join(["`invert`"] * invert + ["`skip_layers`"] * bool(skip_layers))
        remedy = f" with {causes}. Check {causes}." if causes else ". List at least one."
        raise HotsliceError(f"{label} selects no experts{remedy}")
    missing_layers = set(included_layers) - experts.keys()
    if uniform:
        if missing_layers:
            raise HotsliceError(
                f"{label} selects none in layer {format_ranges(missing_layers)}, but `uniform` "
                "needs experts in every MoE layer. Add them, or set `uniform: false`."
            )
        require_uniform(experts, inventory.expert_count, inventory.group_count, "`uniform`")
    counts = set(map(len, experts.values()))
    is_uniform = len(counts) == 1 and not missing_layers
    warning = format_kernel_warning(min(counts), inventory) if is_uniform else None
    all_scores = parsed.layers if isinstance(parsed, Scores) else {}
    return Selection(experts, *_summarize_scores(experts, parsed), all_scores, warning)


def _list_all_experts(inventory: Inventory, **score_options: object) -> Ids:
    for option, value in score_options.items():
        if value is not None:
            raise HotsliceError(
                f"`assignment: all` has no scores to apply `{option}` to. "
                f"Remove `{option}`, or set `assignment` to a file of scores."
            )
    return Ids({layer: list(inventory.experts[layer]) for layer in inventory.main_layers})


def _summarize_scores(
    experts: LayerExperts, parsed: ParsedAssignment
) -> tuple[dict[tuple[int, int], float], float | None]:
    """Return the scores of `experts`, and their share of the total."""
    if not isinstance(parsed, Scores):
        return {}, None
    scores = {
        (layer, expert): float(parsed.layers.get(layer, {}).get(expert, 0))
        for layer, ids in experts.items()
        for expert in ids
    }
    all_scores = [float(score) for layer in parsed.layers.values() for score in layer.values()]
    total = sum(all_scores)
    if not 0 < total < math.inf or min(all_scores) < 0:
        return scores, None
    return scores, min(1.0, sum(scores.values()) / total)
