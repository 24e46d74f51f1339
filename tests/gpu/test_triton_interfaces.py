"""The GPU kernel behind `verify`, `Checkpoint` and `WeightChecker`."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

from hotslice import Checkpoint, WeightChecker
from hotslice.formats import decoding, triton_kernel
from hotslice.formats.definition import dequantize
from hotslice.live import matrices
from hotslice.verify.backends import cpu
from hotslice.verify.backends.cuda import CudaBackend
from testbed.checkpoints import edit_tensor, swap_experts, write_glm_pair
from testbed.gpu import IS_INTERPRETED, make_matrix
from testbed.stages import run_verification
from tests.live.models import add_prefix, build_module, get_differences, make_random_tensor

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
requires_gpu = pytest.mark.skipif(IS_INTERPRETED, reason="needs `make test-gpu`")
EXPERTS = "model.layers.0.mlp.experts."


@pytest.fixture
def launches(monkeypatch):
    """Counts the launches of the kernel."""
    run = mock.Mock(wraps=triton_kernel.process_rows.run)
    monkeypatch.setattr(triton_kernel.process_rows, "run", run)
    return run


def enable_triton_decoding(monkeypatch):
    if IS_INTERPRETED:
        monkeypatch.setattr(decoding, "supports_triton", lambda device: True)


def make_random_bytes(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


def test_triton_gives_the_verdicts_of_the_cpu_on_planted_damage(gpu, launches, tmp_path):
    pair = write_glm_pair(tmp_path, layers=1, experts=4, hidden=32, inner=16)
    prefix = "model.layers.1.mlp.experts"
    swap_experts(pair.source, 1, 0, 1)
    edit_tensor(pair.source, f"{prefix}.2.down_proj.weight_scale_2", lambda s: s * 2, np.float32)
    edit_tensor(pair.source, f"{prefix}.2.up_proj.weight", np.zeros_like)
    edit_tensor(
        pair.source,
        f"{prefix}.2.gate_proj.weight_scale",
        lambda s: np.append(s[1:], np.uint8(0x7F)),
    )

    def verify_on(device):
        results = run_verification(tmp_path / device, *pair, verify={"device": device})
        return {key: (r.status, r.reason, r.digest) for key, r in results.items()}

    verdicts = verify_on("cuda")
    assert launches.call_count > len(verdicts) == 12
    assert verdicts == verify_on("cpu")
    statuses = {(expert, status) for (_, expert, _), (status, *_) in verdicts.items()}
    assert statuses == {(0, "fail"), (1, "fail"), (2, "fail"), (3, "pass")}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_triton_decodes_for_checkpoint(dtype, gpu, launches, monkeypatch, tmp_path):
    source = write_glm_pair(tmp_path, layers=1, experts=2, hidden=32, inner=16).source
    with Checkpoint(source) as checkpoint:
        expected = checkpoint.get_expert(1, 1, "up", dtype=dtype)
        enable_triton_decoding(monkeypatch)
        actual = checkpoint.get_expert(1, 1, "up", dtype=dtype, device=gpu)
    assert launches.called
    assert (actual.device.type, actual.dtype) == (gpu.type, dtype)
    assert torch.equal(actual.cpu(), expected)


LIVE_TENSORS = {
    "nvfp4": {
        "w13_weight": make_random_bytes(1, 4, 520),
        "w13_weight_scale": (make_random_bytes(1, 4, 65) // 4 + 32).view(torch.float8_e4m3fn),
        "w13_weight_scale_2": torch.tensor([[0.5, 0.25]]),
    },
    "gptq": {
        "0.up_proj.qweight": make_random_bytes(4, 32).view(torch.int32),
        "0.up_proj.qzeros": make_random_bytes(1, 4).view(torch.int32),
        "0.up_proj.scales": make_random_tensor(1, 8).half(),
    },
    "transposed bf16": {
        "gate_up_proj": make_random_tensor(1, 8, 12),
        "down_proj": make_random_tensor(1, 6, 8),
        "norm": make_random_tensor(1, 3000),
    },
}


@pytest.mark.parametrize("name", LIVE_TENSORS)
def test_triton_checks_a_live_model_as_the_cpu_does(name, gpu, launches, monkeypatch):
    def check_model(device):
        model = build_module(add_prefix(EXPERTS, LIVE_TENSORS[name])).to(device)
        checker = WeightChecker(model)
        checksums = checker.checksum()
        checker.snapshot()
        checker.compare()
        next(model.parameters()).data.view(torch.uint8)[..., 1::4] ^= 5
        return checksums, get_differences(checker, allow_quant_error=True)

    expected_checksums, expected = check_model("cpu")
    enable_triton_decoding(monkeypatch)
    host_copies = mock.Mock(wraps=matrices.to_raw_tensor)
    monkeypatch.setattr(matrices, "to_raw_tensor", host_copies)
    checksums, differences = check_model(gpu)
    assert launches.called
    assert checksums == expected_checksums
    assert "layers.0.experts.0.up_proj" in differences
    assert differences == {
        key: difference._replace(mean_abs_err=pytest.approx(difference.mean_abs_err, 1e-5))
        for key, difference in expected.items()
    }
    copied = [call.args[0] for call in host_copies.call_args_list]
    assert not any(t.dtype == torch.uint8 and t.device.type == gpu.type for t in copied)


def test_decoding_falls_back_to_the_cpu_if_triton_fails(monkeypatch):
    error = RuntimeError("Failed to find C compiler")
    monkeypatch.setattr(decoding, "decode_with_triton", mock.Mock(side_effect=error))
    with pytest.warns(UserWarning, match="Decoding on the CPU.*C compiler"):
        assert not decoding.supports_triton.__wrapped__(torch.device("cuda"))


@requires_gpu
def test_triton_threads_agree_with_the_cpu_on_large_matrices(gpu):
    pairs = [
        (make_matrix(layout, 3000, width), make_matrix("bf16", 3000, width, seed=1))
        for layout, width in [("nvfp4", 6144), ("int4", 1001), ("bf16", 2880), ("fp8-block", 2048)]
    ]
    compared, backend = np.arange(3000) % 7 < 3, CudaBackend(gpu, 1 << 20)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda pair: backend(*pair, compared, True), pairs * 8))
    for index, pair in enumerate(pairs):
        expected = cpu.measure_matrix(*pair, compared, True)
        for actual in results[index :: len(pairs)]:
            assert actual.digest == expected.digest
            np.testing.assert_allclose(actual.sums, expected.sums, 1e-4, 1e-2)
        values = decoding.decode_to_tensor(pair[0], torch.float32, gpu)
        assert torch.equal(values.cpu(), dequantize(pair[0]))


@requires_gpu
def test_triton_device_memory_does_not_grow_with_the_matrix(gpu):
    def measure_peak_memory(row_count):
        source, reference = (make_matrix(name, row_count, 2048) for name in ("nvfp4", "bf16"))
        torch.cuda.reset_peak_memory_stats()
        CudaBackend(gpu, 1 << 20)(source, reference, np.ones(row_count, bool), True)
        return torch.cuda.max_memory_allocated()

    assert measure_peak_memory(2048) >= 0.95 * measure_peak_memory(16384)
