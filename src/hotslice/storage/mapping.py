"""Memory-mapping a byte range of a file."""

import mmap
from io import FileIO


def map_range(file: FileIO, start: int, length: int) -> memoryview:
    """Map `length` bytes copy-on-write. The mapping holds no file descriptor."""
    if length == 0:
        return memoryview(bytearray())
    padding = start % mmap.ALLOCATIONGRANULARITY
    mapping = mmap.mmap(
        file.fileno(),
        padding + length,
        access=mmap.ACCESS_COPY,
        offset=start - padding,
        trackfd=False,
    )
    return memoryview(mapping)[padding:]
