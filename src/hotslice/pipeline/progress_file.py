"""The file in which a job that fetches reports its progress, from any machine."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from hotslice.files import read_json

_FILE_SIZE = 64


class Progress(NamedTuple):
    reused_bytes: int
    fetched_bytes: int
    total_bytes: int


def write_progress(path: Path, reused_bytes: int, fetched_bytes: int, total_bytes: int) -> None:
    # Bridged gaps and retries are fetched too, and are no part of the total.
    progress = Progress(reused_bytes, min(fetched_bytes, total_bytes - reused_bytes), total_bytes)
    # In place: replacing a file waits for the disk, behind all that has just been fetched.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        file.write(msgspec.json.encode(progress).ljust(_FILE_SIZE))


def read_progress(path: Path) -> Progress | None:
    with suppress(OSError, msgspec.DecodeError):  # It is empty for a moment.
        return read_json(path, Progress)
    return None
