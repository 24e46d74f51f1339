"""Choosing the rows of a weight to read, and the byte ranges that hold them.

Store keys hash the names and offsets of these ranges. Changing how the band of a routed expert is
drawn or named makes users fetch their samples again.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from hotslice.checkpoint.weight import TensorInfo, Weight
from hotslice.formats.identification import identify_format
from hotslice.formats.packed import RawTensor
from hotslice.formats.pages import allocate_zeros
from hotslice.formats.schemes import (
    AUXILIARY_ROLES,
    Format,
    MalformedWeightError,
    QuantizationSpec,
    UnknownFormatError,
)
from hotslice.verify.seeding import Sampling, hash_name

MIN_ROW_COUNT, MIN_VALUE_COUNT = 2, 256
# Fewer columns may hold none of the values that set their group's scale.
MIN_COLUMN_COUNT = 32
MAX_BAND_DRAWS = 8

FormatError = MalformedWeightError | UnknownFormatError


def intersect_ranges(first: range, second: range) -> range:
    start = max(first.start, second.start)
    return range(start, max(min(first.stop, second.stop), start))


class Sample(NamedTuple):
    """Ranges of a weight's rows, or of its columns if it is stored column by column."""

    band: range
    extra: tuple[range, ...] = ()

    @property
    def ranges(self) -> tuple[range, ...]:
        return self.band, *self.extra

    @property
    def length(self) -> int:
        return sum(map(len, self.ranges))

    def clip(self, window: range) -> "Sample":
        extra = (intersect_ranges(indices, window) for indices in self.extra)
        return Sample(intersect_ranges(self.band, window), tuple(filter(None, extra)))


class WeightSampler:
    """Maps samples of one weight to byte ranges, from its header alone.

    A quantized weight that is stored column by column is sampled only with `split_packed`. A
    weight with no known format has an `error`, and is sampled along its largest tensor.
    """

    def __init__(
        self, weight: Weight, spec: QuantizationSpec, *, split_packed: bool = False
    ) -> None:
        self.weight, self.spec = weight, spec
        self.tensors = {r: t for r, t in weight.tensors.items() if r not in AUXILIARY_ROLES}
        self.format: Format | None = None
        self.error: FormatError | None = None
        try:
            self.format = identify_format(weight.get_upright_tensors(), spec)
        except (MalformedWeightError, UnknownFormatError) as error:
            self.error = error.with_traceback(None)
        if self.format:
            scheme, shape = self.format.scheme, self.format.shape
            self.by_columns = weight.transposed or scheme.packing != "rows"
            self.codes_role = scheme.codes.name
            banded = {self.codes_role}
            if scheme.scales and not (self.by_columns and split_packed):
                banded.add(scheme.scales.name)
            self.is_splittable = split_packed or not (self.by_columns and scheme.scales)
            self._rows = range(shape[0])[weight.get_row_slice(shape[0])]
        else:
            self.codes_role = max(weight.tensors, key=lambda role: weight.tensors[role].length)
            largest, banded = weight.tensors[self.codes_role], set(self.tensors)
            self._rows = range(largest.shape[0] if largest.shape and largest.length else 1)
            shape = len(self._rows), max(largest.length // len(self._rows), 1)
            self.by_columns, self.is_splittable = False, math.prod(shape) == largest.length
        self.shape = len(self._rows), shape[1]
        self.length = self.shape[self.by_columns]
        stored_shape = weight.tensors[self.codes_role].shape
        has_rows = len(stored_shape) > 1 if self.format else self.is_splittable and stored_shape
        self.is_splittable &= bool(has_rows)
        self._stored_row_count = stored_shape[0] if stored_shape else 1
        self.banded_roles = {
            role
            for role, tensor in self.tensors.items()
            if has_rows and role in banded and tensor.shape[:1] == stored_shape[:1]
        }

    @property
    def whole(self) -> Sample:
        return Sample(range(self.length))

    def draw_sample(
        self, sampling: Sampling, *, whole: bool, blank: np.ndarray | None = None, minimum: int = 0
    ) -> Sample:
        """A band of at least `minimum` indices, plus the `blank` rows, or the rest if `whole`."""
        if not self.is_splittable:
            return self.whole
        if self.by_columns:  # A blank row crosses every column.
            whole, blank = whole or (blank is not None and bool(blank.any())), None
        minimum_rows = max(MIN_ROW_COUNT, MIN_VALUE_COUNT // self.shape[1])
        minimum = max(minimum, MIN_COLUMN_COUNT if self.by_columns else minimum_rows)
        size = min(max(math.ceil(sampling.coverage * self.length), minimum), self.length)
        for attempt in range(MAX_BAND_DRAWS):
            draw = hash_name(sampling.seed, f"{self._get_band_name()}.{attempt}")
            start = draw % (self.length - size + 1)
            band = range(start, start + size)
            if blank is None or not blank[band.start : band.stop].all():
                break
        if whole:
            return Sample(band, tuple(filter(None, [range(start), range(band.stop, self.length)])))
        if blank is None:
            return Sample(band)
        rows = np.flatnonzero(blank)
        rows = rows[(rows < band.start) | (rows >= band.stop)]
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if len(rows) else ()
        return Sample(band, tuple(range(run[0], run[-1] + 1) for run in runs))

    def list_entries(self, sample: Sample, auxiliary: Iterable[str]) -> list[dict[str, TensorInfo]]:
        """The ranges to fetch, in groups that each stay valid when the others change.

        They are the band with the tensors that have no rows, the extra rows, and the tensors with
        an `auxiliary` role.
        """
        groups = (
            self._get_row_ranges([sample.band]) | self._get_tensors(self._get_unbanded_roles()),
            self._get_row_ranges(sample.extra),
            self._get_tensors(role for role in auxiliary if role in self.weight.tensors),
        )
        return [group for group in groups if group]

    def assemble(
        self, sample: Sample, fetched: Mapping[str, RawTensor], window: range | None = None
    ) -> dict[str, RawTensor]:
        """The tensors by role. Rows outside `sample` or `window` are zeros that use no memory."""
        names = self.weight.tensor_names
        tensors = {
            role: fetched[name]
            for role, name in names.items()
            if role not in self.banded_roles and name in fetched
        }
        stored_window = self.get_stored_rows(window or range(self.length))
        for role, name, rows in self._iter_row_ranges(sample.ranges):
            info = self.tensors[role]
            if len(rows) == self._stored_row_count:
                tensors[role] = fetched[name]
                continue
            if role not in tensors:
                tensors[role] = RawTensor(info.dtype, info.shape, allocate_zeros(info.length))
            overlap = intersect_ranges(rows, stored_window)
            target = tensors[role].data.reshape(self._stored_row_count, -1)
            piece = fetched[name].data.reshape(len(rows), -1)[overlap.start - rows.start :]
            target[overlap.start : overlap.stop] = piece[: len(overlap)]
        return tensors

    def get_stored_rows(self, indices: range) -> range:
        """The indices along the first axis of the codes that hold a range of a sample."""
        if self.by_columns:
            packing = self.length // self._stored_row_count
            return range(indices.start // packing, -(-indices.stop // packing))
        return self.get_module_rows(indices)

    def get_module_rows(self, indices: range) -> range:
        """The rows of the module, which may fuse gate and up, that hold a range of the weight's."""
        step = self._rows.step
        first = self._rows.start - self._rows.start % step
        return range(first + indices.start * step, first + indices.stop * step)

    def _get_band_name(self) -> str:
        if self.weight.key is None:
            return self.weight.name
        layer, expert, projection = self.weight.key
        # Interleaved or transposed, gate and up share their stored rows, and so their band.
        is_shared = (self.weight.transposed or self._rows.step > 1) and projection != "down_proj"
        return f"{layer}.{expert}.{'fused' if is_shared else projection}"

    def _get_unbanded_roles(self) -> list[str]:
        return [role for role in self.tensors if role not in self.banded_roles]

    def _get_tensors(self, roles: Iterable[str]) -> dict[str, TensorInfo]:
        return {self.weight.tensor_names[role]: self.weight.tensors[role] for role in roles}

    def _get_row_ranges(self, ranges: Iterable[range]) -> dict[str, TensorInfo]:
        return {
            name: self.tensors[role].slice_rows(rows.start, rows.stop)
            for role, name, rows in self._iter_row_ranges(ranges)
        }

    def _iter_row_ranges(self, ranges: Iterable[range]) -> Iterator[tuple[str, str, range]]:
        for rows in map(self.get_stored_rows, filter(None, ranges)):
            for role in sorted(self.banded_roles):
                yield role, f"{self.weight.tensor_names[role]}[{rows.start}:{rows.stop}]", rows
