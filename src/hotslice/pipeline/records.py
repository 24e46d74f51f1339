"""The record of a finished job: the digest of its inputs, and the digests of its outputs."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from hotslice.files import read_json, write_json
from hotslice.pipeline.results import JobId, Results

SummaryLines = list[tuple[str, str]]


class JobRecord(msgspec.Struct):
    input_digest: str = ""
    outputs: dict[str, str] = {}  # SHA-256 by path within `results`
    shared_outputs: list[str] = []  # other jobs rewrite these, so any registered version is valid
    link_digests: dict[str, str] = {}  # XXH3 of the outputs that link to the store
    nonce: str = ""  # set by a job that reads a location, which can change at any time
    transfer: dict[str, int] = {}
    summary: SummaryLines = []
    seconds: float = 0.0

    @property
    def output_digest(self) -> str:
        return compute_digest([self.outputs, self.nonce])


def compute_digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def find_record(results: Results, job: JobId) -> tuple[Path, JobRecord] | None:
    """A job has one record at most, named after the command that wrote it."""
    for path in results.get_record(job, "*").parent.glob("*.json"):
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return path, read_json(path, JobRecord)
    return None


def write_record(results: Results, job: JobId, token: str, record: JobRecord) -> None:
    path = results.get_record(job, token)
    write_json(path, record)
    remove_records(results, job, keep=path)


def remove_records(results: Results, job: JobId, keep: Path | None = None) -> None:
    for path in results.get_record(job, "*").parent.glob("*.*"):
        if path != keep:
            path.unlink(missing_ok=True)
