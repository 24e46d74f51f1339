"""The report's section on the fetched experts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from hotslice.report.distributions import compute_distributions
from hotslice.report.document import Section
from hotslice.report.expert_grid import ExpertScores, build_score_grid, describe_grid
from hotslice.report.findings import find_worst, measure_coverage, summarize_findings
from hotslice.report.labels import round_value, shorten_text
from hotslice.verify.result import VerificationResult

NOT_CHECKED = "unselected experts, and weights other than routed experts"


def build_verification_section(
    findings: Sequence[VerificationResult],
    layer_widths: Mapping[int, int],
    checkpoint_expert_count: int,
    scores: ExpertScores,
    score_share: float | None,
) -> Section:
    """A layer's width is its highest expert id plus one. `scores` are those of the assignment."""
    experts = _build_expert_map(findings, layer_widths, checkpoint_expert_count)
    summary = summarize_findings(findings) | {
        "coverage": _count_projections(findings) | measure_coverage(findings),
        "weight_only_projections": sum(finding.weight_only for finding in findings),
        "not_checked": NOT_CHECKED,
        "selection": {
            "experts": len(experts["expert"]),
            "checkpoint_experts": checkpoint_expert_count,
            "score_share": score_share,
        },
    }
    charts = {
        "experts": experts,
        "distributions": compute_distributions(findings),
        "scores": build_score_grid({"assignment": scores}) if scores else None,
    }
    return Section("verification", summary, charts)


def _count_projections(findings: Sequence[VerificationResult]) -> dict[str, int]:
    return {
        "projections": len(findings),
        "projections_compared": sum(finding.rows_compared > 0 for finding in findings),
        "projections_compared_whole": sum(
            0 < finding.weights_compared == finding.rows * finding.columns for finding in findings
        ),
    }


def _build_expert_map(
    findings: Sequence[VerificationResult], layer_widths: Mapping[int, int], expert_count: int
) -> dict[str, Any]:
    """A cell per selected expert, as columns of values, which compress well."""
    experts = defaultdict(list)
    for finding in findings:
        experts[finding.layer, finding.expert].append(finding)
    worst = list(map(find_worst, experts.values()))
    return {
        **describe_grid(layer_widths, expert_count),
        "layer": [finding.layer for finding in worst],
        "expert": [finding.expert for finding in worst],
        "status": [finding.status for finding in worst],
        "module": [shorten_text(finding.module) if finding.reason else "" for finding in worst],
        "reason": [shorten_text(finding.reason) for finding in worst],
        "projections": [list(map(_build_tooltip_row, group)) for group in experts.values()],
    }


def _build_tooltip_row(finding: VerificationResult) -> tuple:
    return (
        shorten_text(finding.projection),
        finding.format,
        finding.status,
        finding.rows_compared,
        round_value(finding.cosine, ".5f"),
        round_value(finding.relative_error),
    )
