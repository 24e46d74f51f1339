"""Add the index, configs, model card and checksums, and publish pruned/."""

from hotslice.calibrate.summary import CalibrationSummary
from hotslice.export.model import ExportPlan
from hotslice.files import read_json
from hotslice.pipeline.dependencies.scores import read_calibration_summary, selects_from_scores
from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage
from hotslice.pipeline.selection_table import SelectionNotes, read_selection
from hotslice.pipeline.stages.model_assembly import assemble_model
from hotslice.pipeline.stages.report_files import update_report
from hotslice.pipeline.stages.restoring import describe_origin
from hotslice.report.model import build_model_section


def main(job: Job) -> None:
    model = job.results.pruned_model
    plan = read_json(model.plan, ExportPlan)
    score_share = read_json(job.results.selection_notes, SelectionNotes).score_share
    calibration = read_calibration_summary(job.results) if selects_from_scores(job.run) else None
    with update_report(job, build_model_section(plan, score_share, calibration)):
        assemble_model(job, model, plan, describe_selection(plan, calibration))
        origin = describe_origin(job, read_selection(job.results.selection))
        # Released experts can be restored only from a model that holds them unchanged.
        if plan.dtype or plan.has_replaced_experts:
            origin.new_ids = {}
        job.write_json(model.origin, origin)
    if job.graph.is_releasing:
        copy = "the model holds the only copy" if origin.new_ids else "a new run fetches them again"
        job.record.summary.append(("Experts", f"released; {copy}"))


def describe_selection(plan: ExportPlan, calibration: CalibrationSummary | None) -> list[str]:
    if calibration is None:
        return ["The experts were selected from an assignment, and the loss was not measured."]
    sentences = calibration.format_sentences()
    if plan.layer_count or plan.replaced:
        sentences.append("Those figures are for the source's layers, before the changes below.")
    return sentences


if __name__ == "__main__":
    run_stage("finish_pruned", main)
