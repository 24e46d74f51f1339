"""The files of a checkpoint that are not weights: tokenizer, templates, licence, its own code.

They are copied as bytes. None is ever imported, unpickled or rendered.
"""

import os
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from hotslice.checkpoint.index_files import INDEX_FILE, MISTRAL_INDEX_FILE, MISTRAL_SINGLE_SHARD
from hotslice.checkpoint.model_config import CONFIG_FILE, QUANT_CONFIG_FILE, ModelConfig
from hotslice.errors import HotsliceError
from hotslice.sizes import format_size
from hotslice.storage.location import Location
from hotslice.storage.opening import open_source
from hotslice.storage.source import REFRESH_REMEDY, Listing, MissingFileError, RemoteFile, Source

EXPERT_MAP, SUMS = "expert_map.json", "SHA256SUMS"
MAX_FILES, MAX_SIZE = 1000, 100_000_000

_REWRITTEN_NAMES = (CONFIG_FILE, QUANT_CONFIG_FILE, INDEX_FILE, EXPERT_MAP, SUMS)
_MISTRAL_NAMES = (MISTRAL_INDEX_FILE, MISTRAL_SINGLE_SHARD)
_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|pkl|gguf|h5|msgpack|npz|onnx|index\.json)$")
_TEMPORARY = re.compile(r"(\.(log|out|err|tmp|part|partial|incomplete|lock|aria2)|~)$|tfevents")
# What loaders read from subdirectories: code, chat templates and further tokenizers.
_LOADED_FROM_SUBDIRECTORY = re.compile(r".*\.(py|jinja)|[^/]*tokenizer[^/]*/.*")
_LOADER_NAMES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tiktoken.model"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "generation_config.json", "tekken.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    "quantize_config.json",
)
_DOCUMENT_NAMES = ("README.md", "LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE")


class SmallFiles(msgspec.Struct):
    """`omissions` gives the reason for each file or directory that is not copied."""

    files: list[RemoteFile]
    omissions: dict[str, str]


def select_small_files(
    model_config: ModelConfig, listing: Listing | None, shards: Collection[str]
) -> SmallFiles:
    """Choose the files to copy. `listing` is the index's, and `shards` are the files in use.

    Hidden files, and files that hotslice writes anew, are neither copied nor reported.
    """
    if not (listing and listing.is_complete):
        listing = _read_listing(model_config)
    shard_directories = {f"{directory}/" for name in shards for directory in Path(name).parents}
    files, omissions = [], {n: r for n, r in listing.skipped.items() if n not in shard_directories}
    if not listing.is_complete:
        omissions["any other file"] = "no complete listing of the source is available"
    for name, file in sorted(listing.files.items()):
        if name in shards or name in _REWRITTEN_NAMES or _is_hidden(name):
            continue
        if reason := _get_omission_reason(file, listing, model_config.location):
            omissions[name] = reason
        else:
            files.append(file)
    if len(files) > MAX_FILES:
        raise HotsliceError(
            f"{model_config.location} has over {MAX_FILES:,} files beside its weights, which is "
            "the limit. Use a directory that holds the model alone."
        )
    for name in sorted(omissions.keys() & _LOADER_NAMES):
        raise HotsliceError(
            f"{name} in {model_config.location} cannot be copied, and the model is incomplete "
            f"without it: {omissions[name]}. Replace it with a readable, regular file."
        )
    return SmallFiles(files, {n: omissions[n] for n in sorted(omissions) if not _is_hidden(n)})


def find_small_files(model_config: ModelConfig) -> list[RemoteFile]:
    """The files that `select_small_files` would copy, for a caller that has no index."""
    return select_small_files(model_config, None, ()).files


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name


def _get_omission_reason(file: RemoteFile, listing: Listing, location: Location) -> str | None:
    name, (directory, _, base_name) = file.name, file.name.rpartition("/")
    if _WEIGHTS.search(name) or (name == "params.json" and listing.files.keys() & _MISTRAL_NAMES):
        return "it belongs to weights that hotslice did not read"
    if directory and f"{directory}/{CONFIG_FILE}" in listing.files:
        return "it belongs to another checkpoint"
    if directory and not _LOADED_FROM_SUBDIRECTORY.fullmatch(name):
        return "no loader reads it"
    if _TEMPORARY.search(base_name):
        return "it is a log or a temporary file"
    if file.size > MAX_SIZE:
        return f"it is larger than {format_size(MAX_SIZE)}"
    if location.kind == "folder" and not os.access(Path(location.address, name), os.R_OK):
        return "you have no permission to read it"
    return None


def _read_listing(model_config: ModelConfig) -> Listing:
    location = model_config.location
    with open_source(location) as source:
        listing = source.list_files()
        if listing and not listing.is_complete and "tokenizer_config.json" not in listing.files:
            raise HotsliceError(
                f"The Hugging Face cache holds only a part of {location}, with no tokenizer. "
                "Run the same command with access to the Hub."
            )
        listing = listing or _probe_standard_names(source, model_config)
    configs = {CONFIG_FILE: model_config.config, QUANT_CONFIG_FILE: model_config.hf_quant_config}
    for name, config in configs.items():
        if not config and name in listing.files and listing.files[name].size > len("{ }\r\n"):
            raise HotsliceError(
                f"{location} has a {name} that was not available when its index was read. "
                f"{REFRESH_REMEDY}"
            )
    return listing


def _probe_standard_names(source: Source, model_config: ModelConfig) -> Listing:
    """List a server that offers no listing, by requesting the files that models usually have."""

    def find_file(name: str) -> RemoteFile | None:
        try:
            return source.stat_file(name)
        except MissingFileError:
            return None

    auto_map = model_config.config.get("auto_map")
    class_names = auto_map.values() if isinstance(auto_map, dict) else ()
    matches = (re.fullmatch(r"(\w{1,200})\.\w+", str(name)) for name in class_names)
    names = {*_LOADER_NAMES, *_DOCUMENT_NAMES, *(f"{match[1]}.py" for match in matches if match)}
    with ThreadPoolExecutor(8) as pool:
        files = filter(None, pool.map(find_file, sorted(names)[:MAX_FILES]))
        return Listing({file.name: file for file in files}, is_complete=False)
