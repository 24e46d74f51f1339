"""The types in which the inputs of a job are described."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hotslice.pipeline.results import JobId
from hotslice.storage.directory import fingerprint_directory
from hotslice.storage.location import Location

if TYPE_CHECKING:
    from hotslice.pipeline.graph import JobGraph

MANIFEST = JobId("manifest")


class JobInputs(NamedTuple):
    """A job reruns when `settings` or the outputs of `dependencies` change.

    It also waits for the jobs in `after`, whose outputs do not affect its own.
    """

    dependencies: Sequence[JobId] = ()
    settings: Callable[[], Any] = lambda: None  # called only once the other jobs have finished
    after: Sequence[JobId] = ()


class Stage(NamedTuple):
    """`planner` is the Snakemake checkpoint whose outputs `describe` reads, if there is one."""

    describe: Callable[["JobGraph", str], JobInputs]  # takes the job's scope
    planner: JobId | None = None


def list_checkpoint_jobs(side: str) -> list[JobId]:
    return [JobId("index", side), JobId("headers", side)]


def list_reference_jobs(graph: "JobGraph") -> list[JobId]:
    return list_checkpoint_jobs("reference") if graph.run.reference else []


def fingerprint_location(location: Location | None, *patterns: list[str]) -> Any:
    """None for a remote location, which stays pinned until `index` is forced."""
    if location is None or location.kind != "folder":
        return None
    return fingerprint_directory(Path(location.address), *patterns)
