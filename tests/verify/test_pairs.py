"""Sources and references of different formats and layouts."""

import pytest
import torch

from hotslice import Checkpoint
from testbed.checkpoints import save_checkpoint
from testbed.quantizers import QUANTIZERS
from testbed.stages import run_verification

EXPERTS = "model.layers.0.mlp.experts"


def draw_normal(seed, *shape):
    return 0.02 * torch.randn(shape or (128, 256), generator=torch.Generator().manual_seed(seed))


def save_projection(directory, tensors, **quantization):
    named = {f"{EXPERTS}.0.up_proj.{role}": tensor for role, tensor in tensors.items()}
    return save_checkpoint(directory, named, quantization_config=quantization)


def verify_projection(directory, source, reference):
    (result,) = run_verification(directory / "results", source, reference).values()
    return result.status, result.reason.partition(":")[0]


def test_gpt_oss_and_its_slice_serve_as_either_side(tmp_path, serve):
    weights = {"gate_up_proj": draw_normal(0, 3, 128, 64), "down_proj": draw_normal(1, 3, 64, 64)}
    dense, packed = {}, {}
    for name, stack in weights.items():
        quantized = [QUANTIZERS["ct_mxfp4"](weight.bfloat16()).tensors for weight in stack]
        blocks = torch.stack([tensors["weight_packed"] for tensors in quantized])
        bias = {f"{EXPERTS}.{name}_bias": draw_normal(2, *stack.shape[:2]).bfloat16()}
        dense |= bias | {f"{EXPERTS}.{name}": stack.mT.bfloat16()}
        packed |= bias | {
            f"{EXPERTS}.{name}_blocks": blocks.unflatten(-1, (-1, 16)),
            f"{EXPERTS}.{name}_scales": torch.stack(
                [tensors["weight_scale"] for tensors in quantized]
            ),
        }
    source = save_checkpoint(tmp_path / "source", packed, model_type="gpt_oss")
    original = save_checkpoint(tmp_path / "original", dense, model_type="gpt_oss")
    sliced, sliced_original = tmp_path / "0" / "experts", tmp_path / "1" / "experts"
    pairs = [(source, original), (original, source), (sliced, sliced_original), (original, sliced)]
    for number, (source_side, reference_side) in enumerate(pairs):
        results = run_verification(
            tmp_path / str(number), source_side, serve(reference_side), verify={"whole_tensors": 0}
        )
        assert [result.status for result in results.values()] == ["pass"] * 9
    up = Checkpoint(sliced_original).get_expert(0, 2, "up")
    assert torch.equal(up, weights["gate_up_proj"][2, 1::2].bfloat16())


@pytest.mark.parametrize(("actorder", "status"), [("weight", "pass"), (None, "fail")])
def test_gptq_is_allowed_for_where_compressed_tensors_declares_it(actorder, status, tmp_path):
    weight = draw_normal(0)
    moved = weight.clone()
    moved[7] += 0.6 * draw_normal(1)[7]
    quantized = QUANTIZERS["ct_int4_g32"](moved.bfloat16())
    quantized.config["config_groups"]["group_0"]["weights"]["actorder"] = actorder
    source = save_projection(tmp_path / "source", quantized.tensors, **quantized.config)
    assert (
        verify_projection(
            tmp_path, source, save_projection(tmp_path / "original", {"weight": weight})
        )[0]
        == status
    )


def test_a_coarse_reference_does_not_fail_the_source(tmp_path):
    weight = draw_normal(0)
    weight[:, 5] *= 12
    coarse = save_projection(
        tmp_path / "coarse", QUANTIZERS["ct_int4_channel"](weight.bfloat16()).tensors
    )
    source = save_projection(tmp_path / "source", {"weight": weight})
    assert verify_projection(tmp_path, source, coarse) == ("warn", "coarse quantization")


def test_the_factors_of_an_awq_reference_are_fitted(tmp_path):
    folded = draw_normal(0) * torch.exp(15 * draw_normal(1, 1, 256)) / 10
    tensors = QUANTIZERS["ct_nvfp4"](folded.bfloat16()).tensors
    reference = save_projection(tmp_path / "awq", tensors, quant_algo="NVFP4_AWQ")
    source = save_projection(tmp_path / "source", {"weight": draw_normal(0)})
    assert verify_projection(tmp_path, source, reference) == ("warn", "scale not checked")


@pytest.mark.parametrize("factor", [0, -1])
def test_the_one_scale_of_an_fp8_tensor_must_be_positive(factor, tmp_path):
    tensors = QUANTIZERS["ct_fp8_tensor"](draw_normal(0).bfloat16()).tensors
    source = save_projection(
        tmp_path / "source", tensors | {"weight_scale": factor * tensors["weight_scale"]}
    )
    assert verify_projection(tmp_path, source, None) == ("fail", "bad global scale")


@pytest.mark.parametrize(
    ("tensors", "verdict"),
    [
        ({"weight": torch.zeros(128, 256)}, ("fail", "rows blanked")),
        ({"weight": torch.zeros(0, 256)}, ("fail", "tensor missing or misshapen")),
        (
            {"weight": draw_normal(0), "pre_quant_scale": torch.ones(3)},
            ("fail", "tensor missing or misshapen"),
        ),
    ],
)
def test_zero_empty_and_misshapen_dense_weights(tensors, verdict, tmp_path):
    original = save_projection(tmp_path / "original", {"weight": draw_normal(0)})
    assert (
        verify_projection(tmp_path, save_projection(tmp_path / "source", tensors), original)
        == verdict
    )


@pytest.mark.parametrize(("bits", "status"), [(4, "pass"), (8, "pass"), (2, "unverified")])
def test_padded_integers_of_each_width_as_either_side(bits, status, tmp_path):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    codes = (100 * draw_normal(0, 16, 37)).round().clamp(-2, 1).to(torch.int8)
    packed = {
        "weight_packed": pack_to_int32(codes, bits),
        "weight_scale": torch.full((16, 1), 0.5),
        "weight_shape": torch.tensor(codes.shape),
    }
    sides = (
        save_projection(tmp_path / "packed", packed),
        save_projection(tmp_path / "dense", {"weight": codes / 2}),
    )
    assert verify_projection(tmp_path / "one", *sides)[0] == status
    assert verify_projection(tmp_path / "other", *sides[::-1])[0] == status
