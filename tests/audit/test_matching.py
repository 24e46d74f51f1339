"""Weights that only one side has, or that differ for a legitimate reason."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hotslice.verify.equality import count_differences
from testbed.quantizers import QUANTIZERS
from tests.audit.models import (
    HIDDEN,
    LAYER,
    build_original,
    build_pair,
    list_problems,
    quantize_model,
    save_model,
)

NORM, DOWN = f"{LAYER}.input_layernorm.weight", f"{LAYER}.mlp.down_proj.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def audit_models(tmp_path, audit):
    def run_audit(source, original, **options):
        sides = save_model(tmp_path / "source", source), save_model(tmp_path / "original", original)
        return audit(*sides, **options)

    return run_audit


def assert_all_pass(results):
    assert {name: r.reason for name, r in results.items() if r.status != "pass"} == {}


def test_missing_extra_misshapen_and_transposed_weights_are_named(audit_models):
    (tensors, config), original = build_original(moe=False), build_original(moe=False)
    square = f"{LAYER}.self_attn.o_proj.weight"
    del tensors[NORM]
    tensors |= {
        f"{LAYER}.adapter.weight": tensors[square],
        HEAD: tensors[HEAD][:-1],
        DOWN: tensors[DOWN].T,
        square: tensors[square].T,
    }
    results = audit_models((tensors, config), original)
    assert list_problems(results) == {
        NORM: ("fail", "weight_missing"),
        f"{LAYER}.adapter.weight": ("warn", "extra_weight"),
        HEAD: ("fail", "shape_differs"),
        DOWN: ("fail", "shape_differs"),
        square: ("fail", "transposed"),
    }
    assert results[DOWN].reason.endswith("[256, 128] here, [128, 256] there, so it is transposed")


@pytest.mark.parametrize("has_reference", [True, False])
def test_a_missing_projection_and_a_missing_expert_are_named(has_reference, tmp_path, audit):
    (tensors, config), original = build_pair(moe=True)
    dropped = ("layers.0.mlp.experts.2.up_proj", "layers.1.mlp.experts.7.")
    tensors = {name: t for name, t in tensors.items() if not any(d in name for d in dropped)}
    reference = save_model(tmp_path / "original", original) if has_reference else None
    problems = list_problems(audit(save_model(tmp_path / "source", (tensors, config)), reference))
    names = [f"layers.1.experts.7.{name}_proj" for name in ("gate", "up", "down")]
    assert problems.pop("layers.0.experts.2.up_proj") == ("fail", "weight_missing")
    if has_reference:
        assert problems == dict.fromkeys(names, ("fail", "weight_missing"))
    else:
        assert problems == {"layers.1.experts": ("warn", "expert_count_differs")}


@pytest.mark.parametrize("tied_side", [0, 1])
@pytest.mark.parametrize("is_equal", [True, False])
def test_a_tied_head_is_compared_with_the_embedding(tied_side, is_equal, audit_models):
    sides = build_original(moe=False), build_original(moe=False)
    del sides[tied_side][0][HEAD]
    sides[tied_side][1]["tie_word_embeddings"] = True
    if is_equal:
        sides[1 - tied_side][0][HEAD] = sides[0][0][EMBEDDING]
    results = audit_models(*sides)
    assert list_problems(results) == ({} if is_equal else {HEAD: ("fail", "unrelated")})
    assert results[HEAD].rows_compared == 512


def test_an_untied_head_must_be_stored(audit_models):
    source, original = build_pair(moe=False)
    del source[0][HEAD]
    assert list_problems(audit_models(source, original)) == {HEAD: ("fail", "weight_missing")}


def test_dropped_mtp_added_scales_and_renamed_modules_pass(audit_models):
    (tensors, config), original = build_pair(moe=True)
    original[0].update({n.replace("layers.1", "layers.2"): t for n, t in original[0].items()})
    original[0][f"{LAYER}.self_attn.rotary_emb.inv_freq"] = torch.rand(8)
    tensors[f"{LAYER}.self_attn.k_proj.k_scale"] = torch.tensor(0.02)
    tensors[f"{LAYER}.self_attn.k_proj.bias"] = torch.zeros(HIDDEN)
    renamed = {
        f"language_model.{name}".replace("mlp.gate.", "mlp.router."): tensor
        for name, tensor in tensors.items()
    }
    config["quantization_config"] = config["quantization_config"] | {"ignore": ["re:.*lm_head"]}
    assert_all_pass(audit_models((renamed, config), original))


def test_a_layer_is_missing_unless_the_config_drops_it(audit_models):
    (tensors, config), original = build_pair(moe=False)
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(LAYER)}
    assert len(list_problems(audit_models((tensors, config), original))) == 9
    assert_all_pass(audit_models((tensors, config | {"num_hidden_layers": 1}), original))


def test_a_bad_kv_cache_scale_warns(audit_models):
    source, original = build_pair(moe=False)
    name = f"{LAYER}.self_attn.k_proj.k_scale"
    source[0][name] = torch.tensor(0.0)
    assert list_problems(audit_models(source, original)) == {name: ("warn", "bad_activation_scale")}


@pytest.mark.parametrize("is_remote", [False, True])
def test_buffers_and_tensors_of_other_ranks_are_compared(is_remote, tmp_path, audit, serve):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        "table": torch.arange(4096).reshape(512, 8),
        "flag": torch.tensor(True),
        "empty": torch.zeros(0, 4),
        "gain": torch.tensor(0.5),
        "conv.weight": torch.randn(64, 8, 3, generator=generator),
        "router.scale": torch.randn(64, generator=generator),
    }
    edited = {name: ~t if name == "flag" else t + 1 for name, t in tensors.items()}
    locate = serve if is_remote else str
    original = locate(save_model(tmp_path / "original", (tensors, {})))
    assert_all_pass(audit(locate(save_model(tmp_path / "a", (tensors, {}))), original, 0.02))
    results = audit(locate(save_model(tmp_path / "b", (edited, {}))), original, 0.02)
    assert {n for n, r in results.items() if r.status == "fail"} == tensors.keys() - {"empty"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_rounding_to_the_stored_dtype_passes(dtype, audit_models):
    tensors, config = build_original(moe=False)
    original = {name: tensor.float() * 1.003 for name, tensor in tensors.items()}
    rounded = {name: tensor.to(dtype) for name, tensor in original.items()}
    assert_all_pass(audit_models((rounded, config), (original, config)))


@settings(max_examples=200)
@given(st.floats(-6e4, 6e4, width=32), st.sampled_from(["BF16", "F16"]))
def test_a_rounding_is_accepted_and_an_adjacent_value_is_not(value, dtype):
    exact = torch.tensor([value])
    rounded = exact.to({"BF16": torch.bfloat16, "F16": torch.float16}[dtype])
    adjacent = (rounded.view(torch.int16) + 1).view(rounded.dtype).float().numpy()
    assert count_differences(rounded.float().numpy(), exact.numpy(), dtype, "F32") == 0
    assert count_differences(adjacent, rounded.float().numpy(), dtype, dtype) == 1


@pytest.mark.parametrize(
    ("settings", "recipe", "is_declared"),
    [({"quant_algo": "NVFP4_AWQ"}, "", True), ({}, "SmoothQuantModifier:", True), ({}, "", False)],
)
def test_smoothing_does_not_fail_if_it_is_declared(settings, recipe, is_declared, audit_models):
    (tensors, config), original = build_original(moe=False), build_original(moe=False)
    factors = torch.linspace(0.5, 1.5, HIDDEN).bfloat16()
    smoothed = [f"{LAYER}.self_attn.{name}_proj.weight" for name in "qkv"]
    tensors |= {name: tensors[name] * factors for name in smoothed}
    tensors[NORM] = tensors[NORM] / factors
    shifted = "model.layers.0.input_layernorm.weight"
    tensors[shifted] = tensors[shifted] + 1
    tensors, config = quantize_model(tensors, config)
    config["quantization_config"] |= settings
    problems = list_problems(audit_models((tensors, config), original, recipe=recipe))
    assert problems.pop(shifted) == ("fail", "shifted_by_one")
    statuses = {name: status for name, (status, _) in problems.items()}
    assert statuses == dict.fromkeys([NORM, *smoothed], "warn" if is_declared else "fail")


@pytest.mark.parametrize("quantizer", ["ct_nvfp4", "ct_fp8_block", "ct_int4_g32", "ct_mxfp4"])
def test_a_dequantized_weight_is_allowed_the_error_of_its_origin(
    quantizer, tmp_path, audit_models, open_checkpoint
):
    tensors, config = original = build_original(moe=True)
    origin = save_model(tmp_path / "origin", quantize_model(*original, quantizer))
    dequantized = {
        name: QUANTIZERS[quantizer](t).dequantized.bfloat16() if "_proj.weight" in name else t
        for name, t in tensors.items()
    }
    damaged = f"{LAYER}.self_attn.o_proj.weight"
    dequantized[damaged] = dequantized[damaged] * 1.2
    dequantized[HEAD] = tensors[HEAD] + 1e-4
    results = audit_models((dequantized, config), original, origins=[open_checkpoint(origin)[0]])
    assert list_problems(results) == {
        damaged: ("fail", "scale_off"),
        HEAD: ("fail", "values_differ"),
    }
