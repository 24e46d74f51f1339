"""The `select` stage: an assignment applied to a checkpoint."""

from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.errors import HotsliceError
from hotslice.export.pruning_layout import PruningLayout
from hotslice.export.validation import require_prunable
from hotslice.files import encode_table
from hotslice.pipeline.dependencies.fetch import compute_assignment_digest
from hotslice.pipeline.dependencies.scores import read_calibration_summary
from hotslice.pipeline.job import Job
from hotslice.pipeline.selection_table import SelectionNotes
from hotslice.selection.inventory import Inventory
from hotslice.selection.selector import select_experts
from hotslice.storage.location import Location


def build_inventory(pruning_layout: PruningLayout) -> Inventory:
    layout, model_config = pruning_layout.layout, pruning_layout.layout.model_config
    return Inventory(
        {layer: layout.get_expert_sizes(layer) for layer in layout.layers},
        layout.mtp_layers,
        layout.layer_count,
        group_count=max(model_config.group_count or 1, 1),
        model_bytes=pruning_layout.compute_size,
        top_k=model_config.top_k or 1,
        topk_group=model_config.top_k_groups,
        model_type=str(model_config.config.get("model_type", "")),
    )


def write_selection(job: Job, source: CheckpointMetadata) -> None:
    run, config, pruning_layout = job.run, job.config, PruningLayout(source.layout)
    inventory = build_inventory(pruning_layout)
    assignment: str | dict[int, list[int]] | None = config.assignment
    field = run.field
    if run.assignment_location:
        assignment = _recover_assignment(job, run.assignment_location, source)
    elif assignment is None:
        assignment, field = str(job.results.scores), read_calibration_summary(job.results).field
    selection = select_experts(
        assignment,
        inventory,
        keep=run.keep,
        field=field,
        invert=config.invert,
        uniform=config.uniform,
        skip_layers=[*config.skip_layers, *_list_truncated_layers(job, source)],
    )
    notes = SelectionNotes(
        compute_assignment_digest(run), selection.score_share, selection.kernel_warning
    )
    notes.scores = {
        layer: {expert: float(score) for expert, score in scores.items()}
        for layer, scores in selection.all_scores.items()
    }
    try:
        require_prunable(pruning_layout, selection.experts)
        notes.pruned_size = pruning_layout.compute_size(selection.experts)
    except HotsliceError as refusal:
        notes.pruning_refusal = str(refusal)
    rows = (
        (layer, expert, inventory.experts[layer][expert], selection.scores.get((layer, expert)))
        for layer, experts in sorted(selection.experts.items())
        for expert in experts
    )
    job.write(job.results.selection, encode_table(("layer", "expert", "bytes", "score"), rows))
    job.write_json(job.results.selection_notes, notes)


def _list_truncated_layers(job: Job, source: CheckpointMetadata) -> list[int]:
    """The MoE layers that the pruned model lacks. If that is all of them, planning refuses it."""
    count, layers = job.config.export.num_layers, source.layout.layers
    if not (job.graph.is_pruning and count) or all(layer >= count for layer in layers):
        return []
    return [layer for layer in layers if layer >= count]


def _recover_assignment(
    job: Job, location: Location, source: CheckpointMetadata
) -> dict[int, list[int]]:
    """Return the experts of `source` that the pruned model at `location` kept."""
    from hotslice.checkpoint.weight_reader import WeightReader
    from hotslice.verify.kept_experts import recover_kept_experts

    if job.run.keep is not None or job.run.field is not None:
        raise HotsliceError(
            f"The assignment {location} is a pruned model, which has no scores. "
            "Remove `keep` and `field`, or set `assignment` to a file of scores."
        )
    pruned = CheckpointMetadata(*read_index_and_headers(location))
    with (
        WeightReader(pruned.location, pruned.files, job.run.store) as pruned_reader,
        WeightReader(source.location, source.files, job.run.store) as source_reader,
    ):
        kept = recover_kept_experts(pruned, pruned_reader, source, source_reader)
    if not kept:
        raise HotsliceError(
            f"The assignment {location} has no router with fewer experts than `source` has. "
            "Name a model that was pruned from `source`, or write `assignment: all`."
        )
    return kept
