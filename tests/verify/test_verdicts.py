"""Faults that a comparison of sampled rows alone would miss or misname."""

import pytest
import torch

from testbed.checkpoints import save_checkpoint
from testbed.quantizers import QUANTIZERS
from testbed.stages import run_verification

EXPERTS = "model.layers.0.mlp.experts"


def draw_normal(seed, *shape):
    return 0.02 * torch.randn(shape or (128, 512), generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def verify_projection(tmp_path, serve):
    """Verifies one module, given by role, against a remote reference's weight."""

    def verify(tensors, original, coverage=1, **config):
        def save(name, roles, **config):
            named = {f"{EXPERTS}.0.up_proj.{role}": tensor for role, tensor in roles.items()}
            return save_checkpoint(tmp_path / name, named, **config)

        reference = None if original is None else serve(save("original", {"weight": original}))
        settings = {"coverage": coverage, "whole_tensors": 0}
        source = save("source", tensors, **config)
        (result,) = run_verification(tmp_path / "r", source, reference, verify=settings).values()
        return result

    return verify


@pytest.mark.parametrize("coverage", [1, 0.02])
@pytest.mark.parametrize(("noise", "status"), [(0, "pass"), (0.1, "warn"), (0.15, "warn")])
def test_another_fine_tune_as_the_reference_warns(noise, status, coverage, verify_projection):
    tensors = QUANTIZERS["ct_nvfp4"](draw_normal(0).bfloat16()).tensors
    result = verify_projection(tensors, draw_normal(0) + noise * draw_normal(1), coverage)
    assert result.status == status
    assert result.reason.startswith("more error than rounding explains" if noise else "")


@pytest.mark.parametrize(("seed", "status"), [(0, "unverified"), (1, "fail")])
def test_one_nan_in_the_reference_leaves_the_rest_compared(seed, status, verify_projection):
    original = draw_normal(0)
    original[5, 5] = torch.nan
    tensors = QUANTIZERS["ct_nvfp4"](draw_normal(seed).bfloat16()).tensors
    result = verify_projection(tensors, original)
    assert (result.status, result.rows_compared) == (status, 128)
    assert "reference unreadable" in result.reason


@pytest.mark.parametrize("extra", [{}, {"codebook": torch.ones(4)}], ids=["int8", "unknown"])
def test_a_nan_scale_fails_in_any_format(extra, verify_projection):
    scales = torch.full((128, 1), 0.001).bfloat16()
    scales[3] = torch.nan
    codes = (2000 * draw_normal(0)).to(torch.int8)
    result = verify_projection({"weight": codes, "weight_scale": scales} | extra, None)
    assert (result.status, result.code) == ("fail", "not_finite")


@pytest.mark.parametrize(("algorithm", "expected"), [("W4A16_NVFP4", True), ("NVFP4", False)])
@pytest.mark.filterwarnings("ignore")
def test_weight_only_nvfp4_is_recorded(algorithm, expected, verify_projection):
    tensors = QUANTIZERS["modelopt_nvfp4"](draw_normal(0).bfloat16()).tensors
    result = verify_projection(tensors, None, quantization_config={"quant_algo": algorithm})
    assert result.weight_only == expected


def test_one_changed_value_of_an_unquantized_expert_fails(verify_projection):
    weight = draw_normal(0).bfloat16()
    edited = weight.clone()
    edited.view(torch.int16)[9, 9] += 1
    result = verify_projection({"weight": edited}, weight)
    assert result.reason.startswith("values differ: 1 of 65,536 compared")


def zero_up_bias(bias):
    bias[1, 1::2] = 0
    return {(1, "up_proj")}


def swap_biases(bias):
    bias[[0, 2]] = bias[[2, 0]]
    return {(expert, name) for expert in (0, 2) for name in ("gate_proj", "up_proj")}


def inflate_gate_bias(bias):
    bias[2, 4] = 1e30
    return {(2, "gate_proj")}


@pytest.mark.parametrize("damage", [zero_up_bias, swap_biases, inflate_gate_bias])
def test_the_biases_of_gpt_oss_experts_are_compared(damage, tmp_path, serve):
    shapes = {
        "gate_up_proj": (3, 64, 256),
        "gate_up_proj_bias": (3, 256),
        "down_proj": (3, 128, 64),
        "down_proj_bias": (3, 64),
    }
    tensors = {f"{EXPERTS}.{n}": draw_normal(0, *shape).bfloat16() for n, shape in shapes.items()}
    original = save_checkpoint(tmp_path / "original", tensors, model_type="gpt_oss")
    expected = damage(tensors[f"{EXPERTS}.gate_up_proj_bias"])
    source = save_checkpoint(tmp_path / "source", tensors, model_type="gpt_oss")
    results = run_verification(tmp_path / "r", source, serve(original), verify={"whole_tensors": 0})
    problems = {key[1:]: result.code for key, result in results.items() if result.status != "pass"}
    assert problems == dict.fromkeys(expected, "bias_differs")


def test_smoothing_explains_a_changed_bias_only_in_up_proj(tmp_path):
    modules = [f"{EXPERTS}.0.{name}_proj" for name in ("gate", "up", "down")]
    weight, bias = draw_normal(0, 128, 128).bfloat16(), draw_normal(1, 128).bfloat16()

    def save_model(name, tensors, **config):
        named = {f"{m}.{role}": t.clone() for m in modules for role, t in tensors.items()}
        return save_checkpoint(tmp_path / name, named, **config)

    original = save_model("original", {"weight": weight, "bias": bias})
    tensors = QUANTIZERS["ct_nvfp4"](weight).tensors | {"bias": 2 * bias}
    config = {"quant_algo": "NVFP4_AWQ", "quant_method": "modelopt"}
    source = save_model("source", tensors, quantization_config=config)
    results = run_verification(tmp_path / "r", source, original)
    assert {key[2]: result.code for key, result in results.items()} == {
        "gate_proj": "bias_differs",
        "up_proj": "smoothed",
        "down_proj": "bias_differs",
    }


@pytest.mark.parametrize("quantizer", [None, "ct_nvfp4", "ct_fp8_block", "ct_int4_asym"])
def test_chunks_give_the_result_of_the_whole(quantizer, tmp_path, serve, monkeypatch):
    weight = draw_normal(0, 384, 256).bfloat16()
    damaged = weight.clone()
    damaged[300] = 0
    tensors = QUANTIZERS[quantizer](damaged).tensors if quantizer else {"weight": damaged}
    module = f"{EXPERTS}.0.up_proj"
    source = save_checkpoint(tmp_path / "source", {f"{module}.{r}": t for r, t in tensors.items()})
    original = serve(save_checkpoint(tmp_path / "original", {f"{module}.weight": weight}))
    (whole,) = run_verification(tmp_path / "whole", source, original).values()
    monkeypatch.setattr("hotslice.verify.sampled_weight.CHUNK_VALUE_COUNT", 100 * 256)
    assert list(run_verification(tmp_path / "chunks", source, original).values()) == [whole]
    assert (whole.status, whole.worst_row) == ("fail", 300)
