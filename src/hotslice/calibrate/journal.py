"""The store entries that calibration fetched, and that it may therefore remove."""

from contextlib import suppress
from pathlib import Path

import msgspec

from hotslice.checkpoint.weight import TensorInfo
from hotslice.files import read_json, write_json


class FetchJournal:
    """It is saved before each fetch, so that a killed job's entries are still removed later."""

    def __init__(self, work_directory: Path) -> None:
        self._path = work_directory / "fetched.json"
        # By entry key: its tensors outside the routed experts. An expert's entry has none.
        self.dense_tensors: dict[str, list[TensorInfo]] = {}
        with suppress(FileNotFoundError, msgspec.DecodeError):
            self.dense_tensors = read_json(self._path, dict[str, list[TensorInfo]])

    def save(self) -> None:
        write_json(self._path, self.dense_tensors)

    def list_dense_entries(self) -> dict[str, list[TensorInfo]]:
        """Return the tensors of each entry that a pruned model's trunk replaces, by key."""
        return {key: tensors for key, tensors in self.dense_tensors.items() if tensors}
