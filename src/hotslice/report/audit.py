"""The report's section on the audit."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, get_args

from hotslice.checkpoint.module_kinds import ModuleKind
from hotslice.report.document import Section
from hotslice.report.findings import (
    count_statuses,
    find_worst,
    list_finite,
    measure_coverage,
    summarize_findings,
)
from hotslice.report.labels import round_value, shorten_text
from hotslice.verify.audit.plan import AuditOverview
from hotslice.verify.audit.summary import list_unchecked
from hotslice.verify.result import VerificationResult


def build_audit_section(
    subject: str, findings: Sequence[VerificationResult], overview: AuditOverview
) -> Section:
    """`subject` is `source`, or the name of the output model that was audited."""
    by_kind, by_cell = defaultdict(list), defaultdict(list)
    for finding in findings:
        by_kind[finding.kind].append(finding)
        by_cell[finding.layer, finding.kind].append(finding)
    # A kind such as `router bias` follows `router`.
    kinds = sorted(by_kind, key=lambda kind: [not kind.startswith(k) for k in get_args(ModuleKind)])
    sides = overview.source, overview.reference
    summary = {
        "subject": subject,
        **summarize_findings(findings),
        "coverage": measure_coverage(findings),
        "kinds": {kind: _summarize_kind(by_kind[kind]) for kind in kinds},
        "not_checked": list(list_unchecked(findings, overview)),
        "checkpoint_bytes": sum(side.checkpoint_bytes for side in sides),
        "bytes_read": sum(side.read_bytes for side in sides),
    }
    cells = list(map(_build_cell, by_cell.values()))
    return Section("audit", summary, {"kinds": kinds, "cells": cells})


def _summarize_kind(findings: Sequence[VerificationResult]) -> dict[str, Any]:
    errors = list_finite(finding.relative_error for finding in findings)
    return {
        "counts": count_statuses(findings),
        "formats": list(dict.fromkeys(finding.format for finding in findings)),
        "share_compared": measure_coverage(findings)["share"],
        "median_error": statistics.median(errors) if errors else None,
        "max_error": max(errors, default=None),
    }


def _build_cell(findings: Sequence[VerificationResult]) -> dict[str, Any]:
    """The `findings` have one layer and one kind."""
    worst = find_worst(findings)
    errors = list_finite(finding.relative_error for finding in findings)
    return {
        "layer": worst.layer,
        "kind": worst.kind,
        "status": worst.status,
        "counts": count_statuses(findings),
        "error": round_value(max(errors, default=None)),
        "name": shorten_text(worst.name) if worst.reasons else "",
        "reason": shorten_text(worst.reason),
    }
