"""Starting the CUDA backend: choosing a GPU, and checking its memory and its results."""

import numpy as np
import torch

from hotslice.errors import HotsliceError
from hotslice.formats.cuda_transfer import CHUNK_VALUE_COUNT
from hotslice.formats.decoding import build_probe_matrix
from hotslice.formats.elements import ELEMENTS
from hotslice.formats.kernel import decode_matrix
from hotslice.formats.packed import PackedMatrix
from hotslice.verify.backends import cpu
from hotslice.verify.backends.cuda import CudaBackend

# In bytes: two chunks, each with float32 source and reference values and a copy for hashing.
THREAD_DEVICE_MEMORY = 2 * 12 * CHUNK_VALUE_COUNT


def start_cuda_backend(thread_count: int, job_index: int) -> tuple[CudaBackend, str]:
    """Return the backend and its device's name. Any exception means that the GPU is unusable."""
    device = choose_gpu(job_index)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    required_bytes = thread_count * THREAD_DEVICE_MEMORY
    if free_bytes < required_bytes:
        raise HotsliceError(
            f"{device} has {free_bytes / 1e6:.0f} MB of free memory, and "
            f"thread_count={thread_count} requires {required_bytes / 1e6:.0f} MB"
        )
    backend = CudaBackend(device)
    _check_against_cpu(backend)
    return backend, f"cuda ({torch.cuda.get_device_name(device)})"


def choose_gpu(job_index: int) -> torch.device:
    if not torch.cuda.is_available():
        raise HotsliceError("torch finds no CUDA GPU")
    return torch.device("cuda", job_index % torch.cuda.device_count())


def _check_against_cpu(backend: cpu.Backend) -> None:
    source = build_probe_matrix()
    codes = (decode_matrix(source, bfloat16=True) ^ 5).view(np.uint8)
    reference = PackedMatrix("bf16", ELEMENTS["BF16"], codes, source.rows, source.columns)
    arguments = source, reference, np.arange(len(codes)) % 3 > 0, True
    actual, expected = backend(*arguments), cpu.measure_matrix(*arguments)
    if actual.digest != expected.digest or not np.allclose(actual.sums, expected.sums, 1e-4, 0):
        raise HotsliceError("the GPU kernel and the CPU kernel disagree on a test matrix")
