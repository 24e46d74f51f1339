"""Gather the parts' results into the table, the checksums and the report."""

from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.report import write_reports
from hotslice.pipeline.stages.report_files import declare_page


def main(job: Job) -> None:
    write_reports(job)


def finalize(job: Job) -> None:
    declare_page(job)


if __name__ == "__main__":
    run_stage("report", main, finalize)
