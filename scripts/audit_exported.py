"""Audit every weight of the exported model, before it is published."""

from hotslice.export.model import ExportPlan
from hotslice.files import read_json
from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.audit import audit_model
from hotslice.pipeline.stages.model_assembly import read_model_files
from hotslice.pipeline.stages.model_design import read_replacements


def main(job: Job) -> None:
    model = job.results.exported_model
    plan = read_json(model.plan, ExportPlan)
    digests = {n: file.sha256 for n, file in read_model_files(job, model).items() if file.tensors}
    audit_model(job, model, digests, plan.configs, {}, routed=True, donors=read_replacements(job))


if __name__ == "__main__":
    run_stage("audit_exported", main)
