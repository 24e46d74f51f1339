"""Temporary changes to the modules of a transformers model."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from hotslice.modeling.projections import Projection

Patch = tuple[nn.Module, str, Any]  # a module, an attribute's name, and its temporary value


@contextmanager
def patch_attributes(patches: Iterable[Patch]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, name, value in patches:
            if name == "forward" and name not in vars(module):
                stack.callback(delattr, module, name)
            else:
                stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


def patch_embedding(
    module: nn.Module, table: torch.Tensor, dtype: torch.dtype, device: torch.device
) -> list[Patch]:
    """Convert only the rows of `table` that a batch uses, so that the table stays on disk."""
    forward = module.forward

    def select_rows(ids: torch.Tensor) -> nn.Parameter:
        return nn.Parameter(table[ids.cpu()].to(device, dtype), requires_grad=False)

    def embed_tokens(input_ids: torch.Tensor) -> torch.Tensor:
        unique_ids, row_indices = input_ids.unique(return_inverse=True)
        module.weight = select_rows(unique_ids)
        return forward(row_indices)

    first_row = select_rows(torch.tensor([0]))
    values = {"forward": embed_tokens, "weight": first_row, "padding_idx": None}
    return [(module, name, value) for name, value in values.items()]


def patch_input_dtype(module: nn.Module, dtype: torch.dtype) -> Patch:
    forward = module.forward

    def cast_input(hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return forward(hidden_states.to(dtype), *args, **kwargs)

    return module, "forward", cast_input


def patch_int16_product(module: nn.Linear) -> Patch:
    """The module's parameters are read on the first call, when they are loaded."""

    @cache
    def get_projection() -> Projection:
        return Projection(module.weight, module.bias, allows_int16=True)

    return module, "forward", lambda inputs: get_projection().apply(inputs)
