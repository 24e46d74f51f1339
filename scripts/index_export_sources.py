"""Pin each checkpoint of `export.replace`, and save its index and headers."""

from hotslice.checkpoint.metadata import read_index_and_headers
from hotslice.pipeline.dependencies.export import ModelParts, list_replacement_locations
from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage


def main(job: Job) -> None:
    locations, store_root = list_replacement_locations(job.run), job.run.store.root
    metadata = [read_index_and_headers(at, job.connections, store_root) for at in locations]
    job.write_json(ModelParts.get_replacements_path(job.results), metadata)


if __name__ == "__main__":
    run_stage("index_export_sources", main)
