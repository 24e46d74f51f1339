"""Finding every difference between a model and its snapshot."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from hotslice.checkpoint.weight import Weight
from hotslice.formats.definition import DTYPE_NAMES
from hotslice.formats.packed import PackedMatrix
from hotslice.formats.schemes import FLOAT_DTYPES
from hotslice.live.distance import Distance, measure_matrix_distance, measure_tensor_distance
from hotslice.live.errors import Difference
from hotslice.live.matrices import build_live_matrix, get_decoding_device
from hotslice.live.memory import have_equal_bits
from hotslice.live.state import ModelState
from hotslice.live.weights import LiveWeight, find_weights

_REMOVED_NOTE = "in the snapshot, but not in the model"
_ADDED_NOTE = "in the model, but not in the snapshot"


def find_differences(
    snapshot: ModelState, current: ModelState, allow_quant_error: bool
) -> Iterator[Difference]:
    # A reload that replaces a parameter loses its skip attribute, so either side's counts.
    snapshot = snapshot.exclude_names(current.skipped_names)
    current = current.exclude_names(snapshot.skipped_names)
    if _are_identical(snapshot, current):
        return
    before, after = find_weights(snapshot), find_weights(current)
    for key in before | after:
        if key not in after:
            yield Difference(key, tuple(before[key].names.values()), _REMOVED_NOTE)
        elif key not in before:
            yield Difference(key, tuple(after[key].names.values()), _ADDED_NOTE)
        else:
            yield from _compare_weights(key, before[key], after[key], allow_quant_error)


def _are_identical(snapshot: ModelState, current: ModelState) -> bool:
    """This is the usual outcome, and needs no format to be identified."""
    return snapshot.shards.keys() == current.shards.keys() and all(
        shard.offset == current.shards[name].offset
        and have_equal_bits(shard.tensor, current.shards[name].tensor)
        for name, shard in snapshot.shards.items()
    )


def _compare_weights(
    key: str, old: LiveWeight, new: LiveWeight, allow_quant_error: bool
) -> Iterator[Difference]:
    names = tuple(new.names.values())
    if any(tensor.is_meta for tensor in new.tensors.values()):
        yield Difference(key, names, "has no values: it is on the meta device")
        return
    if old.tensors.keys() == new.tensors.keys() and all(
        have_equal_bits(tensor, new.tensors[role]) for role, tensor in old.tensors.items()
    ):
        return

    if (old.weight or new.weight) and (before := _to_matrix(old)) and (after := _to_matrix(new)):
        if before.shape != after.shape:
            yield Difference(key, names, _describe_shape_change(before.shape, after.shape))
            return
        note = ""
        if before.is_dense and after.is_dense:
            note = _describe_dtype_change(old.tensors["weight"], new.tensors["weight"])
        device = get_decoding_device(new)
        distance = measure_matrix_distance(before, after, allow_quant_error, device)
        yield from _report_distance(key, names, distance, note)
        return

    for role in old.tensors | new.tensors:
        if role not in new.tensors:
            yield Difference(key, (old.names[role],), _REMOVED_NOTE)
        elif role not in old.tensors:
            yield Difference(key, (new.names[role],), _ADDED_NOTE)
        else:
            yield from _compare_tensors(key, new.names[role], old.tensors[role], new.tensors[role])


def _compare_tensors(
    key: str, name: str, old: torch.Tensor, new: torch.Tensor
) -> Iterator[Difference]:
    if old.shape != new.shape:
        yield Difference(key, (name,), _describe_shape_change(old.shape, new.shape))
    else:
        distance = measure_tensor_distance(old, new)
        yield from _report_distance(key, (name,), distance, _describe_dtype_change(old, new))


def _to_matrix(live: LiveWeight) -> PackedMatrix | None:
    """An ungrouped float matrix counts too: the other side may be the same module, quantized."""
    if live.weight is None:
        tensor = live.tensors["weight"]
        if DTYPE_NAMES.get(tensor.dtype) in FLOAT_DTYPES and tensor.ndim == 2 and tensor.numel():
            live = replace(live, weight=Weight("", "", {}, live.names))
    return build_live_matrix(live)


def _report_distance(
    key: str, names: tuple[str, ...], distance: Distance, note: str
) -> Iterator[Difference]:
    if note or distance.exceeding_count:
        figures = distance.max_error, distance.mean_error, distance.exceeding_count
        yield Difference(key, names, note, *figures)


def _describe_shape_change(old: tuple[int, ...], new: tuple[int, ...]) -> str:
    return f"shape was {list(old)}, is {list(new)}"


def _describe_dtype_change(old: torch.Tensor, new: torch.Tensor) -> str:
    return "" if old.dtype == new.dtype else f"dtype was {old.dtype}, is {new.dtype}"
