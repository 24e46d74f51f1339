"""One running job: its inputs, and the only way in which it writes under `results`."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from hotslice.errors import HotsliceError
from hotslice.files import encode_json, write_bytes
from hotslice.pipeline.graph import JobGraph
from hotslice.pipeline.invalidation import RecordValidator
from hotslice.pipeline.records import JobRecord, find_record, remove_records, write_record
from hotslice.pipeline.registry import FileRegistry
from hotslice.pipeline.results import JobId, PartPaths, Side

log = logging.getLogger(__name__)

StageFunction = Callable[["Job"], None]


class Job:
    def __init__(self, graph: JobGraph, job_id: JobId, *, connections: int, threads: int) -> None:
        self.graph, self.id, self.connections, self.threads = graph, job_id, connections, threads
        self.run, self.config, self.results = graph.run, graph.run.config, graph.run.results
        self.registry = FileRegistry(self.results)
        self.validator = RecordValidator(graph, self.registry, rehash=True)
        self.record = JobRecord()

    @property
    def part(self) -> PartPaths:
        return self.results.get_part(self.id.scope)

    @property
    def side(self) -> Side:
        return "reference" if self.id.scope == "reference" else "source"

    def execute(self, main: StageFunction, finalize: StageFunction | None = None) -> None:
        """Run `main`, unless the last result still holds, and write the record.

        `finalize` runs after that in either case. If it fails, the record is removed.
        """
        start_time = time.monotonic()
        if previous := self.validator.find_valid_record(self.id):
            self.record = previous[1]
            log.info("the inputs and outputs are unchanged")
        else:
            remove_records(self.results, self.id)
            self.record.input_digest = self.validator.compute_input_digest(self.id)
            main(self)
            if self.validator.compute_input_digest(self.id) != self.record.input_digest:
                # The outputs may come from either version, so the next run must repeat the job.
                self.record.input_digest = ""
            self.record.seconds = time.monotonic() - start_time
            log.info("finished in %.2f s", self.record.seconds)
        self.registry.save()
        write_record(self.results, self.id, self.graph.invocation.token, self.record)
        if finalize:
            try:
                finalize(self)
            except HotsliceError:
                remove_records(self.results, self.id)
                raise

    def read_record(self, job: JobId) -> JobRecord:
        """The record of a finished job; an empty one if the job has none."""
        found = find_record(self.results, job)
        return found[1] if found else JobRecord()

    def amend_record(self, job: JobId, record: JobRecord) -> None:
        """Replace the record of a dependency whose outputs this job has corrected."""
        found = find_record(self.results, job)
        assert found, f"{job} has not run"
        self.registry.save()
        write_record(self.results, job, found[0].stem, record)
        self.record.input_digest = self.validator.compute_input_digest(self.id)

    def locate_output(self, path: Path, sha256: str) -> Path:
        """A staged file that has not changed since the last model is still in that model."""
        if found := self.validator.locate_output(self.results.get_name(path), sha256):
            return found
        raise HotsliceError(f"{path} is missing or damaged. Run the same command again.")

    def mark_volatile(self) -> None:
        """Make the jobs that depend on this one rerun, even if its outputs are the same."""
        self.record.nonce = os.urandom(8).hex()

    def write(self, path: Path, content: bytes) -> str:
        """Write an output, and return its SHA-256."""
        sha256 = hashlib.sha256(content).hexdigest()
        if not self.registry.has_digest(path, sha256, rehash=self.registry.is_registered(path)):
            self.reserve({path: sha256})
            write_bytes(path, content)
        self.add_output(path, sha256)
        return sha256

    def write_json(self, path: Path, value: Any, *, indent: bool = False) -> str:
        return self.write(path, encode_json(value, indent=indent))

    def reserve(self, digests: Mapping[Path, str | None]) -> None:
        """Take over paths for files that the stage writes itself. A digest may be None."""
        public = [(p, sha256) for p, sha256 in digests.items() if not self.results.is_internal(p)]
        for path, _ in public:
            self.registry.require_replaceable(path)
        if public:
            self.registry.reserve(public)

    def add_output(self, path: Path, sha256: str) -> None:
        """Record a file that is in place, at a path that has been reserved."""
        self.registry.confirm(path, sha256)
        self.record.outputs[self.results.get_name(path)] = sha256

    def remove(self, paths: Iterable[Path]) -> None:
        """Delete files that hotslice wrote, or none of them if the user has modified one."""
        paths = list(paths)
        for path in paths:
            self.registry.require_replaceable(path)
        for path in paths:
            path.unlink(missing_ok=True)
