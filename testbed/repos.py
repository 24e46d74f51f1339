"""The loopback Hub's repositories: directories frozen as commits, and how its
API describes them."""

import hashlib
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotslice.files import compute_sha256
from testbed.messages import File

MAX_SNAPSHOT_SIZE = 32 << 20

Commit = dict[str, File]


def is_lfs_file(name: str) -> bool:
    """Whether the Hub would keep this file on its CDN."""
    return name.endswith(".safetensors")


def identify_by_stat(path: Path) -> File:
    """Derive the ETag from the size and modification time, without reading the file."""
    stat = path.stat()
    identity = f"{path.resolve()} {stat.st_size} {stat.st_mtime_ns}"
    return File(path, stat.st_size, hashlib.sha256(identity.encode()).hexdigest())


def _snapshot_file(path: Path, blobs: Path) -> File:
    size = path.stat().st_size
    if size > MAX_SNAPSHOT_SIZE:
        return identify_by_stat(path)
    if is_lfs_file(path.name):
        etag = compute_sha256(path)
    else:
        etag = hashlib.sha1(b"blob %d\0%b" % (size, path.read_bytes())).hexdigest()
    if not (blobs / etag).exists():
        shutil.copyfile(path, blobs / etag)
    return File(blobs / etag, size, etag)


@dataclass
class Repo:
    directory: Path  # the one published last
    commits: dict[str, Commit] = field(default_factory=dict)
    branches: dict[str, str] = field(default_factory=dict)

    def publish(self, directory: Path, branch: str, blobs: Path, commit_hash: str) -> str:
        files = {
            path.relative_to(directory).as_posix(): _snapshot_file(path, blobs)
            for path in sorted(directory.rglob("*"))
            if path.is_file()
        }
        listing = "".join(f"{name} {file.etag}\n" for name, file in files.items())
        commit = hashlib.new(commit_hash, listing.encode()).hexdigest()
        self.commits[commit] = files
        self.directory, self.branches[branch] = directory, commit
        return commit


def build_model_info(repo: str, commit: str, files: Commit) -> dict[str, Any]:
    siblings = [{"rfilename": name, "size": file.size} for name, file in files.items()]
    return {"id": repo, "sha": commit, "siblings": siblings}


def build_tree(files: Commit, prefix: str, is_bucket: bool) -> list[dict[str, Any]]:
    entries = []
    for name, file in files.items():
        if not name.startswith(prefix):
            continue
        entry = {"type": "file", "path": name, "size": file.size, "oid": file.etag[:40]}
        if is_lfs_file(name):
            entry["lfs"] = {"oid": file.etag, "size": file.size, "pointerSize": 134}
        if is_bucket:
            entry["xetHash"] = file.etag
        entries.append(entry)
    return entries
