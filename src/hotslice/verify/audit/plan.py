"""The plan of an audit: its parts, each with all that one job needs, and their cost."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import msgspec

from hotslice.checkpoint.layer_groups import format_part_name
from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.checkpoint.weight import TensorInfo
from hotslice.checkpoint.weight_reader import DEFAULT_COALESCING
from hotslice.storage.location import Location
from hotslice.storage.regions import Coalescing, Span, plan_regions, schedule_requests
from hotslice.storage.source import RemoteFile
from hotslice.verify.audit.matching import WeightMatcher, WeightPair
from hotslice.verify.audit.origins import mark_dequantized
from hotslice.verify.audit.samples import ALWAYS_WHOLE_KINDS, draw_samples
from hotslice.verify.audit.weights import DescribedWeight
from hotslice.verify.seeding import Sampling, sample_by_hash

DEFAULT_PART_SIZE = 4 * 10**9
# With very small weights, a part's time and memory follow their number, not their bytes.
MAX_PART_WEIGHTS = 6144
_SMOOTHING = re.compile(r"awq|smooth|_sq\b", re.IGNORECASE)


class CheckpointFiles(msgspec.Struct):
    location: Location
    files: dict[str, RemoteFile]

    @property
    def is_local(self) -> bool:
        return self.location.kind == "folder"


class AuditPart(msgspec.Struct):
    source: CheckpointFiles
    reference: CheckpointFiles | None
    sampling: Sampling
    is_smoothed: bool
    pairs: list[WeightPair]
    remote_bytes: int


class ReadCost(msgspec.Struct):
    """What is read of one checkpoint. Nothing is requested from a local one."""

    checkpoint_bytes: int = 0
    read_bytes: int = 0
    fetched_bytes: int = 0
    request_count: int = 0


class AuditOverview(msgspec.Struct):
    part_names: list[str]
    weight_count: int
    source: ReadCost
    reference: ReadCost
    omissions: dict[str, int]  # weights of the reference that the source lacks, by the cause
    pruned_layers: list[int]


class AuditPlan(NamedTuple):
    overview: AuditOverview
    parts: dict[str, AuditPart]


def plan_audit(
    source: CheckpointMetadata,
    reference: CheckpointMetadata | None,
    *,
    coverage: float,
    seed: int,
    whole_count: int,
    expert_mapping: Mapping[int, Sequence[int | None]] | None = None,
    routed: bool = True,
    origins: Sequence[CheckpointMetadata] = (),
    recipe: str = "",
    part_size: int | None = None,
    coalescing: Coalescing = DEFAULT_COALESCING,
) -> AuditPlan:
    """Parts end with a layer, once they read `part_size` bytes.

    `expert_mapping` gives, by layer, the reference's id for each expert of the source. With
    `routed=False`, routed experts are left out. `recipe` is the text of a recipe.yaml, which is
    where llm-compressor declares smoothing. `origins` are the checkpoints that the source was made
    from: a weight that was dequantized is allowed the error of its format there.
    """
    matcher = WeightMatcher(source, reference, expert_mapping or {})
    pairs = [*matcher.match_other_weights(), *(matcher.match_experts() if routed else ())]
    pairs.sort(key=_get_layer_index)
    for origin in origins:
        mark_dequantized(pairs, origin)
    # An embedding or a head can outweigh all the samples together.
    excluded_kinds = (*ALWAYS_WHOLE_KINDS, "embedding", "head")
    candidates = (pair.name for pair in pairs if pair.source and pair.kind not in excluded_kinds)
    whole = frozenset(sample_by_hash(seed, candidates, whole_count))
    sampling = Sampling(coverage, seed, whole)
    sides = [source, *([reference] if reference else [])]
    is_smoothed = bool(_SMOOTHING.search(recipe)) or any(
        map(_declares_smoothing, [*sides, *origins])
    )

    costs = [ReadCost(sum(file.size for file in side.files.values())) for side in sides]
    is_source_local = source.location.kind == "folder"
    parts: dict[str, AuditPart] = {}
    group: list[WeightPair] = []
    read_bytes = remote_bytes = 0
    for layer, layer_pairs in groupby(pairs, _get_layer_index):
        added = list(layer_pairs)
        group += added
        samples = [draw_samples(p, sampling, is_source_local=is_source_local) for p in added]
        by_side = [s.source for s in samples], [s.reference for s in samples]
        for side, cost, side_samples in zip(sides, costs, by_side, strict=False):
            ranges = {t for sample in side_samples if sample for t in sample.list_ranges().values()}
            size = _add_cost(cost, ranges, side.location, coalescing)
            read_bytes += size
            remote_bytes += 0 if side.location.kind == "folder" else size
        is_full = read_bytes >= (part_size or DEFAULT_PART_SIZE) or len(group) >= MAX_PART_WEIGHTS
        if is_full or group[-1] is pairs[-1]:
            parts[format_part_name(_get_layer_index(group[0]), layer)] = AuditPart(
                _list_files(source, (pair.source for pair in group)),
                _list_files(reference, (pair.reference for pair in group)) if reference else None,
                Sampling(coverage, seed, whole.intersection(pair.name for pair in group)),
                is_smoothed,
                group,
                remote_bytes,
            )
            group, read_bytes, remote_bytes = [], 0, 0
    overview = AuditOverview(
        list(parts),
        len(pairs),
        costs[0],
        costs[1] if reference else ReadCost(),
        dict(matcher.omissions),
        sorted(expert_mapping or ()),
    )
    return AuditPlan(overview, parts)


def _get_layer_index(pair: WeightPair) -> int:
    """Weights outside the layers go with the first layer."""
    return pair.layer or 0


def _declares_smoothing(metadata: CheckpointMetadata) -> bool:
    settings = metadata.model_config.parse_quantization_config().settings
    keys = ("quant_method", "quant_algo", "quantized_layers")
    return any(_SMOOTHING.search(str(settings.get(key))) for key in keys)


def _add_cost(
    cost: ReadCost, ranges: set[TensorInfo], location: Location, coalescing: Coalescing
) -> int:
    """Returns the bytes that `ranges` add."""
    size = sum(tensor.length for tensor in ranges)
    cost.read_bytes += size
    if location.kind != "folder":
        spans = (
            Span(tensor.shard, tensor.start, tensor.start + tensor.length) for tensor in ranges
        )
        requests = schedule_requests(plan_regions(spans, coalescing), 1)
        cost.fetched_bytes += sum(request.length for request in requests)
        cost.request_count += len(requests)
    return size


def _list_files(
    metadata: CheckpointMetadata, weights: Iterable[DescribedWeight | None]
) -> CheckpointFiles:
    shards = {t.shard for weight in weights if weight for t in weight.weight.tensors.values()}
    return CheckpointFiles(metadata.location, {s: metadata.files[s] for s in sorted(shards)})
