"""The audit's plan and results, as the titled lines of a summary."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from hotslice.formatting import format_count, format_ranges
from hotslice.sizes import format_size
from hotslice.verify.audit.plan import AuditOverview
from hotslice.verify.reasons import WORST_FIRST, ReasonCode, get_worst_status
from hotslice.verify.result import VerificationResult

MAX_CAUSE_COUNT, MAX_EXAMPLE_COUNT = 10, 5


def describe_cost(overview: AuditOverview) -> Iterator[tuple[str, str]]:
    for title, cost in (("Source", overview.source), ("Reference", overview.reference)):
        total = format_size(cost.checkpoint_bytes)
        if cost.request_count:
            share = f"{cost.fetched_bytes / cost.checkpoint_bytes:.1%}"
            requests = format_count(cost.request_count, "request")
            yield title, f"{format_size(cost.fetched_bytes)} of {total} ({share}), about {requests}"
        elif cost.checkpoint_bytes:
            yield title, f"{format_size(cost.read_bytes)} of {total}, read in place"


def describe_results(
    results: Sequence[VerificationResult], overview: AuditOverview, noun: str = "weight"
) -> Iterator[tuple[str, str]]:
    counts = Counter(result.status for result in results)
    tally = ", ".join(f"{counts[status]:,} {status}" for status in WORST_FIRST if counts[status])
    verdict = get_worst_status(counts or ["unverified"]).upper()
    if verdict == "UNVERIFIED" and not overview.reference.checkpoint_bytes:
        verdict = "No fault found without a reference"
    yield "Audit", f"{verdict}: of {format_count(len(results), noun)}, {tally or 'none'}"
    yield from _describe_problems(results)
    if overview.pruned_layers:
        layers = format_ranges(overview.pruned_layers)
        yield "Matched", f"the pruned layers {layers}, under their experts' original ids"
    if count := sum(result.weight_only for result in results):
        yield "Scheme", f"weight-only NVFP4 (W4A16) in {format_count(count, 'weight')}"
    for index, text in enumerate(list_unchecked(results, overview)):
        yield "" if index else "Unchecked", text


def _describe_problems(results: Sequence[VerificationResult]) -> Iterator[tuple[str, str]]:
    groups = defaultdict(list)
    for result in results:
        if result.reasons and result.reasons[0].code != ReasonCode.NO_REFERENCE:
            groups[result.status, result.reasons[0].code].append(result)
    causes = sorted(groups, key=lambda cause: (WORST_FIRST.index(cause[0]), -len(groups[cause])))
    for status, code in causes[:MAX_CAUSE_COUNT]:
        group = groups[status, code]
        yield status, f"{code} ({len(group):,})"
        for result in group[:MAX_EXAMPLE_COUNT]:
            yield "", f"  {result.name:.200}: {result.reason:.300}"
    if len(causes) > MAX_CAUSE_COUNT:
        yield "", f"audit.tsv has {format_count(len(causes) - MAX_CAUSE_COUNT, 'more cause')}"


def list_unchecked(results: Sequence[VerificationResult], overview: AuditOverview) -> Iterator[str]:
    total = max(sum(result.rows * result.columns for result in results), 1)
    scanned = sum(result.weights_scanned for result in results)
    compared = sum(result.weights_compared for result in results)
    if scanned < total and overview.source.request_count:
        yield f"{1 - scanned / total:.1%} of the values, which were not fetched"
    if not overview.reference.checkpoint_bytes:
        yield "equality with the original, which needs `reference`"
    elif compared < scanned:
        yield f"{(scanned - compared) / total:.1%} of the values, except for NaN and blank rows"
    for cause, count in overview.omissions.items():
        yield f"the reference's {count:,} {cause}, which the source omits"
    yield "the tokenizer, the config's settings and the model's output"
