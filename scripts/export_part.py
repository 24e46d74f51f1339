"""Write one part's experts as shards of the pruned model."""

from hotslice.files import read_json
from hotslice.pipeline.job import Job
from hotslice.pipeline.parts import Part
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.experts import release_part
from hotslice.pipeline.stages.model_files import write_part
from hotslice.pipeline.stages.model_inputs import locate_experts


def main(job: Job) -> None:
    experts = locate_experts(job, read_json(job.part.source_plan, Part))
    model, is_releasing = job.results.pruned_model, job.graph.is_releasing
    write_part(job, model, job.id.scope, is_releasing=is_releasing, experts=experts)


def finalize(job: Job) -> None:
    if job.graph.is_releasing:
        release_part(job, job.id.scope)


if __name__ == "__main__":
    run_stage("export_part", main, finalize)
