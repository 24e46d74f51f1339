"""Choosing the backend of a verification job. torch is imported only if a GPU is to be used."""

import ctypes
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from hotslice.errors import HotsliceError
from hotslice.formats.packed import PackedMatrix
from hotslice.verify.backends import cpu

if TYPE_CHECKING:
    from hotslice.checkpoint.weight import Weight

# The cost model of `auto`, in quantized values per second. The GPU's figures are estimates, from
# the rate of host memory copies and of PCIe 4.0; `make bench-gpu` measures the true ones.
CPU_THREAD_RATE = 2e9
GPU_THREAD_RATE = 3e9
GPU_MAX_RATE = 9e9
GPU_STARTUP_SECONDS = 10.0
# The CPU kernel finishes a smaller matrix before a GPU has received it.
MIN_GPU_VALUE_COUNT = 1 << 20

# FP4 codes are absent: the CPU kernel looks them up faster than they can be copied to a GPU.
_VALUES_PER_BYTE = {"I32": 2, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1}


class SelectedBackend:
    """A `Backend`. Read its attributes after the job, because a GPU can fail while the job runs."""

    def __init__(self, *, requires_gpu: bool = False, fallback_reason: str | None = None) -> None:
        self.device_name = "cpu"
        self.fallback_reason = fallback_reason  # why `auto` does not use a GPU that is installed
        self._requires_gpu = requires_gpu
        self._gpu_backend: cpu.Backend | None = None

    def __call__(
        self, source: PackedMatrix, reference: PackedMatrix, compared: np.ndarray, hashed: bool
    ) -> cpu.Measurement:
        gpu_backend = self._gpu_backend
        if gpu_backend and (self._requires_gpu or _benefits_from_gpu(source)):
            try:
                return gpu_backend(source, reference, compared, hashed)
            except Exception as error:
                self._fall_back(error)
        return cpu.measure_matrix(source, reference, compared, hashed)

    def start_gpu(self, thread_count: int, job_index: int) -> None:
        try:
            from hotslice.verify.backends.startup import start_cuda_backend

            self._gpu_backend, self.device_name = start_cuda_backend(thread_count, job_index)
        # torch, Triton, its compilers and the driver share no exception type.
        except Exception as error:
            self._fall_back(error)

    def _fall_back(self, error: Exception) -> None:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        if not isinstance(error, HotsliceError):
            cause = f"{type(error).__name__}: {cause}"
        if self._requires_gpu:
            raise HotsliceError(
                f"Cannot verify on a GPU: {cause}. Set `verify.device` to `auto` or `cpu`."
            ) from error
        self._gpu_backend, self.device_name, self.fallback_reason = None, "cpu", cause


def count_quantized_values(weights: "Iterable[Weight]") -> int:
    """Estimate the `value_count` of `choose_backend` from tensor headers."""
    codes = (max(w.tensors.values(), key=lambda tensor: tensor.length) for w in weights)
    counts = (tensor.length * _VALUES_PER_BYTE.get(tensor.dtype, 0) for tensor in codes)
    return sum(counts)


def choose_backend(
    device: str, *, value_count: int, thread_count: int, job_index: int = 0
) -> SelectedBackend:
    """Choose for `device`: `auto`, `cpu` or `cuda`. `job_index` spreads jobs over the GPUs."""
    if device == "cpu":
        return SelectedBackend()
    if device == "auto":
        if not (driver := load_cuda_driver()):
            return SelectedBackend()
        if estimate_gpu_gain(value_count, thread_count) <= 0:
            work = f"{value_count:,} quantized values with thread_count={thread_count}"
            return SelectedBackend(fallback_reason=f"{work} do not repay the GPU's start-up time")
        # This is far quicker than importing torch to ask.
        if status := driver.cuInit(0):
            return SelectedBackend(fallback_reason=f"no GPU is usable: cuInit returned {status}")
    backend = SelectedBackend(requires_gpu=device == "cuda")
    backend.start_gpu(thread_count, job_index)
    return backend


def estimate_gpu_gain(value_count: int, thread_count: int) -> float:
    """Return the seconds that a GPU would save, which are negative if it is slower."""
    gpu_rate = min(GPU_THREAD_RATE * thread_count, GPU_MAX_RATE)
    cpu_seconds = value_count / (CPU_THREAD_RATE * thread_count)
    return cpu_seconds - GPU_STARTUP_SECONDS - value_count / gpu_rate


def load_cuda_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _benefits_from_gpu(source: PackedMatrix) -> bool:
    """Copying a dense or FP4 matrix to pinned memory takes as long as measuring it on the CPU."""
    is_fast_on_cpu = source.is_dense or source.element.name == "E2M1"
    return not is_fast_on_cpu and len(source.rows) * source.columns >= MIN_GPU_VALUE_COUNT
