"""A directory of links to a checkpoint's files, with a config.json of its own."""

from pathlib import Path
from typing import Any

from hotslice.checkpoint.model_config import CONFIG_FILE, QUANT_CONFIG_FILE, serialize_config
from hotslice.errors import HotsliceError
from hotslice.files import write_bytes
from hotslice.inspection.candidates import QuantizationCandidate
from hotslice.modeling.configs import remove_quantization
from hotslice.storage.symlinks import OVERLAY_MARKER


def check_output_directory(directory: Path, output_directory: Path) -> None:
    if output_directory.resolve().is_relative_to(directory):
        raise HotsliceError(
            f"The overlays would go to {output_directory}, inside the checkpoint, which probe "
            "does not modify. Name another directory with --out."
        )


def create_overlay(
    directory: Path, config: dict[str, Any], candidate: QuantizationCandidate, path: Path
) -> None:
    """Replaces an earlier overlay of the same checkpoint, and refuses to replace anything else."""
    if path.exists() or path.is_symlink():
        remove_overlay(directory, path)
    path.mkdir(parents=True)
    write_bytes(path / OVERLAY_MARKER, bytes(directory))
    # ModelOpt's file would contradict any other candidate.
    replaced = (
        (CONFIG_FILE, OVERLAY_MARKER)
        if candidate.origin == "declared"
        else (CONFIG_FILE, OVERLAY_MARKER, QUANT_CONFIG_FILE)
    )
    for entry in directory.iterdir():
        if entry.name not in replaced:
            (path / entry.name).symlink_to(entry)
    config = remove_quantization(config)
    settings = {"quantization_config": candidate.settings} if candidate.settings else {}
    write_bytes(path / CONFIG_FILE, serialize_config(config | settings))


def remove_overlay(directory: Path, path: Path) -> None:
    if not _is_overlay(directory, path):
        raise HotsliceError(
            f"{path} already exists, and is not an overlay of this checkpoint as probe made it. "
            "Move it, or name another directory with --out."
        )
    for entry in sorted(path.iterdir(), key=lambda entry: entry.name == OVERLAY_MARKER):
        entry.unlink()
    path.rmdir()


def _is_overlay(directory: Path, path: Path) -> bool:
    marker = path / OVERLAY_MARKER
    if path.is_symlink() or not marker.is_file() or marker.read_bytes() != bytes(directory):
        return False
    return all(
        entry.readlink() == directory / entry.name
        if entry.is_symlink()
        else entry.name in (CONFIG_FILE, OVERLAY_MARKER)
        for entry in path.iterdir()
    )
