"""Save each entry of the manifest whole, at its `out`."""

from hotslice.checkpoint.index import Headers
from hotslice.checkpoint.model_config import ModelConfig
from hotslice.checkpoint.store_entry import RangeEntry
from hotslice.files import read_json, remove_temporary_files
from hotslice.formatting import format_count
from hotslice.pipeline.fetching import fetch_outputs, open_reader
from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.regions import ManifestEntry


def main(job: Job) -> None:
    results = job.results
    location = read_json(results.source.model_config, ModelConfig).location
    headers = read_json(results.source.headers, Headers)
    files = {shard: header.get_file(shard) for shard, header in headers.items()}
    links = {
        results.root / entry.out: RangeEntry(
            location, files[entry.shard], entry.start, entry.length
        )
        for entry in read_json(results.manifest, list[ManifestEntry])
    }
    job.remove(path for path in job.registry.list_files(results.regions) if path not in links)
    remove_temporary_files(results.regions)
    with open_reader(job, location, files) as reader:
        fetch_outputs(job, reader, links)
    job.record.summary = [("Regions", f"{format_count(len(links), 'file')} in {results.regions}")]


if __name__ == "__main__":
    run_stage("save_regions", main)
