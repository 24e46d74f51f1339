"""Describe what calibration would read, and the disk space and memory that it needs."""

from hotslice.pipeline.job import Job
from hotslice.pipeline.parts import read_metadata
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.calibration_plan import describe_calibration_plan


def main(job: Job) -> None:
    source = read_metadata(job.results.source)
    source.require_experts()
    job.record.summary = describe_calibration_plan(job, source.layout)


if __name__ == "__main__":
    run_stage("estimate_calibration", main)
