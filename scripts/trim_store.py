"""Evict the least recently used entries that no results need, down to `store_size`."""

from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.storage.lru_index import LruIndex


def main(job: Job) -> None:
    job.run.store.remove_abandoned_files()
    LruIndex(job.run.store, job.run.store_size).enforce_limit()


if __name__ == "__main__":
    run_stage("trim_store", main)
