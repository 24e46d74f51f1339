"""The samples that the audit reads of a matched pair, the same when it plans and when it runs."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from hotslice.checkpoint.weight import TensorInfo, Weight
from hotslice.checkpoint.weight_reader import WeightReader
from hotslice.formats.packed import RawTensor
from hotslice.formats.schemes import AUXILIARY_ROLES, get_matrix_shape
from hotslice.verify.audit.matching import WeightPair
from hotslice.verify.audit.renumbering import ExpertCut
from hotslice.verify.audit.weights import DescribedWeight
from hotslice.verify.pairing import compare_headers
from hotslice.verify.reasons import Reason
from hotslice.verify.sampled_weight import CHUNK_VALUE_COUNT, SampledWeight
from hotslice.verify.sampling import MIN_COLUMN_COUNT, Sample, WeightSampler
from hotslice.verify.seeding import Sampling

ALWAYS_WHOLE_KINDS = ("router", "router bias", "norm", "bias", "scale")
# Bytes. Sampling a smaller weight saves less than the headers of its request.
SMALL_WEIGHT_SIZE = 1024
# A row is the least that can be held, so a tensor with longer rows is cut into shorter ones.
MAX_ROW_LENGTH, MAX_FOLDED_ROW_LENGTH = 1 << 22, 1 << 16


@dataclass(frozen=True)
class SideSample:
    """A sample of the source's or of the reference's weight."""

    sampler: WeightSampler
    sample: Sample
    auxiliary_roles: Iterable[str]
    uncut: tuple[Weight, ExpertCut] | None = None  # a reference's router, as it is stored

    @property
    def is_streamed(self) -> bool:
        """Whether it is too large to hold, so that each chunk is requested when it is needed."""
        value_count = self.sample.length * self.sampler.shape[1]
        return value_count > CHUNK_VALUE_COUNT and not (self.sampler.by_columns or self.uncut)

    def list_ranges(self, window: range | None = None) -> dict[str, TensorInfo]:
        if self.uncut:
            return {self.uncut[0].tensor_names[r]: t for r, t in self.uncut[0].tensors.items()}
        sample = self.sample.clip(window) if window else self.sample
        entries = self.sampler.list_entries(sample, self.auxiliary_roles)
        return {name: tensor for entry in entries for name, tensor in entry.items()}

    def open(self, reader: WeightReader, fetched: Mapping[str, RawTensor] | None) -> SampledWeight:
        """`fetched` holds `list_ranges()`, if that was read ahead."""

        def load_tensors(window: range | None) -> Mapping[str, RawTensor]:
            if self.uncut:
                weight, cut = self.uncut
                stored = fetched or reader.request_tensors(self.list_ranges()).result()
                return {
                    role: cut.cut_tensor(role, stored[name])
                    for role, name in weight.tensor_names.items()
                }
            if reader.location.kind == "folder":
                return reader.read_weight(self.sampler.weight)
            if fetched:
                return self.sampler.assemble(self.sample, fetched, window)
            sample = self.sample.clip(window) if window else self.sample
            tensors = reader.request_tensors(self.list_ranges(window)).result()
            return self.sampler.assemble(sample, tensors)

        return SampledWeight(self.sampler, self.sample, load_tensors)


class PairSamples(NamedTuple):
    source: SideSample | None
    reference: SideSample | None
    reason: Reason | None  # why there is no reference


def draw_samples(
    pair: WeightPair,
    sampling: Sampling,
    *,
    is_source_local: bool,
    find_blank_rows: Callable[[SideSample], np.ndarray | None] = lambda _: None,
) -> PairSamples:
    """A local source is read in full, and its blank rows are added to the reference's sample."""
    if pair.source is None:
        return PairSamples(None, None, pair.reason)
    pair = _fold_long_rows(pair)
    assert pair.source
    source = WeightSampler(pair.source.weight, pair.source.spec, split_packed=True)
    whole = pair.name in sampling.whole or pair.kind in ALWAYS_WHOLE_KINDS
    whole |= source.weight.size <= SMALL_WEIGHT_SIZE or sampling.coverage == 1

    def draw(sampler: WeightSampler, blank: np.ndarray | None = None, minimum: int = 0) -> Sample:
        if whole:
            return sampler.whole
        return sampler.draw_sample(sampling, whole=False, blank=blank, minimum=minimum)

    reference, reason = None, pair.reason
    if pair.reference:
        stored = pair.reference.weight
        weight = pair.cut.cut_header(stored) if pair.cut else stored
        reference = WeightSampler(weight, pair.reference.spec, split_packed=True)
        reason = reason or compare_headers(source, reference)
    if reference is None or reason:
        sample = source.whole if is_source_local else draw(source)
        return PairSamples(SideSample(source, sample, AUXILIARY_ROLES), None, reason)

    source_side = SideSample(source, source.whole, AUXILIARY_ROLES)
    uncut = (stored, pair.cut) if pair.cut else None
    if uncut:  # Both are read in full.
        expected = reference.whole
    elif is_source_local:
        expected = draw(reference, None if whole else find_blank_rows(source_side))
    elif (source.by_columns, source.length) == (reference.by_columns, reference.length):
        sample = expected = draw(reference if reference.is_splittable else source)
        expected = expected if reference.is_splittable else reference.whole
        source_side = SideSample(
            source, sample if source.is_splittable else source.whole, AUXILIARY_ROLES
        )
    else:  # A band of rows and a band of columns share one block.
        expected = draw(reference, minimum=MIN_COLUMN_COUNT)
        source_side = SideSample(source, draw(source, minimum=MIN_COLUMN_COUNT), AUXILIARY_ROLES)
    return PairSamples(source_side, SideSample(reference, expected, ["bias"], uncut), None)


def _fold_long_rows(pair: WeightPair) -> WeightPair:
    """Reshape both sides, if each is one tensor and they have the same shape."""
    tensor = pair.source and pair.source.weight.tensors.get("weight")
    if not tensor or get_matrix_shape(tensor.shape)[1] <= MAX_ROW_LENGTH or pair.key or pair.cut:
        return pair
    for side in filter(None, (pair.source, pair.reference)):
        if {role: t.shape for role, t in side.weight.tensors.items()} != {"weight": tensor.shape}:
            return pair
    size = math.prod(tensor.shape)
    width = next(width for width in range(MAX_FOLDED_ROW_LENGTH, 0, -1) if size % width == 0)

    def fold(side: DescribedWeight | None) -> DescribedWeight | None:
        if side is None:
            return None
        folded = replace(side.weight.tensors["weight"], shape=(size // width, width))
        return replace(side, weight=replace(side.weight, tensors={"weight": folded}))

    return replace(pair, source=fold(pair.source), reference=fold(pair.reference))
