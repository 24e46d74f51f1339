"""Match a save's keys to a model's, and fill the model in place."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hotslice.errors import HotsliceError
from hotslice.formatting import format_list
from hotslice.training.items import ItemReader
from hotslice.training.metadata import SavedItem, SavedTensor

# What torch.compile, activation checkpointing and FSDP put into names, on either side.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


@dataclass(frozen=True)
class LoadResult:
    unused_keys: list[str]
    saved_dtypes: set[torch.dtype]


@dataclass(frozen=True)
class _StateLeaf:
    """A value of a state dict, where extra state may be nested."""

    name: str
    container: Any
    key: Any

    @property
    def value(self) -> Any:
        return self.container[self.key]


def load_weights(
    model: nn.Module,
    directory: Path,
    items: dict[str, SavedItem],
    param_dtype: torch.dtype | None,
    device: torch.device,
) -> LoadResult:
    saved = {_strip_wrappers(key): item for key, item in items.items()}
    if len(saved) < len(items):
        raise HotsliceError(
            f"{directory} holds a key both with and without a wrapper such as '_orig_mod'. "
            "Save one state dict under 'model'."
        )
    # Casting first rounds each value once, and frees the wider copy before any is read.
    _materialize_tensors(model, param_dtype, device)
    state = model.state_dict(keep_vars=True)
    leaves = list(_iter_leaves(state))
    _check_match(leaves, saved, directory)

    reader = ItemReader(directory)
    filled: dict[int, str] = {}
    with torch.no_grad():
        for leaf in leaves:
            item = saved.get(leaf.name)
            if isinstance(item, SavedTensor):
                first = filled.setdefault(id(leaf.value), leaf.name)
                _fill_tensor(leaf, item, reader, tied_to=first if first != leaf.name else None)
            elif item is not None:
                leaf.container[leaf.key] = reader.read_object(leaf.name, item)
    if _needs_load_state_dict(model, leaves):
        model.load_state_dict(state)
    return LoadResult(sorted(saved.keys() - {leaf.name for leaf in leaves}), reader.dtypes)


def _needs_load_state_dict(model: nn.Module, leaves: list[_StateLeaf]) -> bool:
    """Only extra state and hooks do, and it takes time quadratic in a module's children."""
    tensor_ids = set(map(id, [*model.parameters(), *model.buffers()]))
    return any(id(leaf.value) not in tensor_ids for leaf in leaves) or any(
        module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
        or type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
        or type(module).load_state_dict is not nn.Module.load_state_dict
        for module in model.modules()
    )


def _strip_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _iter_leaves(container: Any, prefix: str = "") -> Iterator[_StateLeaf]:
    """The leaves of a state dict, flattened as torch.distributed.checkpoint does."""
    for key in container if isinstance(container, Mapping) else range(len(container)):
        if _is_nested(container[key]):
            yield from _iter_leaves(container[key], f"{prefix}{key}.")
        else:
            yield _StateLeaf(_strip_wrappers(f"{prefix}{key}"), container, key)


def _is_nested(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, torch.Tensor) or _is_nested(item) for item in value)
    return isinstance(value, Mapping)


def _materialize_tensors(
    model: nn.Module, param_dtype: torch.dtype | None, device: torch.device
) -> None:
    """Put each tensor on the device in its final dtype, keeping its identity and so its ties."""
    to_load = {id(value) for value in model.state_dict(keep_vars=True).values()}
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if hasattr(tensor, "device_mesh"):
            raise HotsliceError(f"{name!r} is sharded. Return the model without fully_shard.")
        if nn.parameter.is_lazy(tensor):
            raise HotsliceError(f"{name!r} has no shape yet. Run the model once in build_model.")
        is_cast = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        dtype = param_dtype if param_dtype and is_cast else tensor.dtype
        if id(tensor) not in to_load:
            if tensor.is_meta:
                raise HotsliceError(
                    f"{name!r} is on the meta device, and no checkpoint holds it because it is "
                    "not in the state dict. Compute it on a real device in build_model."
                )
            tensor.data = tensor.data.to(device, dtype)
        elif tensor.is_meta:
            real = torch.empty_like(tensor, dtype=dtype, device=device)
            if isinstance(tensor, nn.Parameter):
                real = nn.Parameter(real, tensor.requires_grad)
            vars(real).update(vars(tensor))
            torch.utils.swap_tensors(tensor, real)
        elif (tensor.dtype, tensor.device) != (dtype, device):
            tensor.data = torch.empty_like(tensor, dtype=dtype, device=device)


def _check_match(leaves: list[_StateLeaf], saved: dict[str, SavedItem], directory: Path) -> None:
    # A tied tensor needs only one of its names.
    found = {id(s.value) for s in leaves if s.name in saved and isinstance(s.value, torch.Tensor)}
    if missing := [s.name for s in leaves if s.name not in saved and id(s.value) not in found]:
        unused = sorted(saved.keys() - {leaf.name for leaf in leaves})
        hint = (
            f" It has keys that the model lacks: {format_list(map(repr, unused))}."
            if unused
            else ""
        )
        raise HotsliceError(
            f"{directory} lacks {len(missing)} of the model's keys: {format_list(missing)}.{hint} "
            "Make build_model return the architecture that was trained."
        )
    pairs = [(leaf, saved[leaf.name]) for leaf in leaves if leaf.name in saved]
    mismatches = [
        f"{leaf.name} is {_format_shape(item)} there and {_format_shape(leaf.value)} in the model"
        for leaf, item in pairs
        if _format_shape(item) != _format_shape(leaf.value)
    ]
    if mismatches:
        raise HotsliceError(
            f"Shapes in {directory} do not match: {format_list(mismatches)}. "
            "Make build_model use the sizes that were trained."
        )
    if incomplete := [
        s.name for s, e in pairs if isinstance(e, SavedTensor) and not e.has_exact_coverage()
    ]:
        raise HotsliceError(
            f"The chunks in {directory} leave gaps or overlap in {format_list(incomplete)}. "
            "Save it again with every rank taking part."
        )


def _format_shape(value: Any) -> str:
    is_tensor = isinstance(value, torch.Tensor | SavedTensor)
    return str(list(value.shape)) if is_tensor else "not a tensor"


def _fill_tensor(
    leaf: _StateLeaf, saved: SavedTensor, reader: ItemReader, tied_to: str | None
) -> None:
    for part, values in reader.iter_pieces(leaf.name, saved, leaf.value.detach()):
        if not torch.can_cast(values.dtype, part.dtype):
            raise HotsliceError(
                f"{leaf.name} is {values.dtype} in {reader.directory}, which the model's "
                f"{part.dtype} cannot hold. Make build_model use the dtype that was trained."
            )
        if tied_to is None:
            part.copy_(values)
        elif not _has_same_values(part, values.to(part)):
            raise HotsliceError(
                f"The model ties {leaf.name} to {tied_to}, but they differ in {reader.directory}. "
                "Leave them untied in build_model."
            )


def _has_same_values(left: torch.Tensor, right: torch.Tensor) -> bool:
    return torch.equal(left, right) or bool(((left == right) | left.isnan() & right.isnan()).all())
