"""A Hub repository whose files are read from the Hugging Face cache where it has them.

The cache is only read. Its layout is `refs/<branch>`, `snapshots/<commit>/<file>` and
`blobs/<etag>`, under one directory for each repository.
"""

import hashlib
import logging
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path

import msgspec
from huggingface_hub import constants

from hotslice.storage.directory import DirectorySource, iter_file_range
from hotslice.storage.hub import HubRepoSource, TreeEntry, parse_sha256
from hotslice.storage.location import Location, check_file_name, is_safe_file_name
from hotslice.storage.responses import UnreachableError
from hotslice.storage.retry import TransientError
from hotslice.storage.source import Chunks, Listing, RemoteFile

log = logging.getLogger(__name__)


class CachedRepoSource(HubRepoSource):
    def __init__(self, location: Location, connections: int) -> None:
        super().__init__(location, connections)
        path = location.hub_path
        directory_name = f"{path.type_prefix}/{path.repo_id}".replace("/", "--")
        self._cache_directory = Path(constants.HF_HUB_CACHE, directory_name)
        self._is_offline = constants.HF_HUB_OFFLINE
        self._bypassed_names: set[str] = set()

    def pin_revision(self, candidate_names: Sequence[str]) -> Location:
        """Use the commit that the cache has for the branch if the Hub cannot be asked."""
        if cached := self._find_cached_revision():
            if not self._is_offline:
                self._is_offline = not self._is_reachable(candidate_names[0])
            if self._is_offline:
                self.location = cached
        return super().pin_revision(candidate_names)

    def list_files(self) -> Listing | None:
        if not self._snapshot_directory.is_dir():
            return super().list_files()
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        path, commit = self.location.hub_path, self.location.revision or ""
        with suppress(CachedRepoTreeNotFoundError):
            tree = get_cached_repo_tree(
                path.repo_id, repo_type=path.type_prefix.removesuffix("s"), revision=commit
            )
            return self._build_listing([TreeEntry(file.path, size=file.size) for file in tree])
        if not self._is_offline:
            return super().list_files()
        listing = DirectorySource(Location("folder", str(self._snapshot_directory))).list_files()
        files = {name: RemoteFile(name, file.size, commit) for name, file in listing.files.items()}
        return Listing(files, listing.skipped, is_complete=False)

    def read_file(self, name: str, max_size: int) -> bytes | None:
        if not (path := self._find_cached_file(name)):
            return super().read_file(name, max_size)
        if path.stat().st_size > max_size:
            raise self._create_size_error(name, max_size)
        return path.read_bytes()

    def read_start(self, name: str, length: int) -> tuple[bytes, RemoteFile]:
        if not (path := self._find_cached_file(name)):
            return super().read_start(name, length)
        with path.open("rb") as handle:
            file = RemoteFile(name, path.stat().st_size, self.location.revision or "")
            return handle.read(length), file

    def stream_range(self, file: RemoteFile, start: int, length: int) -> Chunks:
        path = self.find_local_path(file)
        if not path and self._cache_directory.is_dir():
            # The file's digest may name a blob that was downloaded for another commit.
            self.expected_names.add(file.name)
            self._retry_file(file.name, lambda count: self._get_resolved_file(file.name, count))
            path = self.find_local_path(file)
        if not path:
            yield from super().stream_range(file, start, length)
            return
        with FileIO(path) as handle:
            yield from iter_file_range(handle, start, length)

    def find_local_path(self, file: RemoteFile) -> Path | None:
        path = self._find_cached_file(file.name)
        return path if path and path.stat().st_size == file.size else None

    def bypass_local_copies(self, names: Collection[str]) -> None:
        cached_names = list(filter(self._find_cached_file, names))
        if cached_names and not self._is_offline and self._is_reachable(cached_names[0]):
            self._bypassed_names.update(cached_names)

    def get_content_digest(self, name: str) -> str | None:
        path = self._snapshot_directory / name
        cached_digest = parse_sha256(path.readlink().name) if path.is_symlink() else None
        return super().get_content_digest(name) or cached_digest

    @property
    def _snapshot_directory(self) -> Path:
        commit, subdirectory = self.location.commit, self.location.hub_path.subdirectory
        return self._cache_directory / "snapshots" / str(commit) / subdirectory

    def _find_cached_revision(self) -> Location | None:
        revision = self.location.revision or ""
        reference = self._cache_directory / "refs" / revision
        if is_safe_file_name(revision) and reference.is_file():
            revision = reference.read_text(errors="replace").strip()
        location = msgspec.structs.replace(self.location, revision=revision)
        is_cached = location.commit and (self._cache_directory / "snapshots" / revision).is_dir()
        return location if is_cached else None

    def _is_reachable(self, name: str) -> bool:
        for failure_count in range(2):
            try:
                self._request_commit(name, failure_count)
            except UnreachableError:
                continue
            except TransientError:
                pass
            return True
        log.warning("The Hub cannot be reached; using the cached commit of %s", self.location)
        return False

    def _find_cached_file(self, name: str) -> Path | None:
        if name in self._bypassed_names:
            return None
        path = self._snapshot_directory / check_file_name(name)
        if path.is_file():
            return None if _is_edited(path) else path
        digest = super().get_content_digest(name)
        blob = self._cache_directory / "blobs" / str(digest)
        is_usable = digest and blob.is_file() and not _differs_from_digest(name, blob)
        return blob if is_usable else None


def _is_edited(path: Path) -> bool:
    """People edit files in the cache: in place, or by a rename that replaces the link."""
    if not path.is_symlink():
        # A cache that was made without links has none at all.
        return any(sibling.is_symlink() for sibling in path.parent.iterdir())
    blob = path.parent / path.readlink()
    return "blobs" not in path.readlink().parts or _differs_from_digest(path.name, blob)


def _differs_from_digest(name: str, blob: Path) -> bool:
    """The Hub names a blob by its SHA-256 or its Git SHA-1. A shard is too large to hash."""
    if name.endswith(".safetensors") or not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", blob.name):
        return False
    content = blob.read_bytes()
    if parse_sha256(blob.name):
        return hashlib.sha256(content).hexdigest() != blob.name
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest() != blob.name
