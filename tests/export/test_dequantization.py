"""`export.dtype`, against the values of each format's own library."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hotslice.errors import HotsliceError
from testbed.checkpoints import save_checkpoint
from testbed.families import save_tiny
from testbed.quantizers import QUANTIZERS
from testbed.stages import run_target
from testbed.tiny_models import save_tiny_model
from testbed.tiny_oracles import get_live_experts, mask_routers
from tests.export.test_export import (
    TOKENS,
    load_model,
    read_config,
    read_tensors,
    skip_loader_check,
)
from tests.formats.quantized_model import QuantizedModel
from tests.formats.test_oracles import CASES, ORACLES, copy_checkpoint

pytestmark = pytest.mark.usefixtures(skip_loader_check.__name__)


def export(source, results, dtype="bfloat16"):
    return run_target("export", source=source, results=results, export={"dtype": dtype}).exported


def quantize(directory, family, quantizer):
    model = QuantizedModel(directory, family, lambda _: quantizer)
    model.declare(model.configs[quantizer])
    return model


@pytest.mark.parametrize("case", CASES)
def test_each_oracle_format_gives_its_values_in_bfloat16(case, tmp_path):
    model = export(copy_checkpoint(case, "quantized", tmp_path / "source"), tmp_path / "results")
    ((name, expected),) = load_file(ORACLES / case / "expected.safetensors").items()
    tensors = read_tensors(model)
    assert tensors.keys() == {name}
    assert tensors[name].dtype == torch.bfloat16
    assert torch.equal(tensors[name], expected.bfloat16())
    assert read_config(model) == {"dtype": "bfloat16"}
    assert not (model / "hf_quant_config.json").exists()


@pytest.mark.parametrize(
    ("quantizer", "dtype"),
    [("ct_nvfp4", "bfloat16"), ("ct_int4_g32", "float16"), ("ct_fp8_tensor", "float32")],
)
def test_only_the_dense_tensors_remain(quantizer, dtype, tmp_path):
    original = save_tiny("glm4_moe", tmp_path / "original", torch.bfloat16)
    quantized = quantize(tmp_path / "source", "glm4_moe", quantizer)
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    extra = {"model.layers.0.self_attn.k_scale": torch.ones(1), bias: torch.rand(8)}
    quantized.edit(lambda tensors: tensors.update(extra))
    model = export(tmp_path / "source", tmp_path / "results", dtype)

    expected = read_tensors(tmp_path / "original") | {bias: extra[bias]}
    expected |= {f"{module}.weight": values for module, values in quantized.values.items()}
    tensors = read_tensors(model)
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        is_kept = ".mlp.gate." in name and expected[name].dtype == torch.float32
        assert tensor.dtype == (torch.float32 if is_kept else getattr(torch, dtype)), name
        assert torch.equal(tensor, expected[name].to(tensor.dtype)), name
    assert load_model(type(original), model).dtype == getattr(torch, dtype)


def test_a_pruned_nvfp4_model_loads_with_the_masked_logits(tmp_path, prune):
    quantized = quantize(tmp_path / "source", "qwen3_moe", "ct_nvfp4")
    full = save_tiny("qwen3_moe", tmp_path / "dense")
    values = {f"{module}.weight": tensor for module, tensor in quantized.values.items()}
    save_file(read_tensors(tmp_path / "dense") | values, tmp_path / "dense/model.safetensors")
    full = load_model(type(full), tmp_path / "dense")
    kept = {0: [0, 3, 5], 1: [1, 2, 7], 2: [4, 5, 6]}
    results = prune(tmp_path / "source", kept, export={"dtype": "float32"})
    with torch.no_grad(), mask_routers(full, kept):
        logits = load_model(type(full), results.pruned)(TOKENS).logits
        torch.testing.assert_close(logits, full(TOKENS).logits, atol=1e-5, rtol=1e-5)


def test_gpt_oss_stacks_are_transposed_and_pruned(tmp_path, prune):
    quantized = QuantizedModel(tmp_path / "source", "gpt_oss", lambda _: None)
    original = read_tensors(tmp_path / "source")
    quantized.quantize_stacked_mxfp4()
    quantized.declare({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    stored, ids = read_tensors(tmp_path / "source"), [1, 4, 6]
    model = prune(quantized.directory, dict.fromkeys(range(3), ids), export={"dtype": "bfloat16"})
    tensors = read_tensors(model.pruned)
    assert tensors.keys() == original.keys()
    for name in (name for name in original if name.endswith("_proj")):
        expected = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
        assert torch.equal(tensors[name], expected[ids])
        assert torch.equal(tensors[f"{name}_bias"], original[f"{name}_bias"][ids])


@pytest.mark.parametrize(
    "tensors",
    [
        {"weight": torch.ones(64, 1, dtype=torch.uint8), "weight.absmax": torch.ones(2)},
        {"W_q": torch.ones(8, 8, dtype=torch.uint8), "zero": torch.ones(8)},
        {"weight": torch.ones(8, 8).to(torch.float8_e4m3fn)},
    ],
)
def test_an_unknown_format_is_refused_before_any_fetch(tensors, tmp_path, serve):
    (source := tmp_path / "source").mkdir()
    named = {f"model.layers.0.mlp.up_proj.{role}": tensor for role, tensor in tensors.items()}
    save_file(named, source / "model.safetensors")
    (source / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "x"}}))
    with pytest.raises(HotsliceError, match=r"Cannot dequantize 'model.layers.0.mlp.up_proj"):
        export(serve(source), tmp_path / "results")
    assert not list((tmp_path / "results").rglob("*.safetensors"))


def test_a_value_that_overflows_float16_is_refused(tmp_path):
    (source := tmp_path / "source").mkdir()
    save_file({"a.weight": torch.full((2, 2), 1e6).bfloat16()}, source / "model.safetensors")
    with pytest.raises(HotsliceError, match=r"'a.weight' as F16: .* beyond the range"):
        export(source, tmp_path / "results", "float16")
    assert not (tmp_path / "results/exported").exists()


@pytest.mark.parametrize("model_type", ["granitemoe", "llama4_text", "gpt_oss", "qwen3_vl_moe"])
def test_experts_that_a_quantizer_split_are_stacked_again(model_type, tmp_path):
    sizes = {"intermediate_size": 96, "moe_intermediate_size": 96}
    overrides = {"text_config": sizes} if "vl" in model_type else sizes
    original = save_tiny_model(model_type, tmp_path / "original", **overrides)
    stored = read_tensors(tmp_path / "original")
    is_stack = re.compile(r"\.experts\.|put_linear").search
    tensors = {name: tensor for name, tensor in stored.items() if not is_stack(name)}
    blocks = {
        int(re.search(r"\d+", name)[0]): re.split(r"\.(?:experts|input_linear)\.", name)[0]
        for name in stored
        if re.search(r"\.experts\.|input_linear", name)
    }
    expected = {}
    for (layer, expert, projection), matrix in get_live_experts(original).items():
        quantized = QUANTIZERS["ct_nvfp4"](matrix.contiguous())
        module = f"{blocks[layer]}.experts.{expert}.{projection}"
        tensors |= {f"{module}.{role}": tensor for role, tensor in quantized.tensors.items()}
        expected[layer, expert, projection] = quantized.dequantized
        if model_type == "gpt_oss":
            fused = stored[f"{blocks[layer]}.experts.gate_up_proj_bias"][expert]
            down = stored[f"{blocks[layer]}.experts.down_proj_bias"][expert]
            biases = {"gate_proj": fused[::2], "up_proj": fused[1::2], "down_proj": down}
            tensors[f"{module}.bias"] = biases[projection]
    config = read_config(tmp_path / "original") | {"quantization_config": quantized.config}
    source = save_checkpoint(tmp_path / "source", tensors, **config)

    model = export(source, tmp_path / "results", "float32")
    actual = get_live_experts(load_model(type(original), model))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    exported = read_tensors(model)
    assert all(torch.equal(exported[name], stored[name]) for name in stored if "_bias" in name)


def test_nested_sections_of_the_config_get_the_dtype(tmp_path):
    (source := tmp_path / "source").mkdir()
    save_file({"a.weight": torch.ones(2, 2).bfloat16()}, source / "model.safetensors")
    towers = {"text_config": {"dtype": "bfloat16"}, "vision_config": {"torch_dtype": "bfloat16"}}
    (source / "config.json").write_text(json.dumps({"thinker_config": towers}))
    assert read_config(export(source, tmp_path / "results", "float16"))["thinker_config"] == {
        "text_config": {"dtype": "float16"},
        "vision_config": {"torch_dtype": "float16"},
    }
