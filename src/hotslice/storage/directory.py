"""A checkpoint in a local directory."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path

from hotslice.errors import HotsliceError
from hotslice.storage.location import Location, check_file_name
from hotslice.storage.mapping import map_range
from hotslice.storage.source import (
    Chunks,
    Listing,
    MissingFileError,
    RemoteFile,
    Source,
    escape_file_name,
)
from hotslice.storage.symlinks import is_trusted_path

_CHUNK_SIZE = 1 << 20
_MAX_SUBDIRECTORY_FILES = 1000
_WEIGHT_FILES = ("*.safetensors", "*/*.safetensors", "*.index.json", "*config.json")
_UNTRUSTED_LINK = "is a symbolic link to a file that is not part of the checkpoint"


class DirectorySource(Source):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._paths: dict[str, str] = {}

    def get_path(self, name: str) -> Path:
        return Path(self.location.address, check_file_name(name))

    def list_files(self) -> Listing:
        listing = Listing()
        self._list_directory(listing, "")
        return listing

    def read_file(self, name: str, max_size: int) -> bytes | None:
        try:
            if self.stat_file(name).size > max_size:
                raise self._create_size_error(name, max_size)
            return self.get_path(name).read_bytes()
        except (MissingFileError, FileNotFoundError):
            return None

    def stat_file(self, name: str) -> RemoteFile:
        return self.read_start(name, 0)[1]

    def read_start(self, name: str, length: int) -> tuple[bytes, RemoteFile]:
        # Later reads compare the version that this returns, so they need not resolve links again.
        with self._open_file(name) as handle:
            if not is_trusted_path(Path(self.location.address), name):
                raise HotsliceError(
                    f"{self.get_path(name)} {_UNTRUSTED_LINK}, {self.get_path(name).resolve()}. "
                    "If you trust that file, replace the link with a hard link or a copy: "
                    "`cp --recursive --dereference --link` does so for a whole directory."
                )
            return handle.read(length), _get_version(name, os.fstat(handle.fileno()))

    def stream_range(self, file: RemoteFile, start: int, length: int) -> Chunks:
        with self._open_file(file.name) as handle:
            for chunk in iter_file_range(handle, start, length):
                self._check_version(file, handle)
                yield chunk

    def map_range(self, file: RemoteFile, start: int, length: int) -> memoryview:
        """Memory-map a byte range."""
        with self._open_file(file.name) as handle:
            self._check_version(file, handle)
            return map_range(handle, start, length)

    def _list_directory(self, listing: Listing, prefix: str) -> None:
        root = Path(self.location.address)
        paths = sorted((root / prefix).iterdir())
        if prefix and len(paths) > _MAX_SUBDIRECTORY_FILES:
            listing.add_unread_directory(prefix[:-1])
            return
        self._check_file_count(len(listing.files) + len(paths))
        for path in paths:
            name = prefix + path.name
            try:
                if path.name.startswith("."):
                    continue
                if path.is_symlink() and not is_trusted_path(root, name):
                    listing.skipped[escape_file_name(name)] = f"it {_UNTRUSTED_LINK}"
                elif path.is_file():
                    listing.add_file(_get_version(name, path.stat()))
                elif not path.is_dir():
                    reason = "it is a broken symbolic link or a special file"
                    listing.skipped[escape_file_name(name)] = reason
                elif prefix:
                    listing.add_unread_directory(name)
                else:
                    self._list_directory(listing, f"{name}/")
            except OSError as error:
                listing.skipped[escape_file_name(name)] = f"it cannot be read ({error.strerror})"

    def _open_file(self, name: str) -> FileIO:
        # Paths are cached as text, because pathlib would double the cost of mapping a tensor.
        path = self._paths.get(name) or self._paths.setdefault(name, str(self.get_path(name)))
        if not os.path.isfile(path):  # noqa: PTH113
            raise self._create_missing_error(name)
        return FileIO(path)

    def _check_version(self, file: RemoteFile, handle: FileIO) -> None:
        # The inode is not compared, because on FUSE mounts it differs between a run's machines.
        # A stamp that release 0.1.0 stored has only the first field.
        current = _get_version(file.name, os.fstat(handle.fileno()))
        times = file.stamp.split(":")[:2]
        if current.size != file.size or current.stamp.split(":")[: len(times)] != times:
            raise self._create_changed_error(file.name)


def iter_file_range(handle: FileIO, start: int, length: int) -> Iterator[memoryview]:
    for position in range(start, start + length, _CHUNK_SIZE):
        chunk_size = min(_CHUNK_SIZE, start + length - position)
        yield memoryview(os.pread(handle.fileno(), chunk_size, position))


def fingerprint_directory(
    directory: Path, patterns: Iterable[str] = _WEIGHT_FILES
) -> dict[str, tuple[int, str]]:
    """The size and stamp of each file that matches, by which a changed checkpoint is detected."""
    fingerprint = {}
    for path in sorted(path for pattern in patterns for path in directory.glob(pattern)):
        with suppress(OSError):  # Another program may delete its temporary file at any time.
            if path.is_file():
                file = _get_version(str(path.relative_to(directory)), path.stat())
                fingerprint[escape_file_name(file.name)] = (file.size, file.stamp)
    return fingerprint


def _get_version(name: str, stat: os.stat_result) -> RemoteFile:
    # tar, rsync and Nix set the modification time, but no program can set the change time.
    return RemoteFile(name, stat.st_size, f"{stat.st_mtime_ns}:{stat.st_ctime_ns}:{stat.st_ino}")
