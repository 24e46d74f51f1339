"""Read and check the header of every shard."""

from hotslice.checkpoint.index import Index, read_headers
from hotslice.files import read_json
from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.storage.opening import open_source


def main(job: Job) -> None:
    paths = job.results.get_checkpoint(job.side)
    index = read_json(paths.index, Index)
    # The source's headers and the reference's are read at the same time.
    connections = max(job.connections // 2, 1) if job.run.fetches_reference else job.connections
    with open_source(index.location, connections) as source:
        job.write_json(paths.headers, read_headers(source, index, connections, job.run.store.root))


if __name__ == "__main__":
    run_stage("headers", main)
