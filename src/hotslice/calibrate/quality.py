"""The loss that each candidate selection causes on held-out text, and quality.tsv."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import msgspec

from hotslice.calibrate.scores import CRITERIA
from hotslice.files import encode_table


class Loss(msgspec.Struct, frozen=True):
    perplexity_before: float
    perplexity_after: float
    kl: float  # KL(full ‖ pruned), in nats per token
    top1_agreement: float
    token_count: int


class Measurement(msgspec.Struct, frozen=True):
    domain: str
    keep: str
    field: str
    loss: Loss


def combine_losses(losses: Sequence[Loss]) -> Loss:
    """Domains have equal weight, as they have in the calibration text."""
    return Loss(
        math.exp(fmean(math.log(loss.perplexity_before) for loss in losses)),
        math.exp(fmean(math.log(loss.perplexity_after) for loss in losses)),
        fmean(loss.kl for loss in losses),
        fmean(loss.top1_agreement for loss in losses),
        sum(loss.token_count for loss in losses),
    )


def compute_loss_by_field(measurements: Sequence[Measurement], keep: str) -> dict[str, Loss]:
    losses = defaultdict(list)
    for measurement in measurements:
        if measurement.keep == keep:
            losses[measurement.field].append(measurement.loss)
    return {field: combine_losses(values) for field, values in losses.items()}


def choose_criterion(losses: dict[str, Loss]) -> str:
    return min(losses, key=lambda field: losses[field].kl, default=CRITERIA[0])


def encode_quality(
    measurements: Sequence[Measurement], keep: str | None, field: str | None
) -> bytes:
    """`keep` and `field` are those of the selection that is made."""
    rows = (
        (
            m.domain,
            m.keep,
            m.field,
            str((m.keep, m.field) == (keep, field)).lower(),
            *(
                float(f"{value:.7g}") if isinstance(value, float) else value
                for value in msgspec.structs.astuple(m.loss)
            ),
        )
        for m in measurements
    )
    return encode_table(("domain", "keep", "field", "selected", *Loss.__struct_fields__), rows)
