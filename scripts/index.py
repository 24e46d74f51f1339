"""Pin a checkpoint to one version, and save its config and weight map."""

from hotslice.checkpoint.index import read_index
from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.storage.opening import open_source


def main(job: Job) -> None:
    location = job.run.reference if job.side == "reference" else job.run.source
    assert location
    with open_source(location) as source:
        job.write_json(job.results.get_checkpoint(job.side).index, read_index(source))
    job.mark_volatile()


if __name__ == "__main__":
    run_stage("index", main)
