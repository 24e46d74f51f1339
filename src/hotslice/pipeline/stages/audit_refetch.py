"""Fetching the failed weights of an unpublished model a second time, and correcting its shards."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from hotslice.checkpoint.header import build_header
from hotslice.checkpoint.shards import Segment, TensorSegments, write_shard
from hotslice.checkpoint.weight import TensorInfo, Weight
from hotslice.export.model import TRUNK, ModelFiles, PartPlan, Shard
from hotslice.export.writer import write_tensors
from hotslice.files import encode_json, read_json, write_bytes
from hotslice.pipeline.dependencies.export import ModelParts
from hotslice.pipeline.fetching import open_reader
from hotslice.pipeline.job import Job
from hotslice.pipeline.results import JobId, ModelPaths

BATCH_SIZE = 64


def refetch_weights(job: Job, model: ModelPaths, weights: Sequence[Weight]) -> dict[str, str]:
    """Fetch the remote bytes of `weights` again. Returns the new SHA-256 of each changed shard.

    If a whole batch is unchanged, the checkpoint is at fault, and the rest is not fetched.
    """
    digests: dict[str, str] = {}
    for batch in batched(weights, BATCH_SIZE):
        names = {name for weight in batch for name in weight.tensor_names.values()}
        # One expert of a stack is named `<stack>.<id>`.
        names |= {name.rpartition(".")[0] for name in names}
        if not (changed := dict(_refetch_tensors(job, model, names))):
            break
        digests |= changed
    return digests


def _refetch_tensors(
    job: Job, model: ModelPaths, names: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Yields the name and the SHA-256 of each shard that was rewritten."""
    paths = ModelParts(job.results, model)
    for part_name in paths.read_digests():
        part = read_json(paths.get_plan(part_name), PartPlan)
        remote = {i for i, files in part.checkpoints.items() if files.location.kind != "folder"}
        for file_name, shard in part.shards.items():
            suspects = {
                name: tensor
                for name, tensor in shard.items()
                if name in names and any(piece.checkpoint in remote for piece in tensor.pieces)
            }
            sha256 = suspects and _correct_shard(job, model, part_name, part, file_name, suspects)
            if sha256:
                yield file_name, sha256


def _correct_shard(
    job: Job, model: ModelPaths, part_name: str, part: PartPlan, file_name: str, suspects: Shard
) -> str | None:
    """Only `suspects` are fetched. Returns the shard's SHA-256, or None if they are unchanged."""
    listing = ModelParts(job.results, model).get_part(part_name).shards
    files = read_json(listing, ModelFiles)
    path = job.locate_output(model.staging / file_name, files[file_name].sha256)
    segments, staged = _locate_tensors(path, part.shards[file_name]), model.staging / file_name
    with TemporaryDirectory(dir=listing.parent) as directory:
        scratch = Path(directory, file_name)
        old_digest = write_shard(scratch, {name: segments[name] for name in suspects})
        if _fetch_shard(job, part, scratch, suspects) == old_digest:
            return None
        job.reserve({staged: None})
        files[file_name].sha256 = write_shard(staged, segments | _locate_tensors(scratch, suspects))
    write_bytes(listing, content := encode_json(files))
    outputs = {staged: files[file_name].sha256, listing: hashlib.sha256(content).hexdigest()}
    _update_record(job, _get_writer(job, model, part_name), outputs)
    return outputs[staged]


def _fetch_shard(job: Job, part: PartPlan, path: Path, shard: Shard) -> str:
    """Write `shard` from new downloads, which remove the store entries that differ from them."""
    with ExitStack() as stack:
        readers = {
            index: stack.enter_context(open_reader(job, *part.checkpoints[index]))
            for index in part.list_stored_tensors(shard)
        }

        @lru_cache(maxsize=1)
        def fetch_tensor(index: int, tensor: TensorInfo) -> np.ndarray:
            data = (
                readers[index].read_tensors({"refetched": tensor}, refresh=True)["refetched"].data
            )
            readers[index].release([tensor])
            return data

        return write_tensors(
            path, shard, lambda index, t, start, length: fetch_tensor(index, t)[start:][:length]
        )


def _locate_tensors(path: Path, shard: Shard) -> dict[str, TensorSegments]:
    _, starts = build_header((name, t.dtype, t.shape, t.length) for name, t in shard.items())
    return {
        name: TensorSegments(t.dtype, t.shape, [Segment(path, starts[name], t.length)])
        for name, t in shard.items()
    }


def _get_writer(job: Job, model: ModelPaths, part_name: str) -> JobId:
    if model.root != job.results.pruned:
        return JobId("write_exported", part_name)
    return JobId("fetch_trunk") if part_name == TRUNK else JobId("export_part", part_name)


def _update_record(job: Job, writer: JobId, outputs: dict[Path, str]) -> None:
    """Give `outputs` their new digests in the record of `writer`, which `job` depends on."""
    record = job.read_record(writer)
    for path, sha256 in outputs.items():
        job.registry.confirm(path, sha256)
        record.outputs[job.results.get_name(path)] = sha256
    job.amend_record(writer, record)
