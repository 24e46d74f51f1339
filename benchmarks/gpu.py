"""The GPU backend beside the copy rate, eager torch, torch.compile and the CPU kernel.

Every matrix is 2048 x 6144, with a BF16 reference. All are NVFP4, except in the case `auto`.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np
import torch
import triton.testing

from benchmarks.gpu_download import measure_tls_download
from benchmarks.gpu_job import VALUE_COUNT, make_matrix_pairs, measure_pairs, select_rows
from benchmarks.harness import measure_best_time, print_table, run_cases
from hotslice.formats.cuda_transfer import upload_matrix
from hotslice.formats.definition import round_to_bfloat16
from hotslice.formats.packed import PackedMatrix
from hotslice.formats.triton_digest import compute_block_sums
from hotslice.formats.triton_kernel import launch_kernel
from hotslice.verify.backends import cpu
from hotslice.verify.backends.cuda import CudaBackend
from hotslice.verify.backends.selection import estimate_gpu_gain

DEVICE = torch.device("cuda")
CORE_COUNT = len(os.sched_getaffinity(0))
# Together they exceed the last-level cache of the GPU, and of the CPU.
RESIDENT_PAIR_COUNT, HOST_PAIR_COUNT = 8, 96
# As many as a part of 8 GB has.
PART_MATRIX_COUNT = 1130


def measure_in_torch(
    codes: torch.Tensor,
    table: torch.Tensor,
    scale_codes: torch.Tensor,
    scale_table: torch.Tensor,
    reference: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel's work, for NVFP4 only: the row statistics and the values in BF16."""
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).view(len(codes), -1, 16)
    scales = scale_table[scale_codes.int()]
    values, expected = (table[nibbles.int()] * scales[..., None]).flatten(1), reference.float()
    errors = (values - expected).abs()
    squared_scales = 16 * scales.square().sum(1)
    statistics = [values.square().sum(1), squared_scales, expected.square().sum(1)]
    statistics += [torch.full_like(squared_scales, values.shape[1]), (values * expected).sum(1)]
    statistics += [errors.square().sum(1), errors.sum(1), errors.amax(1)]
    return torch.stack(statistics, dim=1), round_to_bfloat16(values)


def prepare_resident_calls(source: PackedMatrix, reference: PackedMatrix) -> dict[str, Callable]:
    arrays = source.codes, source.element.values, source.scales, source.scale_table, reference.codes
    *inputs, stored = (torch.from_numpy(array).to(DEVICE) for array in arrays)
    inputs.append(stored.view(torch.bfloat16))
    expected_statistics, expected_values = measure_in_torch(*inputs)
    statistics = torch.full_like(expected_statistics, torch.nan)
    output = torch.full(source.shape, -1, dtype=torch.int16, device=DEVICE)
    operands = {"reference": upload_matrix(reference, DEVICE, select_rows(1))}
    operands |= {"statistics": statistics, "output": output}
    launch = partial(launch_kernel, upload_matrix(source, DEVICE), source.shape, **operands)
    launch()
    torch.testing.assert_close(statistics, expected_statistics, rtol=1e-4, atol=1e-5)
    assert torch.equal(output, expected_values.view(torch.int16))
    return {
        "eager torch": partial(measure_in_torch, *inputs),
        "torch.compile": partial(torch.compile(measure_in_torch), *inputs),
        "hotslice": launch,
        "hotslice's hash kernel": partial(compute_block_sums, output, output.nbytes // 1024),
        "a copy of the BF16 reference": stored.clone,
    }


def time_on_device(calls: list[Callable]) -> float:
    """Return the median seconds of one call. A CUDA graph excludes every launch overhead."""
    milliseconds = triton.testing.do_bench_cudagraph(
        lambda: [call() for call in calls], rep=50, return_mode="median"
    )
    return milliseconds / len(calls) / 1e3


def measure_resident_data() -> None:
    prepared = [prepare_resident_calls(*pair) for pair in make_matrix_pairs(RESIDENT_PAIR_COUNT)]
    times = {name: time_on_device([calls[name] for calls in prepared]) for name in prepared[0]}
    rows = [(name, 1e6 * seconds, seconds / times["hotslice"]) for name, seconds in times.items()]
    print_table("One matrix in device memory", ("", "µs", "times hotslice"), rows)


def measure_copy_rate(pinned: bool) -> float:
    host = torch.randint(256, (1 << 29,), dtype=torch.uint8)
    host, target = host.pin_memory() if pinned else host, torch.empty_like(host, device=DEVICE)
    return host.nbytes / measure_best_time(lambda: (target.copy_(host), torch.cuda.synchronize()))


def measure_streaming() -> None:
    copy_rate = measure_copy_rate(pinned=True)
    rates = [("pinned", copy_rate / 1e9), ("pageable", measure_copy_rate(pinned=False) / 1e9)]
    print_table("Host-to-device copy", ("memory", "GB/s"), rates)
    pairs, rows = make_matrix_pairs(HOST_PAIR_COUNT), []
    source, reference = pairs[0]
    for coverage in (1, 0.02):
        size = source.codes.nbytes + source.scales.nbytes
        size += reference.codes.nbytes * np.mean(select_rows(coverage))
        for thread_count in sorted({1, 4, CORE_COUNT // 2 or 1, CORE_COUNT}):
            matrix_count, times, digests = max(24 * thread_count, HOST_PAIR_COUNT), [], set()
            for backend in (cpu.measure_matrix, CudaBackend(DEVICE)):
                with ThreadPoolExecutor(thread_count) as pool:
                    run = partial(measure_pairs, backend, pool, pairs, matrix_count, coverage)
                    digests |= run()
                    times.append(measure_best_time(run, 2) / matrix_count)
            assert len(digests) == 1
            rate = size / times[1]
            timings = 1e3 * times[0], 1e3 * times[1], rate / 1e9, 100 * rate / copy_rate
            rows.append((100 * coverage, thread_count, *timings))
    columns = ("% of rows", "threads", "CPU, ms", "GPU, ms", "GPU, GB/s", "% of pinned copy")
    print_table("One matrix from pageable host memory, with its digest", columns, rows)


def time_job(device: str, matrix_count: int, thread_count: int) -> tuple[float, str]:
    command = [sys.executable, "-m", "benchmarks.gpu_job", device, matrix_count, thread_count]
    start_time = time.perf_counter()
    device_name = subprocess.check_output(list(map(str, command)), text=True)
    return time.perf_counter() - start_time, device_name.strip()


def measure_auto() -> None:
    """`auto` is most at risk on the smallest job for which it takes the GPU."""
    threshold = next(n for n in count(1) if estimate_gpu_gain(n * VALUE_COUNT, 1) > 0)
    rows = []
    for job in ((1, 1), (PART_MATRIX_COUNT, CORE_COUNT), (PART_MATRIX_COUNT, 2), (threshold, 1)):
        (cuda, _), (cpu_only, _), (auto, name) = (
            time_job(d, *job) for d in ("cuda", "cpu", "auto")
        )
        rows.append((*job, cpu_only, cuda, auto, auto / cpu_only, name))
    columns = ("matrices", "threads", "cpu, s", "cuda, s", "auto, s", "auto / cpu", "auto used")
    print_table("A whole process, comparing 2% of the rows", columns, rows)


CASES = {
    "resident": measure_resident_data,
    "streaming": measure_streaming,
    "auto": measure_auto,
    "download": measure_tls_download,
}

if __name__ == "__main__":
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name(DEVICE)}, {CORE_COUNT} cores, {versions}")
    run_cases(__doc__, CASES)
