"""Every use of torch's private API in this package. Each has a contract test in tests/live."""

from typing import Any

import torch
from torch import nn


def is_persistent_buffer(module: nn.Module, name: str) -> bool:
    """`state_dict` is public, but runs hooks that may gather or copy the whole model."""
    return name not in module._non_persistent_buffers_set


def get_inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """Return the tensors that hold a wrapper subclass's data; none for an ordinary tensor."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {}
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def get_shard_offsets(dtensor: Any) -> tuple[int, ...]:
    """Return the index in the global tensor of the local shard's first element."""
    (chunk,) = dtensor.__create_chunk_list__()
    return tuple(chunk.offsets)
