"""The limits that a model puts on its calibration text."""

from collections.abc import Iterator
from typing import Any

from hotslice.calibrate.datasets import Dataset, Sequences, count_tokens
from hotslice.checkpoint.model_config import ModelConfig
from hotslice.errors import HotsliceError

MIN_TOKENS_PER_EXPERT = 16


def check_dataset(dataset: Dataset, model_config: ModelConfig) -> None:
    """Refuse too few tokens, and sequences that the model's context cannot hold."""
    expert_count, top_k = model_config.expert_count or 1, model_config.top_k or 1
    required = -(-MIN_TOKENS_PER_EXPERT * expert_count // top_k)
    if (available := count_tokens(*dataset.calibration.values())) < required:
        raise HotsliceError(
            f"The calibration text gives {available:,} tokens, but at least {required:,} are "
            f"needed to reach {expert_count} experts when the router selects {top_k} for each "
            "token. Add text to `calibration.text`, or raise `calibration.max_tokens`."
        )
    for domain, sequences in _list_domains(dataset):
        length = max(map(len, sequences))
        if (limit := limit_to_context(length, model_config)) < length:
            raise HotsliceError(
                f"{domain} has a record with {length:,} `input_ids`, but the model's context "
                f"length is {limit:,} tokens. Split the record."
            )


def check_token_ids(dataset: Dataset, vocabulary_size: int) -> None:
    for domain, sequences in _list_domains(dataset):
        if (largest := max(map(max, sequences))) >= vocabulary_size:
            raise HotsliceError(
                f"{domain} has the token id {largest}, but the model's vocabulary has "
                f"{vocabulary_size} tokens. Tokenize the text with this model's tokenizer."
            )


def limit_to_context(length: int, model_config: ModelConfig) -> int:
    """Beyond its context length a model still computes, but its routing is meaningless."""
    positions = model_config.get_int("max_position_embeddings") or 0
    # Some configs give the length before RoPE scaling.
    factors = [
        factor
        for section in model_config.sections
        for key in ("rope_parameters", "rope_scaling")
        for factor in _iter_rope_factors(section.get(key))
    ]
    return int(min(length, positions * max([1, *factors]))) if positions > 1 else length


def _iter_rope_factors(parameters: Any) -> Iterator[float]:
    """The parameters may be nested by layer type."""
    for key, value in parameters.items() if isinstance(parameters, dict) else ():
        if key == "factor" and isinstance(value, int | float):
            yield value
        yield from _iter_rope_factors(value)


def _list_domains(dataset: Dataset) -> list[tuple[str, Sequences]]:
    return [*dataset.calibration.items(), *dataset.held_out.items()]
