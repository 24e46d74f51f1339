"""Fetched bytes, kept between runs.

An entry is a read-only file that appears whole, by a rename, under a key that names its content.
Its digests are written beside it first. Concurrent writers can at worst leave an entry with the
digests of another copy, which makes it count as damaged, so nothing here needs a lock.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from hotslice.files import TEMPORARY_SUFFIX, link_or_copy, make_temporary_path
from hotslice.storage.digests import EntryDigest, FileDigests, compute_digests
from hotslice.storage.range_index import RangeIndex
from hotslice.storage.store_file import StoredFile

# In seconds, for a partial file whose writer is on another machine: twice the longest backoff.
ABANDONED_TIMEOUT = 3600


class FreedSpace(NamedTuple):
    entry_count: int
    size: int


class Store:
    def __init__(self, directory: Path) -> None:
        # The number is the layout's version: a later layout gets a directory beside this one.
        self.root = directory / "v1"
        self.range_directory = self.root / "ranges"

    def get_path(self, key: str, suffix: str = ".safetensors") -> Path:
        return Path(self._format_path(key, suffix))

    def has_entry(self, key: str) -> bool:
        return os.access(self._format_path(key), os.F_OK)

    def iter_keys(self) -> Iterator[str]:
        return (path.stem for path in self.root.glob("entries/*/*.safetensors"))

    def make_partial_path(self, key: str) -> Path:
        """A new, private path to write an entry to."""
        name = f"{key}.{_get_machine_id()}@{os.getpid()}"
        return make_temporary_path(self.root / "drafts" / name)

    def add_entry(
        self, key: str, partial_file: Path, digests: FileDigests, link: Path | None = None
    ) -> None:
        """Rename a complete `partial_file` to the entry `key`, replacing any older copy."""
        path = self.get_path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_file.chmod(partial_file.stat().st_mode & 0o444)
        _record_use(partial_file)
        self._write_digests(key, digests)
        if link:  # Before the rename, so that another run's eviction never finds it unused.
            link_or_copy(partial_file, link)
        partial_file.replace(path)

    def open_entry(self, key: str) -> StoredFile | None:
        """None if the entry is absent or has no valid digests."""
        try:
            digests = self._load_digests(key)
        except OSError:
            return None
        return StoredFile(self._format_path(key), digests) if digests else None

    def link_entry(self, key: str, link: Path) -> EntryDigest | None:
        """Make `link` a link to the entry, or a copy of it; None if it is absent or damaged.

        A `link` that is right already is not modified, so its change time stays.
        """
        path = self.get_path(key)
        try:
            stat, expected = path.stat(), self._load_digests(key)
            if not expected:
                return None
            actual = compute_digests(path, sha256=not expected.sha256)
        except OSError:
            return None
        if actual.xxh3 != expected.xxh3:
            return None
        if not expected.sha256:
            expected = actual
            with suppress(OSError):
                self._write_digests(key, actual)

        def is_current() -> bool:
            if not link.is_file() or link.is_symlink():
                return False
            return os.path.samestat(link.stat(), stat) or compute_digests(link).xxh3 == actual.xxh3

        self.record_use(key)
        if not is_current():
            with suppress(FileNotFoundError):
                link_or_copy(path, link)
            if not is_current():  # Another run has just removed or replaced the entry.
                return None
        return EntryDigest(expected.sha256, expected.xxh3)

    def record_use(self, key: str) -> None:
        _record_use(self._format_path(key))

    def remove(self, key: str) -> None:
        for suffix in (".safetensors", ".digests", ".sha256"):
            self.get_path(key, suffix).unlink(missing_ok=True)

    def remove_if_unused(self, key: str) -> int | None:
        """Remove the entry unless something links to it. Returns its size if it was removed."""
        # In a shared store it may be gone already, or another user's.
        with suppress(FileNotFoundError, PermissionError):
            stat = self.get_path(key).stat()
            if stat.st_nlink == 1:
                self.remove(key)
                return stat.st_size
        return None

    def remove_unused_entries(self) -> FreedSpace:
        """Remove every entry that nothing links to, and every abandoned partial file."""
        results = [self.remove_if_unused(key) for key in list(self.iter_keys())]
        sizes = [size for size in results if size is not None]
        RangeIndex(self.range_directory).compact(set(self.iter_keys()))
        return FreedSpace(len(sizes), sum(sizes) + self.remove_abandoned_files())

    def remove_abandoned_files(self) -> int:
        """Remove the partial files of writers that have died. Returns their total size."""
        total_size = 0
        for partial_file in self.root.glob(f"drafts/.*{TEMPORARY_SUFFIX}"):
            with suppress(FileNotFoundError, PermissionError):
                if _is_abandoned(partial_file):
                    size = partial_file.stat().st_size
                    partial_file.unlink()
                    total_size += size
        return total_size

    def _format_path(self, key: str, suffix: str = ".safetensors") -> str:
        # Building `Path` objects would take a quarter of a warm read of one megabyte.
        return f"{self.root}/entries/{key[:2]}/{key}{suffix}"

    def _load_digests(self, key: str) -> FileDigests | None:
        with suppress(FileNotFoundError), FileIO(self._format_path(key, ".digests")) as file:
            return FileDigests.decode(file.readall())
        # Version 0.1 gave a linked entry a SHA-256 file, and an entry of `Checkpoint` no digest.
        path, sha256_path = self.get_path(key), self.get_path(key, ".sha256")
        has_sha256 = sha256_path.exists()
        if not has_sha256 and path.stat().st_nlink > 1:
            return None
        digests = compute_digests(path, sha256=has_sha256)
        if has_sha256 and sha256_path.read_bytes() != digests.sha256.encode():
            return None
        with suppress(OSError):
            self._write_digests(key, digests)
        return digests

    def _write_digests(self, key: str, digests: FileDigests) -> None:
        partial_file = self.make_partial_path(key)
        partial_file.parent.mkdir(exist_ok=True)
        partial_file.write_bytes(digests.encode())
        partial_file.replace(self.get_path(key, ".digests"))


def _record_use(path: Path | str) -> None:
    """Set the access time, which orders eviction. That would alter a linked file's change time."""
    with suppress(OSError):
        stat = os.stat(path)  # noqa: PTH116
        if stat.st_nlink == 1:
            os.utime(path, ns=(time.time_ns(), stat.st_mtime_ns))


@cache
def _get_machine_id() -> str:
    """Identifies a process id namespace: a host, or a container on it."""
    namespace = Path("/proc/self/ns/pid")
    host = os.uname().nodename.replace(".", "_")
    return f"{host}_{namespace.stat().st_ino}" if namespace.exists() else host


def _is_abandoned(partial_file: Path) -> bool:
    machine_id, _, pid = partial_file.name.split(".")[2].rpartition("@")
    if machine_id != _get_machine_id():
        return time.time() - partial_file.stat().st_mtime > ABANDONED_TIMEOUT
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
