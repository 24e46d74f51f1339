"""A loaded layer whose router is cut to some experts, as it is in a pruned checkpoint."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from hotslice.modeling.layer_model import LayerModel
from hotslice.modeling.layer_patching import Patch, patch_attributes

NO_EXPERT = -1
# By checkpoint name: a dense tensor, and its axis that has an entry for each expert.
RouterTensors = Mapping[str, tuple[torch.Tensor, int]]
_COUNT_SUFFIXES = ("experts", "router_classes")
_GROUP_ATTRIBUTES = ("n_group", "num_group", "topk_group")


@contextmanager
def prune_router(
    model: LayerModel, index: int, router: RouterTensors, kept: Sequence[int]
) -> Iterator[torch.Tensor]:
    """Cut the `router` tensors of layer `index`. Yields the original id of each new expert id.

    A selection that `fetch` accepts may not make a valid router. With fewer experts than the router
    selects, the remaining slots have the id `NO_EXPERT`. With unequal groups, groups are ignored.
    With no `router` tensors, the routing is unchanged and every dropped id becomes `NO_EXPERT`.
    """
    layout = model.layout
    count = len(layout.layers[index].ids)
    if not router:
        ids = [expert if expert in kept else NO_EXPERT for expert in range(count)]
        yield torch.tensor(ids, device=model.device)
        return
    missing_count = max(layout.model_config.top_k or 1, 2) - len(kept)
    padding = sorted(set(range(count)) - set(kept))[: max(missing_count, 0)]
    tensors, sizes = {}, {count}
    for name, (tensor, axis) in router.items():
        # Outputs beyond the routed experts', such as LongCat's zero experts, are kept.
        rows = torch.tensor([*kept, *padding, *range(count, tensor.shape[axis])])
        tensors[name] = tensor.index_select(axis, rows.to(tensor.device))
        sizes.add(tensor.shape[axis])
    experts = set(model.experts[index].modules())
    modules = [module for module in model.layers[index].modules() if module not in experts]
    # A router may read its expert count from its own attributes, or from the config.
    patches: list[Patch] = [
        (owner, name, value - count + len(kept) + len(padding))
        for owner in [*modules, model.decoder.config]
        for name, value in vars(owner).items()
        if name.endswith(_COUNT_SUFFIXES) and "shared" not in name and value in list(sizes)
    ]
    if padding or not _fills_groups(model, kept, count):
        patches += [(m, name, 1) for m in modules for name in _GROUP_ATTRIBUTES if hasattr(m, name)]
    with model.override_tensors(index, tensors), patch_attributes(patches):
        yield torch.tensor([*kept, *[NO_EXPERT] * len(padding)], device=model.device)


def _fills_groups(model: LayerModel, kept: Sequence[int], count: int) -> bool:
    config = model.layout.model_config
    group_count = config.group_count or 1
    sizes = Counter(expert * group_count // count for expert in kept)
    size = len(kept) // group_count
    is_even = len(sizes) == group_count and set(sizes.values()) == {size}
    return is_even and size >= 2 and size * (config.top_k_groups or 1) >= (config.top_k or 1)
