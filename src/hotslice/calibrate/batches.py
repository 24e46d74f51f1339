"""Sequences of equal length, stacked into batches."""

from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

import torch

from hotslice.calibrate.datasets import Sequences


class Batch(NamedTuple):
    """There is no padding, which would change what some sparse attention layers select."""

    domain: str
    input_ids: torch.Tensor  # [sequences, length]


def build_batches(domains: Mapping[str, Sequences], batch_tokens: int) -> list[Batch]:
    return [
        Batch(domain, input_ids)
        for domain, sequences in domains.items()
        for length, rows in groupby(sorted(sequences, key=len, reverse=True), key=len)
        for input_ids in torch.tensor(list(rows)).split(max(batch_tokens // length, 1))
    ]
