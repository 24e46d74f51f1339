"""Match every weight with the reference's, and divide the audit into parts."""

from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.audit import write_audit_plan


def main(job: Job) -> None:
    write_audit_plan(job)


if __name__ == "__main__":
    run_stage("audit_plan", main)
