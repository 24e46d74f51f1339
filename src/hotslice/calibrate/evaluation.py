"""Comparing the next-token distributions of the full model and of each pruned one."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from hotslice.calibrate.activation_cache import ActivationCache
from hotslice.calibrate.batches import Batch
from hotslice.calibrate.candidates import Candidate
from hotslice.calibrate.cost import LOGIT_ROWS
from hotslice.calibrate.layer_runner import format_output_name
from hotslice.calibrate.quality import Loss, Measurement
from hotslice.modeling.layer_model import LayerModel
from hotslice.modeling.layer_replay import LayerCall


def measure_losses(
    model: LayerModel,
    cache: ActivationCache,
    batches: Sequence[Batch],
    candidates: Sequence[Candidate],
) -> list[Measurement]:
    """`cache` holds the last layer's output for the full model, and then for each candidate."""
    sums: dict[tuple[str, Candidate], torch.Tensor] = defaultdict(lambda: torch.zeros(4).double())
    token_counts: Counter[str] = Counter()
    for batch_index, batch in enumerate(batches):
        names = [format_output_name(index, batch_index) for index in range(len(candidates) + 1)]
        full, *pruned = (
            LayerCall(model, model.layer_count, batch.input_ids, cache.read_output(name))
            for name in names
        )
        input_ids = batch.input_ids.flatten().to(model.device)
        positions = torch.arange(len(input_ids), device=model.device).view(batch.input_ids.shape)
        for tokens in positions[:, :-1].flatten().split(LOGIT_ROWS):
            token_counts[batch.domain] += len(tokens)
            targets = input_ids[tokens + 1, None]
            before = full.compute_logits(tokens).log_softmax(1)
            probabilities, top_tokens = before.exp(), before.argmax(1)
            for candidate, call in zip(candidates, pruned, strict=True):
                after = call.compute_logits(tokens).log_softmax(1)
                terms = [
                    -before.gather(1, targets),
                    -after.gather(1, targets),
                    # Padding in the vocabulary can have logits of minus infinity.
                    (before - after).mul_(probabilities).masked_fill_(probabilities == 0, 0).sum(1),
                    after.argmax(1) == top_tokens,
                ]
                sums[batch.domain, candidate] += torch.stack(
                    [t.double().sum() for t in terms]
                ).cpu()
    measurements = []
    for (domain, candidate), totals in sums.items():
        means = totals / token_counts[domain]
        perplexities, (kl, agreement) = means[:2].exp().tolist(), means[2:].tolist()
        if not all(map(math.isfinite, [*perplexities, kl])):
            raise model.build_error("its logits are not finite")
        loss = Loss(perplexities[0], perplexities[1], max(kl, 0.0), agreement, token_counts[domain])
        measurements.append(Measurement(domain, *candidate, loss))
    return measurements
