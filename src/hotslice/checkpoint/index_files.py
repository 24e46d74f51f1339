"""Finding the files that hold a checkpoint's weights, in the order that loaders try them."""

import re
from collections.abc import Callable
from functools import cached_property

import msgspec

from hotslice.errors import HotsliceError
from hotslice.storage.json_text import check_json_depth
from hotslice.storage.source import AccessDeniedError, Listing, MissingFileError, Source

INDEX_FILE = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
MISTRAL_INDEX_FILE = "consolidated.safetensors.index.json"
MISTRAL_SINGLE_SHARD = "consolidated.safetensors"

MAX_INDEX = 500_000_000

_MTP_SHARD = re.compile(r"([^/]*[-_.])?mtp([-_.][^/]*)?\.safetensors")
_NUMBERED_SHARD = re.compile(r"(?P<prefix>.*)-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})\.\w+")


class _IndexFile(msgspec.Struct):
    weight_map: dict[str, str]


class CheckpointFiles:
    """With a `listing`, a file that it lacks is not requested, and one that it has must be read."""

    def __init__(self, source: Source, listing: Listing | None) -> None:
        self._source, self._listing = source, listing
        self._access_error: AccessDeniedError | None = None

    def find_weights(self, explicit_name: object) -> tuple[dict[str, str], list[str]]:
        """Either the weight map of an index, or the shards that have no index.

        `explicit_name` is the config's `transformers_weights`.
        """
        if isinstance(explicit_name, str):
            weight_map = self._read_weight_map(explicit_name) if ".json" in explicit_name else None
            return (weight_map, []) if weight_map is not None else ({}, [explicit_name])
        weight_map = self._read_weight_map(INDEX_FILE)
        # transformers prefers the single file. An index that names it adds further shards.
        if SINGLE_SHARD not in (weight_map or {}).values() and self._has_file(SINGLE_SHARD):
            return {}, [SINGLE_SHARD]
        if weight_map is None:
            weight_map = self._read_weight_map(MISTRAL_INDEX_FILE)
        return (weight_map, []) if weight_map is not None else ({}, self._find_shards())

    def find_mtp_shards(self) -> list[str]:
        """Engines read MTP layers from files that the index may omit."""
        if self._names is None:
            return list(filter(self._has_file, ["mtp.safetensors"]))
        return list(filter(_MTP_SHARD.fullmatch, self._names))

    def read_json[T](self, name: str, max_size: int, parse: Callable[[str], T]) -> T | None:
        if self._listing and name not in self._listing.files:
            return None
        if (content := self._source.read_file(name, max_size)) is None:
            return None
        description = f"{name} in {self._source.location}"
        if content.startswith(b"version https://git-lfs"):
            raise HotsliceError(
                f"{description} is a Git LFS pointer. Run `git lfs pull` in that directory."
            )
        try:
            check_json_depth(content)
            return parse(content.decode("utf-8-sig"))
        except (ValueError, msgspec.DecodeError) as error:
            raise HotsliceError(
                f"{description} is not valid ({error}). "
                "Repair it, or use another copy of the checkpoint."
            ) from None

    @cached_property
    def _names(self) -> list[str] | None:
        is_local = self._source.location.kind == "folder"
        listing = self._source.list_files() if is_local else self._listing
        if listing is None:
            return None
        # A shard that is skipped as an untrusted link is refused, by that cause, when it is read.
        return sorted([*listing.files, *listing.skipped])

    def _has_file(self, name: str) -> bool:
        if self._names is not None:
            return name in self._names
        try:
            self._source.stat_file(name)
        except MissingFileError as error:
            if isinstance(error, AccessDeniedError):
                self._access_error = self._access_error or error
            return False
        return True

    def _read_weight_map(self, name: str) -> dict[str, str] | None:
        index = self.read_json(name, MAX_INDEX, msgspec.json.Decoder(_IndexFile).decode)
        return index.weight_map if index else None

    def _find_shards(self) -> list[str]:
        names = [
            name
            for name in self._names or ()
            if re.fullmatch(r"(?!adapter_)[^/]+\.safetensors", name)
            and not _MTP_SHARD.fullmatch(name)
        ]
        if shards := [name for name in names if name.startswith("model")]:
            return self._check_numbering(shards)
        if self._has_file(MISTRAL_SINGLE_SHARD):
            return [MISTRAL_SINGLE_SHARD]
        if not names:
            raise self._access_error or self._create_no_weights_error()
        return self._check_numbering(names)

    def _check_numbering(self, shards: list[str]) -> list[str]:
        groups: dict[tuple[str, int], list[str]] = {}
        for match in filter(None, map(_NUMBERED_SHARD.fullmatch, shards)):
            groups.setdefault((match["prefix"], int(match["count"])), []).append(match["number"])
        for (prefix, count), numbers in groups.items():
            # Some checkpoints number their shards from 0 to `count` inclusive.
            if len(numbers) < max(count, *map(int, numbers)):
                raise HotsliceError(
                    f"{self._source.location} has no {INDEX_FILE}, and only {len(numbers)} of the "
                    f"{count} shards {prefix!r}-*. If it is an incomplete copy, complete it."
                )
        return shards

    def _create_no_weights_error(self) -> HotsliceError:
        location, names = self._source.location, self._names or ()
        if any(name.endswith(".gguf") for name in names):
            return HotsliceError(
                f"{location} holds GGUF files, and hotslice reads only safetensors. "
                "Name the safetensors checkpoint that they were converted from."
            )
        remedy = "Name a safetensors checkpoint that has one of them."
        if nested := [name for name in names if name.endswith(".safetensors") and "/" in name]:
            remedy = f"Name a subdirectory that has weights, such as {nested[0].split('/')[0]!r}."
        elif self._listing and not self._listing.is_complete:
            remedy = "Only the Hugging Face cache was searched; go online, or run `hf download`."
        return HotsliceError(f"{location} has neither {INDEX_FILE} nor {SINGLE_SHARD}. {remedy}")
