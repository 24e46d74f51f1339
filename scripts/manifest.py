"""Plan the byte ranges of the selected experts, and divide the work into parts."""

from hotslice.checkpoint.store_scan import index_existing_entries
from hotslice.pipeline.job import Job
from hotslice.pipeline.parts import plan_parts, read_metadata
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.selection_table import read_selection
from hotslice.pipeline.stages.cost import check_disk_space
from hotslice.pipeline.stages.manifest import write_plans
from hotslice.pipeline.stages.regions import build_manifest


def main(job: Job) -> None:
    run, results = job.run, job.results
    source, reference = read_metadata(results.source), None
    index_existing_entries(run.store, source)
    if run.reference:
        reference = read_metadata(results.reference, like=source)
        reference.require_experts()
        index_existing_entries(run.store, reference)
    parts = plan_parts(source, read_selection(results.selection), run.part_size)
    manifest = build_manifest(parts.values(), source, run.coalescing)
    job.write_json(results.manifest, manifest, indent=True)
    write_plans(job, parts, source, reference)


def finalize(job: Job) -> None:
    if job.graph.invocation.targets != {"plan"}:
        check_disk_space(job)


if __name__ == "__main__":
    run_stage("manifest", main, finalize)
