"""Parts: the groups of layers that one job handles, each with all that its jobs need to know."""

from collections.abc import Iterator, Mapping, Sequence

import msgspec

from hotslice.checkpoint.index import Headers, Index
from hotslice.checkpoint.layer_groups import group_layers
from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.checkpoint.naming import format_projection_name
from hotslice.checkpoint.store_entry import StoreEntry
from hotslice.checkpoint.weight import Expert
from hotslice.files import read_json
from hotslice.pipeline.records import compute_digest
from hotslice.pipeline.results import CheckpointPaths, Results
from hotslice.pipeline.run import Run
from hotslice.storage.location import Location
from hotslice.storage.source import RemoteFile
from hotslice.verify.seeding import Sampling, sample_by_hash

MAX_AUTO_PART_SIZE = 8 * 10**9


class Part(msgspec.Struct):
    """The selected experts of some layers, in the source or in the reference."""

    location: Location
    model_config_digest: str
    files: dict[str, RemoteFile]
    layer_sizes: dict[int, int]  # experts stored, selected or not
    experts: list[Expert]

    def get_entry(self, expert: Expert) -> StoreEntry:
        return StoreEntry(self.location, self.files, expert.tensors)

    @property
    def experts_by_id(self) -> dict[tuple[int, int], Expert]:
        return {(expert.layer, expert.id): expert for expert in self.experts}


class PartSummary(msgspec.Struct):
    experts: list[tuple[int, int]]
    size: int
    source_digest: str  # of the part's plan
    reference_digest: str | None


class PartIndex(msgspec.Struct):
    parts: dict[str, PartSummary]
    projections: list[str]
    checkpoint_size: int
    checkpoint_experts: dict[int, int]  # one more than the highest id of each MoE layer
    checkpoint_expert_count: int


def read_metadata(
    paths: CheckpointPaths, like: CheckpointMetadata | None = None
) -> CheckpointMetadata:
    index, headers = read_json(paths.index, Index), read_json(paths.headers, Headers)
    return CheckpointMetadata(index, headers, like)


def read_parts(results: Results, index: PartIndex) -> Iterator[Part]:
    return (read_json(results.get_part(name).source_plan, Part) for name in index.parts)


def build_part(metadata: CheckpointMetadata, selected: Sequence[tuple[int, int]]) -> Part:
    """Of the `selected` (layer, expert) pairs, those that the checkpoint has."""
    layout = metadata.layout
    layers = dict.fromkeys(layer for layer, _ in selected)
    ids = {layer: set(layout.layers[layer].ids) for layer in layers if layer in layout.layers}
    experts = [
        layout.get_expert(layer, id_) for layer, id_ in selected if id_ in ids.get(layer, ())
    ]
    shards = sorted({tensor.shard for expert in experts for tensor in expert.tensors.values()})
    return Part(
        metadata.location,
        compute_digest(metadata.model_config),
        {shard: metadata.files[shard] for shard in shards},
        {layer: len(stored) for layer, stored in ids.items()},
        experts,
    )


def split_layers(layout: Layout, part_size: int | None) -> dict[str, list[int]]:
    """Boundaries follow the checkpoint alone, so that an edit to the selection moves none."""
    experts = {layer: layout.get_expert_sizes(layer) for layer in layout.layers}
    return group_layers(
        {layer: sum(sizes.values()) for layer, sizes in experts.items()},
        part_size,
        max_auto_size=MAX_AUTO_PART_SIZE,
        expert_counts={layer: len(sizes) for layer, sizes in experts.items()},
    )


def plan_parts(
    source: CheckpointMetadata, selection: Mapping[int, Sequence[int]], part_size: int | None
) -> dict[str, Part]:
    parts = {}
    for name, layers in split_layers(source.layout, part_size).items():
        if selected := [(layer, expert) for layer in layers for expert in selection.get(layer, ())]:
            parts[name] = build_part(source, selected)
    return parts


def plan_samplings(run: Run, index: PartIndex) -> dict[str, Sampling]:
    """Each part lists only its own whole tensors, so that a change elsewhere leaves it alone."""
    seed, count = run.config.verify.seed, run.config.verify.whole_tensors
    names = {
        part: [format_projection_name(*e, p) for e in summary.experts for p in index.projections]
        for part, summary in index.parts.items()
    }
    all_names = (name for part_names in names.values() for name in part_names)
    whole = sample_by_hash(seed, all_names, 0 if run.coverage == 1 else count)
    return {
        part: Sampling(run.coverage, seed, frozenset(whole.intersection(part_names)))
        for part, part_names in names.items()
    }
