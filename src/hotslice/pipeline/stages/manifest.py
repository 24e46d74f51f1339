"""The `manifest` stage: a plan for each part, and the index of the parts."""

import shutil
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.checkpoint.weight_reader import WeightReader
from hotslice.errors import HotsliceError
from hotslice.pipeline.job import Job
from hotslice.pipeline.parts import Part, PartIndex, PartSummary, build_part
from hotslice.verify.kept_experts import ExpertMapping, match_experts


def write_plans(
    job: Job,
    parts: Mapping[str, Part],
    source: CheckpointMetadata,
    reference: CheckpointMetadata | None,
) -> None:
    results = job.results
    mapping = match_reference_experts(job, source, reference)
    originals = {
        name: _build_reference_part(reference, part, mapping)
        for name, part in parts.items()
        if reference
    }
    if reference and not any(part.experts for part in originals.values()):
        raise HotsliceError(
            f"The reference, {reference.location}, has none of the selected experts. "
            "Name the model that the source was made from, or remove `reference`."
        )
    for directory in results.parts.glob("layers-*"):
        if directory.name not in parts:
            shutil.rmtree(directory)
            for stage_records in results.records.iterdir():
                shutil.rmtree(stage_records / directory.name, ignore_errors=True)

    job.write_json(results.source.model_config, source.model_config)
    if reference:
        job.write_json(results.reference.model_config, reference.model_config)
    summaries = {}
    for name, part in parts.items():
        paths = results.get_part(name)
        summaries[name] = PartSummary(
            experts=list(part.experts_by_id),
            size=sum(expert.size for expert in part.experts),
            source_digest=job.write_json(paths.source_plan, part),
            reference_digest=job.write_json(paths.reference_plan, originals[name])
            if reference
            else None,
        )
    ids = {number: layer.ids for number, layer in source.layout.layers.items()}
    index = PartIndex(
        summaries,
        projections=sorted(
            {p for part in parts.values() for e in part.experts for p in e.projections}
        ),
        checkpoint_size=sum(file.size for file in source.files.values()),
        checkpoint_experts={layer: stored[-1] + 1 for layer, stored in ids.items()},
        checkpoint_expert_count=sum(map(len, ids.values())),
    )
    job.write_json(results.part_index, index)


def match_reference_experts(
    job: Job, source: CheckpointMetadata, reference: CheckpointMetadata | None
) -> ExpertMapping:
    """Empty unless the source is a pruned model, and the reference has more experts."""
    if reference is None:
        return {}
    store, connections = job.run.store, job.connections
    with (
        WeightReader(
            source.location, source.files, store, connections=connections
        ) as source_reader,
        WeightReader(reference.location, reference.files, store, connections=connections) as reader,
    ):
        return match_experts(source, source_reader, reference, reader)


def _build_reference_part(
    reference: CheckpointMetadata, part: Part, mapping: Mapping[int, Sequence[int | None]]
) -> Part:
    """Each expert has the source's id. Its weights keep the reference's, which seeds the bands."""
    source_ids = {}
    for layer, expert in part.experts_by_id:
        ids = mapping.get(layer)
        original = expert if ids is None else ids[expert] if expert < len(ids) else None
        if original is not None:
            source_ids[layer, original] = expert
    built = build_part(reference, list(source_ids))
    return replace(built, experts=[replace(e, id=source_ids[e.layer, e.id]) for e in built.experts])
