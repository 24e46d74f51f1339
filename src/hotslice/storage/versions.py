"""Keeping a shard's stamp, and so its store keys, across commits that leave it unchanged."""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec

from hotslice.files import read_json, write_json
from hotslice.storage.source import RemoteFile, Source


def get_first_stamp(store_root: Path, source: Source, file: RemoteFile) -> str:
    """The stamp under which this store first saw the content of `file`.

    The stamp stays a commit id, not a digest, so that existing store entries keep their keys.
    """
    if not (digest := source.get_content_digest(file.name)):
        return file.stamp
    identity = msgspec.json.encode([source.location.address, file.name, file.size, digest])
    path = store_root / "versions" / f"{hashlib.sha256(identity).hexdigest()[:32]}.json"
    with suppress(OSError, msgspec.DecodeError):
        return read_json(path, str)
    with suppress(OSError):  # A read-only store is still usable.
        write_json(path, file.stamp)
    return file.stamp
