"""`Checkpoint`: any weight of any checkpoint as a torch tensor."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from pathlib import Path
from types import MappingProxyType
from typing import Self

import torch
from platformdirs import user_cache_path

from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.checkpoint.store_scan import index_existing_entries
from hotslice.checkpoint.weight import TensorInfo, Weight
from hotslice.checkpoint.weight_reader import RawTensors, WeightReader, get_named_tensors
from hotslice.errors import HotsliceError
from hotslice.formats.definition import TORCH_DTYPES, to_torch_tensor
from hotslice.reader.cached_metadata import load_cached_metadata
from hotslice.reader.weight_decoder import Device, WeightDecoder
from hotslice.reader.weight_finder import WeightFinder, get_dense_tensor
from hotslice.sizes import parse_size
from hotslice.storage.location import parse_location
from hotslice.storage.store import Store

Key = tuple[int, int, str]

# While several projections are in flight, each needs only a few connections.
_STREAM_CONNECTIONS = 4
_MAX_STREAM_REQUESTS = 256
_CLOSED_MESSAGE = "The Checkpoint was closed during this read. Close it last."


class Checkpoint:
    """A checkpoint on the Hub, behind a URL or in a directory, read one tensor at a time.

    A remote one is pinned when `cache` first sees it, and stays so until `refresh=True`. Its
    tensors are kept there, up to `cache_size`. A directory is read in place.

        teacher = Checkpoint("zai-org/GLM-5.2", cache="teacher-cache")
        weight = teacher.get_expert(3, 17, "gate")
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        cache: str | os.PathLike[str] | None = None,
        cache_size: int | str = "400GB",
        *,
        connections: int = 32,
        refresh: bool = False,
    ) -> None:
        parsed = parse_location(location if isinstance(location, str) else Path(location))
        max_size = parse_size(cache_size)
        if connections < 1:
            raise HotsliceError(f"`connections` is {connections}. Give 1 or more.")
        store = Store(Path(cache or user_cache_path("hotslice")).expanduser().absolute())
        if parsed.kind == "folder":
            metadata = CheckpointMetadata(*read_index_and_headers(parsed, connections=4))
        else:
            metadata = load_cached_metadata(parsed, store, connections, refresh)
            store.remove_abandoned_files()
            index_existing_entries(store, metadata)
        self._reader = WeightReader(
            metadata.location, metadata.files, store, connections=connections, cache_size=max_size
        )
        self._tensors = metadata.tensors
        self._finder = WeightFinder(metadata.layout)
        self._decoder = WeightDecoder(metadata.model_config)
        self.config = metadata.model_config.config
        self.commit = metadata.location.commit

    @property
    def experts(self) -> dict[int, list[int]]:
        """The ids of the routed experts in each layer that has any."""
        return self._finder.experts

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Every stored tensor by name, with its `shape` and its safetensors `dtype`."""
        return MappingProxyType(self._tensors)

    def get_expert(
        self,
        layer: int,
        expert: int,
        projection: str,
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: Device = "cpu",
    ) -> torch.Tensor:
        """One projection as [out, in], dequantized if need be.

        `projection` is `gate_proj`, `gate` or `w1`; `up_proj`, `up` or `w3`; or `down_proj`,
        `down` or `w2`.
        """
        weight = self._finder.find_projection(layer, expert, projection)
        return self._decoder.decode(weight, self._read(get_named_tensors(weight)), dtype, device)

    def get_expert_tensors(
        self, layer: int, expert: int, *, device: Device = "cpu"
    ) -> dict[str, torch.Tensor]:
        """An expert's tensors as they are stored. Its slice of a stack is named `<stack>.<id>`."""
        stored = self._read(self._finder.find_expert(layer, expert).tensors)
        return {name: to_torch_tensor(tensor).to(device) for name, tensor in stored.items()}

    def get_weight(
        self, name: str, *, dtype: torch.dtype = torch.bfloat16, device: Device = "cpu"
    ) -> torch.Tensor:
        """The values of a weight, dequantized if need be, by its tensor's or module's name."""
        weights = self._finder.find_weights(name)
        if name in self._tensors and get_dense_tensor(weights[0]):
            weights = [Weight(name, name, {"weight": self._tensors[name]}, {"weight": name})]
        requests = self._reader.request_tensor_sets(list(map(get_named_tensors, weights)))
        values = [
            self._decoder.decode(weight, _wait_for(request), dtype, device)
            for weight, request in zip(weights, requests, strict=True)
        ]
        if weights[0].transposed:
            values = [matrix.T.contiguous() for matrix in values]
        is_stack = len(weights) > 1 or get_named_tensors(weights[0]).keys() - self._tensors.keys()
        return torch.stack(values) if is_stack else values[0]

    def get_tensor(
        self, name: str, *, dtype: torch.dtype | None = None, device: Device = "cpu"
    ) -> torch.Tensor:
        """Any tensor, as it is stored. Quantized codes are never cast to another float `dtype`."""
        info = self._finder.find_tensor(name)
        is_cast = dtype and dtype.is_floating_point and dtype != TORCH_DTYPES.get(info.dtype)
        if is_cast and self._finder.holds_codes(name):
            raise HotsliceError(
                f"{name!r} holds quantized {info.dtype} codes, and a cast to {dtype} would not "
                "give its values. Call `get_weight` to dequantize it, or leave out `dtype`."
            )
        return to_torch_tensor(self._read({name: info})[name]).to(device, dtype)

    def stream(
        self,
        keys: Iterable[Key],
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: Device = "cpu",
        ahead: int | str = "512MB",
    ) -> Iterator[tuple[Key, torch.Tensor]]:
        """Yield (key, weight) in order, while about `ahead` bytes of later ones are fetched."""
        max_size, pending_size = parse_size(ahead), 0
        pending: deque[tuple[Key, Weight, Future[RawTensors]]] = deque()

        def pop_result() -> tuple[Key, torch.Tensor]:
            nonlocal pending_size
            key, weight, request = pending.popleft()
            pending_size -= weight.size
            return key, self._decoder.decode(weight, _wait_for(request), dtype, device)

        for key in keys:
            if len(key) != 3:
                raise KeyError(f"Invalid key {key!r}; expected (layer, expert, projection).")
            weight = self._finder.find_projection(*key)
            if pending and weight.row_layout != "all" and weight.tensors == pending[-1][1].tensors:
                request = pending[-1][2]  # A fused gate and up are fetched once.
            else:
                connections = _STREAM_CONNECTIONS if pending else None
                request = self._reader.request_tensors(get_named_tensors(weight), connections)
            pending.append((key, weight, request))
            pending_size += weight.size
            while pending and (pending_size >= max_size or len(pending) >= _MAX_STREAM_REQUESTS):
                yield pop_result()
        while pending:
            yield pop_result()

    def close(self) -> None:
        """Stop fetching, and close the connections. Tensors already returned stay valid."""
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Checkpoint({str(self._reader.location)!r})"

    def _read(self, tensors: Mapping[str, TensorInfo]) -> RawTensors:
        try:
            return self._reader.read_tensors(tensors)
        except CancelledError:
            raise HotsliceError(_CLOSED_MESSAGE) from None


def _wait_for(request: Future[RawTensors]) -> RawTensors:
    try:
        return request.result()
    except CancelledError:
        raise HotsliceError(_CLOSED_MESSAGE) from None
