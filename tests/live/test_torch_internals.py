"""Contract tests of torch's private API. That of `get_shard_offsets` is in shard_rank.py."""

import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from hotslice.live.torch_internals import get_inner_tensors, is_persistent_buffer


def test_a_buffer_is_persistent_if_it_is_in_the_state_dict():
    module = nn.Module()
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("computed", torch.ones(1), persistent=False)
    persistent = [name for name, _ in module.named_buffers() if is_persistent_buffer(module, name)]
    assert persistent == list(module.state_dict()) == ["saved"]


def test_only_a_wrapper_subclass_has_inner_tensors():
    first, second = torch.ones(2), torch.zeros(2)
    inner = get_inner_tensors(TwoTensor(first, second))
    assert inner.keys() == {"a", "b"}
    assert inner["a"] is first and inner["b"] is second
    assert get_inner_tensors(first) == {}
