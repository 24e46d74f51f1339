"""Viewing a reference's weights as a pruned model should store them."""

import math
from collections.abc import Sequence

import msgspec

from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.naming import parse_member
from hotslice.checkpoint.routers import count_extra_router_outputs, find_expert_axis
from hotslice.checkpoint.weight import TensorInfo, Weight
from hotslice.formats.packed import RawTensor


class ExpertCut(msgspec.Struct, frozen=True, array_like=True):
    """The entries to keep of a weight that has one for each expert, such as a router."""

    axes: dict[str, int]  # by role, for the tensors that have such an axis
    kept_ids: list[int]
    expert_count: int  # Entries past the routed experts', such as LongCat's, are all kept.

    def cut_header(self, weight: Weight) -> Weight:
        tensors = dict(weight.tensors)
        for role, axis in self.axes.items():
            tensor = tensors[role]
            shape = self._get_shape(tensor, axis)
            length = tensor.length // tensor.shape[axis] * shape[axis]
            tensors[role] = msgspec.structs.replace(tensor, shape=shape, length=length)
        return msgspec.structs.replace(weight, tensors=tensors)

    def cut_tensor(self, role: str, tensor: RawTensor) -> RawTensor:
        if (axis := self.axes.get(role)) is None:
            return tensor
        entries = tensor.data.reshape(math.prod(tensor.shape[:axis]), tensor.shape[axis], -1)
        kept = entries[:, [*self.kept_ids, *range(self.expert_count, tensor.shape[axis])]]
        return RawTensor(tensor.dtype, self._get_shape(tensor, axis), kept.ravel())

    def _get_shape(self, tensor: TensorInfo | RawTensor, axis: int) -> tuple[int, ...]:
        length = tensor.shape[axis] - self.expert_count + len(self.kept_ids)
        return *tensor.shape[:axis], length, *tensor.shape[axis + 1 :]


def plan_cut(layout: Layout, layer: int, weight: Weight, kept_ids: list[int]) -> ExpertCut | None:
    count = max([*layout.layers[layer].ids, *kept_ids]) + 1
    extra_count = count_extra_router_outputs(layout)
    axes = {
        role: find_expert_axis(tensor, count, weight.tensor_names[role], extra_count)
        for role, tensor in weight.tensors.items()
    }
    found = {role: axis for role, axis in axes.items() if axis is not None}
    return ExpertCut(found, kept_ids, count) if found else None


def renumber_name(name: str, kept_ids: Sequence[int | None]) -> str | None:
    """For a tensor of one expert, such as its norm. None if that expert is not kept."""
    member = parse_member(name)
    if member is None or member.expert is None:
        return name
    if member.expert not in kept_ids:
        return None
    return name.replace(f".experts.{member.expert}.", f".experts.{kept_ids.index(member.expert)}.")
