"""Measuring a matrix with the CPU kernel."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash

from hotslice.formats import kernel
from hotslice.formats.packed import PackedMatrix

# The rounded values of a chunk are hashed while they are still in the cache.
CHUNK_ELEMENT_COUNT = 1 << 20


class Measurement(NamedTuple):
    sums: np.ndarray  # float64 [rows, kernel.STATISTIC_COUNT]
    digest: str | None


# Takes a source, a reference, a mask of the rows to compare, and whether to compute a digest.
Backend = Callable[[PackedMatrix, PackedMatrix, np.ndarray, bool], Measurement]


def measure_matrix(
    source: PackedMatrix, reference: PackedMatrix, compared: np.ndarray, hashed: bool
) -> Measurement:
    rows, columns = source.shape
    operands = kernel.build_operand(source), kernel.build_operand(reference)
    sums = np.zeros((rows, kernel.STATISTIC_COUNT))
    if not hashed or source.is_dense:
        kernel.compute_row_statistics(*operands, 0, compared, sums, np.empty((0, 0), np.uint8))
        return Measurement(sums, compute_stored_digest(source) if hashed else None)

    digest, chunk_row_count = xxhash.xxh3_128(), max(CHUNK_ELEMENT_COUNT // columns, 1)
    rounded = np.empty((chunk_row_count, 2 * columns), np.uint8)
    for start in range(0, rows, chunk_row_count):
        chunk = slice(start, start + chunk_row_count)
        kernel.compute_row_statistics(*operands, start, compared[chunk], sums[chunk], rounded)
        digest.update(rounded[: rows - start].data)
    return Measurement(sums, digest.hexdigest())


def compute_stored_digest(dense: PackedMatrix) -> str:
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(dense.get_row_codes()).data)


def compute_value_digest(matrix: PackedMatrix) -> str:
    """Return the XXH3-128 of dense values as stored, and of others in BF16 with -0 as 0."""
    if matrix.is_dense:
        return compute_stored_digest(matrix)
    return str(measure_matrix(matrix, matrix, np.zeros(len(matrix.rows), bool), True).digest)
