"""The `calibrate` stage: scores.tsv and quality.tsv."""

import logging
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import msgspec

from hotslice.calibrate.candidates import Retention, SelectionRequest
from hotslice.calibrate.cost import estimate_cost
from hotslice.calibrate.dataset_checks import check_dataset, limit_to_context
from hotslice.calibrate.datasets import Dataset, build_dataset, count_tokens
from hotslice.calibrate.quality import encode_quality
from hotslice.calibrate.scores import encode_scores
from hotslice.calibrate.tokenizer import load_tokenizer
from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.errors import HotsliceError
from hotslice.export.pruning_layout import PruningLayout
from hotslice.export.validation import require_prunable
from hotslice.pipeline.dependencies import scores
from hotslice.pipeline.fetching import open_reader
from hotslice.pipeline.job import Job
from hotslice.pipeline.progress_file import write_progress
from hotslice.pipeline.stages.calibration_plan import build_request, count_temporary_bytes
from hotslice.pipeline.stages.cost import estimate_disk
from hotslice.pipeline.stages.report_files import update_report
from hotslice.report.calibration import build_calibration_section

if TYPE_CHECKING:
    from hotslice.calibrate.calibration import CalibrationResult

log = logging.getLogger(__name__)


def write_scores(job: Job, source: CheckpointMetadata) -> None:
    """Whatever can be refused is refused before the first weight is fetched."""
    results, settings = job.results, job.config.calibration
    if not find_spec("transformers"):
        raise HotsliceError("Calibration needs transformers. Install `hotslice[transformers]`.")
    for path in (results.scores, results.quality):
        job.registry.require_replaceable(path)
    pruning_layout = PruningLayout(source.layout)
    request = build_request(job, pruning_layout)
    if request and job.graph.is_pruning and scores.selects_from_scores(job.run):
        require_prunable(pruning_layout, request.select_placeholder_experts(str(request.keep)))
    dataset = build_dataset(
        settings.text,
        settings.held_out,
        max_tokens=settings.max_tokens,
        sequence_length=limit_to_context(settings.sequence_length, source.model_config),
        load_tokenizer=partial(load_tokenizer, source.model_config),
        excluded=scores.list_output_directories(job.run),
    )
    check_dataset(dataset, source.model_config)

    result = _run_calibration(job, source, dataset, request)
    is_inverted = job.config.invert and scores.selects_from_scores(job.run)
    summary = msgspec.structs.replace(result.summary, is_inverted=is_inverted)
    section = build_calibration_section(result.scores, result.measurements, summary, request)
    with update_report(job, section):
        job.write(results.scores, encode_scores(result.scores))
        if result.measurements:
            quality = encode_quality(result.measurements, summary.keep, summary.field)
            job.write(results.quality, quality)
        else:
            job.remove([results.quality])
    job.write_json(scores.get_summary_path(results), summary)
    job.record.summary = [("Scores", str(results.scores))]
    job.record.summary += [("", sentence) for sentence in summary.format_sentences()]
    if result.measurements:
        job.record.summary.append(("Quality", str(results.quality)))


def _run_calibration(
    job: Job, source: CheckpointMetadata, dataset: Dataset, request: SelectionRequest | None
) -> "CalibrationResult":
    import torch

    from hotslice.calibrate.calibration import calibrate_model
    from hotslice.calibrate.devices import choose_compute_settings

    compute = choose_compute_settings(job.config.calibration.device)
    log.info("computing on %s in %s", compute.device, compute.dtype)
    torch.set_num_threads(job.threads)
    cost = estimate_cost(
        source.layout,
        calibration_tokens=count_tokens(*dataset.calibration.values()),
        held_out_tokens=count_tokens(*dataset.held_out.values()),
        sequence_length=job.config.calibration.sequence_length,
        request=request,
    )
    disk = estimate_disk(job.results.root, count_temporary_bytes(job, cost))
    if not disk.is_sufficient:
        log.warning("too little disk space: %s. Free some, or move `results` and `store`.", disk)
    with open_reader(job, source.location, source.files) as reader:
        result = calibrate_model(
            source.layout,
            reader,
            job.run.store,
            dataset,
            scores.get_work_directory(job.results),
            compute,
            request=request,
            retention=_choose_retention(job),
            report_progress=_create_progress_reporter(job, cost.read_bytes // cost.pass_count),
        )
        job.record.transfer = msgspec.structs.asdict(reader.get_counts())
    job.results.get_progress_file(job.id).unlink(missing_ok=True)
    return result


def _choose_retention(job: Job) -> Retention:
    if not scores.selects_from_scores(job.run) or job.graph.invocation.targets == {"scores"}:
        return "nothing"
    return "model" if job.graph.is_pruning else "experts"


def _create_progress_reporter(job: Job, total_bytes: int) -> Callable[[int, int], None]:
    """The bar shows the share of the checkpoint that a pass has computed."""
    start_bytes = total_bytes

    def report_progress(layer: int, layer_count: int) -> None:
        nonlocal start_bytes
        done_bytes = total_bytes * layer // layer_count
        start_bytes = min(start_bytes, done_bytes)
        path = job.results.get_progress_file(job.id)
        write_progress(path, start_bytes, done_bytes - start_bytes, total_bytes)

    return report_progress
