"""Fetch the samples of one part, and check each of its weights."""

from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.audit import audit_part


def main(job: Job) -> None:
    audit_part(job)


if __name__ == "__main__":
    run_stage("audit_part", main)
