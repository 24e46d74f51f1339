"""The loop over the layers, which scores calibration text and evaluates held-out text."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from hotslice.calibrate.activation_cache import ActivationCache
from hotslice.calibrate.batches import Batch
from hotslice.calibrate.candidates import LayerExperts, Retention, SelectionRequest
from hotslice.calibrate.devices import ComputeSettings
from hotslice.calibrate.evaluation import measure_losses
from hotslice.calibrate.layer_runner import LayerRunner
from hotslice.calibrate.quality import Measurement, choose_criterion, compute_loss_by_field
from hotslice.calibrate.scores import ExpertScore, Scores
from hotslice.calibrate.weight_stream import GroupId, WeightStream
from hotslice.checkpoint.routers import find_unsliceable_reason
from hotslice.errors import HotsliceError
from hotslice.export.pruning_layout import PruningLayout
from hotslice.modeling.layer_loading import Stage, get_decoded_name
from hotslice.modeling.layer_model import LayerModel

log = logging.getLogger(__name__)


@dataclass
class Workload:
    """Batches, and their activations after the last layer that they have passed."""

    batches: list[Batch]
    cache: ActivationCache


@dataclass
class LayerPasses:
    model: LayerModel
    weights: WeightStream
    compute: ComputeSettings
    scratch_directory: Path
    scores: Scores  # updated in place
    save_scores: Callable[[], None]
    request: SelectionRequest | None
    retention: Retention
    default_criterion: str | None  # set if no measurement will choose one
    report_progress: Callable[[int, int], None]
    _global_selections: list[LayerExperts] = field(default_factory=list)

    def run(self, scoring: Workload | None, evaluation: Workload | None) -> list[Measurement]:
        """Return the measurements of `evaluation`. Each workload resumes where its cache ends."""
        measurements: list[Measurement] = []
        pending = [w.cache.next_layer for w in (scoring, evaluation) if w]
        self.weights.prefetch_stage("trunk")
        self.weights.prefetch_stage(min(pending))
        with self._load_stage("trunk"):
            if scoring and evaluation and self.request and self.request.needs_all_scores:
                self._run_layers(scoring, None)
                scoring = None
            self._run_layers(scoring, evaluation)
            if evaluation and self.request:
                with self._load_stage("head"), self.model.translate_errors():
                    measurements = measure_losses(
                        self.model, evaluation.cache, evaluation.batches, self.request.candidates
                    )
                self._release_stage("head")
                self._release_unselected_experts(self.request, measurements)
        self._release_stage("trunk")
        return measurements

    def _run_layers(self, scoring: Workload | None, evaluation: Workload | None) -> None:
        model = self.model
        start = min(workload.cache.next_layer for workload in (scoring, evaluation) if workload)
        stop = len(model.layers) if scoring else model.layer_count
        if start:  # The job may have been killed between finishing this layer and releasing it.
            self._release_stage(start - 1, has_selection=bool(evaluation or not self._is_global))
        pruning_layout = PruningLayout(model.layout)
        for index in range(start, stop):
            self.report_progress(index, stop)
            self.weights.prefetch_stage(index)
            if index + 1 < stop or evaluation:
                self.weights.prefetch_stage(index + 1 if index + 1 < stop else "head")
            with self._load_stage(index, _find_router_axes(pruning_layout, index)) as router:
                runner = LayerRunner(
                    model, self.weights, index, router, self.compute, self.scratch_directory
                )
                if scoring and scoring.cache.next_layer == index:
                    self._record_scores(index, runner.run_batches(scoring.cache, scoring.batches))
                    scoring.cache.commit_layer()
                if evaluation and evaluation.cache.next_layer == index < model.layer_count:
                    variants = [None, *self._select_experts(index)]
                    runner.run_batches(evaluation.cache, evaluation.batches, variants)
                    evaluation.cache.commit_layer()
            self._release_stage(index, has_selection=not (scoring and self._is_global))
            log.info("finished layer %d of %d", index + 1, stop)

    @property
    def _is_global(self) -> bool:
        return bool(self.request and self.request.needs_all_scores)

    @contextmanager
    def _load_stage(
        self, stage: Stage, axes: dict[str, int] | None = None
    ) -> Iterator[dict[str, tuple[torch.Tensor, int]]]:
        """Yields the stage's router tensors, each with its expert axis."""
        tensors = self.weights.read_dense_tensors(stage)
        packed = {get_decoded_name(n): 0 for n in axes or () if n not in tensors}
        router = {n: (tensors[n], a) for n, a in (packed | (axes or {})).items() if n in tensors}
        loaded = self.model.load_stage(stage, tensors)
        del tensors
        with loaded:
            yield router

    def _record_scores(self, layer: int, scores: dict[int, ExpertScore]) -> None:
        if layer not in self.model.experts:
            return
        if not all(math.isfinite(score.energy) for score in scores.values()):
            raise HotsliceError(
                f"Layer {layer} of {self.model.layout.model_config.location} computes NaN or "
                "infinity. Run `hotslice audit` on the checkpoint to find damaged weights."
            )
        ids = self.model.layout.layers[layer].ids
        self.scores[layer] = {expert: scores.get(expert, ExpertScore()) for expert in ids}
        self.save_scores()

    def _select_experts(self, layer: int) -> list[list[int] | None]:
        """The experts that each candidate keeps, or None where it leaves the layer whole."""
        request = self.request
        assert request
        if not request.needs_all_scores:
            scores = {layer: self.scores[layer]} if layer in self.scores else {}
            return [request.select_experts(scores, c).get(layer) for c in request.candidates]
        self._global_selections = self._global_selections or [
            request.select_experts(self.scores, candidate) for candidate in request.candidates
        ]
        return [selection.get(layer) for selection in self._global_selections]

    def _release_unselected_experts(
        self, request: SelectionRequest, measurements: list[Measurement]
    ) -> None:
        losses = compute_loss_by_field(measurements, str(request.keep))
        for layer in self.model.experts:
            self._release_stage(layer, has_selection=True, criterion=choose_criterion(losses))

    def _release_stage(
        self, stage: Stage, has_selection: bool = False, criterion: str | None = None
    ) -> None:
        """With no `criterion`, the experts of every criterion that may still be chosen stay."""
        retained: list[GroupId] = [None] if self.retention == "model" else []
        if self.request and has_selection and self.retention != "nothing":
            assert isinstance(stage, int)
            retained += self.request.list_retained_experts(
                self._select_experts(stage), criterion or self.default_criterion
            )
        self.weights.release_stage(stage, retained)


def _find_router_axes(pruning_layout: PruningLayout, layer: int) -> dict[str, int]:
    """Empty unless the layer has a router that can be cut, which a table of ids cannot."""
    if layer not in pruning_layout.routers:
        return {}
    router, axes = pruning_layout.routers[layer], pruning_layout.get_router_axes(layer)
    width = pruning_layout.layout.model_config.get_int("hidden_size")
    return {} if find_unsliceable_reason(router, axes, pruning_layout.expert_count, width) else axes
