"""Fetch the reference's rows that one part will be compared with."""

from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.verification import fetch_samples


def main(job: Job) -> None:
    fetch_samples(job)


if __name__ == "__main__":
    run_stage("sample", main)
