"""The index and headers of a remote checkpoint, kept in the store so that it stays pinned."""

import hashlib
from contextlib import suppress

import msgspec
import xxhash

from hotslice.checkpoint.index import Headers, Index
from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.files import write_bytes
from hotslice.storage.credentials import get_hub_endpoint
from hotslice.storage.location import Location
from hotslice.storage.store import Store


def load_cached_metadata(
    location: Location, store: Store, connections: int, refresh: bool
) -> CheckpointMetadata:
    """A damaged file is fetched again: a wrong offset in it would select the wrong bytes."""
    name = f"{get_hub_endpoint() if location.kind == 'hub' else ''} {location}"
    path = store.root / "checkpoints" / f"{hashlib.sha256(name.encode()).hexdigest()}.json"
    if not refresh:
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeError):
            # The second line is the checksum of the first. Version 0.1 wrote none.
            content, newline, checksum = path.read_bytes().partition(b"\n")
            if not newline or checksum == _compute_checksum(content):
                return CheckpointMetadata(*msgspec.json.decode(content, type=tuple[Index, Headers]))
    index_and_headers = read_index_and_headers(location, connections, store.root)
    content = msgspec.json.encode(index_and_headers)
    write_bytes(path, b"%s\n%s" % (content, _compute_checksum(content)))
    return CheckpointMetadata(*index_and_headers)


def _compute_checksum(content: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(content).encode()
