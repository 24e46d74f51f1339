"""What calibration is asked for, and what it will cost. Neither needs torch or transformers."""

from hotslice.calibrate.candidates import SelectionRequest
from hotslice.calibrate.cost import CalibrationCost, estimate_cost
from hotslice.calibrate.datasets import estimate_token_counts
from hotslice.checkpoint.layout import Layout
from hotslice.errors import HotsliceError
from hotslice.export.pruning_layout import PruningLayout
from hotslice.export.validation import require_prunable
from hotslice.formatting import format_count
from hotslice.pipeline.dependencies.scores import list_output_directories, selects_from_scores
from hotslice.pipeline.job import Job
from hotslice.pipeline.records import SummaryLines
from hotslice.pipeline.stages.cost import estimate_disk
from hotslice.pipeline.stages.plan import format_disk
from hotslice.pipeline.stages.selection import build_inventory
from hotslice.report.terminal import format_checkpoint_share
from hotslice.sizes import format_size


def build_request(job: Job, pruning_layout: PruningLayout) -> SelectionRequest | None:
    run, config = job.run, job.config
    if run.keep is None:
        return None
    # With an assignment, `field` names one of that file's columns.
    field = run.field if selects_from_scores(run) else None
    inventory = build_inventory(pruning_layout)
    return SelectionRequest(inventory, run.keep, field, config.uniform, config.skip_layers)


def count_temporary_bytes(job: Job, cost: CalibrationCost) -> int:
    """A directory is read in place, so only its activations take disk space."""
    return cost.activation_disk + (0 if job.run.source.kind == "folder" else cost.weight_disk)


def describe_calibration_plan(job: Job, layout: Layout) -> SummaryLines:
    settings, pruning_layout = job.config.calibration, PruningLayout(layout)
    request = build_request(job, pruning_layout)
    calibration_tokens, held_out_tokens = estimate_token_counts(
        settings.text, settings.held_out, settings.max_tokens, list_output_directories(job.run)
    )
    cost = estimate_cost(
        layout,
        calibration_tokens=calibration_tokens,
        held_out_tokens=held_out_tokens,
        sequence_length=settings.sequence_length,
        request=request,
    )
    text = f"up to {calibration_tokens:,} tokens from {format_count(len(settings.text), 'domain')}"
    passes = "1 pass" if cost.pass_count == 1 else f"{cost.pass_count} passes"
    temporary_bytes = count_temporary_bytes(job, cost)
    lines = [
        ("Calibrate", f"{text}, and up to {held_out_tokens:,} held out"),
        ("Bytes", f"{format_size(cost.read_bytes)} read in {passes} over the checkpoint"),
        ("Memory", f"up to {format_size(cost.memory)}"),
        ("Disk", f"{format_disk(estimate_disk(job.results.root, temporary_bytes))}, to calibrate"),
    ]
    if request and selects_from_scores(job.run):
        lines += _describe_selection(job, pruning_layout, request, cost)
    return lines


def _describe_selection(
    job: Job, pruning_layout: PruningLayout, request: SelectionRequest, cost: CalibrationCost
) -> SummaryLines:
    """The scores decide which experts are selected, but not how many."""
    sizes, kept = request.inventory.experts, request.select_placeholder_experts(str(request.keep))
    kept_bytes = sum(sizes[layer][expert] for layer, ids in kept.items() for expert in ids)
    total_bytes = sum(tensor.length for tensor in pruning_layout.layout.tensors.values())
    is_remote = job.run.source.kind != "folder"
    surplus_bytes = is_remote * cost.surplus_disk
    temporary_bytes = count_temporary_bytes(job, cost)

    def format_needed_disk(stored_bytes: int, written_bytes: int) -> str:
        # Calibration has deleted its temporary files when the result is written.
        during = is_remote * stored_bytes + temporary_bytes + surplus_bytes
        return format_disk(
            estimate_disk(job.results.root, max(during, stored_bytes + written_bytes))
        )

    counts = f"{sum(map(len, kept.values())):,} of {sum(map(len, sizes.values())):,}"
    lines = [
        ("Experts", f"{counts}: {format_checkpoint_share(kept_bytes, total_bytes)}"),
        ("Disk", f"{format_needed_disk(kept_bytes, 0)}, to fetch them"),
    ]
    if surplus_bytes:
        surplus = format_size(surplus_bytes)
        lines.append(
            ("", f"of which up to {surplus} is freed after calibration; setting `field` avoids it")
        )
    try:
        require_prunable(pruning_layout, kept)
    except HotsliceError as refusal:
        return [*lines, ("Pruned", f"not possible. {refusal}")]
    size = pruning_layout.compute_size(kept)
    return [
        *lines,
        ("Pruned", format_checkpoint_share(size, total_bytes)),
        ("Disk", f"{format_needed_disk(size, size * job.config.pruned.keep_experts)}, to prune"),
    ]
