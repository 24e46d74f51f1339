"""The summary of a run, and how a run prints its lines."""

from collections.abc import Sequence
from typing import Any

from hotslice.errors import escape_unprintable
from hotslice.formatting import format_count
from hotslice.report.labels import STATUS_LABELS, format_example_name
from hotslice.sizes import format_size
from hotslice.verify.reasons import ReasonCode

SHOWN_PER_CAUSE = 6


def describe_report(report: dict[str, Any]) -> list[tuple[str, str]]:
    coverage, cost = report["coverage"], report["cost"]
    counts = ", ".join(
        f"{n:,} {STATUS_LABELS[status]}" for status, n in report["counts"].items() if n
    )
    total = format_count(coverage["projections"], "projection")
    lines = [("Verdict", f"{report['verdict'].upper()}: of {total}, {counts}")]
    has_reference = report["provenance"]["reference"] is not None
    if not has_reference and report["verdict"] == "unverified":
        lines = [("Verdict", f"No fault found in {total}; unverified without a reference")]
    if coverage["projections_compared"]:
        compared = (
            f"{coverage['share']:.1%} of the selected experts' weights, in "
            f"{coverage['projections_compared']:,} projections "
            f"({coverage['projections_compared_whole']:,} whole)"
        )
        cosine = f"lowest {coverage['min_cosine']:.5f}, mean {coverage['mean_cosine']:.5f}"
        lines += [("Compared", compared), ("Cosine", cosine)]
    else:
        lines.append(
            ("Compared", "nothing; every byte was scanned for NaN, bad scales and blank rows")
        )
    size = format_checkpoint_share(cost["source"]["bytes_wanted"], cost["checkpoint_bytes"])
    lines.append(("Experts", f"{report['selection']['experts']:,}: {size}"))
    if count := report["weight_only_projections"]:
        lines.append(
            ("Scheme", f"weight-only NVFP4 (W4A16) in {format_count(count, 'projection')}")
        )
    lines.append(("Scope", "this verdict covers only these routed experts, and no other weight"))
    if reason := report["provenance"]["device_fallback"]:
        lines.append(("Device", f"the CPU: {reason}"))
    for problem in report["problems"]:
        if problem["cause"] == ReasonCode.NO_REFERENCE:
            continue
        lines.append((problem["status"], f"{problem['cause']} ({problem['count']:,})"))
        if problem["status"] == "fail":
            shown = problem["examples"][:SHOWN_PER_CAUSE]
            lines += [("", f"  {format_example_name(e)}: {e['reason']}") for e in shown]
    return lines


def print_summary(lines: Sequence[tuple[str, str]]) -> None:
    print("", *(f"{title:<11}{escape_unprintable(text)}" for title, text in lines), "", sep="\n")


def format_checkpoint_share(size: int, whole: int) -> str:
    return f"{format_size(size)} of the checkpoint's {format_size(whole)} ({size / whole:.1%})"
