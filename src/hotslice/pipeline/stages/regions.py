"""manifest.json: the byte ranges that hold the selected experts."""

from collections.abc import Iterable

import msgspec

from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.pipeline.parts import Part
from hotslice.storage.regions import Coalescing, Span, plan_regions


class ManifestEntry(msgspec.Struct, gc=False):
    url: str
    start: int
    length: int
    out: str
    rel_start: int

    @property
    def shard(self) -> str:
        return self.out.removeprefix("regions/").rpartition("/")[0]


def build_manifest(
    parts: Iterable[Part], source: CheckpointMetadata, coalescing: Coalescing
) -> list[ManifestEntry]:
    urls = {shard: source.location.get_url(shard) for shard in source.files}
    manifest = []
    for part in parts:
        tensors = (tensor for expert in part.experts for tensor in expert.tensors.values())
        spans = (Span(t.shard, t.start, t.start + t.length) for t in tensors)
        for region in plan_regions(spans, coalescing):
            shard, relative = region.shard, region.start - source.data_starts[region.shard]
            out = f"regions/{shard}/{relative}.bin"
            manifest.append(ManifestEntry(urls[shard], region.start, region.length, out, relative))
    return manifest
