"""The stages' own scripts, run one after another in this process, without Snakemake's start-up."""

import runpy
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from hotslice.files import read_json
from hotslice.pipeline.config import resolve_config
from hotslice.pipeline.graph import JobGraph
from hotslice.pipeline.invalidation import JobPlanner
from hotslice.pipeline.job import Job
from hotslice.pipeline.results import JobId, Results
from hotslice.pipeline.run import Invocation, create_token
from hotslice.pipeline.startup import check_results, start_invocation
from hotslice.pipeline.summary import build_summary
from hotslice.report.terminal import print_summary
from hotslice.verify.result import PartVerification, VerificationResult
from testbed.project import ROOT


def run_target(
    target: str, *, until: str | None = None, forced: Any = (), **config: Any
) -> Results:
    """Run the stale jobs of `target`, or only those that the stage `until` needs."""
    run = resolve_config(msgspec.to_builtins(config, enc_hook=str), ROOT)
    graph = JobGraph(run, Invocation(create_token(), frozenset({target}), frozenset(forced)))
    check_results(run)
    start_invocation(graph)
    planner = JobPlanner(graph)
    for job in _list_final_jobs(planner, target, until):
        _run_job(planner, job)
    print_summary(build_summary(planner))
    return run.results


def run_verification(
    results: Path, source: Path | str, reference: Path | str | None, **config: Any
) -> dict[tuple[int, int, str], VerificationResult]:
    """Fetch and verify, by default every expert. Gives each (layer, expert, projection)."""
    config = {"assignment": "all", "source": source, "reference": reference} | config
    run_target("all", until="verify", results=results, **config)
    paths = run_target("all", until="gather_experts", results=results, **config).parts
    parts = (read_json(path, PartVerification) for path in sorted(paths.glob("*/verified.json")))
    return {(f.layer, f.expert, f.projection): f for part in parts for f in part.findings}


def _list_final_jobs(planner: JobPlanner, target: str, until: str | None) -> Iterator[JobId]:
    if until is None:
        yield from planner.graph.list_target_jobs(target)
    elif until in ("download", "sample", "verify", "export_part"):
        yield JobId("manifest")
        yield from planner.graph.list_part_jobs(until)
    else:
        yield JobId(until)


def _run_job(planner: JobPlanner, job_id: JobId) -> None:
    if planner.is_finished(job_id):
        return
    if first := planner.graph.get_planner(job_id):
        _run_job(planner, first)
    for prerequisite in planner.list_prerequisites(job_id):
        _run_job(planner, prerequisite)
    script = _load_script({"select": "select_experts"}.get(job_id.stage, job_id.stage))
    job = Job(planner.graph, job_id, connections=8, threads=2)
    job.execute(script["main"], script.get("finalize"))


@cache
def _load_script(name: str) -> dict[str, Any]:
    return runpy.run_path(str(ROOT / "scripts" / f"{name}.py"))
