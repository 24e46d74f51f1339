"""Sampling token sequences from each domain, and splitting off the held-out ones."""

import heapq
import logging
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from hotslice.calibrate.documents import Document, list_files, read_documents
from hotslice.errors import HotsliceError
from hotslice.formatting import format_single_line

log = logging.getLogger(__name__)

HELD_OUT_DIVISOR = 10
_MIN_HELD_OUT_TOKENS = 1024  # for each domain
_TYPICAL_TOKEN_SIZE = 4  # in characters
_MAX_TOKEN_SIZE = 64  # in bytes of JSON, which bounds the text held in memory
# Some templates insert the current date, which would give other tokens to a resumed job.
_TEMPLATE_DATE = datetime(2026, 1, 1)

Sequences = list[list[int]]
LoadTokenizer = Callable[[], Any]


class Dataset(msgspec.Struct):
    """Token sequences by domain."""

    calibration: dict[str, Sequences]
    held_out: dict[str, Sequences]


class _Options(NamedTuple):
    sequence_length: int
    load_tokenizer: LoadTokenizer
    excluded: Collection[Path]


def count_tokens(*domains: Sequences) -> int:
    return sum(len(sequence) for sequences in domains for sequence in sequences)


def estimate_token_counts(
    text: Sequence[str], held_out: Sequence[str] | None, max_tokens: int, excluded: Collection[Path]
) -> tuple[int, int]:
    """Return upper limits of the calibration and the held-out tokens, without reading the text."""

    def limit_tokens(paths: Sequence[str], limit: int) -> int:
        files = [file for path in paths for file in list_files(Path(path), excluded)]
        if any(file.suffix.lower() in (".gz", ".parquet") for file in files):
            return limit
        return min(limit, sum(file.stat().st_size for file in files))

    token_count = limit_tokens(text, max_tokens)
    if held_out is None:
        return token_count, token_count // HELD_OUT_DIVISOR
    return token_count, limit_tokens(held_out, _get_held_out_limit(max_tokens, len(held_out)))


def build_dataset(
    text: Sequence[str],
    held_out: Sequence[str] | None,
    *,
    max_tokens: int,
    sequence_length: int,
    load_tokenizer: LoadTokenizer,
    excluded: Collection[Path] = (),
) -> Dataset:
    """Sample the paths in `text`. With `held_out=None`, a tenth of each sample is held out.

    `load_tokenizer` is called at most once, and not at all for records with `input_ids`.
    The `excluded` directories are not searched for text.
    """
    # Held-out text may lie inside a directory of calibration text.
    excluded = {*excluded, *(Path(path).resolve() for path in held_out or ())}
    sample = partial(_sample_domains, _Options(sequence_length, cache(load_tokenizer), excluded))
    dataset = Dataset(sample(text, max_tokens), {})
    if held_out is not None:
        dataset.held_out = sample(held_out, _get_held_out_limit(max_tokens, len(held_out)))
    else:
        for domain, sequences in dataset.calibration.items():
            dataset.calibration[domain], dataset.held_out[domain] = _split_held_out(sequences)
    for domain, duplicates in _remove_duplicates(dataset).items():
        if held_out is None:
            dataset.calibration[domain] += duplicates
        elif not dataset.held_out[domain]:
            raise HotsliceError(
                f"Every sequence sampled from {domain} is also in `calibration.text`, so it cannot "
                "measure the loss. Give other text in `calibration.held_out`, or remove that key."
            )
    return Dataset(dataset.calibration, {d: s for d, s in dataset.held_out.items() if s})


def _get_held_out_limit(max_tokens: int, domain_count: int) -> int:
    return max(max_tokens // HELD_OUT_DIVISOR, _MIN_HELD_OUT_TOKENS * domain_count)


def _sample_domains(
    options: _Options, paths: Sequence[str], max_tokens: int
) -> dict[str, Sequences]:
    """Share `max_tokens` evenly. What a small domain cannot use goes to the others."""
    domains = {
        path: _sample_sequences(Path(path), max_tokens, options) for path in dict.fromkeys(paths)
    }
    by_size = sorted(domains, key=lambda path: count_tokens([ids for ids, _ in domains[path]]))
    sampled: dict[str, Sequences] = {path: [] for path in domains}
    for index, path in enumerate(by_size):
        remaining = share = max_tokens // (len(domains) - index)
        for ids, is_divisible in domains[path]:
            ids = ids[: max(remaining, 0)] if is_divisible else ids
            if len(ids) > 1 and (len(ids) <= remaining or not sampled[path]):
                sampled[path].append(ids)
                remaining -= len(ids)
        if not sampled[path]:
            raise HotsliceError(
                f"{path} gives no sequence of two or more tokens. Give a path that contains UTF-8 "
                "text, JSON Lines or Parquet, or raise `calibration.max_tokens`."
            )
        log.info("sampled %d tokens from %s", share - remaining, path)
        max_tokens -= share - remaining
    return sampled


def _sample_sequences(
    path: Path, max_tokens: int, options: _Options
) -> list[tuple[list[int], bool]]:
    """Return sequences in pseudo-random order, each with whether it may be truncated."""
    sequences: list[tuple[list[int], bool]] = []
    for document in _sample_documents(path, max_tokens, options):
        if document.input_ids:
            found = [document.input_ids]
        else:
            found = _tokenize(path, document, options.load_tokenizer(), options.sequence_length)
        sequences += [(ids, not document.input_ids) for ids in found]
        if (max_tokens := max_tokens - count_tokens(found)) <= 0:
            break
    return sequences


def _sample_documents(path: Path, max_tokens: int, options: _Options) -> list[Document]:
    """Keep the documents with the least content hashes: a uniform sample in bounded memory."""
    heap: list[tuple[int, int, int, Document]] = []
    total_size, chunk_size = 0, _TYPICAL_TOKEN_SIZE * options.sequence_length
    for index, document in enumerate(read_documents(path, chunk_size, options.excluded)):
        content = msgspec.json.encode(document)
        size = len(content)
        heapq.heappush(heap, (-xxhash.xxh3_64_intdigest(content), index, size, document))
        total_size += size
        while len(heap) > 1 and total_size - heap[0][2] > _MAX_TOKEN_SIZE * max_tokens:
            total_size -= heapq.heappop(heap)[2]
    return [document for *_, document in sorted(heap, reverse=True)]


def _tokenize(path: Path, document: Document, tokenizer: Any, length: int) -> Sequences:
    """Return windows of `length` tokens. Each starts with the tokenizer's BOS token, if any."""
    if document.messages:
        text, prefix = _render_messages(path, document, tokenizer), []
    else:
        text = document.text or ""
        prefix = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    step = max(length - len(prefix), 1)
    return [prefix + ids[start : start + step] for start in range(0, len(ids), step)]


def _render_messages(path: Path, document: Document, tokenizer: Any) -> str:
    # Parquet gives every message every field, with None where it has no value.
    messages = [
        {key: value for key, value in message.items() if value is not None or key == "content"}
        for message in document.messages or ()
    ]
    tools = document.tools if isinstance(document.tools, list) else None
    try:
        return tokenizer.apply_chat_template(
            messages, tools=tools or None, tokenize=False, strftime_now=_TEMPLATE_DATE.strftime
        )
    except Exception as error:  # A template raises errors of any type.
        raise HotsliceError(
            f"The model's chat template cannot render the `messages` of {path} "
            f"({format_single_line(error)}). Correct them, or use records with `text`."
        ) from None


def _split_held_out(sequences: Sequences) -> tuple[Sequences, Sequences]:
    """Hold out whole sequences from the end: about a tenth of the tokens, and never all."""
    target = count_tokens(sequences) // HELD_OUT_DIVISOR
    split, held_out_count = len(sequences), 0
    while split > 1 and (size := len(sequences[split - 1])) and held_out_count < target:
        if held_out_count and held_out_count + size > 1.5 * target:
            break
        split, held_out_count = split - 1, held_out_count + size
    return sequences[:split], sequences[split:]


def _remove_duplicates(dataset: Dataset) -> dict[str, Sequences]:
    """Remove and return the held-out sequences that calibration has, which understate the loss.

    Domains can overlap, and a truncated sequence is a prefix of its original.
    """
    seen = sorted(ids for sequences in dataset.calibration.values() for ids in sequences)

    def is_seen(ids: list[int]) -> bool:
        index = bisect_left(seen, ids)
        return index < len(seen) and seen[index][: len(ids)] == ids

    duplicates = {}
    for domain, sequences in dataset.held_out.items():
        duplicates[domain] = list(filter(is_seen, sequences))
        dataset.held_out[domain] = [ids for ids in sequences if not is_seen(ids)]
    return duplicates
