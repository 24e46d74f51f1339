"""Making a model of the parts' files: the index, the configs, the model card and the summary."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from hotslice.export.model import ExportPlan, ModelFiles, build_generated_files
from hotslice.export.model_card import (
    CARD_FILE,
    MAX_FRONT_MATTER_SIZE,
    build_model_card,
    format_module_names,
)
from hotslice.files import read_json
from hotslice.formatting import format_list, format_ranges
from hotslice.pipeline.dependencies.export import ModelParts
from hotslice.pipeline.job import Job
from hotslice.pipeline.records import SummaryLines
from hotslice.pipeline.results import ModelPaths
from hotslice.pipeline.stages.publishing import publish_model
from hotslice.report.terminal import format_checkpoint_share


def read_model_files(job: Job, model: ModelPaths) -> ModelFiles:
    paths = ModelParts(job.results, model)
    files: ModelFiles = {}
    for name in paths.read_digests():
        files |= read_json(paths.get_part(name).shards, ModelFiles)
    return files


def assemble_model(
    job: Job, model: ModelPaths, plan: ExportPlan, selection: Sequence[str] = ()
) -> None:
    """`selection` has the model card's sentences on how the experts were chosen."""
    files = read_model_files(job, model)
    card = build_model_card(plan, _read_source_card(job, model, plan, files), files, selection)
    generated = build_generated_files(plan, files) | {CARD_FILE: card}
    notes = publish_model(job, model, {n: file.sha256 for n, file in files.items()}, generated)
    job.record.summary = [
        ("Model", str(model.root)),
        *describe_model(plan),
        *_describe_omissions(plan.omissions.items()),
        *(("Loading", note) for note in plan.loader_notes),
        *(("Kept", note) for note in notes),
    ]


def describe_model(plan: ExportPlan) -> SummaryLines:
    size = format_checkpoint_share(plan.size, plan.source_size)
    lines = [("Exported", size)]
    if plan.kept:
        kept_count = len(next(iter(plan.kept.values())))
        lines = [("Pruned", f"{kept_count:,} of {plan.expert_count:,} experts a layer: {size}")]
    if plan.dtype:
        lines.append(("Dtype", plan.dtype))
    if plan.layer_count:
        lines.append(("Layers", f"the first {plan.layer_count:,} of {plan.source_layer_count:,}"))
    for location, names in plan.replaced:
        lines.append(("Replaced", f"{format_list(format_module_names(names))} from {location}"))
    if plan.dropped_mtp:
        layers = format_ranges(plan.dropped_mtp)
        lines.append(("MTP", f"layer {layers} left out, as no experts are selected in it"))
    return lines


def _describe_omissions(omissions: Iterable[tuple[str, str]]) -> SummaryLines:
    names_by_reason = defaultdict(list)
    for name, reason in omissions:
        names_by_reason[reason].append(name)
    return [("Left out", f"{format_list(n, 50)}: {why}") for why, n in names_by_reason.items()]


def _read_source_card(job: Job, model: ModelPaths, plan: ExportPlan, files: ModelFiles) -> str:
    if plan.source_card is None or plan.source_card not in files:
        return ""
    path = job.locate_output(model.staging / plan.source_card, files[plan.source_card].sha256)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(MAX_FRONT_MATTER_SIZE)
