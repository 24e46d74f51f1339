"""Add the index, configs, model card and checksums, and publish exported/."""

from hotslice.export.model import ExportPlan
from hotslice.files import read_json
from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.model_assembly import assemble_model
from hotslice.pipeline.stages.report_files import update_report
from hotslice.report.model import build_model_section


def main(job: Job) -> None:
    model = job.results.exported_model
    plan = read_json(model.plan, ExportPlan)
    with update_report(job, build_model_section(plan)):
        assemble_model(job, model, plan)


if __name__ == "__main__":
    run_stage("finish_exported", main)
