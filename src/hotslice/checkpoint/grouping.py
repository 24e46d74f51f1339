"""Grouping the tensors of a checkpoint or of a live model into weights."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.weight import TensorInfo, Weight
from hotslice.formats.schemes import AUXILIARY_ROLES, FLOAT_DTYPES, ROLE_NAMES, SCHEMES

_CODE_ROLES = {scheme.codes.name for scheme in SCHEMES}
# MLX stores its zero points as `biases`.
_MODULE_ROLES = {*ROLE_NAMES, *AUXILIARY_ROLES, "biases"}


def group_weights(layout: Layout, *, routed: bool = True) -> Iterator[Weight]:
    """Every weight. With `routed=False`, the projections of routed experts are left out.

    A module's codes, scales, bias and activation scales make one weight, named `<module>.weight`.
    Any other tensor is a weight of its own, with the role `weight`.
    """
    names = [*layout.non_expert_names, *layout.list_non_projection_tensors()]
    yield from _group_by_module(names, layout.tensors)
    for number, layer in layout.layers.items() if routed else ():
        for expert in layer.ids:
            yield from layout.get_expert(number, expert).projections.values()


def _group_by_module(names: Iterable[str], table: Mapping[str, TensorInfo]) -> Iterator[Weight]:
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        module, _, role = name.rpartition(".")
        modules[module][role] = name
    for module, names_by_role in modules.items():
        tensors = _select_weight_tensors({role: table[n] for role, n in names_by_role.items()})
        if tensors:
            tensor_names = {role: names_by_role[role] for role in tensors}
            yield Weight(f"{module}.weight".removeprefix("."), module, tensors, tensor_names)
        for role, name in names_by_role.items():
            if role not in tensors:
                yield Weight(name, name, {"weight": table[name]}, {"weight": name})


def _select_weight_tensors(tensors: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Those of a module's tensors, by role, that store its weight."""
    selected = {role: tensor for role, tensor in tensors.items() if role in _MODULE_ROLES}
    codes = [tensor for role, tensor in selected.items() if role in _CODE_ROLES]
    # A float `scale` is a parameter of its own unless there are codes for it to scale.
    is_unquantized = all(tensor.dtype in FLOAT_DTYPES for tensor in codes)
    if is_unquantized and "scale" in selected and selected["scale"].dtype in FLOAT_DTYPES:
        del selected["scale"]
    return selected if selected.keys() & ROLE_NAMES else {}
