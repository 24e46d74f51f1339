"""What becomes of a checkpoint's tensors when it is pruned, and how large the result is."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.routers import count_extra_router_outputs, find_expert_axis, find_routers
from hotslice.checkpoint.weight import TensorInfo

KeptExperts = Mapping[int, Sequence[int]]  # layer -> old ids, in the order of the new ones


class PruningLayout:
    """Describes any checkpoint and any selection; `require_prunable` rejects the invalid ones."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.expert_count = layout.model_config.expert_count or 0
        self.routers = find_routers(layout)
        extra_outputs = count_extra_router_outputs(layout)
        self._axes = {
            name: axis
            for router in self.routers.values()
            for name, tensor in router.items()
            if (axis := find_expert_axis(tensor, self.expert_count, name, extra_outputs))
            is not None
        }

    def list_dropped_mtp_layers(self, kept: KeptExperts) -> list[int]:
        return sorted(self.layout.mtp_layers - kept.keys())

    def keeps_mtp(self, kept: KeptExperts) -> bool:
        """Whether the pruned model has tensors of a multi-token prediction layer."""
        has_mtp = bool(self._mtp_tensors or self.layout.mtp_layers)
        return has_mtp and not self.list_dropped_mtp_layers(kept)

    def get_router_axes(self, layer: int) -> dict[str, int]:
        """The expert axis of each of the layer's router tensors that is sliced."""
        return {name: self._axes[name] for name in self.routers[layer] if name in self._axes}

    def get_router_indices(self, name: str, ids: Sequence[int]) -> list[int]:
        """The entries kept along a router tensor's expert axis: `ids`, then any extra outputs."""
        return [*ids, *range(self.expert_count, self.layout.tensors[name].shape[self._axes[name]])]

    def get_unchanged_tensors(self, kept: KeptExperts) -> dict[str, TensorInfo]:
        """The tensors that are copied as they are."""
        excluded = {name for layer in kept for name in self.get_router_axes(layer)}
        if self.list_dropped_mtp_layers(kept):
            excluded |= self._mtp_tensors
        tensors = self.layout.tensors
        return {
            name: tensors[name] for name in self.layout.non_expert_names if name not in excluded
        }

    def list_common_tensors(self, layer: int) -> list[str]:
        """Tensors among a layer's stacks that hold one value for all experts."""
        names = self.layout.layers[layer]
        return [name for name in names.stacks if names.is_common(self.layout.tensors[name])]

    def compute_size(self, kept: KeptExperts) -> int:
        """The size in bytes of all the pruned model's tensors."""
        tensors = self.layout.tensors
        total = sum(tensor.length for tensor in self.get_unchanged_tensors(kept).values())
        for layer, ids in kept.items():
            expert_sizes = self.layout.get_expert_sizes(layer)
            total += sum(expert_sizes[expert] for expert in ids)
            common_size = sum(tensors[name].length for name in self.list_common_tensors(layer))
            total -= common_size * (len(ids) - 1)  # Each expert's size counts these.
            for name, axis in self.get_router_axes(layer).items():
                entry_size = tensors[name].length // tensors[name].shape[axis]
                total += entry_size * (len(ids) + tensors[name].shape[axis] - self.expert_count)
        return total

    @cached_property
    def _mtp_tensors(self) -> set[str]:
        return set(filter(self.layout.is_mtp, self.layout.non_expert_names))
