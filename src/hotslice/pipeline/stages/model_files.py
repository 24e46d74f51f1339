"""Writing one part of `pruned/` or `exported/` into the staging directory."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed

from hotslice.checkpoint.shards import Segment
from hotslice.checkpoint.store_entry import RangeEntry, StoreEntry
from hotslice.checkpoint.weight import TensorInfo
from hotslice.export.model import ModelFile, ModelFiles, PartPlan, Shard
from hotslice.export.small_files import MAX_SIZE
from hotslice.export.writer import write_tensors
from hotslice.files import read_json
from hotslice.pipeline.dependencies.export import ModelParts
from hotslice.pipeline.job import Job
from hotslice.pipeline.records import compute_digest
from hotslice.pipeline.results import ModelPaths, PartPaths
from hotslice.pipeline.stages.model_inputs import PartInputs
from hotslice.storage.directory import DirectorySource


def write_part(
    job: Job,
    model: ModelPaths,
    name: str,
    *,
    is_releasing: bool,
    experts: Mapping[TensorInfo, Segment] | None = None,
    superseded: Mapping[str, list[TensorInfo]] | None = None,
) -> None:
    """Each shard is recorded when it is complete, so a kill loses only those in progress.

    `experts` locates the source's tensors that an earlier job has fetched and verified. Those can
    be fetched anew under the same names, so no shard that is made from them is reused.
    `superseded` is described in `PartInputs.fetch`.
    """
    paths = ModelParts(job.results, model)
    plan_path, part_paths = paths.get_plan(name), paths.get_part(name)
    is_planned = name in paths.read_digests()
    part = read_json(plan_path, PartPlan) if is_planned else PartPlan({}, {})
    files = find_reusable_files(job, model, part_paths, part) if experts is None else {}
    for file_name, file in files.items():
        job.record.outputs[job.results.get_name(model.staging / file_name)] = file.sha256
    shards = {n: shard for n, shard in part.shards.items() if n not in files}
    job.remove(model.staging / n for n in shards)  # An unpublished version, whose space is needed.
    job.reserve({model.staging / n: None for n in shards})
    small_files = {n: e for n, e in _list_small_entries(part).items() if n not in files}

    with PartInputs(job, part, part_paths.root / "fetched", is_releasing) as inputs:
        inputs.fetch(shards, small_files, experts or {}, superseded or {})
        for file_name, entry in small_files.items():
            sha256 = job.write(model.staging / file_name, inputs.read_file(file_name))
            files[file_name] = ModelFile(sha256, [], entry.key)
            inputs.release(file_name)
        files |= _copy_local_files(job, model, part)
        pool = ThreadPoolExecutor(job.threads)
        try:
            futures = {
                pool.submit(write_tensors, model.staging / n, shard, inputs.read): n
                for n, shard in shards.items()
            }
            for future in as_completed(futures):
                file_name, sha256 = futures[future], future.result()
                key = None if experts else _compute_key(job, part, shards[file_name])
                files[file_name] = ModelFile(sha256, list(shards[file_name]), key)
                job.add_output(model.staging / file_name, sha256)
                job.write_json(part_paths.shards, files)
                job.registry.save()
                inputs.release(file_name)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    job.write_json(part_paths.shards, dict(sorted(files.items())))


def find_reusable_files(
    job: Job, model: ModelPaths, paths: PartPaths, part: PartPlan
) -> ModelFiles:
    """The files of an earlier run that were made from the same bytes, and are undamaged."""
    if not job.registry.is_unmodified(paths.shards):
        return {}
    keys = {name: _compute_key(job, part, shard) for name, shard in part.shards.items()}
    keys |= {name: entry.key for name, entry in _list_small_entries(part).items()}
    reusable = {}
    for name, file in read_json(paths.shards, ModelFiles).items():
        if name in keys and keys[name] == file.key:
            output = job.results.get_name(model.staging / name)
            path = job.validator.locate_output(output, file.sha256)
            # In format version 1, a trunk shard is a hard link to the store.
            if path and path.stat().st_nlink == 1:
                reusable[name] = file
    return reusable


def _compute_key(job: Job, part: PartPlan, shard: Shard) -> str:
    """A plain copy has the key of the store entry with its content, as in format version 1."""
    originals = {n: t.original for n, t in shard.items() if t.original and not t.checkpoint}
    if len(originals) == len(shard):
        return StoreEntry(*part.checkpoints[0], originals).key
    files = [
        (location.address, [files[name] for name in sorted({t.shard for t in tensors})])
        for index, tensors in part.list_stored_tensors(shard).items()
        for location, files in [part.checkpoints[index]]
    ]
    return compute_digest([job.run.release, files, shard])


def _list_small_entries(part: PartPlan) -> dict[str, StoreEntry]:
    if not part.small_files or (location := part.checkpoints[0].location).kind == "folder":
        return {}
    return {name: RangeEntry(location, f, 0, f.size) for name, f in part.small_files.items()}


def _copy_local_files(job: Job, model: ModelPaths, part: PartPlan) -> ModelFiles:
    """These are read as they are now, so that one that is being written blocks nothing."""
    if not part.small_files or (location := part.checkpoints[0].location).kind != "folder":
        return {}
    source = DirectorySource(location)
    contents = ((name, source.read_file(f.name, MAX_SIZE)) for name, f in part.small_files.items())
    return {
        name: ModelFile(job.write(model.staging / name, content), [])
        for name, content in contents
        if content is not None
    }
