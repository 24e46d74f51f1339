"""Replacing a finished model by a finished model, with the user's own files carried over."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from hotslice.errors import HotsliceError
from hotslice.files import encode_sha256sums, link_or_copy, remove_temporary_files
from hotslice.pipeline.job import Job
from hotslice.pipeline.model_status import LOADER_FILES
from hotslice.pipeline.results import ModelPaths


def require_own_directories(job: Job, model: ModelPaths) -> None:
    for directory in (model.root, model.staging):
        if directory.is_symlink():
            raise HotsliceError(
                f"{directory} is a symbolic link, so the model cannot be replaced by a rename. "
                "Remove the link. To keep the model on another disk, put `results` there."
            )
        if directory.exists() and not directory.is_dir():
            job.registry.require_replaceable(directory)
        remove_temporary_files(directory)
        if any(_list_entries(directory)) and not any(job.registry.list_files(directory)):
            raise HotsliceError(
                f"{directory} was not written by a run on these results. "
                "Move it away, or choose another `results`."
            )


def publish_model(
    job: Job, model: ModelPaths, digests: Mapping[str, str], generated: Mapping[str, bytes]
) -> list[str]:
    """`digests` has the files that earlier jobs wrote. Returns a sentence for each change kept."""
    require_own_directories(job, model)
    contents = dict(generated)
    all_digests = {**digests, **{n: hashlib.sha256(c).hexdigest() for n, c in contents.items()}}
    sums = contents[job.results.sha256sums.name] = encode_sha256sums(all_digests)
    all_digests[job.results.sha256sums.name] = hashlib.sha256(sums).hexdigest()
    kept, displaced = _classify_changes(job, model, all_digests)

    for name, sha256 in digests.items():
        _stage_file(job, model.staging / name, sha256)
    for name, content in contents.items():
        job.write(model.staging / name, content)
    written = job.registry.list_files(model.staging)
    job.remove(p for p in written if str(p.relative_to(model.staging)) not in all_digests)
    remove_temporary_files(model.staging)
    for name in kept:
        _carry_over(model.root / name, model.staging / name)
    notes = [f"{name} has your changes." for name in kept if name in all_digests]
    for name in displaced:
        backup = model.modified / job.graph.invocation.token / name
        _carry_over(model.root / name, backup)
        notes.append(f"{name} was damaged or modified, and was replaced. It is kept as {backup}.")

    job.registry.reserve((model.root / name, sha256) for name, sha256 in all_digests.items())
    _swap_directories(model)
    job.record.outputs = {}
    for name, sha256 in all_digests.items():
        if name not in kept:
            job.add_output(model.root / name, sha256)
    return notes


def _classify_changes(
    job: Job, model: ModelPaths, digests: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """The user's files that stay in the model, and the modified shards that are set aside."""
    for path in (directory / n for directory in (model.root, model.staging) for n in LOADER_FILES):
        if path.exists() and not job.registry.is_registered(path):
            raise HotsliceError(
                f"{path} was not written by hotslice, and a loader would use it with the "
                "new model. Move it away, and run the same command again."
            )
    kept, displaced = [], []
    for name in _list_entries(model.root):
        path = model.root / name
        if job.registry.is_unmodified(path):
            continue
        if not job.registry.is_registered(path) and name not in digests:
            kept.append(name)
        elif name.endswith(".safetensors") and job.registry.is_registered(path):
            displaced.append(name)
        elif name.endswith(".md") and job.registry.was_written_with(path, digests.get(name, "")):
            kept.append(name)
        else:
            job.registry.require_replaceable(path)
    return kept, displaced


def _stage_file(job: Job, staged: Path, sha256: str) -> None:
    if (path := job.locate_output(staged, sha256)) != staged:
        job.reserve({staged: sha256})
        link_or_copy(path, staged)


def _carry_over(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir(follow_symlinks=False):
        destination.mkdir(exist_ok=True)
    elif source.is_symlink():
        destination.unlink(missing_ok=True)
        destination.symlink_to(source.readlink())
    else:
        link_or_copy(source, destination)


def _swap_directories(model: ModelPaths) -> None:
    shutil.rmtree(model.replaced, ignore_errors=True)
    if model.root.exists():
        model.root.rename(model.replaced)
    model.staging.rename(model.root)
    shutil.rmtree(model.replaced, ignore_errors=True)


def _list_entries(directory: Path) -> Iterator[str]:
    """Files, symbolic links and empty directories, relative to `directory`."""
    for parent, subdirectories, files in directory.walk():
        names = files if files or subdirectories or parent == directory else [os.curdir]
        yield from (str((parent / name).relative_to(directory)) for name in names)
