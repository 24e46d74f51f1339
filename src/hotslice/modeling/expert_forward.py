"""Intercepting the call of a layer's routed experts, and computing one expert by itself."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from hotslice.modeling.layer_patching import Patch
from hotslice.modeling.projections import Projection

PROJECTION_PARAMETERS = tuple(
    f"{projection}_proj{suffix}"
    for projection in ("gate_up", "up", "down")
    for suffix in ("", "_bias")
)
# Takes hidden states [tokens, width], and expert ids and gate weights [tokens, top k].
ExpertsFunction = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def find_experts_modules(parent: nn.Module) -> list[nn.Module]:
    """`has_gate` is set by transformers' `use_experts_implementation`."""
    return [
        module
        for name, module in parent.named_modules()
        if "shared" not in name and (hasattr(module, "has_gate") or _is_llama4(module))
    ]


def patch_experts(layer: nn.Module, experts: nn.Module, function: ExpertsFunction) -> Patch:
    """Make `layer` call `function` with its router's own ids and weights."""
    if not _is_llama4(experts):
        return experts, "forward", function
    # Llama 4 runs every expert on every token, so its experts never receive the ids.
    block: Any = next(module for module in layer.modules() if experts in module.children())

    def run_block(hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden_states = hidden_states.flatten(0, -2)
        scores, logits = block.router(hidden_states)
        ids = logits.topk(block.top_k).indices
        output = function(hidden_states, ids, scores.gather(1, ids))
        return output + block.shared_expert(hidden_states), logits

    return block, "forward", run_block


class ExpertMlp:
    """One expert, computed as transformers' `grouped_mm_experts_forward` computes all of them."""

    def __init__(self, experts: Any, expert_id: int, projections: Mapping[str, Projection]) -> None:
        self._experts, self._expert_id = experts, expert_id
        self._up, self._down = projections["up_proj"], projections["down_proj"]
        self._has_gate = "gate_proj" in projections
        if self._has_gate:
            axis = 0 if getattr(experts, "is_concatenated", True) else 1
            self._up = _fuse_projections(projections["gate_proj"], self._up, axis)

    def compute_contribution(self, inputs: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        """Return the float32 term that the expert adds to the layer's output, for each row."""
        experts, gates = self._experts, gates[:, None]
        if _is_llama4(experts):  # It applies the gate weight to the expert's input.
            gate, up = self._up.apply(inputs * gates.to(inputs.dtype)).chunk(2, dim=-1)
            return self._down.apply(experts.act_fn(gate) * up).float()
        activate = experts._apply_gate if self._has_gate else experts.act_fn
        outputs = self._down.apply(activate(self._up.apply(inputs)))
        if getattr(experts, "has_post_expert_norm", False):
            ids = torch.full((len(inputs),), self._expert_id, device=inputs.device)
            outputs = experts._apply_post_expert_norm(outputs, ids)
        return outputs.float().mul_(gates)


def _fuse_projections(gate: Projection, up: Projection, axis: int) -> Projection:
    """Concatenate the outputs if `axis` is 0, and interleave them if it is 1."""

    def fuse_tensors(*tensors: torch.Tensor) -> torch.Tensor:
        return torch.stack(tensors, axis).flatten(0, 1)

    bias = None if gate.bias is None or up.bias is None else fuse_tensors(gate.bias, up.bias)
    return Projection(fuse_tensors(gate.weight, up.weight), bias, up.allows_int16)


def _is_llama4(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"
