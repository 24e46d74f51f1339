"""What `auto` chooses, and each way in which it falls back to the CPU."""

import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from hotslice.checkpoint.weight import TensorInfo, Weight
from hotslice.errors import HotsliceError
from hotslice.verify.backends import cpu, cuda, selection, startup
from hotslice.verify.backends.selection import choose_backend, count_quantized_values
from hotslice.verify.backends.startup import choose_gpu
from testbed.gpu import make_matrix

LARGE_JOB = {"value_count": 10**12, "thread_count": 1}
SOURCE = make_matrix("fp8-block", 2, 2048)
ARGUMENTS = SOURCE, make_matrix("bf16", 2, 2048), np.ones(2, bool), True


def hide_gpus(monkeypatch):
    monkeypatch.setattr(startup, "choose_gpu", choose_gpu)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def remove_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.language", None)
    for name in ("formats.cuda_transfer", "verify.backends.startup"):
        monkeypatch.delitem(sys.modules, f"hotslice.{name}")


def remove_compiler(monkeypatch):
    error = RuntimeError("Failed to find C compiler.\nPlease specify via CC environment variable.")
    monkeypatch.setattr(cuda, "launch_kernel", mock.Mock(side_effect=error))


def exhaust_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (50_000_000, 1 << 34))


def corrupt_kernel_result(name):
    def inject_fault(monkeypatch):
        launch_kernel = cuda.launch_kernel

        def launch_and_corrupt(*args, **results):
            launch_kernel(*args, **results)
            results[name].view(-1)[8] *= 2

        monkeypatch.setattr(cuda, "launch_kernel", launch_and_corrupt)

    return inject_fault


FAULTS = {
    "no GPU": (hide_gpus, "torch finds no CUDA GPU"),
    "no Triton": (remove_triton, "ModuleNotFoundError: .*triton"),
    "no compiler": (remove_compiler, "RuntimeError: Failed to find C compiler. Please"),
    "no memory": (exhaust_memory, "has 50 MB of free memory, and thread_count=1 requires"),
    "wrong sums": (corrupt_kernel_result("statistics"), "disagree on a test matrix"),
    "wrong values": (corrupt_kernel_result("output"), "disagree on a test matrix"),
}


def assert_cpu_result(backend):
    actual, expected = backend(*ARGUMENTS), cpu.measure_matrix(*ARGUMENTS)
    assert actual.digest == expected.digest
    np.testing.assert_array_equal(actual.sums, expected.sums)
    assert backend.device_name == "cpu"


@pytest.mark.parametrize(("inject_fault", "cause"), FAULTS.values(), ids=FAULTS)
def test_auto_falls_back_where_cuda_fails(gpu, monkeypatch, inject_fault, cause):
    inject_fault(monkeypatch)
    with pytest.raises(HotsliceError, match=f"{cause}.*Set `verify.device`") as raised:
        choose_backend("cuda", **LARGE_JOB)
    backend = choose_backend("auto", **LARGE_JOB)
    assert str(raised.value).startswith(f"Cannot verify on a GPU: {backend.fallback_reason}. Set")
    assert_cpu_result(backend)


def test_auto_continues_on_the_cpu_if_the_gpu_fails_during_the_job(gpu, monkeypatch):
    monkeypatch.setattr(selection, "MIN_GPU_VALUE_COUNT", 1)
    automatic, required = (choose_backend(device, **LARGE_JOB) for device in ("auto", "cuda"))
    assert automatic.device_name.startswith("cuda (")
    assert automatic.fallback_reason is None
    upload = mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory."))
    monkeypatch.setattr(cuda, "upload_matrix", upload)
    assert_cpu_result(automatic)
    assert_cpu_result(automatic)
    assert upload.call_count == 1
    assert automatic.fallback_reason == "OutOfMemoryError: CUDA out of memory"
    with pytest.raises(HotsliceError, match="out of memory"):
        required(*ARGUMENTS)


def test_auto_keeps_small_dense_and_fp4_matrices_on_the_cpu(gpu, monkeypatch):
    backend = choose_backend("auto", **LARGE_JOB)
    monkeypatch.setattr(cuda, "upload_matrix", mock.Mock(side_effect=RuntimeError("uploaded")))
    for layout, row_count, reason in [
        ("fp8-block", 2, None),
        ("bf16", 2048, None),
        ("nvfp4", 2048, None),
        ("fp8-block", 2048, "RuntimeError: uploaded"),
    ]:
        matrix = make_matrix(layout, row_count, 2048)
        backend(matrix, matrix, np.zeros(row_count, bool), True)
        assert backend.fallback_reason == reason


@pytest.mark.parametrize(("value_count", "thread_count"), [(10**9, 1), (10**13, 64)])
def test_auto_keeps_a_job_that_a_gpu_would_slow_down(gpu, value_count, thread_count):
    backend = choose_backend("auto", value_count=value_count, thread_count=thread_count)
    assert "do not repay the GPU's start-up time" in backend.fallback_reason
    assert_cpu_result(backend)


@pytest.mark.parametrize(
    ("driver", "reason"),
    [
        (None, None),
        (SimpleNamespace(cuInit=lambda _: 100), "no GPU is usable: cuInit returned 100"),
    ],
)
def test_auto_needs_a_driver_with_a_device(monkeypatch, driver, reason):
    monkeypatch.setattr(selection, "load_cuda_driver", lambda: driver)
    backend = choose_backend("auto", **LARGE_JOB)
    assert backend.fallback_reason == reason
    assert_cpu_result(backend)


def test_jobs_spread_over_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert [choose_gpu(job_index).index for job_index in range(5)] == [0, 1, 2, 0, 1]


def test_the_cpu_path_does_not_import_torch():
    program = """
import sys
from hotslice.verify.backends import selection
selection.load_cuda_driver = object
for device in ("cpu", "auto"):
    selection.choose_backend(device, value_count=10**9, thread_count=2)
assert not {"torch", "triton"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_only_codes_other_than_fp4_count_as_work():
    def make_weight(**sizes):
        tensors = {dtype: TensorInfo(dtype, (), "", 0, size) for dtype, size in sizes.items()}
        return Weight("", "", tensors, {})

    weights = [
        make_weight(U8=800, F8_E4M3=100),
        make_weight(I32=300, BF16=10),
        make_weight(F8_E4M3=70, F32=4),
        make_weight(BF16=9),
    ]
    assert count_quantized_values(weights) == 670
