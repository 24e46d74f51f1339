"""Checked reads of one store entry."""

from io import FileIO

from hotslice.storage.digests import BLOCK_DIGEST_SIZE, BLOCK_SIZE, FileDigests, hash_blocks
from hotslice.storage.mapping import map_range


class StoredFile:
    """An entry with its digests. Nearby reads share a mapping, and none holds a descriptor."""

    def __init__(self, path: str, digests: FileDigests) -> None:
        self._path, self._digests = path, digests
        self._mappings: dict[tuple[int, int], memoryview | None] = {}

    def map_range(self, offset: int, length: int) -> memoryview | None:
        """A copy-on-write view; None if a block that it overlaps is damaged or missing."""
        if offset + length > self._digests.size:
            return None
        blocks = offset // BLOCK_SIZE, -(-(offset + length) // BLOCK_SIZE)
        if blocks not in self._mappings:
            self._mappings[blocks] = self._map_blocks(*blocks)
        if (data := self._mappings[blocks]) is None:
            return None
        return data[offset % BLOCK_SIZE :][:length]

    def drop_mappings(self) -> None:
        self._mappings.clear()

    def _map_blocks(self, first: int, stop: int) -> memoryview | None:
        start, end = first * BLOCK_SIZE, min(stop * BLOCK_SIZE, self._digests.size)
        try:
            with FileIO(self._path) as file:
                data = map_range(file, start, end - start)
        except (FileNotFoundError, PermissionError, ValueError):  # ValueError: truncated
            return None
        expected = self._digests.blocks[first * BLOCK_DIGEST_SIZE : stop * BLOCK_DIGEST_SIZE]
        return data if hash_blocks(data) == expected else None
