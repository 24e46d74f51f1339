"""Freeing the disk space that the results no longer need."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from stat import S_ISREG

import msgspec

from hotslice.errors import HotsliceError
from hotslice.files import read_json, remove_temporary_files
from hotslice.pipeline.dependencies.scores import get_work_directory
from hotslice.pipeline.results import Results
from hotslice.pipeline.startup import lock_results
from hotslice.storage.store import FreedSpace, Store


class _Directories(msgspec.Struct):
    results: str
    store: str


class _StoredRun(msgspec.Struct):
    """The fields of `run.json` that every format version has."""

    config: _Directories


def clean_results(results: Results) -> FreedSpace:
    """Remove the workflow's own leftover files, and then the store's unused entries."""
    store = _find_store(results)
    with lock_results(results):
        directories = [results.parts, results.state, results.experts, results.regions]
        directories += [path for model in results.models for path in (model.root, model.staging)]
        initial_size = _sum_unshared_sizes(directories)
        for directory in directories:
            remove_temporary_files(directory)
        shutil.rmtree(get_work_directory(results) / "activations", ignore_errors=True)
        for path in list(_iter_unneeded_links(results)):
            path.unlink()
        leftover_size = max(initial_size - _sum_unshared_sizes(directories), 0)
        entry_count, entry_size = store.remove_unused_entries()
    return FreedSpace(entry_count, entry_size + leftover_size)


def _find_store(results: Results) -> Store:
    try:
        config = read_json(results.run, _StoredRun).config
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        raise HotsliceError(
            f"{results.root} has no valid record of a run. Name the `results` directory of one."
        ) from None
    directory = Path(config.store)
    if directory.is_relative_to(config.results):  # It moves or is copied with `results`.
        directory = results.root / directory.relative_to(config.results)
    return Store(directory)


def _sum_unshared_sizes(directories: list[Path]) -> int:
    """The size of the files that are not hard links, which deleting them would free."""
    stats = (path.lstat() for directory in directories for path in directory.rglob("*"))
    return sum(stat.st_size for stat in stats if stat.st_nlink == 1 and S_ISREG(stat.st_mode))


def _iter_unneeded_links(results: Results) -> Iterator[Path]:
    """The links to the store under parts/ whose output the user has deleted."""
    has_experts, has_model = any(results.experts.glob("*.safetensors")), results.pruned.exists()
    for path in results.parts.rglob("*.safetensors"):
        if not (has_model if path.is_relative_to(results.trunk.root) else has_experts):
            yield path
    for model, pattern in ((results.pruned_model, "*"), (results.exported_model, "exported/*")):
        if not model.staging.exists():
            yield from results.parts.glob(f"{pattern}/fetched/*")
