"""Recovering which experts a pruned model kept, by matching its router rows with the original's."""

from collections.abc import Iterator

import numpy as np

from hotslice.checkpoint.grouping import group_weights
from hotslice.checkpoint.mapping import build_matrix
from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.checkpoint.routers import find_routers
from hotslice.checkpoint.weight_reader import WeightReader
from hotslice.errors import HotsliceError
from hotslice.formats.schemes import QuantizationSpec
from hotslice.verify.reasons import format_rows
from hotslice.verify.sampling import WeightSampler

MIN_ROW_COSINE = 0.8
# A match must be nearer than this fraction of the next candidate's cosine distance.
MAX_DISTANCE_RATIO = 0.5

# By layer, the original id of each expert of the pruned model. None where no row matches.
ExpertMapping = dict[int, list[int | None]]


def recover_kept_experts(
    pruned: CheckpointMetadata,
    pruned_reader: WeightReader,
    original: CheckpointMetadata,
    original_reader: WeightReader,
) -> dict[int, list[int]]:
    """`match_experts`, for callers that need every expert. Raises if a row has no match."""
    mapping = match_experts(pruned, pruned_reader, original, original_reader)
    for layer, ids in mapping.items():
        if unmatched := [row for row, expert in enumerate(ids) if expert is None]:
            raise HotsliceError(
                f"In layer {layer} of {pruned.location}, router {format_rows(unmatched)} cannot be "
                f"matched with exactly one row of {original.location}. Check that it was pruned "
                "from that model, and that its routers were not merged or retrained."
            )
    return {layer: [id_ for id_ in ids if id_ is not None] for layer, ids in mapping.items()}


def match_experts(
    pruned: CheckpointMetadata,
    pruned_reader: WeightReader,
    original: CheckpointMetadata,
    original_reader: WeightReader,
) -> ExpertMapping:
    """Empty, with nothing read, unless a router of `pruned` has fewer rows than the original's."""
    routers, originals = _find_router_matrices(pruned), _find_router_matrices(original)
    layers = [
        layer
        for layer, (sampler, axis) in routers.items()
        if layer in originals
        and sampler.shape[axis] < originals[layer][0].shape[originals[layer][1]]
    ]
    if not layers:
        return {}
    mapping: ExpertMapping = {
        layer: [*range(stored.ids[-1] + 1)] for layer, stored in pruned.layout.layers.items()
    }

    def match_layer(layer: int, rows: np.ndarray, candidates: np.ndarray) -> list[int | None]:
        # LongCat's router has further rows, for experts that have no weights.
        has_extra = len(rows) > pruned.layout.layers[layer].ids[-1] + 1
        extra_count = has_extra * max(len(candidates) - len(original.layout.layers[layer].ids), 0)
        return match_rows(
            rows[: len(rows) - extra_count], candidates[: len(candidates) - extra_count]
        )

    # A reply can be corrupted in transit, so routers that do not match are fetched once more.
    for refresh in (False, True):
        rows = _iter_rows([routers[layer] for layer in layers], pruned_reader, refresh)
        candidates = _iter_rows([originals[layer] for layer in layers], original_reader, refresh)
        mapping |= zip(layers, map(match_layer, layers, rows, candidates), strict=True)
        layers = [layer for layer in layers if None in mapping[layer]]
    return mapping


def match_rows(rows: np.ndarray, candidates: np.ndarray) -> list[int | None]:
    """For each of `rows`, the one candidate that it is a copy or a rounding of."""
    if rows.shape[1] != candidates.shape[1] or len(candidates) < 2:
        return [None] * len(rows)
    with np.errstate(all="ignore"):
        first, second = (m / np.linalg.norm(m, axis=1, keepdims=True) for m in (rows, candidates))
        # The floor keeps two identical candidates tied, whatever the rounding of the product.
        distances = np.nan_to_num(1 - first @ second.T, nan=2).clip(min=1e-12)
    ids = distances.argmin(axis=1)
    nearest, next_nearest = np.partition(distances, 1, axis=1)[:, :2].T
    is_match = (nearest < 1 - MIN_ROW_COSINE) & (nearest < MAX_DISTANCE_RATIO * next_nearest)
    is_match &= np.bincount(ids[is_match], minlength=len(candidates))[ids] == 1
    return [id_ if ok else None for id_, ok in zip(ids.tolist(), is_match, strict=True)]


def _find_router_matrices(metadata: CheckpointMetadata) -> dict[int, tuple[WeightSampler, int]]:
    """By layer, the router's matrix and the axis of it that runs over the experts."""
    layers = {n: layer for layer, names in find_routers(metadata.layout).items() for n in names}
    hidden_size = metadata.model_config.get_int("hidden_size")
    matrices = {}
    for weight in group_weights(metadata.layout, routed=False):
        layer = layers.get(next(iter(weight.tensor_names.values())))
        if layer is None or not (sampler := WeightSampler(weight, QuantizationSpec())).format:
            continue
        rows, columns = sampler.shape
        if rows > 1 or (columns == hidden_size and weight.name.endswith("weight")):
            axis = int(rows == hidden_size != columns)
            is_exact = sampler.shape[axis] == len(metadata.layout.layers[layer].ids)
            if is_exact or layer not in matrices:
                matrices[layer] = sampler, axis
    return matrices


def _iter_rows(
    routers: list[tuple[WeightSampler, int]], reader: WeightReader, refresh: bool
) -> Iterator[np.ndarray]:
    from hotslice.formats.kernel import decode_matrix  # Only a pruned model needs numba here.

    sets = (sampler.weight.tensors for sampler, _ in routers)
    fetched = (
        (reader.read_tensors(tensors, refresh=True) for tensors in sets)
        if refresh
        else reader.iter_tensors(sets)
    )
    for (sampler, axis), tensors in zip(routers, fetched, strict=True):
        values = decode_matrix(build_matrix(sampler.weight, tensors, sampler.spec))
        yield (values.T if axis else values).astype(np.float64)
