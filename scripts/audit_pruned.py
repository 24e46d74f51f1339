"""Audit the pruned model's weights that verification has not covered, before it is published."""

from hotslice.export.model import ExportPlan
from hotslice.files import read_json
from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.audit import audit_model
from hotslice.pipeline.stages.model_assembly import read_model_files
from hotslice.pipeline.stages.model_design import read_replacements


def main(job: Job) -> None:
    model = job.results.pruned_model
    plan = read_json(model.plan, ExportPlan)
    shards = {name: f.sha256 for name, f in read_model_files(job, model).items() if f.tensors}
    routed, donors = plan.has_replaced_experts, read_replacements(job)
    audit_model(job, model, shards, plan.configs, plan.kept, routed=routed, donors=donors)


if __name__ == "__main__":
    run_stage("audit_pruned", main)
