"""The bytes and the disk space that a run will take, before any weight is fetched."""

import logging
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hotslice.checkpoint.shards import SHARD_SIZE
from hotslice.errors import HotsliceError
from hotslice.files import read_json
from hotslice.pipeline.dependencies.export import has_export_settings
from hotslice.pipeline.job import Job
from hotslice.pipeline.model_status import ModelOrigin
from hotslice.pipeline.parts import Part, read_parts
from hotslice.pipeline.results import JobId
from hotslice.pipeline.scheduling import PARTS_IN_FLIGHT
from hotslice.pipeline.selection_table import SelectionNotes
from hotslice.sizes import format_size

log = logging.getLogger(__name__)

RELEASE_HINT = "`pruned: {keep_experts: false}`"


@dataclass(frozen=True)
class DiskEstimate:
    directory: Path
    needed_bytes: int
    free_bytes: int

    @property
    def is_sufficient(self) -> bool:
        return self.needed_bytes <= self.free_bytes

    def __str__(self) -> str:
        needed, free = format_size(self.needed_bytes), format_size(self.free_bytes)
        return f"{needed} needed, {free} free in {self.directory}"


@dataclass(frozen=True)
class Cost:
    stored_bytes: int  # of the selected experts, in the store already
    reference_bytes: int
    disks: list[DiskEstimate]  # the store's, then that of `results` if it is another


def estimate_cost(job: Job) -> Cost:
    store, results, index = job.run.store, job.results, job.graph.part_index
    parts = read_parts(results, index) if any(store.iter_keys()) else ()
    stored_bytes = sum(_count_stored_bytes(job, part) for part in parts)
    reference_bytes = _estimate_reference_bytes(job) if job.run.fetches_reference else 0
    total = sum(part.size for part in index.parts.values()) + reference_bytes

    disks = [estimate_disk(store.root, total - stored_bytes)]
    # Across file systems, results hold copies instead of links.
    if disks[0].directory.stat().st_dev != results.root.stat().st_dev:
        copied_bytes = _sum_sizes(results.experts.glob("*.safetensors"))
        disks.append(estimate_disk(results.root, max(total - copied_bytes, 0)))
    return Cost(stored_bytes, reference_bytes, disks)


def estimate_pruned_disk(job: Job, cost: Cost, model_size: int, keep_experts: bool) -> DiskEstimate:
    """What the `pruned` target needs on the disk of `results`, beside any finished model."""
    results, parts = job.results, job.graph.part_index.parts
    expert_bytes = sum(part.size for part in parts.values())
    trunk_bytes = 0 if _has_trunk(job) else max(model_size - expert_bytes, 0)
    sizes = sorted(part.size for name, part in parts.items() if not _has_shards(job, name))
    if keep_experts:
        # The trunk of a remote source is in the store as well.
        trunk_copies = 1 if job.run.source.kind == "folder" else 2
        needed = cost.disks[-1].needed_bytes + sum(sizes) + trunk_copies * trunk_bytes
        return estimate_disk(results.root, needed)
    in_flight = sum(sizes[-PARTS_IN_FLIGHT:]) + cost.reference_bytes if sizes else 0
    released_bytes = _sum_sizes(results.experts.glob("*.safetensors"))
    # While a shard of the trunk is copied, it is on disk twice.
    in_flight += min(trunk_bytes, SHARD_SIZE)
    needed = max(sum(sizes) - released_bytes, 0) + trunk_bytes + in_flight
    return estimate_disk(results.root, needed)


def check_disk_space(job: Job) -> None:
    cost = estimate_cost(job)
    *other_disks, disk = cost.disks
    model, remedy = None, "Free some, or move `results` and `store`."
    # With `export` settings, only `design_pruned` knows the size of the model, and checks it.
    if job.graph.is_pruning and not has_export_settings(job.run):
        size = read_json(job.results.selection_notes, SelectionNotes).pruned_size
        keep_experts = job.config.pruned.keep_experts
        model, disk = job.results.pruned, estimate_pruned_disk(job, cost, size, keep_experts)
        remedy += f" {RELEASE_HINT} needs less." if keep_experts else ""
    check_disk(disk, model, remedy)
    for other_disk in other_disks:
        check_disk(other_disk, None, remedy)


def check_disk(disk: DiskEstimate, model: Path | None, remedy: str) -> None:
    """File systems misreport their free space, so only a second `model` is refused."""
    if disk.is_sufficient:
        return
    if model and model.exists():
        raise HotsliceError(
            "The finished model stays until its replacement is complete, and there is too little "
            f"disk space for both: {disk}. Remove {model}, or free other space."
        )
    log.warning("too little disk space: %s. %s", disk, remedy)


def estimate_disk(directory: Path, needed_bytes: int) -> DiskEstimate:
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    return DiskEstimate(existing, needed_bytes, shutil.disk_usage(existing).free)


def _count_stored_bytes(job: Job, part: Part) -> int:
    from hotslice.checkpoint.weight_reader import WeightReader

    reader = WeightReader(part.location, part.files, job.run.store)
    return sum(reader.count_stored_bytes(part.get_entry(expert)) for expert in part.experts)


def _has_shards(job: Job, part: str) -> bool:
    """Whether the part's shards were written from the present plan."""
    download = JobId("download", part)
    is_planned = job.read_record(download).input_digest == job.validator.compute_input_digest(
        download
    )
    return is_planned and bool(job.validator.find_valid_record(JobId("export_part", part)))


def _has_trunk(job: Job) -> bool:
    model = job.results.pruned_model
    if not (model.root.exists() and job.registry.is_unmodified(model.origin)):
        return False
    source_digest = job.read_record(JobId("headers", "source")).output_digest
    return read_json(model.origin, ModelOrigin).source_digest == source_digest


def _sum_sizes(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _estimate_reference_bytes(job: Job) -> int:
    from hotslice.pipeline.stages.samples import estimate_sample_bytes

    return sum(estimate_sample_bytes(job.results, *part) for part in job.graph.samplings.items())
