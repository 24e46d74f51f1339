"""Adopting results of format version 1, which has no job records and no file registry."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from hotslice.checkpoint.store_entry import StoreEntry
from hotslice.checkpoint.weight import TensorInfo
from hotslice.files import (
    compute_sha256,
    encode_json,
    read_json,
    read_sha256sums,
    write_json,
)
from hotslice.pipeline.graph import JobGraph
from hotslice.pipeline.job import Job
from hotslice.pipeline.model_status import ModelOrigin
from hotslice.pipeline.registry import FileRegistry
from hotslice.pipeline.results import JobId, PartPaths, Results, Side
from hotslice.report.document import Section
from hotslice.storage.location import Location
from hotslice.storage.source import RemoteFile

_OBSOLETE_FILES = (
    *(f"parts/*/{name}.json" for name in ("downloaded", "sampled", "sampling", "progress")),
    *(f"state/{name}" for name in ("accepted", "trimmed", "run-id", "blueprint.json")),
    *("parts/*/exported", "state/pruned.json", "state/regions.json"),
)


class _Version1Expert(msgspec.Struct):
    layer: int
    id: int
    tensors: dict[str, TensorInfo]


class _Version1Part(msgspec.Struct):
    location: Location
    files: dict[str, RemoteFile]
    experts: list[_Version1Expert]


def migrate_results(graph: JobGraph) -> None:
    """It can be interrupted and repeated: `state/settings`, which marks version 1, goes last."""
    results = graph.run.results
    settings = results.state / "settings"
    if not settings.exists():
        return
    _describe_model(results)
    FileRegistry(results).reserve(_list_written_files(results))
    _keep_report(results)
    sides: tuple[Side, ...] = ("source", "reference")
    for side in sides:
        _keep_pinned_version(graph, side, settings / f"{side}.json")
    for pattern in _OBSOLETE_FILES:
        for path in results.root.glob(pattern):
            path.unlink()
    shutil.rmtree(settings)


def _list_written_files(results: Results) -> Iterator[tuple[Path, str | None]]:
    """With the digest that version 1 recorded, where it did, so that later edits are detected."""
    digests: dict[Path, str] = {}
    for sums in (results.sha256sums, results.pruned / results.sha256sums.name):
        if sums.is_file() and (sums == results.sha256sums or results.trunk.shards.exists()):
            digests |= {sums.parent / name: d for name, d in read_sha256sums(sums).items()}
            digests[sums] = compute_sha256(sums)
    for shards in results.parts.glob("*/shards.json"):
        files = read_json(shards).items()
        digests |= {results.pruned_model.staging / name: file["sha256"] for name, file in files}
    configs = (results.experts / name for name in ("config.json", "hf_quant_config.json"))
    state = results.trunk.shards, results.pruned_model.origin
    for path in (*results.reserved_paths, results.experts_index, *configs, *state):
        if path.is_file() and path not in digests:
            digests[path] = compute_sha256(path)
    yield from digests.items()

    links = ("experts/layer-*-expert-*.safetensors", "regions/**/*.bin", "demo-input/**/*")
    yield from ((path, None) for pattern in links for path in results.root.glob(pattern))


def _keep_report(results: Results) -> None:
    """Make report.json a section with no charts, so that an audit or an export adds to it."""
    registry = FileRegistry(results)
    with suppress(ValueError, KeyError):
        if registry.is_unmodified(results.report):
            summary = read_json(results.report, dict)
            content = encode_json(Section("verification", summary, {}, summary.pop("provenance")))
            registry.write_file(results.get_report_section("verification"), content)


def _describe_model(results: Results) -> None:
    """Record which store entries the pruned model holds, so that none is fetched again."""
    model, sums = results.pruned_model, results.pruned / results.sha256sums.name
    if not (sums.is_file() and results.trunk.shards.exists()):
        return
    new_ids = {}
    for paths in (results.get_part(path.name) for path in results.parts.glob("layers-*")):
        if not (paths.shards.exists() and paths.source_plan.exists()):
            continue
        part = read_json(paths.source_plan, _Version1Part)
        with suppress(OSError, ValueError, KeyError):
            kept = read_json(model.root / "expert_map.json", dict[int, list[int]])
            if _was_exported(results, paths, part):
                for expert in part.experts:
                    key = StoreEntry(part.location, part.files, expert.tensors).key
                    new_ids[key] = kept[expert.layer].index(expert.id)
    write_json(model.origin, ModelOrigin(None, "", compute_sha256(sums), new_ids))


def _was_exported(results: Results, paths: PartPaths, part: _Version1Part) -> bool:
    """After `plan` on an edit, a plan is ahead of the model. Version 1 told that by age alone."""
    verified = {(row["layer"], row["expert"]) for row in read_json(paths.verified)["findings"]}
    return (
        verified == {(expert.layer, expert.id) for expert in part.experts}
        and read_json(results.report)["provenance"]["source"]["commit"] == part.location.commit
        and paths.source_plan.stat().st_mtime_ns <= paths.shards.stat().st_mtime_ns
    )


def _keep_pinned_version(graph: JobGraph, side: Side, settings_path: Path) -> None:
    """Record `index` and `headers` as done. Running them again would move a pinned branch."""
    paths = graph.run.results.get_checkpoint(side)
    location = graph.run.source if side == "source" else graph.run.reference
    if location is None or location.kind == "folder" or not settings_path.exists():
        return
    if read_json(settings_path)[0] != msgspec.to_builtins(location):
        return
    if (
        not paths.index.exists()
        or read_json(paths.index)["location"]["address"] != location.address
    ):
        return
    for stage, path in (("index", paths.index), ("headers", paths.headers)):
        if path.exists():
            job = Job(graph, JobId(stage, side), connections=1, threads=1)
            job.execute(lambda job, path=path: job.add_output(path, compute_sha256(path)))  # type: ignore[misc]
