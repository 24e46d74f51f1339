"""The tokens of every batch, grouped by expert so that each expert is decoded once."""

from collections.abc import Callable

import torch

from hotslice.calibrate.scores import ExpertScore
from hotslice.calibrate.scratch import Scratch
from hotslice.modeling.expert_forward import ExpertMlp
from hotslice.modeling.expert_routing import NO_EXPERT


class ExpertPool:
    def __init__(self, scratch: Scratch, token_count: int, width: int, dtype: torch.dtype) -> None:
        self._open_inputs = scratch.allocate_tensor((token_count, width), dtype)
        self._open_outputs = scratch.allocate_tensor((token_count, width), torch.float32)
        self._ids: list[torch.Tensor] = []
        self._gates: list[torch.Tensor] = []
        self._row_count = 0

    def add_tokens(self, inputs: torch.Tensor, ids: torch.Tensor, gates: torch.Tensor) -> slice:
        """Return the rows that the tokens occupy."""
        rows = slice(self._row_count, self._row_count + len(inputs))
        self._open_inputs()[rows] = inputs
        self._open_outputs()[rows] = 0
        # Some routers fill unused slots with an arbitrary id and a weight of zero.
        self._ids.append(ids.masked_fill(gates == 0, NO_EXPERT).int())
        self._gates.append(gates.float())
        self._row_count = rows.stop
        return rows

    def read_outputs(self, rows: slice) -> torch.Tensor:
        return self._open_outputs()[rows]

    def run_experts(
        self, load_expert: Callable[[int], ExpertMlp], tile_rows: int
    ) -> dict[int, ExpertScore]:
        """Sum the experts' contributions, and return the scores of those that received tokens."""
        ids, gates = torch.cat(self._ids), torch.cat(self._gates).flatten()
        sorted_ids, order = ids.flatten().sort(stable=True)
        experts, counts = (t.tolist() for t in sorted_ids.unique_consecutive(return_counts=True))
        scores = {}
        for expert, slots in zip(experts, order.split(counts), strict=True):
            if expert != NO_EXPERT:
                rows = slots // ids.shape[1]
                scores[expert] = self._run_expert(
                    load_expert(expert), rows, gates[slots], tile_rows
                )
        return scores

    def _run_expert(
        self, mlp: ExpertMlp, rows: torch.Tensor, gates: torch.Tensor, tile_rows: int
    ) -> ExpertScore:
        tile_norms, tile_count = [], -(-len(rows) // tile_rows)
        for tile, tile_gates in zip(rows.chunk(tile_count), gates.chunk(tile_count), strict=True):
            inputs, outputs = self._open_inputs(), self._open_outputs()
            selected = inputs.index_select(0, tile.to(inputs.device)).to(tile.device)
            contribution = mlp.compute_contribution(selected, tile_gates)
            outputs.index_add_(0, tile.to(outputs.device), contribution.to(outputs.device))
            tile_norms.append(torch.linalg.vector_norm(contribution, dim=1))
        norms = torch.cat(tile_norms).double()
        values = [gates.double().sum(), norms.mean(), norms.square().sum(), norms.max()]
        return ExpertScore(len(rows), *torch.stack(values).tolist())
