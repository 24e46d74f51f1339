"""A checkpoint's configs, files and shard headers, pinned to one version."""

import json
import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from hotslice.checkpoint.header import ShardHeader, read_header
from hotslice.checkpoint.index_files import INDEX_FILE, SINGLE_SHARD, CheckpointFiles
from hotslice.checkpoint.model_config import (
    CONFIG_FILE,
    FLOAT_MARKER,
    QUANT_CONFIG_FILE,
    ModelConfig,
)
from hotslice.errors import HotsliceError
from hotslice.storage.location import check_file_name
from hotslice.storage.source import Listing, Source
from hotslice.storage.versions import get_first_stamp

log = logging.getLogger(__name__)

MAX_CONFIG = 50_000_000
MAX_SHARDS = 100_000

Headers = dict[str, ShardHeader]


class Index(ModelConfig, dict=True):
    """`listing` lets later stages work offline. A directory's is not kept: it may change."""

    commit: str | None
    # Few stages need it, and decoding it would take a fifth of their time.
    encoded_weight_map: msgspec.Raw = msgspec.field(name="weight_map")
    unindexed_shards: list[str] = msgspec.field(default_factory=list)
    listing: Listing | None = None

    @cached_property
    def weight_map(self) -> dict[str, str]:
        return msgspec.json.decode(self.encoded_weight_map, type=dict[str, str])

    def get_model_config(self) -> ModelConfig:
        return ModelConfig(self.location, self.config, self.hf_quant_config)


def read_index(source: Source) -> Index:
    location = source.pin_revision([CONFIG_FILE, INDEX_FILE, SINGLE_SHARD])
    listing = None if location.kind == "folder" else source.list_files()
    files = CheckpointFiles(source, listing)
    with _create_thread_pool(source, 2) as pool:
        config = pool.submit(_read_config, files, CONFIG_FILE)
        quant_config = pool.submit(_read_config, files, QUANT_CONFIG_FILE)
        weight_map, shards = files.find_weights(config.result().get("transformers_weights"))
        indexed_shards = {*weight_map.values(), *shards}
        if len(indexed_shards) > MAX_SHARDS:
            raise HotsliceError(
                f"The index of {location} names over {MAX_SHARDS:,} shards, which is the limit. "
                "Check that it is a real checkpoint."
            )
        for shard in indexed_shards:
            check_file_name(shard)
        configs = config.result(), quant_config.result()
    encoded = encode_weight_map(weight_map or _build_weight_map(source, shards))
    unindexed_shards = sorted(set(files.find_mtp_shards()) - indexed_shards)
    return Index(location, *configs, location.commit, encoded, unindexed_shards, listing)


def encode_weight_map(weight_map: dict[str, str]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(weight_map))


def read_headers(
    source: Source, index: Index, connections: int, store_root: Path | None = None
) -> Headers:
    """The header of every shard. Each holds what the index says that it does, and may hold more.

    With a `store_root`, a shard that a new commit left unchanged keeps its stamp.
    """
    source.expected_names.update(index.listing.files if index.listing else ())
    shards = {*index.weight_map.values(), *index.unindexed_shards}
    headers = _read_shard_headers(source, shards, connections)
    for name, shard in index.weight_map.items():
        if name not in headers[shard].header:
            raise HotsliceError(
                f"The index of {index.location} puts {name!r:.200} in {shard!r}, which does not "
                "hold it. The two come from different versions; use a consistent copy or revision."
            )
    weight_map = get_weight_map(index, headers)
    has_copies = count_tensors(headers) > len(weight_map)
    for shard, header in headers.items():
        if has_copies and (copies := [n for n in header.header if weight_map[n] != shard]):
            message = "%r holds stale copies of %d tensors, such as %.200r; they are left out"
            log.warning(message, shard, len(copies), copies[0])
        if store_root:
            header.stamp = get_first_stamp(store_root, source, header.get_file(shard))
    return headers


def get_weight_map(index: Index, headers: Headers) -> dict[str, str]:
    """The shard of every tensor. Loaders read whole shards, so unindexed tensors are included."""
    if count_tensors(headers) == len(index.weight_map):
        return index.weight_map
    # Of several copies, the indexed one is used, or else the last, as in transformers.
    shards = [*index.unindexed_shards, *sorted(headers.keys() - set(index.unindexed_shards))]
    return {name: shard for shard in shards for name in headers[shard].header} | index.weight_map


def count_tensors(headers: Headers) -> int:
    """A tensor counts once for each shard that has it."""
    return sum(len(header.header) for header in headers.values())


def _read_shard_headers(source: Source, shards: Iterable[str], connections: int) -> Headers:
    with _create_thread_pool(source, connections) as pool:
        futures = {shard: pool.submit(read_header, source, shard) for shard in sorted(shards)}
        for future in as_completed(futures.values()):
            future.result()  # The first error ends the wait, whichever shard has it.
    return {shard: future.result() for shard, future in futures.items()}


def _build_weight_map(source: Source, shards: Iterable[str]) -> dict[str, str]:
    weight_map: dict[str, str] = {}
    for shard, header in _read_shard_headers(source, shards, 16).items():
        for name in header.header:
            if weight_map.setdefault(name, shard) != shard:
                raise HotsliceError(
                    f"{source.location} has no {INDEX_FILE}, and both {weight_map[name]!r} and "
                    f"{shard!r} hold {name!r:.200}. Add an index, or remove the files of one model."
                )
    return weight_map


@contextmanager
def _create_thread_pool(source: Source, thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """A pool whose reads are cancelled by an error or an interrupt."""
    with ThreadPoolExecutor(thread_count) as pool:
        try:
            yield pool
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            source.close()
            raise


def _read_config(files: CheckpointFiles, name: str) -> dict[str, Any]:
    def parse_config(text: str) -> dict[str, Any]:
        # Some configs hold Infinity, which is not JSON; this is how transformers 5 spells it.
        config = json.loads(text, parse_constant=lambda constant: {FLOAT_MARKER: constant})
        return msgspec.json.decode(json.dumps(config), type=dict)

    return files.read_json(name, MAX_CONFIG, parse_config) or {}
