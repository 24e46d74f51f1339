"""The jobs that select, fetch and verify experts."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotslice.errors import HotsliceError
from hotslice.files import compute_sha256
from hotslice.pipeline.dependencies import audit, export, scores
from hotslice.pipeline.dependencies.inputs import (
    MANIFEST,
    JobInputs,
    Stage,
    fingerprint_location,
    list_checkpoint_jobs,
    list_reference_jobs,
)
from hotslice.pipeline.results import JobId
from hotslice.pipeline.run import Run

if TYPE_CHECKING:
    from hotslice.pipeline.graph import JobGraph


def describe_demo(graph: "JobGraph", _: str) -> JobInputs:
    return JobInputs()


def describe_index(graph: "JobGraph", side: str) -> JobInputs:
    # The release is no setting: an upgrade must not move a pinned branch.
    location = graph.run.source if side == "source" else graph.run.reference
    return JobInputs(
        [JobId("demo")] if graph.run.is_demo else [],
        lambda: [location, fingerprint_location(location)],
    )


def describe_headers(graph: "JobGraph", side: str) -> JobInputs:
    return JobInputs([JobId("index", side)])


def describe_select(graph: "JobGraph", _: str) -> JobInputs:
    run, config = graph.run, graph.config
    calibration = scores.list_selection_jobs(graph)
    if config.assignment is None and not calibration:
        raise HotsliceError(
            "The config has no `assignment`. Name a file of experts, "
            'such as {"3": [0, 17]} in hot.json, write `assignment: all`, '
            "or score the experts on your text with --text PATH."
        )
    options = run.keep, run.field, config.invert, config.uniform, config.skip_layers
    return JobInputs(
        [*list_checkpoint_jobs("source"), *calibration],
        lambda: [
            run.release,
            compute_assignment_digest(run),
            options,
            config.export.num_layers if graph.is_pruning else None,
            run.assignment_location,
            fingerprint_location(run.assignment_location),
        ],
    )


def describe_manifest(graph: "JobGraph", _: str) -> JobInputs:
    run = graph.run
    return JobInputs(
        [JobId("select"), *list_checkpoint_jobs("source"), *list_reference_jobs(graph)],
        lambda: [run.release, run.coalescing, run.part_size],
        # A refusal to prune then precedes every download.
        after=[JobId("design_pruned")] if graph.is_pruning else [],
    )


def describe_estimate(graph: "JobGraph", _: str) -> JobInputs:
    # It reports free disk space, so every command runs it.
    return JobInputs([MANIFEST], lambda: graph.invocation.token)


def describe_save_regions(graph: "JobGraph", _: str) -> JobInputs:
    return JobInputs([MANIFEST])


def describe_download(graph: "JobGraph", part: str) -> JobInputs:
    return JobInputs(settings=lambda: graph.part_index.parts[part].source_digest)


def describe_sample(graph: "JobGraph", part: str) -> JobInputs:
    return JobInputs([JobId("download", part)], lambda: _get_reference_settings(graph, part))


def describe_verify(graph: "JobGraph", part: str) -> JobInputs:
    run, verify = graph.run, graph.config.verify
    return JobInputs(
        [JobId("download", part), *([JobId("sample", part)] if run.fetches_reference else [])],
        lambda: [
            run.release,
            (verify.device, verify.min_cosine),
            graph.part_index.parts[part].source_digest,
            _get_reference_settings(graph, part),
        ],
    )


def describe_gather_experts(graph: "JobGraph", _: str) -> JobInputs:
    releases = graph.list_part_jobs("export_part") if graph.is_releasing else []
    checks = graph.list_part_jobs("verify") if graph.is_releasing else []
    return JobInputs(
        [MANIFEST, *graph.list_part_jobs("download"), *releases, *checks],
        lambda: graph.is_releasing,
    )


def describe_trim_store(graph: "JobGraph", _: str) -> JobInputs:
    samples = graph.list_part_jobs("sample") if graph.run.fetches_reference else []
    return JobInputs(
        [JobId("gather_experts"), *samples],
        lambda: [graph.run.store_directory, graph.run.store_size],
    )


def describe_report(graph: "JobGraph", _: str) -> JobInputs:
    parts = [*graph.list_part_jobs("download"), *graph.list_part_jobs("verify")]
    return JobInputs(
        [JobId("select"), JobId("gather_experts"), *parts],
        lambda: [graph.run.release, graph.config.verify, graph.run.source, graph.run.reference],
    )


def describe_verdict(graph: "JobGraph", _: str) -> JobInputs:
    return JobInputs([JobId("report")], after=[JobId("gather_experts"), JobId("trim_store")])


def _get_reference_settings(graph: "JobGraph", part: str) -> Any:
    digest = graph.part_index.parts[part].reference_digest
    return digest and [digest, graph.samplings[part]]


def compute_assignment_digest(run: Run) -> str | None:
    assignment = run.config.assignment
    is_file = assignment not in (None, "all") and run.assignment_location is None
    return compute_sha256(Path(str(assignment))) if is_file else None


def list_fetch_jobs(graph: "JobGraph") -> list[JobId]:
    return [*scores.list_selection_jobs(graph), JobId("report"), JobId("verdict")]


def list_plan_jobs(graph: "JobGraph") -> list[JobId]:
    """The cost of whatever the config describes; of a fetch, if it describes nothing else."""
    model = export.list_plan_jobs(graph) or audit.list_plan_jobs(graph)
    others = [*scores.list_plan_jobs(graph), *model]
    return [JobId("estimate"), *others] if graph.config.assignment or not others else others


STAGES = {
    "demo": Stage(describe_demo),
    "index": Stage(describe_index),
    "headers": Stage(describe_headers),
    "select": Stage(describe_select),
    "manifest": Stage(describe_manifest),
    "estimate": Stage(describe_estimate),
    "save_regions": Stage(describe_save_regions),
    "download": Stage(describe_download),
    "sample": Stage(describe_sample),
    "verify": Stage(describe_verify),
    "gather_experts": Stage(describe_gather_experts, MANIFEST),
    "trim_store": Stage(describe_trim_store, MANIFEST),
    "report": Stage(describe_report, MANIFEST),
    "verdict": Stage(describe_verdict),
}
TARGETS = {
    "all": list_fetch_jobs,
    "plan": list_plan_jobs,
    "regions": lambda _: [JobId("save_regions")],
}
