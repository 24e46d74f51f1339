"""The jobs that write the pruned model."""

from typing import TYPE_CHECKING

from hotslice.pipeline.dependencies import audit, export, fetch, scores
from hotslice.pipeline.dependencies.inputs import MANIFEST, JobInputs, Stage
from hotslice.pipeline.results import JobId

if TYPE_CHECKING:
    from hotslice.pipeline.graph import JobGraph


def describe_design_pruned(graph: "JobGraph", _: str) -> JobInputs:
    return JobInputs(
        [JobId("select"), *export.list_metadata_jobs(graph.run)],
        lambda: export.get_design_settings(graph.run),
    )


def describe_fetch_trunk(graph: "JobGraph", _: str) -> JobInputs:
    return JobInputs([JobId("design_pruned")], lambda: graph.is_releasing, after=[MANIFEST])


def describe_export_part(graph: "JobGraph", part: str) -> JobInputs:
    run = graph.run
    parts = export.ModelParts(run.results, run.results.pruned_model)
    return JobInputs(
        [JobId("download", part)],
        lambda: [run.release, parts.read_digests().get(part)],
        after=[JobId("verify", part), JobId("design_pruned")],
    )


def describe_finish_pruned(graph: "JobGraph", _: str) -> JobInputs:
    stages = ("select", "design_pruned", "fetch_trunk", "report", "verdict")
    checks = [*audit.list_pruned_jobs(graph), *scores.list_selection_jobs(graph)]
    return JobInputs([*map(JobId, stages), *graph.list_part_jobs("export_part"), *checks])


def list_pruned_jobs(graph: "JobGraph") -> list[JobId]:
    checks = [*fetch.list_fetch_jobs(graph), *audit.list_pruned_jobs(graph)]
    return [JobId("finish_pruned"), JobId("fetch_trunk"), *checks]


STAGES = {
    "design_pruned": Stage(describe_design_pruned),
    "fetch_trunk": Stage(describe_fetch_trunk, MANIFEST),
    "export_part": Stage(describe_export_part),
    "finish_pruned": Stage(describe_finish_pruned, MANIFEST),
}
TARGETS = {"pruned": list_pruned_jobs}
