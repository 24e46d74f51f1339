"""The files that hotslice has written under `results`, and the content that it gave them.

hotslice replaces or deletes only these. The registry also caches digests, as git's index does: a
file is hashed again unless its inode, size, mtime and ctime are those at which it was hashed.
Copying or writing a file changes its ctime, which no program can set.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from hotslice.errors import HotsliceError
from hotslice.files import compute_sha256, read_json, write_bytes, write_json
from hotslice.pipeline.results import Results


class FileVersion(NamedTuple):
    sha256: str | None  # None for a link to the store, whose content users do not edit
    fingerprint: str | None = None  # None until the file is in place


Versions = dict[str, list[FileVersion]]


class FileRegistry:
    """Each process adds to a journal of its own, and `compact` merges the journals."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._journal = results.registry / f"{os.urandom(8).hex()}.json"
        self._added: Versions = defaultdict(list)

    def has_digest(self, path: Path, sha256: str, *, rehash: bool) -> bool:
        """Without `rehash`, a file with an unknown fingerprint counts as different."""
        fingerprint = _get_fingerprint(path)
        if fingerprint is None:
            return False
        if (sha256, fingerprint) in self._get_versions(path):
            return True
        if rehash and compute_sha256(path) == sha256:
            self._add(path, FileVersion(sha256, fingerprint))
            return True
        return False

    def is_registered(self, path: Path) -> bool:
        return bool(self._get_versions(path))

    def was_written_with(self, path: Path, sha256: str) -> bool:
        return any(version.sha256 == sha256 for version in self._get_versions(path))

    def is_unmodified(self, path: Path) -> bool:
        """Whether the file has content that hotslice wrote there."""
        is_link = any(version.sha256 is None for version in self._get_versions(path))
        return path.exists() if is_link else self.has_known_digest(path)

    def has_known_digest(self, path: Path) -> bool:
        versions, fingerprint = self._get_versions(path), _get_fingerprint(path)
        if not versions or fingerprint is None:
            return False
        if any(version.fingerprint == fingerprint for version in versions):
            return True
        return self.was_written_with(path, compute_sha256(path))

    def require_replaceable(self, path: Path) -> None:
        """Raise HotsliceError if replacing or deleting `path` would lose someone else's data."""
        if self._results.is_internal(path) or self.is_unmodified(path):
            return
        if not path.exists(follow_symlinks=False):  # Checked last: another job may delete it.
            return
        if self.is_registered(path):
            raise HotsliceError(
                f"{path} was modified after hotslice wrote it, and this run would replace it. "
                "Move it away, or delete it if you do not need the change."
            )
        raise HotsliceError(
            f"A run would overwrite {path}, and has no record of writing it. "
            "Move it away, or choose another `results`."
        )

    def reserve(self, digests: Iterable[tuple[Path, str | None]]) -> None:
        """Register files before they are written, so that a kill leaves none unregistered."""
        for path, sha256 in digests:
            self._add(path, FileVersion(sha256))
        self.save()

    def write_file(self, path: Path, content: bytes) -> None:
        """Register and write a file that is no job's output."""
        self.reserve([(path, hashlib.sha256(content).hexdigest())])
        write_bytes(path, content)

    def confirm(self, path: Path, sha256: str) -> None:
        """Cache the digest of a file that this process has just written or hashed."""
        self._add(path, FileVersion(sha256, _get_fingerprint(path)))

    def list_files(self, directory: Path) -> Iterator[Path]:
        prefix = f"{self._results.get_name(directory)}/"
        return (self._results.root / name for name in [*self._versions] if name.startswith(prefix))

    def save(self) -> None:
        if self._added:
            write_json(self._journal, self._added)

    def reload(self) -> None:
        """Read the journals again, to include the files that concurrent jobs have written."""
        self.save()
        self.__dict__.pop("_versions", None)

    def compact(self) -> None:
        """Merge the journals, and drop deleted files and old versions. No job may be running."""
        journals = list(self._results.registry.glob("*"))
        compacted: Versions = defaultdict(list)
        for name, versions in self._versions.items():
            if fingerprint := _get_fingerprint(self._results.root / name):
                links = (version for version in versions if version.sha256 is None)
                current = [version for version in versions if version.fingerprint == fingerprint]
                compacted[name] = list(dict.fromkeys([*(current or versions), *links]))
        self._added = compacted
        self.save()
        for journal in journals:
            if journal != self._journal:
                journal.unlink()

    @cached_property
    def _versions(self) -> Versions:
        merged: Versions = defaultdict(list)
        for journal in self._results.registry.glob("*.json"):
            # Without a journal, its files count as the user's, and a run refuses to replace them.
            with suppress(FileNotFoundError, msgspec.DecodeError):
                for name, versions in read_json(journal, Versions).items():
                    merged[name] += versions
        return merged

    def _get_versions(self, path: Path) -> list[FileVersion]:
        return self._versions.get(self._results.get_name(path), [])

    def _add(self, path: Path, version: FileVersion) -> None:
        name = self._results.get_name(path)
        self._versions[name].append(version)
        self._added[name].append(version)


def _get_fingerprint(path: Path) -> str | None:
    try:
        stat = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
