"""From a model's tensors to its weights: experts' projections, quantized modules and the rest."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace

from hotslice.checkpoint.grouping import group_weights
from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.model_config import ModelConfig
from hotslice.checkpoint.weight import TensorInfo, Weight
from hotslice.formats.definition import DTYPE_NAMES
from hotslice.formats.identification import identify_format
from hotslice.formats.schemes import (
    ROLE_NAMES,
    MalformedWeightError,
    QuantizationSpec,
    UnknownFormatError,
)
from hotslice.live.state import ModelState
from hotslice.storage.location import Location


@dataclass(frozen=True)
class LiveWeight:
    """The unit that gets one digest and one verdict."""

    tensors: dict[str, torch.Tensor]  # by role
    names: dict[str, str]  # by role, as the model has them; `<name>[<expert>]` within a stack
    weight: Weight | None = None  # None for a tensor that no format describes
    spec: QuantizationSpec = field(default_factory=QuantizationSpec)


def find_weights(state: ModelState) -> dict[str, LiveWeight]:
    """Return them by the keys of `checksum`. Any tensor in no format is a weight of its own."""
    model_config = ModelConfig(Location("folder", "The model"), state.config, {})
    quantization_config = model_config.parse_quantization_config()
    table = {
        name: _describe_tensor(name, s.tensor, s.global_shape) for name, s in state.shards.items()
    }
    weights: dict[str, LiveWeight] = {}
    # A stack is in both sets if only some of its experts have all their tensors on this rank.
    grouped_names, ungrouped_names = set[str](), set[str]()
    for weight in group_weights(Layout(table, model_config)):
        sources = {role: info.shard for role, info in weight.tensors.items() if role in ROLE_NAMES}
        if weight.key is None and len(sources) < 2:
            continue
        live = _collect_local_tensors(state, weight, quantization_config.get_spec(weight.module))
        if len(live.tensors) == len(sources) > 0 and _has_format(weight, live.tensors, live.spec):
            weights[weight.name] = live
            grouped_names.update(sources.values())
        else:
            ungrouped_names.update(sources[role] for role in live.tensors)
    for name, shard in state.shards.items():
        if name not in grouped_names or name in ungrouped_names:
            key = f"{name} (as stored)" if name in weights else name
            weights[key] = LiveWeight({"weight": shard.tensor}, {"weight": name})
    return weights


def _collect_local_tensors(state: ModelState, weight: Weight, spec: QuantizationSpec) -> LiveWeight:
    """Omit the tensors that do not affect the values, and those that other ranks hold."""
    tensors, names = {}, {}
    for role, info in weight.tensors.items():
        shard, name = state.shards[info.shard], info.shard
        tensor = shard.get_full_tensor()
        if weight.key and info.shape != shard.global_shape:
            # A flattened stack, as in DBRX, has several rows for each expert.
            count = info.shape[0] if len(info.shape) == len(shard.global_shape) else 1
            tensor = shard.get_rows(weight.key.expert * count, count)
            name = f"{name}[{weight.key.expert}]"
        if tensor is not None and role in ROLE_NAMES:
            tensors[role], names[role] = tensor.view(info.shape), name
    return LiveWeight(tensors, names, weight, spec)


def _has_format(
    weight: Weight, tensors: Mapping[str, torch.Tensor], spec: QuantizationSpec
) -> bool:
    infos = {role: weight.tensors[role] for role in tensors}
    upright = replace(weight, tensors=infos).get_upright_tensors()
    # Without a config, shapes do not give the width of packed integers.
    for bits in [spec.bits] if spec.bits else [None, 8]:
        with suppress(MalformedWeightError, UnknownFormatError):
            identify_format(upright, dataclasses.replace(spec, bits=bits))
            return True
    return False


def _describe_tensor(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> TensorInfo:
    """Describe it as a file of its own, so that the `shard` of a slice names its stack."""
    dtype = DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
    return TensorInfo(dtype, shape, name, 0, torch.Size(shape).numel() * tensor.itemsize)
