"""Score every expert on text, and measure the loss of each criterion."""

from hotslice.calibrate.allocator import retain_freed_memory
from hotslice.pipeline.job import Job
from hotslice.pipeline.parts import read_metadata
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.calibration import write_scores


def main(job: Job) -> None:
    source = read_metadata(job.results.source)
    source.require_experts()
    write_scores(job, source)


if __name__ == "__main__":
    retain_freed_memory()
    run_stage("calibrate", main)
