"""Copying released experts back into the store from the pruned model, instead of fetching them."""

import logging
from collections.abc import Mapping

from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.checkpoint.shards import Segment, TensorSegments, write_shard
from hotslice.checkpoint.weight import Expert, TensorInfo
from hotslice.errors import HotsliceError
from hotslice.export.renumbering import renumber_expert
from hotslice.files import read_json, read_sha256sums
from hotslice.pipeline.job import Job
from hotslice.pipeline.model_status import ModelOrigin
from hotslice.pipeline.parts import Part, read_parts
from hotslice.pipeline.results import JobId
from hotslice.storage.digests import compute_digests
from hotslice.storage.location import Location

log = logging.getLogger(__name__)


def describe_origin(job: Job, kept: Mapping[int, list[int]]) -> ModelOrigin:
    """For the model that `job` has just published."""
    results = job.results
    return ModelOrigin(
        root_digest=read_json(results.checksums)["root"],
        source_digest=job.read_record(JobId("headers", "source")).output_digest,
        checksums_digest=job.record.outputs[f"{results.pruned.name}/{results.sha256sums.name}"],
        new_ids={
            part.get_entry(expert).key: kept[expert.layer].index(expert.id)
            for part in read_parts(results, job.graph.part_index)
            for expert in part.experts
        },
    )


def restore_released_experts(job: Job, part: Part) -> None:
    """Only shards that still match their checksums are read. The rest is left to be fetched."""
    model, store = job.results.pruned_model, job.run.store
    if not job.registry.is_unmodified(model.origin):
        return
    origin: ModelOrigin = read_json(model.origin, ModelOrigin)
    keys = ((part.get_entry(expert).key, expert) for expert in part.experts)
    released = {key: e for key, e in keys if key in origin.new_ids and not store.has_entry(key)}
    if not released:
        return
    sums = model.root / job.results.sha256sums.name
    try:
        # The origin describes no other model, such as one that a killed job has just published.
        if not job.registry.has_digest(sums, origin.checksums_digest, rehash=True):
            return
        digests = read_sha256sums(sums)
        metadata = CheckpointMetadata(*read_index_and_headers(Location("folder", str(model.root))))
        for key, expert in released.items():
            tensors = _locate_tensors(metadata, expert, origin.new_ids[key])
            shards = {tensor.shard for tensor in tensors.values()}
            if all(
                job.registry.has_digest(model.root / s, digests[s], rehash=True) for s in shards
            ):
                segments = {
                    name: TensorSegments(
                        t.dtype, t.shape, [Segment(model.root / t.shard, t.start, t.length)]
                    )
                    for name, t in tensors.items()
                }
                partial_file = store.make_partial_path(key)
                write_shard(partial_file, segments)
                store.add_entry(key, partial_file, compute_digests(partial_file, sha256=True))
    except (HotsliceError, KeyError) as error:
        log.info("cannot read %s, so its experts are fetched: %s", model.root, error)


def _locate_tensors(
    model: CheckpointMetadata, expert: Expert, new_id: int
) -> dict[str, TensorInfo]:
    """The expert's tensors, under their names in the source, at their offsets in the model."""
    located = {}
    for name, tensor in expert.tensors.items():
        stack_name = name.removesuffix(f".{expert.id}")
        stored = (
            model.tensors.get(renumber_expert(name, expert.id, new_id)) or model.tensors[stack_name]
        )
        offset = new_id * tensor.length if stored.length > tensor.length else 0
        located[name] = TensorInfo(
            tensor.dtype, tensor.shape, stored.shard, stored.start + offset, tensor.length
        )
    return located
