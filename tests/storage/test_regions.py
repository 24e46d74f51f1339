from collections import defaultdict
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from hotslice.storage.regions import (
    Coalescing,
    Span,
    plan_regions,
    schedule_requests,
)

MAX_REQUEST_SIZE = 16 << 20

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
coalescings = st.builds(Coalescing, st.integers(0, 1 << 23), st.floats(0, 2))


@st.composite
def span_lists(draw):
    """Spans that may be empty, touch or overlap. Each has an owner of its own."""
    unit = draw(st.sampled_from([1, 1000, 300_007]))
    shapes = st.tuples(st.sampled_from("ab"), st.integers(0, 600), st.integers(0, 80))
    return [
        Span(shard, start * unit, (start + length) * unit, owner, 64)
        for owner, (shard, start, length) in enumerate(draw(st.lists(shapes, max_size=20)))
    ]


def list_gaps(spans):
    gaps, ends = [], {}
    for span in sorted(span for span in spans if span.end > span.start):
        if span.start > ends.setdefault(span.shard, span.start):
            gaps.append(span.start - ends[span.shard])
        ends[span.shard] = max(ends[span.shard], span.end)
    return gaps


@seeded
@given(span_lists(), coalescings)
def test_regions_hold_every_span_and_bridge_as_many_gaps_as_the_limits_allow(spans, coalescing):
    regions = plan_regions(spans, coalescing)
    assert [s for region in regions for s in region.spans] == sorted(
        span for span in spans if span.end > span.start
    )
    for region in regions:
        assert {span.shard for span in region.spans} == {region.shard}
        assert (region.start, region.end) == (
            region.spans[0].start,
            max(s.end for s in region.spans),
        )
    bridged = [gap for region in regions for gap in list_gaps(region.spans)]
    unbridged = [b.start - a.end for a, b in pairwise(regions) if a.shard == b.shard]
    waste_budget = coalescing.max_waste * (sum(region.length for region in regions) - sum(bridged))
    assert sum(bridged) <= waste_budget
    assert max(bridged, default=0) <= min([coalescing.max_gap, *unbridged])
    if unbridged:
        assert min(unbridged) > min(coalescing.max_gap, waste_budget - sum(bridged))


@seeded
@given(span_lists(), coalescings, st.integers(1, 64))
def test_requests_write_each_byte_at_its_offset_once(spans, coalescing, connections):
    regions = plan_regions(spans, coalescing)
    pieces = schedule_requests(regions, connections)
    assert sum(piece.length for piece in pieces) <= sum(region.length for region in regions)
    parts = defaultdict(list)
    for piece in pieces:
        assert 0 < piece.length <= MAX_REQUEST_SIZE
        assert [s.start for s in piece.spans] == sorted(s.start for s in piece.spans)
        for part in piece.spans:
            assert piece.start <= part.start < part.end <= piece.end
            assert part.shard == piece.shard
            parts[part.owner].append(part)
    for span in spans:
        position = span.start
        for part in sorted(parts[span.owner]):
            assert (part.shard, part.start) == (span.shard, position)
            assert part.offset - span.offset == part.start - span.start
            position = part.end
        assert position == span.end


def test_entries_are_completed_in_sequence_not_in_file_order():
    scales = [Span("a", 100 * owner, 100 * owner + 10, owner) for owner in range(3)]
    codes = [Span("a", 9000 - 100 * owner, 9050 - 100 * owner, owner) for owner in range(3)]
    pieces = schedule_requests(plan_regions(scales + codes, Coalescing(0, 0)), 2)
    assert [piece.spans[0].owner for piece in pieces] == [0, 0, 1, 1, 2, 2]


def test_one_long_region_gives_every_connection_work_to_the_end():
    pieces = schedule_requests(plan_regions([Span("a", 0, 4 << 30)], Coalescing(0, 0)), 32)
    assert pieces[0].length == MAX_REQUEST_SIZE
    assert max(piece.length for piece in pieces[-32:]) <= MAX_REQUEST_SIZE // 8
