"""The verdict, the coverage and the problems of a verification or an audit."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from hotslice.verify.reasons import WORST_FIRST, get_worst_status
from hotslice.verify.result import VerificationResult

MAX_EXAMPLES = 20


def summarize_findings(findings: Sequence[VerificationResult]) -> dict[str, Any]:
    return {
        "verdict": get_worst_status({finding.status for finding in findings} or ["unverified"]),
        "counts": count_statuses(findings),
        "problems": _group_problems(findings),
        "formats": dict(Counter(finding.format for finding in findings)),
    }


def count_statuses(findings: Iterable[VerificationResult]) -> dict[str, int]:
    counts = Counter(finding.status for finding in findings)
    return {status: counts[status] for status in WORST_FIRST}


def find_worst(findings: Iterable[VerificationResult]) -> VerificationResult:
    return min(findings, key=lambda finding: WORST_FIRST.index(finding.status))


def measure_coverage(findings: Sequence[VerificationResult]) -> dict[str, Any]:
    """As in verification.tsv, `weights` counts single values."""
    cosines = list_finite(finding.cosine for finding in findings)
    weights = sum(finding.rows * finding.columns for finding in findings)
    compared = sum(finding.weights_compared for finding in findings)
    return {
        "weights": weights,
        "weights_compared": compared,
        "share": compared / weights if weights else 0.0,
        "min_cosine": min(cosines, default=None),
        "mean_cosine": statistics.fmean(cosines) if cosines else None,
    }


def list_finite(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None and math.isfinite(value)]


def _group_problems(findings: Sequence[VerificationResult]) -> list[dict[str, Any]]:
    """All that did not pass, grouped by its first cause, worst first."""
    groups = defaultdict(list)
    for finding in findings:
        if finding.reasons:
            groups[finding.status, str(finding.reasons[0].code)].append(finding)
    problems = [
        {
            "status": status,
            "cause": cause,
            "count": len(group),
            "layers": sorted({finding.layer for finding in group if finding.layer is not None}),
            "kinds": list(dict.fromkeys(finding.kind for finding in group)),
            "examples": [
                {"name": finding.name, "module": finding.module, "reason": finding.reason}
                for finding in group[:MAX_EXAMPLES]
            ],
        }
        for (status, cause), group in sorted(groups.items(), key=lambda item: -len(item[1]))
    ]
    return sorted(problems, key=lambda problem: WORST_FIRST.index(problem["status"]))
