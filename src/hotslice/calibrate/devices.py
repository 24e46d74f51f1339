"""The device, the dtype and the work sizes that calibration uses on this machine."""

from typing import NamedTuple

import torch
from llvmlite.binding import get_host_cpu_features

from hotslice.calibrate.cost import CPU_SCRATCH_MEMORY
from hotslice.errors import HotsliceError
from hotslice.modeling.openmp import find_parallel_region


class ComputeSettings(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    batch_tokens: int  # in one forward pass, unless a sequence is longer
    tile_rows: int  # in one product with an expert's matrix
    scratch_memory: int  # bytes of activations beyond which they spill to disk
    allows_int16: bool = False  # for large float32 products on a CPU, except routers' and logits


def choose_compute_settings(device: str) -> ComputeSettings:
    """`device` is `auto`, `cpu` or `cuda`. BF16 is chosen only where the hardware has it."""
    if device != "cpu" and torch.cuda.is_available():
        properties = torch.cuda.get_device_properties()
        dtype = torch.bfloat16 if properties.major >= 8 else torch.float32
        memory = properties.total_memory // 3
        return ComputeSettings(torch.device("cuda"), dtype, 4096, 16384, memory)
    if device == "cuda":
        raise HotsliceError("torch finds no CUDA GPU. Set `calibration.device` to `cpu` or `auto`.")
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    has_bfloat16 = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    dtype = torch.bfloat16 if has_bfloat16 else torch.float32
    allows_int16 = not has_bfloat16 and _has_fast_int16()
    return ComputeSettings(torch.device("cpu"), dtype, 1024, 2048, CPU_SCRATCH_MEMORY, allows_int16)


def _has_fast_int16() -> bool:
    """VAES without AVX-512 marks the CPUs that multiply int16 at twice the rate of float32.

    Those are AMD's Zen 3, and Intel's from Alder Lake on. Zen 2 has half their int16 rate.
    """
    features = get_host_cpu_features()
    return bool(features.get("vaes") and not features.get("avx512f") and find_parallel_region())
