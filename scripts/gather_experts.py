"""Make experts/ a checkpoint of exactly the selection."""

from hotslice.checkpoint.model_config import ModelConfig
from hotslice.files import read_json
from hotslice.pipeline.job import Job
from hotslice.pipeline.parts import Part
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.experts import publish_experts, release_part


def main(job: Job) -> None:
    results, names = job.results, list(job.graph.part_index.parts)
    if job.graph.is_releasing:
        names = [name for name in names if not release_part(job, name)]
    parts = (read_json(results.get_part(name).source_plan, Part) for name in names)
    publish_experts(job, parts, read_json(results.source.model_config, ModelConfig))


if __name__ == "__main__":
    run_stage("gather_experts", main)
