"""Turn the assignment into (layer, expert) pairs."""

from hotslice.pipeline.job import Job
from hotslice.pipeline.parts import read_metadata
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.selection import write_selection


def main(job: Job) -> None:
    source = read_metadata(job.results.source)
    source.require_experts()
    write_selection(job, source)


if __name__ == "__main__":
    run_stage("select", main)
