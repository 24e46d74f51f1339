"""Row sums and decoded values of a source weight and its reference, in bounded memory."""

from collections.abc import Iterator
from itertools import starmap
from typing import NamedTuple

import numpy as np
import xxhash

from hotslice.formats import kernel
from hotslice.formats.packed import PackedMatrix, wrap_float_matrix
from hotslice.verify.backends.cpu import Backend, Measurement
from hotslice.verify.equality import EXTREME_MAGNITUDE, zero_shared_extremes
from hotslice.verify.sampled_weight import SampledWeight
from hotslice.verify.smoothing import fit_factors

WINDOW_VALUE_COUNT = 1 << 21


class Overlap(NamedTuple):
    """The values that the samples of both a source and its reference hold."""

    source: SampledWeight
    reference: SampledWeight
    row_mask: np.ndarray
    columns: range | None  # None for complete rows

    def iter_windows(self) -> Iterator[tuple[PackedMatrix, PackedMatrix]]:
        """Both sides' matrices, for a few shared rows at a time."""
        height = max(WINDOW_VALUE_COUNT // self.source.sampler.shape[1], 1)
        for rows in self.source.chunks:
            for run in _find_true_runs(self.row_mask[rows.start : rows.stop]):
                for start in range(run.start, run.stop, height):
                    window = slice(start, min(start + height, run.stop))
                    yield (
                        self.source.load_matrix(rows).slice_rows(window),
                        self.reference.load_matrix(rows).slice_rows(window),
                    )

    def iter_values(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return starmap(self.decode_pair, self.iter_windows())

    def decode_pair(
        self, source: PackedMatrix, reference: PackedMatrix
    ) -> tuple[np.ndarray, np.ndarray]:
        """An extreme value that two dense sides share is returned as zero."""
        values, expected = self.decode(source, self.source), self.decode(reference, self.reference)
        if source.is_dense and reference.is_dense:
            zero_shared_extremes(values, expected, source.element.name, reference.element.name)
        return values, expected

    def decode(self, window: PackedMatrix, side: SampledWeight) -> np.ndarray:
        values = kernel.decode_matrix(window)
        if self.columns is None:
            return values
        return values[:, self.columns.start - side.first_column :][:, : len(self.columns)]


def find_overlap(source: SampledWeight, reference: SampledWeight) -> Overlap:
    columns = source.columns or reference.columns  # If both have a band, it is the same one.
    return Overlap(source, reference, source.row_mask & reference.row_mask, columns)


def scan_weight(
    backend: Backend, source: SampledWeight, overlap: Overlap | None, *, hashed: bool
) -> Measurement:
    """Sums for every row of `source`, which include the reference's for complete shared rows."""
    sums = np.zeros((len(source.rows), kernel.STATISTIC_COUNT))
    hasher = xxhash.xxh3_128() if hashed and len(source.chunks) > 1 else None
    for rows in source.chunks:
        window, compared = slice(rows.start, rows.stop), np.zeros(len(rows), bool)
        matrix = expected = source.load_matrix(rows)
        if overlap and overlap.columns is None and overlap.row_mask[window].any():
            expected, compared = overlap.reference.load_matrix(rows), overlap.row_mask[window]
        sums[window], digest = backend(matrix, expected, compared, hashed and not hasher)
        if hasher:
            hasher.update(_get_digested_values(matrix).data)
    return Measurement(sums, hasher.hexdigest() if hasher else digest)


def find_invalid_rows(sums: np.ndarray, overlap: Overlap | None) -> np.ndarray:
    """The rows that hold NaN, or an extreme value that the reference is not known to share."""
    # A row's sum of squares is finite only if all its values, and so all its scales, are.
    is_invalid = ~np.isfinite(sums[:, kernel.SOURCE_SQUARES])
    if overlap and overlap.columns is None and is_invalid.any():
        peaks = np.concatenate([np.abs(values).max(axis=1) for values, _ in overlap.iter_values()])
        is_invalid[overlap.row_mask] &= ~(peaks < EXTREME_MAGNITUDE)
    return np.flatnonzero(is_invalid)


def find_extreme_rows(backend: Backend, source: SampledWeight) -> np.ndarray | None:
    """A mask of the rows that a reference could clear of `find_invalid_rows`, if there are any."""
    mask = np.zeros(len(source.rows), bool)
    for section in source.iter_sections():
        squares = scan_weight(backend, section, None, hashed=False).sums[:, kernel.SOURCE_SQUARES]
        if np.isnan(squares).any():
            return None
        mask[section.rows.start + np.flatnonzero(np.isinf(squares))] = True
    return mask if mask.any() else None


def measure_decoded(
    backend: Backend, overlap: Overlap, *, fit_columns: bool = False, fit_rows: bool = False
) -> tuple[np.ndarray, int]:
    """The sums of the shared rows, and how many NaN or extreme reference values they omit.

    This path is slower than `scan_weight`, but takes a band of columns and smoothing factors.
    """
    tables, omitted_count = [], 0
    for source, reference in overlap.iter_windows():
        values, expected = overlap.decode_pair(source, reference)
        is_omitted = ~(np.abs(expected) < EXTREME_MAGNITUDE)
        values[is_omitted] = expected[is_omitted] = 0
        omitted_count += int(is_omitted.sum())
        row_factors, column_factors = (np.ones(size, np.float32) for size in values.shape)
        if fit_columns:
            row_factors, column_factors = fit_factors(expected, values, fit_rows)
            expected *= row_factors[:, None]
            expected *= column_factors
        compared = np.ones(len(values), bool)
        sums, _ = backend(wrap_float_matrix(values), wrap_float_matrix(expected), compared, False)
        sums[:, [kernel.SOURCE_SQUARED_SCALES, kernel.REFERENCE_SQUARED_SCALES]] = 0
        if source.scales is not None:
            scales = overlap.decode(source.get_scale_matrix(), overlap.source)
            sums[:, kernel.SOURCE_SQUARED_SCALES] = np.square(scales).sum(1)
        elif prior := overlap.source.prior_rounding:
            sums[:, kernel.SOURCE_SQUARED_SCALES] = prior.estimate_squared_scales(values)
        if reference.scales is not None:
            scales = np.where(
                is_omitted, 0, overlap.decode(reference.get_scale_matrix(), overlap.reference)
            )
            sums[:, kernel.REFERENCE_SQUARED_SCALES] = (
                np.square(scales) @ np.square(column_factors) * np.square(row_factors)
            )
        tables.append(sums)
    return np.concatenate(tables), omitted_count


def _find_true_runs(mask: np.ndarray) -> Iterator[slice]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return map(slice, edges[::2], edges[1::2])


def _get_digested_values(matrix: PackedMatrix) -> np.ndarray:
    """The bytes that a backend's digest covers."""
    if matrix.is_dense:
        return np.ascontiguousarray(matrix.get_row_codes())
    return kernel.decode_matrix(matrix, bfloat16=True)
