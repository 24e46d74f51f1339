"""The lines that the `plan` target prints."""

from hotslice.files import read_json
from hotslice.formatting import format_count
from hotslice.pipeline.dependencies.export import has_export_settings
from hotslice.pipeline.job import Job
from hotslice.pipeline.records import SummaryLines
from hotslice.pipeline.selection_table import SelectionNotes
from hotslice.pipeline.stages.cost import (
    RELEASE_HINT,
    Cost,
    DiskEstimate,
    estimate_pruned_disk,
)
from hotslice.pipeline.stages.regions import ManifestEntry
from hotslice.report.terminal import format_checkpoint_share
from hotslice.sizes import format_size


def describe_fetch(job: Job, cost: Cost, notes: SelectionNotes) -> SummaryLines:
    run, index = job.run, job.graph.part_index
    manifest = read_json(job.results.manifest, list[ManifestEntry])
    expert_count = sum(len(part.experts) for part in index.parts.values())
    size = sum(part.size for part in index.parts.values())
    waste = max(sum(entry.length for entry in manifest) - size, 0)
    reference = "none" if run.reference is None else "read in place"
    return [
        ("Experts", f"{expert_count:,} of {index.checkpoint_expert_count:,}"),
        *([] if notes.score_share is None else [("Score", f"{notes.score_share:.1%} covered")]),
        ("Bytes", format_checkpoint_share(size, index.checkpoint_size)),
        ("Requests", f"{len(manifest):,} regions, in {format_count(len(index.parts), 'part')}"),
        ("Waste", f"{format_size(waste)} ({waste / max(size, 1):.2%})"),
        ("Reference", format_size(cost.reference_bytes) if run.fetches_reference else reference),
        ("In store", f"{format_size(cost.stored_bytes)} already held"),
        *(("Disk", format_disk(disk)) for disk in cost.disks),
    ]


def describe_pruning(job: Job, cost: Cost, notes: SelectionNotes) -> SummaryLines:
    """What the `pruned` target would make of the same selection."""
    if has_export_settings(job.run):  # `estimate_export` describes that model.
        return [("Serving", notes.kernel_warning)] if notes.kernel_warning else []
    if notes.pruning_refusal:
        return [("Pruned", f"not possible. {notes.pruning_refusal}")]
    size, keep_experts = notes.pruned_size, job.config.pruned.keep_experts
    disk = estimate_pruned_disk(job, cost, size, keep_experts)
    share = format_checkpoint_share(size, job.graph.part_index.checkpoint_size)
    lines = [("Pruned", share), ("", format_disk(disk))]
    if keep_experts and not disk.is_sufficient:
        smaller = estimate_pruned_disk(job, cost, size, keep_experts=False)
        lines.append(("", f"with {RELEASE_HINT}, {format_disk(smaller)}"))
    if notes.kernel_warning:
        lines.append(("Serving", notes.kernel_warning))
    return lines


def format_disk(disk: DiskEstimate) -> str:
    return f"{disk}{'' if disk.is_sufficient else ': NOT ENOUGH'}"
