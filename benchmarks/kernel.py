"""The CPU kernel beside eager torch and torch.compile, on 2048 x 6144 matrices."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from benchmarks.harness import measure_best_time, print_table
from benchmarks.todays_script import dequantize_eagerly
from hotslice.formats.definition import to_raw_tensor
from hotslice.formats.packed import PackedMatrix
from hotslice.formats.parsing import parse_weight
from hotslice.formats.schemes import QuantizationSpec
from hotslice.verify.backends import cpu
from testbed.quantizers import QUANTIZERS

SHAPE = 2048, 6144
FORMATS = ("ct_nvfp4", "ct_mxfp4", "ct_mxfp8", "ct_fp8_tensor", "ct_fp8_channel", "fp8_block")
OTHERS = ("ct_int4_g32", "ct_int4_asym")


def compute_torch_cosine(*tensors: torch.Tensor) -> torch.Tensor:
    values, original = dequantize_eagerly(*tensors[:3]).flatten(), tensors[3].float().flatten()
    return values @ original / (values.norm() * original.norm())


def build_matrix(tensors: dict[str, torch.Tensor]) -> PackedMatrix:
    return parse_weight(
        {role: to_raw_tensor(tensor) for role, tensor in tensors.items()}, QuantizationSpec()
    )


def main() -> None:
    torch.set_num_threads(1)
    weight = (0.02 * torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))).bfloat16()
    reference, all_rows = build_matrix({"weight": weight}), np.ones(SHAPE[0], bool)

    def compare(matrix: PackedMatrix, hashed: bool = False) -> None:
        cpu.measure_matrix(matrix, reference, all_rows, hashed)

    quantized = {name: QUANTIZERS[name](weight).tensors for name in (*FORMATS, *OTHERS)}
    nvfp4 = quantized["ct_nvfp4"]
    inputs = nvfp4["weight_packed"], nvfp4["weight_scale"], 1 / nvfp4["weight_global_scale"], weight
    times = {
        name: measure_best_time(partial(compare, build_matrix(t)), 25)
        for name, t in quantized.items()
    }
    nvfp4_seconds = times["ct_nvfp4"]
    baselines = {
        "eager torch": measure_best_time(partial(compute_torch_cosine, *inputs)),
        "torch.compile": measure_best_time(partial(torch.compile(compute_torch_cosine), *inputs)),
        "hotslice, with the value digest": measure_best_time(
            partial(compare, build_matrix(nvfp4), True), 25
        ),
        "hotslice, a scan and the digest alone": measure_best_time(
            partial(cpu.compute_value_digest, build_matrix(nvfp4)), 25
        ),
        "hotslice": nvfp4_seconds,
    }
    rows = [(name, 1e3 * seconds, seconds / nvfp4_seconds) for name, seconds in baselines.items()]
    print_table("Comparing NVFP4 on one core", ("", "ms", "times hotslice"), rows)
    rows = [(name, 1e3 * seconds, nvfp4_seconds / seconds) for name, seconds in times.items()]
    print_table("Each format on one core", ("format", "ms", "share of NVFP4's rate"), rows)

    def compare_in_threads(threads: int) -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(partial(compare, hashed=True), [build_matrix(nvfp4)] * 32))

    one, two = (measure_best_time(partial(compare_in_threads, threads)) for threads in (1, 2))
    print_table(
        "32 matrices, with digests",
        ("1 thread, s", "2 threads, s", "gain"),
        [(one, two, one / two)],
    )


if __name__ == "__main__":
    main()
