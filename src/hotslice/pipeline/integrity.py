"""Rereading a `results` directory, or a model in it, against its checksums."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from hotslice.errors import HotsliceError
from hotslice.files import compute_sha256, count_hashing_threads, read_sha256sums
from hotslice.pipeline.model_status import LOADER_FILES, describe_outdated_model
from hotslice.pipeline.results import Results

FileState = Literal["missing", "damaged", "modified", "unexpected", "out of date"] | None


def check_results_directory(root: Path) -> dict[str, FileState]:
    """The state of each file, by its relative path; None if it matches its checksum."""
    results = Results(root)
    sums_name = results.sha256sums.name
    directories = [root, *(model.root for model in results.models)]
    directories = [directory for directory in directories if (directory / sums_name).is_file()]
    if not directories:
        raise HotsliceError(
            f"There is no {results.sha256sums}. Name the `results` directory of a finished run."
        )
    expected: dict[Path, str] = {}
    for directory in directories:
        expected |= {directory / n: d for n, d in read_sha256sums(directory / sums_name).items()}
    with ThreadPoolExecutor(2 * count_hashing_threads()) as pool:  # Half may wait for the disk.
        states = dict(
            zip(expected, pool.map(_check_file, expected, expected.values()), strict=True)
        )

    indexes = (path for path in expected if path.name == results.experts_index.name)
    for path in (index.with_name(name) for index in indexes for name in LOADER_FILES):
        if path not in expected and path.exists():
            states[path] = "unexpected"
    if describe_outdated_model(results):
        states[results.pruned] = "out of date"
    # A run that stopped leaves the finished model, but no checksums for `experts/`.
    if results.run.exists() and root not in directories and results.experts.exists():
        states[results.sha256sums] = "missing"
    return {str(path.relative_to(root)): state for path, state in states.items()}


def _check_file(path: Path, sha256: str) -> FileState:
    if not path.is_file():
        return "missing"
    if compute_sha256(path) == sha256:
        return None
    return "damaged" if path.suffix == ".safetensors" else "modified"
