"""Check every projection of one part, and compare it with the reference."""

import os

from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.verification import verify_part


def main(job: Job) -> None:
    verify_part(job)


if __name__ == "__main__":
    os.nice(10)  # The next part's download needs little CPU, but needs it promptly.
    run_stage("verify", main)
