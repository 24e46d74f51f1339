"""The report's section on a model that was written."""

from typing import Any

from hotslice.calibrate.summary import CalibrationSummary
from hotslice.export.model import ExportPlan
from hotslice.export.model_card import format_module_names
from hotslice.report.document import Section


def build_model_section(
    plan: ExportPlan,
    score_share: float | None = None,
    calibration: CalibrationSummary | None = None,
) -> Section:
    """`score_share` and `calibration` describe the selection of a pruned model."""
    summary: dict[str, Any] = {
        "size": plan.size,
        "source_size": plan.source_size,
        "layers": plan.layer_count or plan.source_layer_count,
        "source_layers": plan.source_layer_count,
        "dtype": plan.dtype,
        "replaced": [
            {"location": str(location), "modules": format_module_names(names)}
            for location, names in plan.replaced
        ],
        "dropped_mtp_layers": plan.dropped_mtp,
        "omitted_files": plan.omissions,
        "loader_notes": plan.loader_notes,
    }
    if not plan.kept:
        return Section("exported", summary)
    # Calibration measures the source's layers, so its loss does not describe a modified model.
    is_modified = plan.layer_count or plan.replaced
    summary |= {
        "experts_per_layer": len(next(iter(plan.kept.values()))),
        "source_experts_per_layer": plan.expert_count,
        "score_share": score_share,
        "field": calibration and calibration.field,
        "loss": calibration.loss if calibration and not is_modified else None,
    }
    return Section("pruned", summary)
