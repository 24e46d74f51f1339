import pytest
import torch
import xxhash
from torch import nn

from hotslice.live.errors import WeightMismatch


def build_module(tensors, config=None):
    """A module with a parameter at each dotted name, holding a copy of the tensor."""
    root = nn.Module()
    root.config = config
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        module = root
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, nn.Module())
            module = getattr(module, step)
        module.register_parameter(leaf, nn.Parameter(tensor.clone(), requires_grad=False))
    return root


def add_prefix(prefix, tensors):
    return {prefix + role: tensor for role, tensor in tensors.items()}


def get_differences(checker, **options):
    with pytest.raises(WeightMismatch) as caught:
        checker.compare(**options)
    return {difference.name: difference for difference in caught.value.differences}


def hash_tensor(tensor):
    return xxhash.xxh3_128_hexdigest(tensor.contiguous().flatten().view(torch.uint8).numpy().data)


def hash_rounded_values(values):
    return hash_tensor(values.bfloat16() + 0)


def make_random_tensor(*shape, seed=0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.02).bfloat16()
