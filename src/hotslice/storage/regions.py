"""Coalescing byte ranges into requests."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import msgspec

MAX_REQUEST_SIZE = 16 << 20
# Below the first a request costs more than its bytes; the second is for jobs too small for that.
SMALL_REQUEST_SIZE, MIN_REQUEST_SIZE = 2 << 20, 256 << 10


class Coalescing(msgspec.Struct, frozen=True):
    max_gap: int
    max_waste: float


class Span(NamedTuple):
    """A byte range of a shard, to be written at `offset` in the entry with index `owner`."""

    shard: str
    start: int
    end: int
    owner: int = 0
    offset: int = 0

    def clip(self, start: int, end: int) -> "Span":
        """The part from `start` to `end`, which must lie within this span."""
        return Span(self.shard, start, end, self.owner, self.offset + start - self.start)


class Region(msgspec.Struct, gc=False):
    shard: str
    start: int
    end: int
    spans: list[Span]  # in order of start; they may overlap

    @property
    def length(self) -> int:
        return self.end - self.start


def plan_regions(spans: Iterable[Span], coalescing: Coalescing) -> list[Region]:
    """Join spans across the smallest gaps first, up to the `max_waste` of `coalescing`."""
    runs = _join_spans(spans)
    waste_budget = coalescing.max_waste * sum(run.length for run in runs)
    gaps = sorted(
        (after.start - before.end, index)
        for index, (before, after) in enumerate(pairwise(runs), start=1)
        if before.shard == after.shard
    )
    bridged = set()
    for gap, index in gaps:
        waste_budget -= gap
        if gap > coalescing.max_gap or waste_budget < 0:
            break
        bridged.add(index)
    regions: list[Region] = []
    for index, run in enumerate(runs):
        if index in bridged:
            regions[-1].spans.extend(run.spans)
            regions[-1].end = run.end
        else:
            regions.append(run)
    return regions


def schedule_requests(regions: Iterable[Region], connections: int) -> list[Region]:
    """Split regions into requests, in the order that completes entries one after another.

    Requests shrink towards the end, so that all connections finish together.
    """
    pieces = [piece for region in regions for piece in _split_region(region, MAX_REQUEST_SIZE)]
    pieces.sort(key=lambda piece: min(span.owner for span in piece.spans))
    remaining = sum(piece.length for piece in pieces)
    min_size = min(max(-(-remaining // connections), MIN_REQUEST_SIZE), SMALL_REQUEST_SIZE)
    scheduled: list[Region] = []
    for piece in pieces:
        scheduled += _split_region(piece, max(remaining // connections, min_size))
        remaining -= piece.length
    return scheduled


def _join_spans(spans: Iterable[Span]) -> list[Region]:
    """A region for each run of spans that touch or overlap."""
    runs: list[Region] = []
    run = None
    for span in sorted(spans):
        shard, start, end, _, _ = span
        if end <= start:
            continue
        if run and start <= run.end and shard == run.shard:
            run.spans.append(span)
            run.end = max(run.end, end)
        else:
            runs.append(run := Region(shard, start, end, [span]))
    return runs


def _split_region(region: Region, max_size: int) -> Iterator[Region]:
    count = -(-region.length // max_size)
    if count == 1:
        yield region
        return
    size = -(-region.length // count)
    pieces: list[list[Span]] = [[] for _ in range(count)]
    for span in region.spans:
        first, last = (span.start - region.start) // size, (span.end - 1 - region.start) // size
        for index in range(first, last + 1):
            start = max(span.start, region.start + index * size)
            end = min(span.end, region.start + (index + 1) * size)
            pieces[index].append(span.clip(start, end))
    for spans in filter(None, pieces):
        yield Region(region.shard, spans[0].start, max(span.end for span in spans), spans)
