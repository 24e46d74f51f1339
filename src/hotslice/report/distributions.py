"""The histogram of relative errors for each format."""

import math
import statistics
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from hotslice.verify.result import VerificationResult

BINS = 40
# Errors that span more than this factor are binned on a logarithmic axis.
LINEAR_SPAN = 10


@dataclass(frozen=True)
class Distribution:
    """The relative errors of one format's projections. Those that are 0 are in no bin."""

    format: str
    projections: int
    compared: int
    exact: int
    unbounded: int  # compared, and the error is not a finite number
    median: float | None
    largest: float | None
    logarithmic: bool
    edges: list[float]
    passed: list[int]  # every status but `fail`
    failed: list[int]


def compute_distributions(findings: Sequence[VerificationResult]) -> list[Distribution]:
    """One for each format, the commonest first."""
    formats = defaultdict(list)
    for finding in findings:
        formats[finding.format].append(finding)
    by_size = sorted(formats.items(), key=lambda item: -len(item[1]))
    return [_compute_distribution(name, group) for name, group in by_size]


def _compute_distribution(name: str, findings: Sequence[VerificationResult]) -> Distribution:
    compared = [finding for finding in findings if finding.rows_compared]
    measured = [
        (finding.relative_error, finding.status == "fail")
        for finding in compared
        if finding.relative_error is not None and math.isfinite(finding.relative_error)
    ]
    errors = sorted(error for error, _ in measured)
    positive = errors[bisect_right(errors, 0) :]
    logarithmic = bool(positive) and positive[-1] > LINEAR_SPAN * positive[0]
    edges = _compute_edges(positive[0], positive[-1], logarithmic) if positive else []
    passed, failed = [0] * BINS, [0] * BINS
    for error, has_failed in measured:
        if error > 0:
            (failed if has_failed else passed)[bisect_right(edges, error, 1, BINS) - 1] += 1
    return Distribution(
        format=name,
        projections=len(findings),
        compared=len(compared),
        exact=len(errors) - len(positive),
        unbounded=len(compared) - len(errors),
        median=statistics.median(errors) if errors else None,
        largest=errors[-1] if errors else None,
        logarithmic=logarithmic,
        edges=edges,
        passed=passed,
        failed=failed,
    )


def _compute_edges(low: float, high: float, logarithmic: bool) -> list[float]:
    if low == high:
        low, high = 0.95 * low, 1.05 * high
    steps = [step / BINS for step in range(BINS + 1)]
    if logarithmic:
        return [low ** (1 - step) * high**step for step in steps]
    return [low + (high - low) * step for step in steps]
