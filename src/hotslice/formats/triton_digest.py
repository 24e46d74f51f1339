"""XXH3-128 of data on a GPU, so that a sixteenth of the bytes is copied to the host.

XXH3 adds each 1024-byte block to eight accumulators, then scrambles them. The sum of a block does
not depend on the accumulators, so the GPU sums all blocks at once and the host only scrambles.
The constants are those of the specification: https://github.com/Cyan4973/xxHash/tree/dev/doc
"""

# The arguments of a Triton function are compiler values, which have no Python type.
# mypy: allow-untyped-defs

from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
import xxhash

from hotslice.formats.cuda_transfer import Download
from hotslice.formats.kernel_compiler import compile_kernel
from hotslice.formats.triton_kernel import LAUNCH_LOCK

_BLOCK_SIZE, _STRIPE_SIZE = 1024, 64
_BLOCKS_PER_PROGRAM = 32
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
    "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
    "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
    "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
    "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_PRIME32_1, _PRIME64_1, _PRIME64_2 = 0x9E3779B1, 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F
_INITIAL_ACCUMULATORS = (
    *(0xC2B2AE3D, _PRIME64_1, _PRIME64_2, 0x165667B19E3779F9),
    *(0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, _PRIME32_1),
)
_MASK64 = (1 << 64) - 1


def _read_key(offset: int) -> np.ndarray:
    return np.frombuffer(_SECRET, np.uint64, 8, offset).copy()


_STRIPE_KEYS = np.stack([_read_key(8 * stripe) for stripe in range(16)])
_SCRAMBLE_KEY, _LAST_STRIPE_KEY = _read_key(128), _read_key(121)[None]
_LOW_MERGE_KEY, _HIGH_MERGE_KEY = _read_key(11), _read_key(117)


class DeviceDigest:
    """An incremental XXH3-128 of exactly `byte_count` bytes, on the current stream."""

    def __init__(self, byte_count: int) -> None:
        self._byte_count = byte_count
        # XXH3 treats the end of its input differently, so the host hashes the last two blocks.
        self._remaining_block_count = max(byte_count // _BLOCK_SIZE - 1, 0)
        self._accumulators = np.array(_INITIAL_ACCUMULATORS, np.uint64)
        self._unhashed: torch.Tensor | None = None
        self._block_sums: Download | None = None

    def update(self, data: torch.Tensor) -> None:
        """Append `data`, a flat uint8 tensor that stays unchanged until the next call."""
        if self._unhashed is not None:
            data = torch.cat([self._unhashed, data])
        elif data.data_ptr() % 16:
            data = data.clone()
        block_count = min(len(data) // _BLOCK_SIZE, self._remaining_block_count)
        self._remaining_block_count -= block_count
        hashed_size = block_count * _BLOCK_SIZE
        self._unhashed = data[hashed_size:] if hashed_size < len(data) else None
        if block_count:
            download = Download(compute_block_sums(data, block_count))
            self._fold_pending_sums()
            self._block_sums = download

    def hexdigest(self) -> str:
        """Finish the hash. Call this once."""
        tail = (
            b"" if self._unhashed is None else Download(self._unhashed).wait_for_array().tobytes()
        )
        if len(tail) == self._byte_count:
            return xxhash.xxh3_128_hexdigest(tail)
        self._fold_pending_sums()
        accumulators, last_block = self._accumulators, tail
        if len(tail) > _BLOCK_SIZE:
            _fold_blocks(accumulators, _sum_stripes(tail[:_BLOCK_SIZE], _STRIPE_KEYS)[None])
            last_block = tail[_BLOCK_SIZE:]
        stripes_size = (len(last_block) - 1) // _STRIPE_SIZE * _STRIPE_SIZE
        accumulators += _sum_stripes(last_block[:stripes_size], _STRIPE_KEYS)
        accumulators += _sum_stripes(tail[-_STRIPE_SIZE:], _LAST_STRIPE_KEY)
        high = _merge_lanes(accumulators ^ _HIGH_MERGE_KEY, ~(self._byte_count * _PRIME64_2))
        low = _merge_lanes(accumulators ^ _LOW_MERGE_KEY, self._byte_count * _PRIME64_1)
        return f"{high:016x}{low:016x}"

    def _fold_pending_sums(self) -> None:
        if self._block_sums:
            _fold_blocks(self._accumulators, self._block_sums.wait_for_array().view(np.uint64))


@triton.jit(do_not_specialize=["block_count"])
def sum_blocks(data, keys, sums, block_count, BLOCKS_PER_PROGRAM: tl.constexpr):
    block = tl.program_id(0) * BLOCKS_PER_PROGRAM + tl.arange(0, BLOCKS_PER_PROGRAM)[:, None, None]
    lane = 2 * tl.arange(0, 4)[None, :, None] + tl.arange(0, 2)[None, None, :]
    words, mask = data.to(tl.pointer_type(tl.uint64)) + block * 128 + lane, block < block_count
    word_sums = tl.zeros([BLOCKS_PER_PROGRAM, 4, 2], tl.uint64)
    product_sums = word_sums
    for stripe in tl.static_range(16):
        word = tl.load(words + 8 * stripe, mask, 0)
        keyed = word ^ tl.load(keys + 8 * stripe + lane).to(tl.uint64)
        word_sums += word
        product_sums += keyed.to(tl.uint32).to(tl.uint64) * (keyed >> 32)
    even, odd = tl.split(word_sums)
    tl.store(sums + block * 8 + lane, (product_sums + tl.join(odd, even)).to(tl.int64), mask)


@cache
def _upload_keys(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(_STRIPE_KEYS.view(np.int64)).to(device)


def compute_block_sums(data: torch.Tensor, block_count: int) -> torch.Tensor:
    sums = torch.empty(block_count, 8, dtype=torch.int64, device=data.device)
    keys, grid = _upload_keys(data.device), (triton.cdiv(block_count, _BLOCKS_PER_PROGRAM),)
    with LAUNCH_LOCK, torch.cuda.device_of(data):
        sum_blocks[grid](data, keys, sums, block_count, _BLOCKS_PER_PROGRAM, enable_fp_fusion=False)
    return sums


@compile_kernel
def _fold_blocks(accumulators: np.ndarray, block_sums: np.ndarray) -> None:
    for block in range(len(block_sums)):
        for lane in range(8):
            total = accumulators[lane] + block_sums[block, lane]
            total ^= (total >> np.uint64(47)) ^ _SCRAMBLE_KEY[lane]
            accumulators[lane] = total * np.uint64(_PRIME32_1)


def _sum_stripes(stripes: bytes, keys: np.ndarray) -> np.ndarray:
    words = np.frombuffer(stripes, np.uint64).reshape(-1, 8)
    keyed = words ^ keys[: len(words)]
    return (words[:, np.arange(8) ^ 1] + (keyed & 0xFFFFFFFF) * (keyed >> 32)).sum(0)


def _merge_lanes(keyed: np.ndarray, total: int) -> int:
    for even, odd in keyed.reshape(4, 2).tolist():
        total += (even * odd & _MASK64) ^ (even * odd >> 64)
    total &= _MASK64
    total = (total ^ total >> 37) * 0x165667919E3779F9 & _MASK64
    return total ^ total >> 32
