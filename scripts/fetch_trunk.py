"""Fetch all of the pruned model but its routed experts, and cut the routers."""

from hotslice.calibrate.journal import FetchJournal
from hotslice.export.model import TRUNK
from hotslice.pipeline.dependencies.scores import get_work_directory, selects_from_scores
from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.stages.model_files import write_part


def main(job: Job) -> None:
    # Pruning from text promises disk use that does not grow with the number of layers.
    is_releasing = job.graph.is_releasing or selects_from_scores(job.run)
    superseded = FetchJournal(get_work_directory(job.results)).list_dense_entries()
    model = job.results.pruned_model
    write_part(job, model, TRUNK, is_releasing=is_releasing, superseded=superseded)


if __name__ == "__main__":
    run_stage("fetch_trunk", main)
