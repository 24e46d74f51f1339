"""The jobs that audit every weight."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotslice.files import read_json
from hotslice.pipeline.dependencies.inputs import (
    MANIFEST,
    JobInputs,
    Stage,
    fingerprint_location,
    list_checkpoint_jobs,
    list_reference_jobs,
)
from hotslice.pipeline.results import JobId, Results

if TYPE_CHECKING:
    from hotslice.pipeline.graph import JobGraph

AUDIT_PLAN, AUDIT_REPORT, AUDIT_PRUNED = map(JobId, ("audit_plan", "audit_report", "audit_pruned"))
RECIPE_FILE = "recipe.yaml"  # where llm-compressor declares smoothing


class AuditPaths:
    def __init__(self, results: Results) -> None:
        self.root = results.parts / "audit"
        self.overview = self.root / "overview.json"
        self.digests = self.root / "digests.json"  # of each part's plan

    def get_plan(self, part: str) -> Path:
        return self.root / f"{part}.plan.json"

    def get_results(self, part: str) -> Path:
        return self.root / f"{part}.results.json"

    def get_failures(self, subject: str) -> Path:
        """`subject` is `source`, or the name of an output model."""
        return self.root / f"{subject}.failures.json"


def describe_audit_plan(graph: "JobGraph", _: str) -> JobInputs:
    run = graph.run
    return JobInputs(
        [*list_checkpoint_jobs("source"), *list_reference_jobs(graph)],
        lambda: [get_settings(graph), run.coalescing, run.part_size],
    )


def describe_audit_part(graph: "JobGraph", part: str) -> JobInputs:
    run, verify = graph.run, graph.config.verify
    return JobInputs(
        settings=lambda: [run.release, verify.device, verify.min_cosine, _read_digests(graph)[part]]
    )


def describe_audit_report(graph: "JobGraph", _: str) -> JobInputs:
    parts = [JobId("audit_part", part) for part in _read_digests(graph)]
    # Both write audit.tsv, and that of the whole source is the one to keep.
    return JobInputs([AUDIT_PLAN, *parts], after=[AUDIT_PRUNED] if graph.is_pruning else [])


def describe_audit_pruned(graph: "JobGraph", _: str) -> JobInputs:
    model = [JobId("design_pruned"), JobId("fetch_trunk"), *graph.list_part_jobs("export_part")]
    return JobInputs(
        [*model, *list_reference_jobs(graph)],
        lambda: get_settings(graph),
        after=[JobId("verdict")],
    )


def describe_audit_verdict(graph: "JobGraph", subject: str) -> JobInputs:
    return JobInputs([AUDIT_REPORT if subject == "source" else JobId(f"audit_{subject}")])


def list_pruned_jobs(graph: "JobGraph") -> list[JobId]:
    """The jobs that must succeed before the pruned model is published."""
    return [AUDIT_PRUNED, JobId("audit_verdict", "pruned")]


def list_plan_jobs(graph: "JobGraph") -> list[JobId]:
    """The jobs whose summaries `plan` prints. A config that selects no experts is for an audit."""
    return [] if graph.config.assignment or graph.config.calibration.text else [AUDIT_PLAN]


def get_settings(graph: "JobGraph") -> Any:
    run = graph.run
    recipes = [fingerprint_location(side, [RECIPE_FILE]) for side in (run.source, run.reference)]
    return [run.release, graph.config.verify, recipes]


def _read_digests(graph: "JobGraph") -> dict[str, str]:
    return read_json(AuditPaths(graph.run.results).digests, dict[str, str])


STAGES = {
    "audit_plan": Stage(describe_audit_plan),
    "audit_part": Stage(describe_audit_part),
    "audit_report": Stage(describe_audit_report, AUDIT_PLAN),
    "audit_pruned": Stage(describe_audit_pruned, MANIFEST),
    "audit_verdict": Stage(describe_audit_verdict),
}
TARGETS = {"audit": lambda _: [AUDIT_REPORT, AUDIT_PLAN, JobId("audit_verdict", "source")]}
