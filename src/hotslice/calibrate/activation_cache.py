"""The output of the last finished layer on disk, from which a killed job resumes."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash
from torch.utils.serialization import config as serialization_config

from hotslice.files import read_json, write_json

log = logging.getLogger(__name__)


class _State(msgspec.Struct):
    next_layer: int = 0
    digests: dict[str, str] = {}  # by file name


class ActivationCache:
    """Reads return the outputs of the layer before `next_layer`; writes take effect on `commit`."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._state_path = directory, directory / "state.json"
        self._digests: dict[str, str] = {}
        self.next_layer = 0
        with suppress(FileNotFoundError, msgspec.DecodeError):
            state = read_json(self._state_path, _State)
            paths = {name: self._get_path(state.next_layer, name) for name in state.digests}
            if all(_hash_file(paths[name]) == digest for name, digest in state.digests.items()):
                self.next_layer = state.next_layer
            else:
                log.warning("the activations in %s are damaged; restarting at layer 0", directory)

    def read_output(self, name: str) -> Any:
        if self.next_layer:
            return torch.load(self._get_path(self.next_layer, name), mmap=True, weights_only=True)
        return None

    def write_output(self, name: str, output: Any) -> None:
        path = self._get_path(self.next_layer + 1, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        without_crc = serialization_config.patch({"save.compute_crc32": False})  # type: ignore[attr-defined]
        # Writing through a file object turns a full disk into an OSError.
        with path.open("wb") as file, without_crc:
            torch.save(output, file)
        self._digests[name] = _hash_file(path)

    def commit_layer(self) -> None:
        self.next_layer += 1
        write_json(self._state_path, _State(self.next_layer, self._digests))
        self._digests = {}
        for path in self.directory.iterdir():
            if path.is_dir() and path.name != str(self.next_layer):
                shutil.rmtree(path)

    def _get_path(self, layer: int, name: str) -> Path:
        return self.directory / str(layer) / name


def _hash_file(path: Path) -> str:
    return xxhash.xxh3_128_hexdigest(path.read_bytes())
