"""Sections of a report, built from values that a test chooses."""

import math

from hotslice.calibrate.candidates import SelectionRequest
from hotslice.calibrate.summary import CalibrationSummary
from hotslice.report.audit import build_audit_section
from hotslice.report.calibration import build_calibration_section
from hotslice.report.verification import build_verification_section
from hotslice.selection.inventory import Inventory
from hotslice.verify.audit.plan import AuditOverview, ReadCost
from hotslice.verify.reasons import Reason
from hotslice.verify.result import VerificationResult

MARKUP = "</script><!--<b>x</b><img src=x onerror=alert(1)>&amp;{{7*7}}%{x}"
# Chromium takes a URL of 2 MiB, and Snakemake's report makes one of the page in base64.
EMBEDDABLE_BYTES = 1_500_000
EXPERT_BYTES, TRUNK_BYTES = 10**6, 5 * 10**6


def build_result(
    layer, expert, projection="gate_proj", status="pass", error=0.095, reason="", **changes
):
    module = f"model.layers.{layer}.mlp.experts.{expert}.{projection}"
    fields = {"format": "nvfp4", "module": module, "rows": 64, "columns": 128}
    fields["name"] = f"layers.{layer}.experts.{expert}.{projection}"
    if reason:
        cause, _, detail = reason.partition(": ")
        fields["reasons"] = [Reason(status, cause, detail)]
    if error is not None:
        cosine = 1 / math.sqrt(1 + error**2)
        fields |= {"rows_compared": 64, "weights_compared": 64 * 128, "cosine": cosine}
    return VerificationResult(
        layer, expert, projection, status=status, relative_error=error, **fields | changes
    )


def add_provenance(section, findings=(), location="org/model"):
    side = {"location": location, "commit": None}
    section.provenance = {
        "created": "2026-01-01T00:00:00+00:00",
        "source": side,
        "reference": side if any(finding.rows_compared for finding in findings) else None,
        "assignment_sha256": None,
        "config": {"source": location, "assignment": "all", "calibration": {"text": ["code"]}},
        "versions": {"hotslice": "0"},
        "git": {"commit": None, "dirty": None},
        "device": "cpu",
    }
    return section


def build_verification(findings, widths, stored=None, location="org/model", scores=None):
    stored = stored or sum(widths.values())
    section = build_verification_section(findings, widths, stored, scores or {}, scores and 0.5)
    transfer = {"bytes_wanted": 0, "bytes_reused": 0, "bytes_fetched": 0, "requests": 0}
    section.summary["root"] = "0" * 64
    section.summary["cost"] = {
        "checkpoint_bytes": 4000,
        "source": transfer | {"bytes_wanted": 1000, "bytes_fetched": 1000, "requests": 2},
        "reference": transfer,
        "job_seconds": {"download": 0, "verify": 0},
    }
    return add_provenance(section, findings, location)


def build_audit(findings, location="org/model"):
    reference = ReadCost(3000, 500) if any(f.rows_compared for f in findings) else ReadCost()
    overview = AuditOverview([], len(findings), ReadCost(1000, 1000), reference, {}, [])
    return add_provenance(build_audit_section("source", findings, overview), findings, location)


def build_calibration(scores, measurements=(), keep=None, **summary_fields):
    inventory = Inventory(
        {layer: dict.fromkeys(experts, EXPERT_BYTES) for layer, experts in scores.items()},
        model_bytes=lambda kept: TRUNK_BYTES + EXPERT_BYTES * sum(map(len, kept.values())),
    )
    fields = {"token_count": 5000, "domain_count": 1, "device": "cpu", "dtype": "float32"}
    fields |= {"unreached_expert_count": 0, "unscored_mtp_layers": [], "keep": keep and str(keep)}
    summary = CalibrationSummary(**fields | summary_fields)
    request = keep and SelectionRequest(inventory, keep)
    return add_provenance(build_calibration_section(scores, measurements, summary, request))
