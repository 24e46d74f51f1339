"""Giving the modules of a meta-device model their parameters, one stage at a time."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import nn

from hotslice.checkpoint.weight import TensorInfo
from hotslice.modeling.expert_forward import PROJECTION_PARAMETERS, find_experts_modules
from hotslice.modeling.layer_patching import (
    Patch,
    patch_embedding,
    patch_input_dtype,
    patch_int16_product,
)
from hotslice.modeling.meta_model import Loader

# A layer's index, the modules that every forward pass needs, or the output projection.
Stage = int | Literal["trunk", "head"]


def get_decoded_name(tensor_name: str) -> str:
    """A decoded matrix is named `weight`, whatever its codes and scales are named."""
    return f"{tensor_name.rpartition('.')[0]}.weight"


class StageLoader:
    """Tensors are dense, and have their checkpoint names.

    A parameter belongs to the stage of the innermost module in `owners`, which may be None. The
    routed experts belong to no stage. The tensors of the `routers` keep their stored precision.
    """

    def __init__(
        self,
        model: Any,
        loader: Loader,
        owners: Mapping[nn.Module, Stage | None],
        routers: Mapping[str, TensorInfo],
        allows_int16: bool,
    ) -> None:
        self._model, self._loader, self._allows_int16 = model, loader, allows_int16
        self._parameters: dict[str, torch.Tensor] = model.state_dict()
        self._tied_pairs = [set(pair) for pair in model.all_tied_weights_keys.items()]
        self._float32_patterns = list(model._get_dtype_plan(model.config.dtype))
        self._float32_names = self._list_parameters(n for n in routers if routers[n].dtype == "F32")
        self._router_matrices = self._list_parameters(map(get_decoded_name, routers))
        self._stages = self._assign_stages(owners)

    def find_stages(self, tensor_name: str) -> set[Stage]:
        """Return the stages that need a tensor. A tied embedding serves two."""
        return {self._stages[n] for n in self._list_parameters([tensor_name]) if n in self._stages}

    def find_missing(self, tensor_names: Iterable[str]) -> set[str]:
        """Return the parameters that none of the tensors fills."""
        return self._stages.keys() - self._list_parameters(tensor_names)

    def build_stage_patches(
        self, stage: Stage, tensors: Mapping[str, torch.Tensor], device: torch.device
    ) -> list[Patch]:
        """Raises ValueError unless `tensors` fill the stage's parameters."""
        values = self._convert(tensors, stage)
        for name, owner in self._stages.items():
            shape = self._parameters[name].shape
            if owner == stage and (name not in values or values[name].shape != shape):
                raise ValueError(f"no tensor fills {name}, whose shape is {list(shape)}")
        return self._build_patches(values, device)

    def build_override_patches(
        self, stage: Stage, tensors: Mapping[str, torch.Tensor], device: torch.device
    ) -> list[Patch]:
        """Replace some of a loaded stage's parameters. Their shapes may change."""
        return self._build_patches(self._convert(tensors, stage), device)

    def _convert(
        self, tensors: Mapping[str, torch.Tensor], stage: Stage
    ) -> dict[str, torch.Tensor]:
        needed = {name: t for name, t in tensors.items() if stage in self.find_stages(name)}
        values = self._loader.convert(needed)
        values = {
            t: value for name, value in values.items() for t in self._add_tied({name})
        } | values
        return {name: value for name, value in values.items() if self._stages.get(name) == stage}

    def _build_patches(self, values: dict[str, torch.Tensor], device: torch.device) -> list[Patch]:
        patches: list[Patch] = []
        for name, value in values.items():
            path, _, attribute = name.rpartition(".")
            module, dtype = self._model.get_submodule(path), self._parameters[name].dtype
            if isinstance(module, nn.Embedding) and module is self._model.get_input_embeddings():
                patches += patch_embedding(module, value, dtype, device)
                continue
            # Rounding a router's bias to BF16 can change nearly every token's experts.
            if name in self._float32_names:
                if value.ndim == 2 and dtype != torch.float32:
                    patches.append(patch_input_dtype(module, torch.float32))
                dtype = torch.float32
            elif dtype.is_floating_point and any(p in name for p in self._float32_patterns):
                dtype = torch.float32
            value = value.to(device, dtype)
            if isinstance(getattr(module, attribute), nn.Parameter):
                value = nn.Parameter(value, requires_grad=False)
            patches.append((module, attribute, value))
            if self._allows_int16 and self._is_layer_projection(name, module):
                patches.append(patch_int16_product(module))
        return patches

    def _is_layer_projection(self, name: str, module: nn.Module) -> bool:
        """Routers and logits are never rounded to int16."""
        is_matrix = type(module) is nn.Linear and name.endswith(".weight")
        is_in_layer = isinstance(self._stages[name], int)
        return is_matrix and is_in_layer and name not in self._router_matrices

    def _list_parameters(self, tensor_names: Iterable[str]) -> set[str]:
        routes = filter(None, map(self._loader.find_route, tensor_names))
        return self._add_tied({n for r in routes for n in self._loader.list_filled_parameters(r)})

    def _add_tied(self, names: set[str]) -> set[str]:
        return names.union(*(pair for pair in self._tied_pairs if pair & names))

    def _assign_stages(self, owners: Mapping[nn.Module, Stage | None]) -> dict[str, Stage]:
        paths = {module: path for path, module in self._model.named_modules()}
        prefixes = {"": None} | {paths[module]: stage for module, stage in owners.items()}
        for experts in find_experts_modules(self._model):
            prefixes |= dict.fromkeys(f"{paths[experts]}.{name}" for name in PROJECTION_PARAMETERS)
        stages = {}
        for name in self._parameters:
            prefix = name
            while prefix not in prefixes:
                prefix = prefix.rpartition(".")[0]
            if (stage := prefixes[prefix]) is not None:
                stages[name] = stage
        return stages
