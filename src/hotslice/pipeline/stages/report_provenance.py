"""The checkpoints, the config and the code that a section of the report was made with."""

import platform
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from hotslice.files import read_json
from hotslice.pipeline.job import Job
from hotslice.pipeline.results import JobId, Side
from hotslice.pipeline.run import Run
from hotslice.provenance import read_git_state
from hotslice.report.labels import shorten_paths
from hotslice.storage.location import Location


class _PinnedIndex(msgspec.Struct):
    """index.json without its weight map, which is slow to decode."""

    location: Location


def describe_provenance(job: Job, uses_reference: bool) -> dict[str, Any]:
    has_reference = uses_reference and job.run.reference
    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "source": _describe_location(job, "source"),
        "reference": _describe_location(job, "reference") if has_reference else None,
        "config": _describe_config(job.run),
        **describe_code(),
    }


@cache
def describe_code() -> dict[str, Any]:
    versions = {name: version(name) for name in ("hotslice", "torch", "numba", "snakemake")}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "git": read_git_state(Path(__file__)),
    }


def _describe_location(job: Job, side: Side) -> dict[str, str | None]:
    """The digest tells two versions of a directory apart, and two directories with one name."""
    location = read_json(job.results.get_checkpoint(side).index, _PinnedIndex).location
    description = {"location": location.address, "commit": location.commit}
    if not location.commit:
        description["headers_digest"] = job.read_record(JobId("headers", side)).output_digest
    return description


def _describe_config(run: Run) -> dict[str, Any]:
    """Sizes are in bytes, and each path of text is reduced to a short name."""
    config = msgspec.to_builtins(run.config)
    config |= {"store_size": run.store_size, "part_size": run.part_size or config["part_size"]}
    config["coalesce"]["max_gap"] = run.coalescing.max_gap
    config["verify"]["coverage"] = run.coverage
    for key in ("text", "held_out"):
        if paths := config["calibration"][key]:
            config["calibration"][key] = list(shorten_paths(paths).values())
    return config
