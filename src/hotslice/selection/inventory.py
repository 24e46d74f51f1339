"""The experts that a checkpoint contains, and its router's parameters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from hotslice.errors import HotsliceError
from hotslice.formatting import format_ranges


@dataclass(frozen=True)
class Inventory:
    """The routed experts of a checkpoint.

    Attributes:
        experts: MoE layer -> expert id -> bytes, MTP layers included. Both keys may be sparse.
        mtp_layers: Numbered after the decoder layers: `mtp.layers.0` is layer `layer_count`.
        layer_count: The number of decoder layers, including dense and excluding MTP layers.
        group_count: The number of router groups, which are equal, contiguous ranges of ids.
        model_bytes: Computes the size of the pruned model for a selection. A uniform byte
            budget limits this size.
        top_k: The number of experts that the router activates for each token.
        topk_group: The number of groups that it activates them from; None for all groups.
        model_type: The config's `model_type`, which determines the serving kernels.
    """

    experts: Mapping[int, Mapping[int, int]]
    mtp_layers: frozenset[int] = frozenset()
    layer_count: int | None = None
    group_count: int = 1
    model_bytes: Callable[[Mapping[int, Sequence[int]]], int] | None = None
    top_k: int = 1
    topk_group: int | None = None
    model_type: str = ""

    @property
    def main_layers(self) -> list[int]:
        """The MoE layers that are not MTP layers, in ascending order."""
        return sorted(self.experts.keys() - self.mtp_layers)

    @property
    def expert_count(self) -> int:
        """The largest width of any layer."""
        return max(map(self.get_width, self.experts), default=0)

    def get_width(self, layer: int) -> int:
        """Return the length of an array that is indexed by the expert ids of `layer`."""
        return max(self.experts[layer], default=-1) + 1

    def require_experts(self, layer: int, experts: Iterable[int] = ()) -> None:
        """Raise if the checkpoint lacks `layer`, or any of `experts` in it."""
        if layer not in self.experts:
            raise HotsliceError(
                f"the checkpoint has no experts in layer {layer}. "
                f"Use its MoE layers: {format_ranges(self.experts)}."
            )
        if missing := [expert for expert in experts if expert not in self.experts[layer]]:
            raise HotsliceError(
                f"layer {layer} has no expert {format_ranges(missing)}. "
                f"Use its expert ids: {format_ranges(self.experts[layer])}."
            )
