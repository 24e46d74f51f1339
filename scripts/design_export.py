"""Plan the exported model, or refuse settings that would make none."""

from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.model_design import check_model_disk, design_model


def main(job: Job) -> None:
    design_model(job, job.results.exported_model)


def finalize(job: Job) -> None:
    check_model_disk(job, job.results.exported_model)


if __name__ == "__main__":
    run_stage("design_export", main, finalize)
