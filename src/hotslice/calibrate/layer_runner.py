"""Passing batches through one loaded layer, with the tokens of all of them pooled by expert."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from hotslice.calibrate.activation_cache import ActivationCache
from hotslice.calibrate.batches import Batch
from hotslice.calibrate.devices import ComputeSettings
from hotslice.calibrate.expert_pool import ExpertPool
from hotslice.calibrate.scores import ExpertScore
from hotslice.calibrate.scratch import Scratch
from hotslice.calibrate.weight_stream import WeightStream
from hotslice.modeling.expert_routing import RouterTensors, prune_router
from hotslice.modeling.layer_model import LayerModel
from hotslice.modeling.layer_replay import LayerCall, LayerOutput, RecordedCalls, move_tensors


@dataclass(frozen=True)
class LayerRunner:
    """Layer `index`, whose dense weights are loaded."""

    model: LayerModel
    weights: WeightStream
    index: int
    router: RouterTensors
    compute: ComputeSettings
    scratch_directory: Path

    def run_batches(
        self,
        cache: ActivationCache,
        batches: Sequence[Batch],
        variants: Sequence[Sequence[int] | None] = (None,),
    ) -> dict[int, ExpertScore]:
        """Write each batch's output to `cache`, once for each variant of the layer.

        A variant is the ids of the experts that are kept, or None for all of them.
        """
        with self.model.translate_errors(), torch.no_grad():
            if self.index in self.model.experts:
                with Scratch(
                    self.scratch_directory, self.compute.device, self.compute.scratch_memory
                ) as scratch:
                    return self._run_moe_layer(cache, batches, variants, scratch)
            for name, batch, _ in self._iter_work(batches, variants):
                self._write_output(
                    cache, name, batch, self._prepare_call(cache, name, batch).run_layer()
                )
        return {}

    def _run_moe_layer(
        self,
        cache: ActivationCache,
        batches: Sequence[Batch],
        variants: Sequence[Sequence[int] | None],
        scratch: Scratch,
    ) -> dict[int, ExpertScore]:
        lookahead = self.model.get_lookahead(self.index)
        token_count = len(variants) * sum(b.input_ids[:, lookahead:].numel() for b in batches)
        pool, pending = None, deque[tuple[slice, RecordedCalls]]()
        for name, batch, original_ids in self._iter_work(batches, variants):
            call = self._prepare_call(cache, name, batch)
            routing, recorded = call.run_until_experts(scratch.save_tensor)
            inputs, ids, gates = (tensor.flatten(0, -2) for tensor in routing)
            pool = pool or ExpertPool(scratch, token_count, inputs.shape[1], self.compute.dtype)
            ids = ids if original_ids is None else original_ids[ids]
            pending.append((pool.add_tokens(inputs, ids, gates), recorded))
        if pool is None:
            return {}
        load_expert = partial(self.weights.load_expert, self.index)
        scores = pool.run_experts(load_expert, self.compute.tile_rows)
        for name, batch, _ in self._iter_work(batches, variants):
            rows, recorded = pending.popleft()
            call = self._prepare_call(cache, name, batch)
            output = call.resume_after_experts(pool.read_outputs(rows), recorded)
            self._write_output(cache, name, batch, output)
        return scores

    def _iter_work(
        self, batches: Sequence[Batch], variants: Sequence[Sequence[int] | None]
    ) -> Iterator[tuple[str, Batch, torch.Tensor | None]]:
        """Yield each batch of each variant while the router is cut to that variant."""
        for variant_index, kept in enumerate(variants):
            with (
                nullcontext()
                if kept is None
                else prune_router(self.model, self.index, self.router, kept)
            ) as original_ids:
                for batch_index, batch in enumerate(batches):
                    if batch.input_ids.shape[1] > self.model.get_lookahead(self.index):
                        yield format_output_name(variant_index, batch_index), batch, original_ids

    def _prepare_call(self, cache: ActivationCache, name: str, batch: Batch) -> LayerCall:
        return LayerCall(self.model, self.index, batch.input_ids, cache.read_output(name))

    def _write_output(
        self, cache: ActivationCache, name: str, batch: Batch, output: LayerOutput
    ) -> None:
        if self.index == 0 and name == format_output_name(0, 0):
            LayerCall(self.model, 0, batch.input_ids, output).check_layer_order()
        cache.write_output(name, move_tensors(output, "cpu"))


def format_output_name(variant_index: int, batch_index: int) -> str:
    return f"{variant_index}-{batch_index}.pt"
