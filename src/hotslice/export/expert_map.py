"""expert_map.json, which gives the id that each expert of a pruned model has in its source."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec

from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.export.small_files import EXPERT_MAP, MAX_SIZE
from hotslice.storage.opening import open_source

# Written if the source was itself pruned: the ids in the model that was never pruned.
ORIGINAL_EXPERT_MAP = "original_expert_map.json"

ExpertMap = dict[int, list[int]]


def encode_expert_map(kept: Mapping[int, Sequence[int]]) -> bytes:
    """One line for each layer."""
    rows = (f'  "{layer}": {list(ids)}' for layer, ids in kept.items())
    return ("{\n" + ",\n".join(rows) + "\n}\n").encode()


def trace_original_ids(source: CheckpointMetadata, kept: ExpertMap) -> ExpertMap | None:
    """`kept` in the ids of the unpruned model; None unless the source has a map that fits it."""
    names = [ORIGINAL_EXPERT_MAP, EXPERT_MAP]
    if source.listing and source.location.kind != "folder":
        names = [name for name in names if name in source.listing.files]
    with open_source(source.location) as files:
        content = next(filter(None, (files.read_file(name, MAX_SIZE) for name in names)), b"")
    with suppress(msgspec.DecodeError, LookupError):
        source_map = msgspec.json.decode(content, type=ExpertMap)
        return {layer: [source_map[layer][id_] for id_ in ids] for layer, ids in kept.items()}
    return None
