"""The plan of an output model as jobs read it, and the files that make a model of its shards."""

from collections import defaultdict
from typing import NamedTuple

import msgspec

from hotslice.checkpoint.index_files import INDEX_FILE
from hotslice.checkpoint.model_config import serialize_config
from hotslice.checkpoint.shards import encode_index
from hotslice.checkpoint.weight import TensorInfo
from hotslice.export.expert_map import ORIGINAL_EXPERT_MAP, ExpertMap, encode_expert_map
from hotslice.export.small_files import EXPERT_MAP
from hotslice.export.variant import Configs, OutputTensor
from hotslice.storage.location import Location
from hotslice.storage.source import RemoteFile

TRUNK = "trunk"  # The part that has the small files, and the tensors that no other part has.

Shard = dict[str, OutputTensor]


class ReplacedModules(NamedTuple):
    location: Location
    names: list[str]


class ExportPlan(msgspec.Struct, kw_only=True):
    """The model as a whole. Its tensors are in a `PartPlan` for each part."""

    location: Location
    source_size: int
    source_layer_count: int
    size: int = 0
    configs: Configs = {}
    dtype: str | None = None
    layer_count: int | None = None  # None unless it is truncated
    replaced: list[ReplacedModules] = []
    has_replaced_experts: bool = False
    kept: ExpertMap = {}  # empty unless it is pruned
    expert_count: int = 0  # in a layer, before pruning
    original_ids: ExpertMap | None = None
    dropped_mtp: list[int] = []
    source_card: str | None = None  # the name that the source's README.md has in the model
    omissions: dict[str, str] = {}  # the reason, for each file that is left out
    loader_notes: list[str] = []


class CheckpointFiles(NamedTuple):
    location: Location
    files: dict[str, RemoteFile]


class PartPlan(msgspec.Struct):
    shards: dict[str, Shard]  # by file name
    checkpoints: dict[int, CheckpointFiles]  # by `Piece.checkpoint`
    small_files: dict[str, RemoteFile] = {}  # of the source, by their names in the model

    @staticmethod
    def list_stored_tensors(shard: Shard) -> dict[int, list[TensorInfo]]:
        """The distinct tensors that `shard` is made from, by checkpoint."""
        stored: dict[int, dict[TensorInfo, None]] = defaultdict(dict)
        for tensor in shard.values():
            for piece in tensor.pieces:
                stored[piece.checkpoint] |= dict.fromkeys(piece.tensors.values())
        return {checkpoint: list(tensors) for checkpoint, tensors in stored.items()}


class ModelFile(msgspec.Struct):
    sha256: str
    tensors: list[str]
    key: str | None = None  # identifies what it was made from, if it may be reused


ModelFiles = dict[str, ModelFile]


def build_generated_files(plan: ExportPlan, files: ModelFiles) -> dict[str, bytes]:
    weight_map = {tensor: name for name, file in files.items() for tensor in file.tensors}
    maps = {EXPERT_MAP: plan.kept, ORIGINAL_EXPERT_MAP: plan.original_ids}
    return {
        **{name: encode_expert_map(ids) for name, ids in maps.items() if ids},
        INDEX_FILE: encode_index(weight_map, plan.size),
        **{name: serialize_config(config) for name, config in plan.configs.items()},
    }
