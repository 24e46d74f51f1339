"""The report's section on the scores that calibration computed, and the losses that it measured."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from hotslice.calibrate.candidates import Candidate, SelectionRequest
from hotslice.calibrate.quality import Loss, Measurement, combine_losses
from hotslice.calibrate.scores import CRITERIA, Scores, extract_criterion
from hotslice.calibrate.summary import CalibrationSummary
from hotslice.report.document import Section
from hotslice.report.expert_grid import build_score_grid
from hotslice.report.labels import shorten_paths


def build_calibration_section(
    scores: Scores,
    measurements: Sequence[Measurement],
    summary: CalibrationSummary,
    request: SelectionRequest | None,
) -> Section:
    """A domain is named by its path, so only the end of that is used."""
    names = shorten_paths(measurement.domain for measurement in measurements)
    losses: dict[Candidate, dict[str, Loss]] = defaultdict(dict)
    for each in measurements:
        losses[Candidate(each.keep, each.field)][names[each.domain]] = each.loss
    candidates: dict[tuple, dict[str, Any]] = {
        candidate: _describe_candidate(request, scores, candidate, domains)
        for candidate, domains in losses.items()
        if request
    }
    sizes = {
        "full_size": request and _compute_model_size(request, {}),
        "candidates": list(candidates.values()),
    }
    fields = msgspec.structs.asdict(summary)
    del fields["losses"]  # The candidates include them.
    criteria = dict.fromkeys([*CRITERIA, summary.field or CRITERIA[0]])
    grid = build_score_grid({name: extract_criterion(scores, name) for name in criteria})
    selected = None if summary.is_inverted else candidates.get((summary.keep, summary.field))
    return Section("calibration", fields | sizes, sizes | {"scores": grid, "selected": selected})


def _describe_candidate(
    request: SelectionRequest, scores: Scores, candidate: Candidate, losses: Mapping[str, Loss]
) -> dict[str, Any]:
    return {
        **candidate._asdict(),
        "size": _compute_model_size(request, request.select_experts(scores, candidate)),
        "loss": combine_losses(list(losses.values())),
        "domains": losses,
    }


def _compute_model_size(request: SelectionRequest, kept: Mapping[int, Sequence[int]]) -> int:
    """A layer that is absent from `kept` was measured with all of its experts."""
    inventory = request.inventory
    assert inventory.model_bytes
    complete = {layer: list(inventory.experts[layer]) for layer in inventory.main_layers}
    return inventory.model_bytes({**complete, **kept})
