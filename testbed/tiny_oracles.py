"""What a live transformers model says about its experts, without going through hotslice."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

ExpertKey = tuple[int, int, str]  # layer, expert, projection

_EXPERT_CLASS = re.compile(r"(?<!Parallel)Experts$|JetMoeMoE")
_NOT_ROUTED = re.compile(r"shared|vis(?:ion|ual)|audio|talker|\.encoder\.language_model")


def find_expert_modules(model: nn.Module) -> dict[int, tuple[str, nn.Module]]:
    """By layer: the name and the module of the language model's routed experts."""
    return {
        int(index[1]): (name, module)
        for name, module in model.named_modules()
        if _EXPERT_CLASS.search(type(module).__name__)
        and not _NOT_ROUTED.search(f".{name}")
        and (index := re.search(r"\.(\d+)\.", name))
    }


def get_live_experts(model: nn.Module) -> dict[ExpertKey, torch.Tensor]:
    """Every projection as [out, in], in the way that the expert modules declare or apply them."""
    return {
        (layer, expert, projection): matrix
        for layer, (_, module) in find_expert_modules(model).items()
        for projection, stack in _get_projection_stacks(module).items()
        for expert, matrix in enumerate(stack.detach())
    }


def _get_projection_stacks(module: Any) -> dict[str, torch.Tensor]:
    if type(module).__name__ == "DbrxExperts":
        gate, up, down = (
            stack.unflatten(0, (module.num_experts, -1))
            for stack in (module.mlp.w1, module.mlp.v1, module.mlp.w2)
        )
        return {"gate_proj": gate, "up_proj": up, "down_proj": down.mT}
    if type(module).__name__ == "JetMoeMoE":
        first, down = module.input_linear.weight, module.output_linear.weight
    else:
        first = module.gate_up_proj if getattr(module, "has_gate", True) else module.up_proj
        down = module.down_proj
    if getattr(module, "is_transposed", type(module).__name__ == "Llama4TextExperts"):
        first, down = first.mT, down.mT
    if not getattr(module, "has_gate", True):
        return {"up_proj": first, "down_proj": down}
    is_concatenated = getattr(module, "is_concatenated", True)
    gate, up = first.chunk(2, dim=1) if is_concatenated else (first[:, ::2], first[:, 1::2])
    return {"gate_proj": gate, "up_proj": up, "down_proj": down}


@contextmanager
def mask_routers(model: nn.Module, kept: Mapping[int, Sequence[int]]) -> Iterator[None]:
    """Give every expert outside `kept` a router logit, and a selection bias, of minus infinity."""
    dropped_by_weight = {}
    with ExitStack() as restore:
        for layer, (name, module) in find_expert_modules(model).items():
            count = len(_get_projection_stacks(module)["down_proj"])
            dropped = [expert for expert in range(count) if expert not in kept[layer]]
            block = model.get_submodule(name.rpartition(".")[0])
            for key, tensor in block.state_dict().items():
                if re.search(r"correction_bias|expert_bias|balancing_biases", key):
                    restore.callback(tensor.copy_, tensor.clone())
                    tensor[..., dropped] = -math.inf
                elif re.fullmatch(r"(gate|router)\.((?!down_proj|fc\d|norm).)*weight", key):
                    dropped_by_weight[tensor.data_ptr()] = dropped
        with _MaskedLogits(dropped_by_weight):
            yield


class _MaskedLogits(TorchFunctionMode):
    """Masks outputs of `linear` for the weights at the given addresses."""

    def __init__(self, dropped_by_weight: dict[int, list[int]]) -> None:
        super().__init__()
        self._dropped = dropped_by_weight

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is nn.functional.linear and args[1].data_ptr() in self._dropped:
            result[..., self._dropped[args[1].data_ptr()]] = -math.inf
        return result
