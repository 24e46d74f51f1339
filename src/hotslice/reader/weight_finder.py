"""Looking up tensors, weights and experts by the names and keys that a user gives."""

import difflib
import operator
from collections.abc import Iterable
from functools import cached_property

from msgspec.structs import replace

from hotslice.checkpoint.families import STEMS
from hotslice.checkpoint.grouping import group_weights
from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.weight import Expert, TensorInfo, Weight
from hotslice.formats.schemes import AUXILIARY_ROLES, FLOAT_DTYPES
from hotslice.formatting import format_ranges

_PROJECTION_NAMES = STEMS | {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}


class WeightFinder:
    """Every method raises a KeyError that says what exists. Weights lack auxiliary tensors."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._projections: dict[tuple[int, int], dict[str, Weight]] = {}
        self._modules_by_layer: dict[int, dict[str, list[Weight]]] = {}

    @cached_property
    def experts(self) -> dict[int, list[int]]:
        return {number: layer.ids for number, layer in self._layout.layers.items()}

    def find_tensor(self, name: str) -> TensorInfo:
        tensors = self._layout.tensors
        if name not in tensors:
            nearest = ", ".join(_find_similar_names(name, tensors))
            raise KeyError(f"No tensor {name!r} among {len(tensors):,}. The nearest are {nearest}.")
        return tensors[name]

    def find_expert(self, layer: int, expert: int) -> Expert:
        layer, expert = operator.index(layer), operator.index(expert)
        if layer not in self._layout.layers:
            if self._layout.unreadable_reason:
                self._layout.require_experts()
            layers = format_ranges(self.experts)
            raise KeyError(f"No experts in layer {layer}; they are in {layers or 'no layer'}.")
        try:
            return self._layout.get_expert(layer, expert)
        except KeyError:
            ids = format_ranges(self.experts[layer])
            raise KeyError(f"No expert {expert} in layer {layer}; it has {ids}.") from None

    def find_projection(self, layer: int, expert: int, name: str) -> Weight:
        key = operator.index(layer), operator.index(expert)
        if key not in self._projections:
            projections = self.find_expert(*key).projections.items()
            self._projections[key] = {n: _narrow_rows(_drop_auxiliary(w)) for n, w in projections}
        weights = self._projections[key]
        if weight := weights.get(_PROJECTION_NAMES.get(name, name)):
            return weight
        raise KeyError(f"No projection {name!r}; there are {', '.join(weights)}.")

    def find_weights(self, name: str) -> list[Weight]:
        """The weight of a module or stored tensor; for a stack of experts, one for each slice."""
        if name in self._unrouted_weights:
            return [self._unrouted_weights[name]]
        layer = self._layout.find_layer(name)
        if layer in self._layout.layers and (weights := self._get_modules(layer).get(name)):
            return weights
        return [Weight(name, name, {"weight": self.find_tensor(name)}, {"weight": name})]

    def holds_codes(self, name: str) -> bool:
        """Whether the elements of a stored tensor may differ from the values that it stands for."""
        dtype = self.find_tensor(name).dtype
        if dtype in (*FLOAT_DTYPES, "I64", "BOOL"):
            return False
        if not dtype.startswith("F8"):
            return True
        is_scale = "scale" in name.rpartition(".")[2]
        return not is_scale and len(self.find_weights(name)[0].tensors) > 1

    @cached_property
    def _unrouted_weights(self) -> dict[str, Weight]:
        weights = map(_drop_auxiliary, group_weights(self._layout, routed=False))
        return {name: weight for weight in weights for name in _list_names(weight)}

    def _get_modules(self, layer: int) -> dict[str, list[Weight]]:
        if layer in self._modules_by_layer:
            return self._modules_by_layer[layer]
        modules: dict[str, list[Weight]] = {}
        for expert in self.experts[layer]:
            projections = self._layout.get_expert(layer, expert).projections.values()
            for weight in {weight.module: weight for weight in projections}.values():
                whole = replace(_drop_auxiliary(weight), row_layout="all")
                names = {
                    name if name in self._layout.tensors else name.removesuffix(f".{expert}")
                    for name in _list_names(whole)
                }
                for name in names:
                    modules.setdefault(name, []).append(whole)
        return self._modules_by_layer.setdefault(layer, modules)


def _list_names(weight: Weight) -> set[str]:
    """A scale in plain floats is left out: its name means its own values."""
    names = {
        weight.tensor_names[role]
        for role, tensor in weight.tensors.items()
        if role == "weight" or tensor.dtype not in FLOAT_DTYPES
    }
    return names | {weight.module, f"{weight.module}.weight"}


def _drop_auxiliary(weight: Weight) -> Weight:
    if weight.tensors.keys().isdisjoint(AUXILIARY_ROLES):
        return weight
    roles = [role for role in weight.tensors if role not in AUXILIARY_ROLES]
    return replace(
        weight,
        tensors={role: weight.tensors[role] for role in roles},
        tensor_names={role: weight.tensor_names[role] for role in roles},
    )


def get_dense_tensor(weight: Weight) -> TensorInfo | None:
    """The tensor of `weight`, if it has only one and that holds plain floats."""
    tensor = weight.tensors.get("weight")
    return tensor if tensor and len(weight.tensors) == 1 and tensor.dtype in FLOAT_DTYPES else None


def _narrow_rows(weight: Weight) -> Weight:
    """Of a dense gate and up that are stored one above the other, only this one's rows."""
    tensor = get_dense_tensor(weight)
    if not tensor or weight.transposed or weight.row_layout not in ("first", "second"):
        return weight
    if len(tensor.shape) != 2 or not tensor.length or tensor.shape[0] % 2:
        return weight
    start, stop, _ = weight.get_row_slice(tensor.shape[0]).indices(tensor.shape[0])
    return replace(weight, row_layout="all", tensors={"weight": tensor.slice_rows(start, stop)})


def _find_similar_names(name: str, names: Iterable[str]) -> list[str]:
    words = set(name.split("."))
    candidates = sorted(names, key=lambda other: -len(words.intersection(other.split("."))))[:200]
    return difflib.get_close_matches(name, candidates, cutoff=0)
