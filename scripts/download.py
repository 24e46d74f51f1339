"""Fetch one part's experts into the store, and link them into experts/."""

from hotslice.files import read_json
from hotslice.pipeline.fetching import fetch_outputs, open_reader
from hotslice.pipeline.job import Job
from hotslice.pipeline.parts import Part
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.experts import invalidate_reports, list_expert_links
from hotslice.pipeline.stages.restoring import restore_released_experts


def main(job: Job) -> None:
    part = read_json(job.part.source_plan, Part)
    invalidate_reports(job)
    restore_released_experts(job, part)
    with open_reader(job, part.location, part.files) as reader:
        fetch_outputs(job, reader, list_expert_links(job.results, part))


if __name__ == "__main__":
    run_stage("download", main)
