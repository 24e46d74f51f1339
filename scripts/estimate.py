"""Describe what the run would fetch, and whether it fits."""

from hotslice.files import read_json
from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.selection_table import SelectionNotes
from hotslice.pipeline.stages.cost import estimate_cost
from hotslice.pipeline.stages.plan import describe_fetch, describe_pruning


def main(job: Job) -> None:
    cost, notes = estimate_cost(job), read_json(job.results.selection_notes, SelectionNotes)
    job.record.summary = describe_fetch(job, cost, notes) + describe_pruning(job, cost, notes)


if __name__ == "__main__":
    run_stage("estimate", main)
