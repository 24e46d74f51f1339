"""A sample of one weight, loaded a chunk of rows at a time so that memory stays bounded."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np

from hotslice.checkpoint.mapping import build_matrix
from hotslice.checkpoint.weight import Weight
from hotslice.formats.packed import PackedMatrix, RawTensor
from hotslice.formats.pages import iter_bands
from hotslice.formats.schemes import MalformedWeightError, UnknownFormatError
from hotslice.verify.blanks import find_blank_rows, has_blank_run
from hotslice.verify.prior_rounding import PriorRounding
from hotslice.verify.sampling import FormatError, Sample, WeightSampler, intersect_ranges

CHUNK_VALUE_COUNT = 1 << 25
# The statistics of a row take `ROW_MEMORY` bytes, so a taller weight is verified in sections.
SECTION_ROW_COUNT, ROW_MEMORY = 1 << 19, 100
# What the threads of a job may have mapped or decoded at once.
MEMORY_BUDGET = 600_000_000
# Fitting smoothing factors holds several float32 copies of a window of rows.
SMOOTHING_MEMORY = 50_000_000

# Returns a weight's tensors by role. Only the sampled rows within the given range must be valid,
# or all of them for None. Each call must map the bytes anew: a mapping that is kept stays resident.
TensorLoader = Callable[[range | None], Mapping[str, RawTensor]]


class SampledWeight:
    """`rows` limits it to one section. All other row indices count from the section's start."""

    def __init__(
        self,
        sampler: WeightSampler,
        sample: Sample,
        loader: TensorLoader,
        rows: range | None = None,
    ) -> None:
        self.sampler, self.sample, self._loader = sampler, sample, loader
        self.rows = rows or range(sampler.shape[0])
        self.weight, self.spec = sampler.weight, sampler.spec
        self.is_whole = sample.length == sampler.length
        # The sampled columns, or None if rows are complete.
        self.columns = sample.band if sampler.by_columns and not self.is_whole else None
        # The first column of a loaded matrix. A dense band is cut out before it is transposed.
        self.first_column = sample.band.start if self._is_cut else 0
        self.prior_rounding: PriorRounding | None = None
        self._window: range | None = None
        self._tensors: Mapping[str, RawTensor] | None = None
        self._matrix: PackedMatrix | None = None

    def iter_sections(self) -> Iterator["SampledWeight"]:
        """The sections that hold some of the sample."""
        # Of equal height, because a last section of a few rows would be diagnosed by itself.
        height = math.ceil(len(self.rows) / math.ceil(len(self.rows) / SECTION_ROW_COUNT or 1)) or 1
        for start in range(0, len(self.rows), height):
            if (section := self.get_section(self.rows[start : start + height])).chunks:
                yield section

    def get_section(self, rows: range) -> "SampledWeight":
        if rows == self.rows:
            return self
        section = SampledWeight(self.sampler, self.sample, self._loader, rows)
        section.prior_rounding = self.prior_rounding
        return section

    @cached_property
    def chunks(self) -> list[range]:
        """Ranges of rows that cover the sample."""
        rows = self._to_section(self.rows if self.is_whole or self.columns else self.sample.band)
        height = min(max(CHUNK_VALUE_COUNT // self.sampler.shape[1], 1), SECTION_ROW_COUNT)
        return [rows[start : start + height] for start in range(0, len(rows), height)]

    @cached_property
    def row_mask(self) -> np.ndarray:
        """The rows that the sample holds, completely or in part."""
        mask = np.full(len(self.rows), self.sampler.by_columns)
        for rows in () if self.sampler.by_columns else map(self._to_section, self.sample.ranges):
            mask[rows.start : rows.stop] = True
        return mask

    @cached_property
    def blank(self) -> np.ndarray:
        """A mask of the sampled rows that hold a run of equal bytes."""
        sampler = self.sampler
        if sampler.by_columns:  # Stored column by column, a run crosses the rows.
            codes = self.load_tensors(self.chunks[0])[sampler.codes_role]
            stored = sampler.get_stored_rows(self.columns or range(sampler.length))
            bands = iter_bands(codes.data.reshape(codes.shape[0], -1)[stored.start : stored.stop])
            if any(map(has_blank_run, bands)):
                return np.ones(len(self.rows), bool)
        blank = np.zeros(len(self.rows), bool)  # Its pages take memory only once they are written.
        for rows in () if self.columns else self.chunks:
            blank[rows.start + np.flatnonzero(find_blank_rows(self.load_matrix(rows)))] = True
        return blank

    def find_format_error(self, rows: range | None = None) -> FormatError | None:
        """Some errors, such as a wrong `weight_shape`, show only when tensors are parsed."""
        try:
            if self.sampler.error is None:
                self.load_matrix(rows or self.chunks[0])
        except (MalformedWeightError, UnknownFormatError) as error:
            return error
        return self.sampler.error

    def get_shape(self, rows: range) -> tuple[int, int]:
        """The shape without padding, which only a loaded chunk of `rows` gives."""
        row_count, column_count = self.sampler.shape
        return row_count, column_count if self._is_cut else self.load_matrix(rows).columns

    def load_tensors(self, rows: range) -> Mapping[str, RawTensor]:
        is_large = math.prod(self.sampler.shape) > CHUNK_VALUE_COUNT
        window = self.rows[rows.start : rows.stop] if is_large else None
        if self._tensors is None or window != self._window:
            self._matrix, self._window = None, window
            if self._tensors is None or not self.sampler.by_columns:
                self._tensors = None  # Unmap the previous chunk first.
                self._tensors = self._loader(None if self.sampler.by_columns else window)
        return self._tensors

    def load_matrix(self, rows: range) -> PackedMatrix:
        tensors = self.load_tensors(rows)
        if self._matrix is None:
            if self._is_cut:
                band = slice(self.sample.band.start, self.sample.band.stop)
                tensors = {**tensors, "weight": tensors["weight"].slice_rows(band)}
            window = self._window and self.sampler.get_module_rows(self._window)
            self._matrix = build_matrix(self.weight, tensors, self.spec, window)
        return self._matrix.slice_rows(self.to_weight_slice(rows))

    def to_weight_slice(self, rows: range) -> slice:
        return slice(self.rows.start + rows.start, self.rows.start + rows.stop)

    def _to_section(self, weight_rows: range) -> range:
        rows = intersect_ranges(weight_rows, self.rows)
        return range(rows.start - self.rows.start, rows.stop - self.rows.start)

    @property
    def _is_cut(self) -> bool:
        return bool(self.columns) and self.sampler.tensors.keys() == {"weight"}


def limit_thread_count(
    thread_count: int, pairs: Iterable[Iterable[Weight | None]], *, smoothed: bool
) -> int:
    """The threads that fit `MEMORY_BUDGET`, when each holds a source and a reference of `pairs`."""
    sizes = (sum(_estimate_memory(weight) for weight in pair if weight) for pair in pairs)
    peak = max(sizes, default=0) + (SMOOTHING_MEMORY if smoothed else 1)
    return max(min(thread_count, MEMORY_BUDGET // peak), 1)


def _estimate_memory(weight: Weight) -> int:
    """Bringing a chunk to row-major order copies it."""
    shapes = (tensor.shape for tensor in weight.tensors.values())
    row_count = max(shape[0] if len(shape) > 1 else 1 for shape in shapes)
    if "qweight" in weight.tensors:
        size = 8 * min(weight.size, CHUNK_VALUE_COUNT)
    else:
        size = (3 if weight.transposed else 1) * min(weight.size, 4 * CHUNK_VALUE_COUNT)
    return size + ROW_MEMORY * min(row_count, SECTION_ROW_COUNT)
