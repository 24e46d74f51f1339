"""Which of a model's tensors are checked, and this process's shard of each."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from hotslice.errors import HotsliceError
from hotslice.formatting import format_count
from hotslice.live.memory import copy_to_host
from hotslice.live.torch_internals import get_inner_tensors, get_shard_offsets, is_persistent_buffer

# The model computes these buffers, so a reload does not restore them.
DERIVED_BUFFER_SUBSTRINGS = ("cos_sin_cache", "inv_freq", "freqs_cis", "expert_mask_gpu")
VLLM_ATTENTION_SCALES = ("_q_scale", "_k_scale", "_v_scale", "_prob_scale")
SKIP_ATTRIBUTE = "_skip_weight_check"


class LocalShard(NamedTuple):
    """This process's part of a tensor, which is all of it unless it is a DTensor."""

    tensor: torch.Tensor
    global_shape: tuple[int, ...]
    offset: int | None = 0  # on axis 0; None if the tensor is sharded in another way

    def get_full_tensor(self) -> torch.Tensor | None:
        return self.tensor if self.offset == 0 and self.tensor.shape == self.global_shape else None

    def get_rows(self, start: int, count: int) -> torch.Tensor | None:
        """Return a range of the global tensor's axis 0, or None unless this shard has all of it."""
        if self.offset is None or not 0 <= start - self.offset <= len(self.tensor) - count:
            return None
        return self.tensor.narrow(0, start - self.offset, count)


@dataclass(frozen=True)
class ModelState:
    """A model's tensors by name. A tied tensor is listed under each of its names."""

    shards: dict[str, LocalShard]
    skipped_names: frozenset[str]
    config: dict[str, Any]

    def get_distinct_tensors(self) -> Iterable[torch.Tensor]:
        return {
            _get_view_key(shard.tensor): shard.tensor for shard in self.shards.values()
        }.values()

    def copy_to_host(self) -> "ModelState":
        copies = {_get_view_key(t): copy_to_host(t) for t in self.get_distinct_tensors()}
        shards = {
            name: shard._replace(tensor=copies[_get_view_key(shard.tensor)])
            for name, shard in self.shards.items()
        }
        return replace(self, shards=shards)

    def exclude_names(self, names: Collection[str]) -> "ModelState":
        return replace(self, shards={n: s for n, s in self.shards.items() if n not in names})

    def require_values(self) -> "ModelState":
        if names := [name for name, shard in self.shards.items() if shard.tensor.is_meta]:
            raise HotsliceError(
                f"The model has {format_count(len(names), 'tensor')} with no values (on the meta "
                f"device, or lazy), such as {names[0]}. Load the model first, or set "
                f"`{SKIP_ATTRIBUTE} = True` on them."
            )
        return self


def read_state(model: nn.Module) -> ModelState:
    """Return views of the model's own memory; nothing is copied."""
    shards: dict[str, LocalShard] = {}
    skipped_names = set()
    for prefix, module in model.named_modules(remove_duplicate=False):
        parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        for attribute, tensor in (parameters | buffers).items():
            name = f"{prefix}.{attribute}" if prefix else attribute
            is_derived = attribute in buffers and _is_derived_buffer(module, attribute)
            if is_derived or getattr(tensor, SKIP_ATTRIBUTE, False):
                skipped_names.add(name)
            else:
                shards.update(_unwrap_tensor(name, tensor))
    return ModelState(shards, frozenset(skipped_names), _find_config(model))


def _is_derived_buffer(module: nn.Module, name: str) -> bool:
    return (
        not is_persistent_buffer(module, name)
        or name in VLLM_ATTENTION_SCALES
        or any(substring in name for substring in DERIVED_BUFFER_SUBSTRINGS)
    )


def _unwrap_tensor(name: str, tensor: Any) -> Iterator[tuple[str, LocalShard]]:
    if nn.parameter.is_lazy(tensor):
        yield name, LocalShard(torch.empty(0, device="meta"), (0,))
    elif hasattr(tensor, "to_local"):
        for inner_name, shard in _unwrap_tensor(name, tensor.detach().to_local()):
            if inner_name == name:
                shard = LocalShard(shard.tensor, tuple(tensor.shape), _get_row_offset(tensor))
            yield inner_name, shard
    elif inner_tensors := get_inner_tensors(tensor):
        for attribute, inner_tensor in inner_tensors.items():
            yield from _unwrap_tensor(f"{name}.{attribute}", inner_tensor)
    elif tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise HotsliceError(
            f"{name} is a sparse, nested or torch.qint tensor, which cannot be checked. "
            f"Set `{SKIP_ATTRIBUTE} = True` on it."
        )
    else:
        view = tensor.detach()
        # torch implements almost no operator for its packed four-bit dtype.
        if view.dtype == torch.float4_e2m1fn_x2:
            view = view.view(torch.uint8)
        yield name, LocalShard(view, tuple(view.shape))


def _get_row_offset(dtensor: Any) -> int | None:
    from torch.distributed.tensor import Replicate, Shard

    if not all(placement in (Replicate(), Shard(0)) for placement in dtensor.placements):
        return None
    return next(iter(get_shard_offsets(dtensor)), 0)


def _get_view_key(tensor: torch.Tensor) -> tuple:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _find_config(model: nn.Module) -> dict[str, Any]:
    """Return the outermost `config`. A wrapper such as DistributedDataParallel has none."""
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if hasattr(config, "to_dict"):
            return config.to_dict()
        if isinstance(config, Mapping):
            return dict(config)
        if hasattr(config, "__dict__"):
            return dict(vars(config))
    return {}
