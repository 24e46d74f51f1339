"""The jobs that write the exported model, and what they share with those of the pruned one."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from hotslice.files import read_json
from hotslice.pipeline.dependencies import audit
from hotslice.pipeline.dependencies.inputs import (
    JobInputs,
    Stage,
    fingerprint_location,
    list_checkpoint_jobs,
    list_reference_jobs,
)
from hotslice.pipeline.results import JobId, ModelPaths, PartPaths, Results
from hotslice.pipeline.run import Run
from hotslice.pipeline.schema import Export
from hotslice.storage.location import Location

if TYPE_CHECKING:
    from hotslice.pipeline.graph import JobGraph

DESIGN, AUDIT, ESTIMATE = map(JobId, ("design_export", "audit_exported", "estimate_export"))
VERDICT = JobId("audit_verdict", "exported")


class ModelParts:
    """Where the parts of an output model keep their plans and their lists of files."""

    def __init__(self, results: Results, model: ModelPaths) -> None:
        self._results, self._is_pruned = results, model.root == results.pruned
        self._root = results.parts / model.root.name
        self.digests = self._root / "digests.json"  # of each part's plan

    @staticmethod
    def get_replacements_path(results: Results) -> Path:
        return results.parts / "replacements.json"

    def get_plan(self, part: str) -> Path:
        return self._root / "plans" / f"{part}.json"

    def get_part(self, part: str) -> PartPaths:
        return self._results.get_part(part) if self._is_pruned else PartPaths(self._root / part)

    def read_digests(self) -> dict[str, str]:
        """Empty until the model is planned."""
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return read_json(self.digests, dict[str, str])
        return {}


def has_export_settings(run: Run) -> bool:
    return run.config.export != Export()


def list_replacement_locations(run: Run) -> list[Location]:
    return list(dict.fromkeys(run.replacements.values()))


def list_metadata_jobs(run: Run) -> list[JobId]:
    replacements = [JobId("index_export_sources")] if run.replacements else []
    return [*list_checkpoint_jobs("source"), *replacements]


def get_design_settings(run: Run) -> Any:
    export = run.config.export
    settings = export.dtype, export.num_layers, list(export.replace.items())  # Their order matters.
    return [run.release, settings, run.part_size, fingerprint_location(run.source, ["*", "*/*"])]


def describe_index_export_sources(graph: "JobGraph", _: str) -> JobInputs:
    # These stay pinned as long as the source does.
    locations = list_replacement_locations(graph.run)
    return JobInputs(
        [JobId("index", "source")],
        lambda: [(location, fingerprint_location(location)) for location in locations],
    )


def describe_design_export(graph: "JobGraph", _: str) -> JobInputs:
    return JobInputs(list_metadata_jobs(graph.run), lambda: get_design_settings(graph.run))


def describe_write_exported(graph: "JobGraph", part: str) -> JobInputs:
    return JobInputs(settings=lambda: [graph.run.release, _read_digests(graph).get(part)])


def describe_audit_exported(graph: "JobGraph", _: str) -> JobInputs:
    return JobInputs(
        [DESIGN, *_list_part_jobs(graph), *list_reference_jobs(graph)],
        lambda: audit.get_settings(graph),
        after=audit.list_pruned_jobs(graph) if graph.is_pruning else [],  # Both write audit.tsv.
    )


def describe_finish_exported(graph: "JobGraph", _: str) -> JobInputs:
    return JobInputs([DESIGN, *_list_part_jobs(graph), VERDICT])


def describe_estimate_export(graph: "JobGraph", _: str) -> JobInputs:
    # It reports free disk space, so every command runs it.
    selection = [JobId("select")] if graph.config.assignment else []
    return JobInputs([*list_metadata_jobs(graph.run), *selection], lambda: graph.invocation.token)


def list_plan_jobs(graph: "JobGraph") -> list[JobId]:
    return [ESTIMATE] if has_export_settings(graph.run) else []


def _read_digests(graph: "JobGraph") -> dict[str, str]:
    return ModelParts(graph.run.results, graph.run.results.exported_model).read_digests()


def _list_part_jobs(graph: "JobGraph") -> list[JobId]:
    return [JobId("write_exported", part) for part in _read_digests(graph)]


STAGES = {
    "index_export_sources": Stage(describe_index_export_sources),
    "design_export": Stage(describe_design_export),
    "write_exported": Stage(describe_write_exported),
    "audit_exported": Stage(describe_audit_exported, DESIGN),
    "finish_exported": Stage(describe_finish_exported, DESIGN),
    "estimate_export": Stage(describe_estimate_export),
}
TARGETS = {"export": lambda _: [JobId("finish_exported"), AUDIT, VERDICT]}
