"""Planning `pruned/` or `exported/`, and the disk space that it takes."""

import shutil
from collections.abc import Iterable

from hotslice.checkpoint.index import Headers, Index
from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.export.expert_map import ExpertMap
from hotslice.export.model import ExportPlan, PartPlan, Shard
from hotslice.export.plan import ExportSettings, build_export_plan, check_export_plan
from hotslice.export.plan_parts import assign_expert_parts, assign_layer_parts, build_part_plans
from hotslice.export.replacement import Replacement
from hotslice.files import read_json
from hotslice.pipeline.dependencies.export import ModelParts, list_replacement_locations
from hotslice.pipeline.job import Job
from hotslice.pipeline.parts import read_metadata, split_layers
from hotslice.pipeline.results import ModelPaths
from hotslice.pipeline.scheduling import PARTS_IN_FLIGHT
from hotslice.pipeline.stages.cost import DiskEstimate, check_disk, estimate_disk
from hotslice.pipeline.stages.model_files import find_reusable_files
from hotslice.pipeline.stages.publishing import require_own_directories


def read_replacements(job: Job, like: CheckpointMetadata | None = None) -> list[CheckpointMetadata]:
    """The checkpoints of `export.replace`, in the order of `list_replacement_locations`."""
    path = ModelParts.get_replacements_path(job.results)
    stored = read_json(path, list[tuple[Index, Headers]]) if job.run.replacements else []
    return [CheckpointMetadata(index, headers, like) for index, headers in stored]


def plan_model(
    job: Job, kept: ExpertMap | None, *, is_checked: bool
) -> tuple[ExportPlan, dict[str, PartPlan]]:
    """The model that `config.export` describes, pruned if `kept` is given."""
    run, source = job.run, read_metadata(job.results.source)
    checkpoints = [source, *read_replacements(job, source)]
    locations = list_replacement_locations(run)
    replacements = [Replacement(p, locations.index(at) + 1) for p, at in run.replacements.items()]
    settings = ExportSettings(job.config.export.dtype, job.config.export.num_layers, replacements)
    plan, variant = build_export_plan(checkpoints, settings, kept)
    if is_checked:
        check_export_plan(plan, variant, source)
    if kept is None:
        part_names = assign_layer_parts(variant, run.part_size)
    else:
        layers = split_layers(source.layout, run.part_size)
        part_names = assign_expert_parts(variant.layout, layers)
    return plan, build_part_plans(plan, variant, checkpoints, part_names)


def design_model(job: Job, model: ModelPaths, kept: ExpertMap | None = None) -> None:
    require_own_directories(job, model)
    plan, parts = plan_model(job, kept, is_checked=True)
    paths = ModelParts(job.results, model)
    for path in paths.get_plan("*").parent.glob("*.json"):
        if path.stem not in parts:
            path.unlink()
            if kept is None:  # The parts of a pruned model are the manifest's.
                shutil.rmtree(paths.get_part(path.stem).root, ignore_errors=True)
                shutil.rmtree(
                    job.results.records / "write_exported" / path.stem, ignore_errors=True
                )
    digests = {name: job.write_json(paths.get_plan(name), part) for name, part in parts.items()}
    job.write_json(paths.digests, digests)
    job.write_json(model.plan, plan)


def estimate_model_disk(job: Job, model: ModelPaths, parts: dict[str, PartPlan]) -> DiskEstimate:
    """The shards that are not written yet, and the fetched bytes that are on disk at once."""
    paths, output_size, fetched_sizes = ModelParts(job.results, model), 0, []
    keeps_fetched = model.root == job.results.pruned and job.config.pruned.keep_experts
    for name, part in parts.items():
        reusable = find_reusable_files(job, model, paths.get_part(name), part)
        shards = [shard for file, shard in part.shards.items() if file not in reusable]
        output_size += sum(tensor.length for shard in shards for tensor in shard.values())
        fetched_sizes.append(count_fetched_bytes(part, shards))
    return estimate_disk(
        job.results.root,
        output_size + sum(sorted(fetched_sizes)[0 if keeps_fetched else -PARTS_IN_FLIGHT :]),
    )


def count_fetched_bytes(part: PartPlan, shards: Iterable[Shard]) -> int:
    return sum(
        tensor.length
        for shard in shards
        for index, tensors in part.list_stored_tensors(shard).items()
        if part.checkpoints[index].location.kind != "folder"
        for tensor in tensors
    )


def check_model_disk(job: Job, model: ModelPaths) -> None:
    paths = ModelParts(job.results, model)
    parts = {name: read_json(paths.get_plan(name), PartPlan) for name in paths.read_digests()}
    disk = estimate_model_disk(job, model, parts)
    check_disk(disk, model.root, "Free some, or move `results`.")
