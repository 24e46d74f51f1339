"""Deciding from content which jobs must run. It writes nothing, and trusts no timestamp.

Snakemake sees only each job's record. A job that is up to date has the path of its present record
as its output. Any other job has a path with this command's token, which does not exist yet, so to
Snakemake "stale" means "missing".
"""

from collections.abc import Iterator
from pathlib import Path

from hotslice.pipeline.graph import JobGraph
from hotslice.pipeline.records import JobRecord, compute_digest, find_record
from hotslice.pipeline.registry import FileRegistry
from hotslice.pipeline.results import JobId


class RecordValidator:
    """With `rehash`, an output with an unknown fingerprint is hashed; only jobs afford that."""

    def __init__(self, graph: JobGraph, registry: FileRegistry, *, rehash: bool) -> None:
        self._graph, self._results = graph, graph.run.results
        self._registry, self._rehash = registry, rehash

    def compute_input_digest(self, job: JobId) -> str:
        inputs = self._graph.describe(job)
        records = (find_record(self._results, dependency) for dependency in inputs.dependencies)
        outputs = [found and found[1].output_digest for found in records]
        return compute_digest([outputs, inputs.settings()])

    def find_valid_record(self, job: JobId) -> tuple[Path, JobRecord] | None:
        """The job's record, if it names the present inputs and its outputs are unchanged."""
        if job.stage in self._graph.invocation.forced_stages:
            return None
        found = find_record(self._results, job)
        if found is None or found[1].input_digest != self.compute_input_digest(job):
            return None
        shared_paths = (self._results.root / name for name in found[1].shared_outputs)
        if not all(map(self._registry.has_known_digest, shared_paths)):
            return None
        outputs = found[1].outputs.items()
        if self._is_released(job) or all(self.locate_output(*output) for output in outputs):
            return found
        return None

    def locate_output(self, name: str, sha256: str) -> Path | None:
        """The file that has this digest. A model's files move when the model is published."""
        candidates = self._list_locations(self._results.root / name)
        return next(
            (p for p in candidates if self._registry.has_digest(p, sha256, rehash=self._rehash)),
            None,
        )

    def _list_locations(self, path: Path) -> Iterator[Path]:
        yield path
        for model in self._results.models:
            if path.is_relative_to(model.staging):
                yield model.root / path.relative_to(model.staging)

    def _is_released(self, job: JobId) -> bool:
        """Under `keep_experts: false`, fetched files are not needed once their readers are done."""
        if job.stage not in ("download", "sample") or not self._graph.is_releasing:
            return False
        readers = (JobId(stage, job.scope) for stage in ("verify", "export_part"))
        return all(map(self.find_valid_record, readers))


class JobPlanner:
    """Each answer is kept, because Snakemake asks again after its checkpoint."""

    def __init__(self, graph: JobGraph) -> None:
        self.graph, self._results = graph, graph.run.results
        self._validator = RecordValidator(graph, FileRegistry(self._results), rehash=False)
        self._record_paths: dict[JobId, Path] = {}

    def get_record_path(self, job: JobId) -> Path:
        if job not in self._record_paths:
            found = self._is_ready(job) and self._validator.find_valid_record(job)
            new_path = self._results.get_record(job, self.graph.invocation.token)
            self._record_paths[job] = found[0] if found else new_path
        return self._record_paths[job]

    def is_finished(self, job: JobId) -> bool:
        return self.get_record_path(job).exists()

    def list_prerequisites(self, job: JobId) -> list[JobId]:
        inputs = self.graph.describe(job)
        return [*inputs.dependencies, *inputs.after]

    def _is_ready(self, job: JobId) -> bool:
        planner = self.graph.get_planner(job)
        if planner and not self.is_finished(planner):
            return False
        return all(map(self.is_finished, self.list_prerequisites(job)))
