"""Find the weights, configs and step in the directories that a training run leaves."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotslice.errors import HotsliceError
from hotslice.training.documents import convert_os_errors, get_field, read_mapping
from hotslice.training.metadata import METADATA

CONFIG = "all_config.yaml"
TRAIN_METADATA = "train_metadata.yaml"
FINAL = "final_meta.json"
SNAPSHOT = "snapshot_meta.json"
PROGRESS = "train_progress.yaml"

_EPOCH_NAME = re.compile(r"fsdp2_epoch_([0-9]+)")


@dataclass(frozen=True)
class RunDirectory:
    root: Path  # holds the files that give the step
    weights: Path
    epoch: int | None
    is_bare: bool

    @classmethod
    @convert_os_errors()
    def find(cls, path: Path, epoch: int | None) -> "RunDirectory":
        if not path.is_dir():
            raise HotsliceError(f"{path} is not a directory. Pass a run or checkpoint directory.")
        # An epoch may be a link to another disk, and still belongs to the run that holds it.
        is_epoch = _parse_epoch(path) is not None
        path = path.parent.resolve() / path.name if is_epoch else path.resolve()
        is_bare = (path / METADATA).is_file() or is_epoch
        weights = path if is_bare else _choose_epoch(path, epoch)
        if epoch is not None and epoch != _parse_epoch(weights):
            raise HotsliceError(
                f"{path} is a single checkpoint, not epoch {epoch!r} of a run. "
                "Pass the run directory, or leave out epoch=."
            )
        if not (weights / METADATA).is_file():
            _check_save_format(weights)
            raise HotsliceError(
                f"{weights} has no {METADATA}, so its save is unfinished or the copy skipped "
                "hidden files. Wait, copy it again, or choose an earlier one with epoch=."
            )
        run_files = (CONFIG, TRAIN_METADATA, FINAL, SNAPSHOT, PROGRESS)
        in_run = _parse_epoch(weights) is not None and not any(
            (path / n).is_file() for n in run_files
        )
        return cls(weights.parent if in_run else path, weights, _parse_epoch(weights), is_bare)

    @convert_os_errors()
    def find_config_directory(self, override: Path | None) -> Path | None:
        """The directory with both configs. Only a bare checkpoint may have none."""
        candidates = []
        for directory in [override] if override else self._iter_config_candidates():
            if _has_configs(directory):
                return directory.resolve()
            candidates.append(directory)
        has_any_config = any((self.root / name).is_file() for name in (CONFIG, TRAIN_METADATA))
        if self.is_bare and not override and not has_any_config and candidates == [self.root]:
            # A save such as `fsdp2_epoch_1.model_only` has its run's configs, though not its step.
            parent = self.weights.parent
            return parent if _has_configs(parent) else None
        raise HotsliceError(
            f"{CONFIG} and {TRAIN_METADATA} are not both in {' or '.join(map(str, candidates))}. "
            "Pass the directory that holds them as config_dir=."
        )

    @convert_os_errors()
    def read_step(self) -> int | None:
        final, snapshot = (self._read_field(name, "step", int) for name in (FINAL, SNAPSHOT))
        # A real snapshot's progress may be a hard link that a resumed run has since rewritten.
        if snapshot is not None and self._is_own_snapshot():
            progress = self._read_field(PROGRESS, "step", int)
            if progress not in (None, snapshot):
                raise HotsliceError(
                    f"{self.root / SNAPSHOT} describes its own directory at step {snapshot}, but "
                    f"{PROGRESS} is at step {progress}, so the step of these weights is unknown. "
                    f"Load a snapshot, or delete {SNAPSHOT} if it is stale."
                )
        step = snapshot if final is None else final
        return self._read_field(PROGRESS, "step", int) if step is None else step

    @contextmanager
    def guard_against_changes(self) -> Iterator[int | None]:
        """Yield the step, and refuse if it or the save has changed by the end of the block."""
        step, versions = self.read_step(), self._stat_files()

        def check_unchanged() -> None:
            remedy = "A trainer is writing there: load a snapshot, or try again between saves."
            if (new_step := self.read_step()) != step:
                raise HotsliceError(
                    f"The step of {self.root} moved from {step} to {new_step} during the load. "
                    + remedy
                ) from None
            if self._stat_files() != versions:
                raise HotsliceError(f"{self.weights} changed during the load. {remedy}") from None

        try:
            yield step
        except HotsliceError:
            check_unchanged()  # A save in progress looks like damage, so name the true cause.
            raise
        check_unchanged()

    @convert_os_errors()
    def _stat_files(self) -> dict[Path, tuple[int, int]]:
        files = [self.weights / METADATA, *self.weights.rglob("*.distcp")]
        stats = {file: file.stat() for file in files if file.is_file()}
        return {file: (stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()}

    def _read_field(self, name: str, key: str, kind: type) -> Any:
        file = self.root / name
        return get_field(read_mapping(file), key, kind, file) if file.is_file() else None

    def _read_directories(self, name: str, key: str) -> list[Path]:
        """A relative path may start at the file's directory, or where the trainer was started."""
        text = self._read_field(name, key, str)
        return list(dict.fromkeys([self.root / text, Path.cwd() / text])) if text else []

    def _is_own_snapshot(self) -> bool:
        sources = self._read_directories(SNAPSHOT, "source_checkpoint_path")
        return any(source.is_dir() and source.samefile(self.root) for source in sources)

    def _iter_config_candidates(self) -> Iterator[Path]:
        yield self.root
        yield from self._read_directories(FINAL, "source")
        yield from self._read_directories(SNAPSHOT, "source_checkpoint_path")


def _check_save_format(directory: Path) -> None:
    """Refuse the complete saves that have no `.metadata`, which would pass for unfinished ones."""
    if any(directory.glob(f"__*{METADATA}")):
        raise HotsliceError(
            f"{directory} has one metadata file per rank, which is not supported. "
            "Save it with use_collectives=True, the default."
        )
    if any(directory.glob("*.safetensors")):
        raise HotsliceError(
            f"{directory} is in the safetensors format, not torch.distributed.checkpoint's. "
            "Read a whole model with hotslice.Checkpoint, or save with the default writer."
        )


def _has_configs(directory: Path) -> bool:
    return (directory / CONFIG).is_file() and (directory / TRAIN_METADATA).is_file()


def _parse_epoch(directory: Path) -> int | None:
    match = _EPOCH_NAME.fullmatch(directory.name)
    return int(match[1]) if match else None


def _choose_epoch(run: Path, epoch: int | None) -> Path:
    directories = [directory for directory in sorted(run.iterdir()) if directory.is_dir()]
    epochs = {
        number: directory
        for directory in directories
        if (number := _parse_epoch(directory)) is not None
    }
    if not epochs:
        _check_save_format(run)
        raise HotsliceError(
            f"{run} holds neither {METADATA} nor a directory fsdp2_epoch_N. "
            "Pass a run directory, or a directory that "
            "torch.distributed.checkpoint finished saving."
        )
    if epoch is not None and epoch not in epochs:
        raise HotsliceError(f"{run} has no epoch {epoch!r}. Choose one of {sorted(epochs)}.")
    return epochs[max(epochs) if epoch is None else epoch]
