"""Describe the model that `export` gives, and whether it fits."""

from hotslice.errors import HotsliceError
from hotslice.export.expert_map import ExpertMap
from hotslice.pipeline.job import Job
from hotslice.pipeline.records import SummaryLines
from hotslice.pipeline.results import ModelPaths
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.selection_table import read_selection
from hotslice.pipeline.stages.model_assembly import describe_model
from hotslice.pipeline.stages.model_design import (
    count_fetched_bytes,
    estimate_model_disk,
    plan_model,
)
from hotslice.pipeline.stages.plan import format_disk
from hotslice.sizes import format_size


def main(job: Job) -> None:
    results = job.results
    if not job.config.assignment:
        job.record.summary = describe_cost(job, results.exported_model, None)
        return
    try:
        kept = read_selection(results.selection)
        job.record.summary = describe_cost(job, results.pruned_model, kept)
    except HotsliceError as refusal:
        job.record.summary = [("Pruned", f"not possible. {refusal}")]


def describe_cost(job: Job, model: ModelPaths, kept: ExpertMap | None) -> SummaryLines:
    plan, parts = plan_model(job, kept, is_checked=False)
    fetched_size = sum(count_fetched_bytes(part, part.shards.values()) for part in parts.values())
    return [
        *describe_model(plan),
        ("To fetch", f"{format_size(fetched_size)} of weights, less any that are in the store"),
        ("Disk", format_disk(estimate_model_disk(job, model, parts))),
    ]


if __name__ == "__main__":
    run_stage("estimate_export", main)
