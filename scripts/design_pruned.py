"""Plan the pruned model, or refuse a selection that would make none."""

from hotslice.pipeline.dependencies.export import has_export_settings
from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.selection_table import read_selection
from hotslice.pipeline.stages.model_design import check_model_disk, design_model


def main(job: Job) -> None:
    design_model(job, job.results.pruned_model, read_selection(job.results.selection))


def finalize(job: Job) -> None:
    if has_export_settings(job.run):  # Otherwise the manifest knows the size, and checks it.
        check_model_disk(job, job.results.pruned_model)


if __name__ == "__main__":
    run_stage("design_pruned", main, finalize)
