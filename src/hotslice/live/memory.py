"""Copying, comparing, hashing and overwriting the bits of a tensor of any dtype and strides."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import xxhash

from hotslice.chunks import iter_chunks
from hotslice.formats import decoding

# No temporary has more elements than these. On a GPU, smaller chunks are bound by launch latency.
CHUNK_SIZE = 1 << 19
GPU_CHUNK_SIZE = 1 << 22

_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    # numpy asks for huge pages and torch does not; page faults are most of a large copy's cost.
    memory = torch.from_numpy(np.empty(tensor.numel() * tensor.itemsize, np.uint8))
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def have_equal_bits(saved: torch.Tensor, live: torch.Tensor) -> bool:
    if live.is_meta or (saved.dtype, saved.shape) != (live.dtype, live.shape):
        return False
    size = _get_chunk_size(live)
    for before, after in zip(iter_chunks(saved, size), iter_chunks(live, size), strict=True):
        pair = [view_as_bytes(before).to(after.device), view_as_bytes(after)]
        if all(side.numel() % 8 == side.storage_offset() % 8 == 0 for side in pair):
            pair = [side.view(torch.int64) for side in pair]
        if not torch.equal(*pair):
            return False
    return True


def hash_tensors(tensors: Sequence[torch.Tensor]) -> str:
    """Return the XXH3-128 of the concatenation of the tensors' row-major bytes."""
    chunks = (chunk for t in tensors for chunk in iter_chunks(t, _get_chunk_size(t)))
    return hash_chunks(chunks, sum(tensor.nbytes for tensor in tensors), tensors[0].device)


def hash_chunks(chunks: Iterable[torch.Tensor], byte_count: int, device: torch.device) -> str:
    """Hash on `device` if the GPU kernel runs there, and on the host otherwise."""
    if decoding.supports_triton(device):
        from hotslice.formats.triton_digest import DeviceDigest

        device_digest = DeviceDigest(byte_count)
        for chunk in chunks:
            device_digest.update(view_as_bytes(chunk).to(device))
        return device_digest.hexdigest()
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(view_as_bytes(chunk).cpu().numpy().data)
    return digest.hexdigest()


class NoiseWriter:
    """Overwrites tensors. It has its own generator, so the caller's random stream is untouched."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng()
        self._pools: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}

    def overwrite_tensor(self, tensor: torch.Tensor) -> None:
        """Changes every number. Of booleans it changes the first and about half of the rest."""
        # An expanded axis is one element in memory, and torch refuses to write through it.
        tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        for chunk in iter_chunks(_view_as_real(tensor), CHUNK_SIZE):
            noise = self._draw_noise(chunk)
            if chunk.dtype == torch.bool:
                first = (0,) * chunk.ndim
                flips = noise > 127
                flips[first] = True
                chunk.logical_xor_(flips)
            elif chunk.is_floating_point():
                # The lowest bit is inverted, so no element keeps its value by chance.
                _view_as_integers(chunk).bitwise_and_(1).bitwise_xor_(noise)
            else:
                _view_as_integers(chunk).add_(noise)

    def _draw_noise(self, chunk: torch.Tensor) -> torch.Tensor:
        """Return a random window of a pool, which is far cheaper than generating numbers."""
        key = chunk.dtype, chunk.device
        if key not in self._pools:
            self._pools[key] = self._generate_odd_noise(chunk.dtype).to(chunk.device)
        start = int(self._generator.integers(CHUNK_SIZE))
        return self._pools[key][start : start + chunk.numel()].view(chunk.shape)

    def _generate_odd_noise(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype.is_floating_point:
            # Finite and not zero in every float type, whatever the lowest bit. Negative, so that
            # it can never be accepted as a scale that differs by less than a quantization step.
            noise = torch.from_numpy(
                self._generator.random(2 * CHUNK_SIZE, np.float32) * 2 - 2.25
            ).to(dtype)
        else:
            # An integer moves by at least a quarter of its range, modulo that range, so that it
            # can never be accepted as a zero point that differs by one quantization step.
            octets = self._generator.integers(64, 192, 2 * CHUNK_SIZE * dtype.itemsize, np.uint8)
            noise = torch.from_numpy(octets).view(_INTEGER_DTYPES[dtype.itemsize])
        return _view_as_integers(noise).bitwise_or_(1)


def _get_chunk_size(tensor: torch.Tensor) -> int:
    return CHUNK_SIZE if tensor.is_cpu else GPU_CHUNK_SIZE


def _view_as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _view_as_integers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGER_DTYPES[tensor.itemsize])


def view_as_bytes(chunk: torch.Tensor) -> torch.Tensor:
    # One element counts as contiguous with any stride, but `view` requires a stride of 1.
    return chunk.contiguous().as_strided((chunk.numel(),), (1,)).view(torch.uint8)
