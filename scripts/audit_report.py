"""Gather the parts' results in audit.tsv."""

from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.audit import write_audit_report


def main(job: Job) -> None:
    write_audit_report(job)


if __name__ == "__main__":
    run_stage("audit_report", main)
