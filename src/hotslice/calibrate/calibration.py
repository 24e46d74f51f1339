"""The entry point of calibration. It computes only what its work directory does not hold yet."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from hotslice.calibrate.activation_cache import ActivationCache
from hotslice.calibrate.batches import build_batches
from hotslice.calibrate.candidates import Retention, SelectionRequest
from hotslice.calibrate.dataset_checks import check_dataset, check_token_ids
from hotslice.calibrate.datasets import Dataset, Sequences, count_tokens
from hotslice.calibrate.devices import ComputeSettings
from hotslice.calibrate.journal import FetchJournal
from hotslice.calibrate.passes import LayerPasses, Workload
from hotslice.calibrate.quality import Measurement, choose_criterion, compute_loss_by_field
from hotslice.calibrate.scores import Scores
from hotslice.calibrate.summary import CalibrationSummary
from hotslice.calibrate.weight_stream import WeightStream
from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.weight_reader import WeightReader
from hotslice.files import read_json, write_json
from hotslice.modeling.layer_model import LayerModel
from hotslice.storage.store import Store


class CalibrationResult(NamedTuple):
    scores: Scores
    measurements: list[Measurement]
    summary: CalibrationSummary


class _Progress(msgspec.Struct):
    """Each key is a digest of everything that the values after it depend on."""

    scores_key: str = ""
    scores: Scores = {}
    device: str = ""
    dtype: str = ""
    measurements_key: str = ""
    measurements: list[Measurement] = []


def calibrate_model(
    layout: Layout,
    reader: WeightReader,
    store: Store,
    dataset: Dataset,
    work_directory: Path,
    compute: ComputeSettings,
    *,
    request: SelectionRequest | None = None,
    retention: Retention = "nothing",
    report_progress: Callable[[int, int], None] = lambda layer, layer_count: None,
) -> CalibrationResult:
    """Score every expert and, given a `request`, measure the loss of its candidates.

    `work_directory` must be calibration's own: a killed call resumes from it, and finished scores
    are reused from it.
    """
    check_dataset(dataset, layout.model_config)
    model = LayerModel(layout, compute.dtype, compute.device, allows_int16=compute.allows_int16)
    check_token_ids(dataset, model.vocabulary_size)
    path = work_directory / "progress.json"
    # Two subdirectories of one commit can have files with the same names, sizes and stamps.
    scores_key = _compute_key(
        reader.location.address,
        reader.files,
        layout.model_config.config,
        layout.model_config.hf_quant_config,
        list(dataset.calibration.values()),
    )
    progress = _Progress(scores_key)
    with suppress(FileNotFoundError, msgspec.DecodeError):
        if (saved := read_json(path, _Progress)).scores_key == scores_key:
            progress = saved
    measurements_key = _compute_key(
        scores_key,
        list(dataset.held_out.items()),
        request and (request.candidates, request.uniform, sorted(request.skip_layers)),
    )
    activations = work_directory / "activations"

    def open_workload(key: str, domains: dict[str, Sequences]) -> Workload:
        cache = ActivationCache(activations / _compute_key(key, str(compute[:3])))
        return Workload(build_batches(domains, compute.batch_tokens), cache)

    scoring = evaluation = None
    if progress.scores.keys() != model.experts.keys():
        progress.device, progress.dtype = compute.device.type, str(compute.dtype).split(".")[1]
        scoring = open_workload(scores_key, dataset.calibration)
        if any(n < scoring.cache.next_layer for n in model.experts.keys() - progress.scores.keys()):
            scoring.cache.next_layer = 0
    is_measured = bool(request and dataset.held_out)
    if is_measured and progress.measurements_key != measurements_key:
        evaluation = open_workload(measurements_key, dataset.held_out)
    current = {workload.cache.directory for workload in (scoring, evaluation) if workload}
    for stale in set(activations.glob("*")) - current:
        shutil.rmtree(stale)
    if scoring or evaluation:
        measurements = LayerPasses(
            model,
            WeightStream(model, reader, store, FetchJournal(work_directory)),
            compute,
            activations / "scratch",
            progress.scores,
            lambda: write_json(path, progress),
            request,
            retention,
            None if is_measured else choose_criterion({}),
            report_progress,
        ).run(scoring, evaluation)
        if evaluation:
            progress.measurements_key, progress.measurements = measurements_key, measurements
            write_json(path, progress)
        shutil.rmtree(activations, ignore_errors=True)
    measurements = progress.measurements if is_measured else []
    summary = _summarize(layout, dataset, progress, measurements, request)
    return CalibrationResult(progress.scores, measurements, summary)


def _summarize(
    layout: Layout,
    dataset: Dataset,
    progress: _Progress,
    measurements: list[Measurement],
    request: SelectionRequest | None,
) -> CalibrationSummary:
    losses = compute_loss_by_field(measurements, str(request.keep)) if request else {}
    scores = [score for layer in progress.scores.values() for score in layer.values()]
    return CalibrationSummary(
        token_count=count_tokens(*dataset.calibration.values()),
        domain_count=len(dataset.calibration),
        device=progress.device,
        dtype=progress.dtype,
        unreached_expert_count=sum(not score.token_count for score in scores),
        unscored_mtp_layers=sorted(layout.mtp_layers - progress.scores.keys()),
        keep=str(request.keep) if request else None,
        field=(request.field or choose_criterion(losses)) if request else None,
        is_field_chosen_by_kl=bool(request and losses and not request.field),
        losses=losses,
    )


def _compute_key(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(values, order="sorted"))
