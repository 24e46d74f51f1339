"""Fetch one part of the exported model, and write it as shards."""

from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.model_files import write_part


def main(job: Job) -> None:
    write_part(job, job.results.exported_model, job.id.scope, is_releasing=True)


if __name__ == "__main__":
    run_stage("write_exported", main)
