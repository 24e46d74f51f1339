"""The digests of a store entry, computed on arrival and checked on every later read."""

import hashlib
import os
from io import FileIO
from typing import NamedTuple, Self

import msgspec
import xxhash

from hotslice.storage.mapping import map_range

# A read hashes only the blocks that it overlaps.
BLOCK_SIZE = 256 << 10
# A pass over a file maps one window at a time, which bounds the resident memory.
WINDOW_SIZE = 16 * BLOCK_SIZE
BLOCK_DIGEST_SIZE = 8


class EntryDigest(NamedTuple):
    """Hexadecimal SHA-256 and XXH3-128 of a whole store entry, computed when it arrived."""

    sha256: str
    xxh3: str


class FileDigests(msgspec.Struct, frozen=True):
    size: int
    blocks: bytes  # the XXH3-64 of each block
    xxh3: str
    sha256: str  # empty until the entry is linked, because SHA-256 costs ten times XXH3

    def encode(self) -> bytes:
        """MessagePack, after its own checksum."""
        body = msgspec.msgpack.encode(self)
        return xxhash.xxh3_64_digest(body) + body

    @classmethod
    def decode(cls, content: bytes) -> Self | None:
        """The inverse of `encode`; None if `content` is damaged."""
        checksum, body = content[:8], content[8:]
        is_intact = checksum == xxhash.xxh3_64_digest(body)
        return msgspec.msgpack.decode(body, type=cls) if is_intact else None


def hash_blocks(data: memoryview) -> bytes:
    starts = range(0, len(data), BLOCK_SIZE)
    return b"".join([xxhash.xxh3_64_digest(data[start : start + BLOCK_SIZE]) for start in starts])


def compute_digests(path: os.PathLike[str], *, sha256: bool = False) -> FileDigests:
    """Read `path` once, through mappings: `hashlib.file_digest` would copy every byte."""
    blocks, xxh3_state, sha256_state = [], xxhash.xxh3_128(), hashlib.sha256()
    with FileIO(path) as file:
        size = file.seek(0, os.SEEK_END)
        for start in range(0, size, WINDOW_SIZE):
            window = map_range(file, start, min(WINDOW_SIZE, size - start))
            if sha256:
                sha256_state.update(window)
            xxh3_state.update(window)
            blocks.append(hash_blocks(window))
    return FileDigests(
        size, b"".join(blocks), xxh3_state.hexdigest(), sha256_state.hexdigest() if sha256 else ""
    )
