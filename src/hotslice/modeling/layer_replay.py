"""Running one decoder layer inside the model's own forward pass.

Earlier layers are replaced by stubs that return a cached output, and the pass is interrupted after
the layer. Masks, rotary tables and the arguments of the layer therefore remain the model's own.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from hotslice.modeling.expert_forward import patch_experts
from hotslice.modeling.layer_model import LayerModel
from hotslice.modeling.layer_patching import Patch, patch_attributes

LayerOutput = Any  # what a decoder layer returns: a tensor, or a tuple that holds tensors
Routing = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # the arguments of an `ExpertsFunction`
LoadTensor = Callable[[], torch.Tensor]
# By module: the result of each of its calls, with a `LoadTensor` for each tensor.
RecordedCalls = dict[nn.Module, list[Any]]


class _Interrupt(BaseException):
    """Ends a forward pass. It is no `Exception`, so the model's code cannot catch it."""


class LayerCall:
    """Layer `index` on one batch. `previous` is the output of the layer before it."""

    def __init__(
        self, model: LayerModel, index: int, input_ids: torch.Tensor, previous: LayerOutput
    ) -> None:
        self._model, self._index = model, index
        self._input_ids = input_ids.to(model.device)
        self._previous = move_tensors(previous, model.device)

    def run_layer(self, patches: Iterable[Patch] = ()) -> LayerOutput:
        layer = self._model.layers[self._index]
        return self._capture(layer, layer.forward, patches, self._run_model)

    def run_until_experts(
        self, save_tensor: Callable[[torch.Tensor], LoadTensor]
    ) -> tuple[Routing, RecordedCalls]:
        """Run up to the routed experts, and record the costly calls that precede them."""
        layer, experts = self._model.layers[self._index], self._model.experts[self._index]
        calls: RecordedCalls = {}
        routing: list[torch.Tensor] = []

        def record_call(module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
            result = forward(*args, **kwargs)
            calls.setdefault(module, []).append(_map_leaves(save_tensor, result))
            return result

        def stop_at_experts(*args: torch.Tensor) -> torch.Tensor:
            routing.extend(args)
            raise _Interrupt

        recorded = _list_recorded_modules(layer, experts)
        patches = [(m, "forward", partial(record_call, m, m.forward)) for m in recorded]
        self._run_model([*patches, patch_experts(layer, experts, stop_at_experts)])
        hidden_states, ids, gates = routing
        return (hidden_states, ids, gates), calls

    def resume_after_experts(self, output: torch.Tensor, calls: RecordedCalls) -> LayerOutput:
        """Finish the layer, given the routed experts' `output` and the recorded `calls`."""
        layer, experts = self._model.layers[self._index], self._model.experts[self._index]

        def replay_call(module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
            if not calls[module]:
                return forward(*args, **kwargs)
            return _map_leaves(lambda load: load(), calls[module].pop(0), FunctionType)

        def return_output(hidden_states: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
            return output.to(hidden_states).view_as(hidden_states)

        patches = [(m, "forward", partial(replay_call, m, m.forward)) for m in calls]
        return self.run_layer([*patches, patch_experts(layer, experts, return_output)])

    def compute_logits(self, token_indices: torch.Tensor) -> torch.Tensor:
        """Return [tokens, vocabulary] for some flat token indices. `index` is the layer count."""
        head = self._model.head
        forward = head.forward

        def project_tokens(hidden_states: torch.Tensor) -> torch.Tensor:
            return forward(hidden_states.flatten(0, 1)[token_indices][None])

        return self._run_decoder([(head, "forward", project_tokens)]).logits[0].float()

    def check_layer_order(self) -> None:
        """Refuse a model that repeats or reorders layers. `previous` may be any layer's output."""
        order: list[int] = []

        def record_index(index: int, *_: Any, **__: Any) -> LayerOutput:
            order.append(index)
            return self._previous

        layers = enumerate(self._model.layers[: self._model.layer_count])
        patches = [(layer, "forward", partial(record_index, index)) for index, layer in layers]
        self._capture(self._model.head, lambda _: None, patches, self._run_decoder)
        if order != list(range(self._model.layer_count)):
            raise self._model.build_error("it does not run each layer once, in order")

    def _capture(
        self, module: nn.Module, forward: Any, patches: Iterable[Patch], run: Callable[..., Any]
    ) -> Any:
        """Return the result of `forward` where `run` calls `module`."""
        results = []

        def stop_after_call(*args: Any, **kwargs: Any) -> None:
            results.append(forward(*args, **kwargs))
            raise _Interrupt

        run([*patches, (module, "forward", stop_after_call)])
        return results.pop()

    def _run_model(self, patches: list[Patch]) -> None:
        if not (lookahead := self._model.get_lookahead(self._index)):
            self._run_decoder(patches)
            return
        mtp_model, hidden_states = self._model.mtp_model, self._previous
        # An MTP layer reads a position's final hidden state, and the token that follows it.
        if lookahead > 1:
            hidden_states = getattr(mtp_model, "shared_post_norm", nn.Identity())(hidden_states)
        elif not hasattr(mtp_model.layers[0], "hyper_connection_mixer"):
            decoder = self._model.decoder
            hidden_states = self._capture(decoder, decoder.forward, [], self._run_decoder)[0]
        input_ids = self._input_ids[:, lookahead:]
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)[None] + lookahead
        with patch_attributes(patches), suppress(_Interrupt), torch.no_grad():
            mtp_model.forward_layer(
                lookahead - 1, hidden_states[:, :-1], positions, None, input_ids
            )

    def _run_decoder(self, patches: list[Patch]) -> Any:
        # Only the last output is cached. The stubs of earlier layers return NaN, so that a model
        # that reads their outputs again fails instead of giving wrong scores.
        stale = _map_leaves(_fill_with_nan, self._previous)
        layers = self._model.layers[: self._index]
        stubs: list[Patch] = [(layer, "forward", lambda *_, **__: stale) for layer in layers]
        if layers:
            stubs[-1] = (layers[-1], "forward", lambda *_, **__: self._previous)
        with patch_attributes(stubs + patches), suppress(_Interrupt), torch.no_grad():
            return self._model.model(input_ids=self._input_ids, use_cache=False)


def move_tensors(output: LayerOutput, device: torch.device | str) -> LayerOutput:
    return _map_leaves(lambda tensor: tensor.to(device), output)


def _map_leaves(function: Callable[[Any], Any], value: Any, leaf_type: type = torch.Tensor) -> Any:
    """Unlike torch's pytree functions, this leaves no reference cycle that keeps tensors alive."""
    if isinstance(value, leaf_type):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_leaves(function, item, leaf_type) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_map_leaves(function, item, leaf_type) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def _fill_with_nan(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor.new_full((), torch.nan).expand_as(tensor) if tensor.is_floating_point() else tensor
    )


def _list_recorded_modules(parent: nn.Module, experts: nn.Module) -> list[nn.Module]:
    """The modules with matrices, such as attention, beside the path from `parent` to `experts`."""
    recorded = []
    for child in parent.children():
        if child is experts:
            continue
        if isinstance(child, nn.ModuleList) or experts in child.modules():
            recorded += _list_recorded_modules(child, experts)
        elif any(parameter.ndim > 1 for parameter in child.parameters()):
            recorded.append(child)
    return recorded
