"""Valid published layouts decode to the right values, and agree with their configs."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import FP8Experts

from hotslice import Checkpoint
from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.formats.agreement import compare_formats
from hotslice.formats.definition import to_raw_tensor
from hotslice.formats.kernel import decode_matrix
from hotslice.formats.parsing import parse_weight
from hotslice.formats.schemes import QuantizationSpec
from hotslice.modeling.modules import list_modules
from hotslice.storage.location import parse_location
from testbed.quantizers import QUANTIZERS

EXPERTS = "model.layers.0.mlp.experts"


def generate_weight(rows=128, columns=256, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (0.02 * (seed + 1) * torch.randn(rows, columns, generator=generator)).bfloat16()


def convert_tensors(tensors):
    return {role: to_raw_tensor(tensor) for role, tensor in tensors.items()}


def compare_experts(directory, tensors, **config):
    """Writes a checkpoint, and returns each distinct (stored, declared, mismatch)."""
    named = {f"{EXPERTS}.{name}": tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(named, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    metadata = CheckpointMetadata(*read_index_and_headers(parse_location(directory)))
    return {module.comparison[:3] for module in list_modules(metadata.layout) if module.kind}


def read_expert(directory, expert, projection):
    return Checkpoint(directory).get_expert(0, expert, projection, dtype=torch.float32)


def test_deepseek_v4_declares_its_experts_outside_the_quantization_config(tmp_path):
    config = {"expert_dtype": "fp4", "quantization_config": transformers.FineGrainedFP8Config()}
    config["quantization_config"] = config["quantization_config"].to_dict()
    del config["quantization_config"]["expert_dtype"]
    assert transformers.DeepseekV4Config(**config).quantization_config["expert_dtype"] == "fp4"
    quantized = QUANTIZERS["ct_mxfp4"](generate_weight())
    tensors = {
        "0.w2.weight": quantized.tensors["weight_packed"].view(torch.int8),
        "0.w2.scale": quantized.tensors["weight_scale"].view(torch.float8_e8m0fnu),
    }
    assert compare_experts(tmp_path, tensors, **config) == {("mxfp4", "mxfp4", None)}
    assert torch.equal(read_expert(tmp_path, 0, "down"), quantized.dequantized)


def test_mxfp8_under_the_names_of_block_fp8(tmp_path):
    quantized = QUANTIZERS["ct_mxfp8"](generate_weight())
    tensors = {
        "0.down_proj.weight": quantized.tensors["weight"],
        "0.down_proj.weight_scale_inv": quantized.tensors["weight_scale"],
    }
    settings = {"quant_method": "mxfp8"}
    ((_, declared, mismatch),) = compare_experts(tmp_path, tensors, quantization_config=settings)
    assert (declared, mismatch) == ("mxfp8", None)
    assert torch.equal(read_expert(tmp_path, 0, "down"), quantized.dequantized)


@pytest.mark.parametrize("block_size", [None, (128, 128)])
def test_fused_static_fp8_as_transformers_allocates_it(tmp_path, block_size):
    config = transformers.Qwen3MoeConfig(hidden_size=256, moe_intermediate_size=128, num_experts=3)
    settings = transformers.FineGrainedFP8Config("static", weight_block_size=block_size).to_dict()
    state = FP8Experts(config, block_size, "static").state_dict()
    torch.manual_seed(0)
    tensors = {name: (torch.rand(t.shape) + 0.5).to(t.dtype) for name, t in state.items()}
    scales = tensors["gate_up_proj_scale_inv"]
    assert scales.shape == ((3, 2, 2) if block_size else (3, 2, 1))

    name = "fp8-block" if block_size else "fp8-tensor"
    assert compare_experts(tmp_path, tensors, quantization_config=settings) == {(name, name, None)}
    for half, projection in enumerate(("gate", "up")):
        codes = tensors["gate_up_proj"][1].float().chunk(2)[half]
        expected = codes * scales[1, half].repeat_interleave(256 // scales.shape[2])
        assert torch.equal(read_expert(tmp_path, 1, projection), expected)


def test_w4afp8_holds_two_signed_nibbles_per_byte(tmp_path):
    """Its libraries need a GPU, so the bytes are literal: the low nibble is the even column."""
    codes = torch.tensor([[0x21, 0xF7, 0x08, 0x80] * 32] * 2, dtype=torch.uint8).view(torch.int8)
    scales = torch.tensor([[0.5, 2.0], [1.0, 4.0]])
    tensors = {"0.down_proj.weight": codes, "0.down_proj.weight_scale_inv": scales}
    settings = {"quant_method": "w4afp8"}
    assert compare_experts(tmp_path, tensors, quantization_config=settings) == {
        ("w4afp8", "w4afp8", None)
    }
    values = torch.tensor([1, 2, 7, -1, -8, 0, 0, -8] * 32) * scales.repeat_interleave(128, 1)
    assert torch.equal(read_expert(tmp_path, 0, "down"), values)


@pytest.mark.parametrize("quantizer", ["ct_nvfp4", "modelopt_nvfp4", "ct_fp8_tensor"])
def test_fused_projections_keep_one_global_scale_each(quantizer):
    gate, up = (QUANTIZERS[quantizer](generate_weight(seed=seed)) for seed in (0, 1))
    fused = {
        role: torch.cat(torch.atleast_1d(tensor, up.tensors[role]))
        for role, tensor in gate.tensors.items()
    }
    matrix = parse_weight(convert_tensors(fused), QuantizationSpec())
    assert np.array_equal(decode_matrix(matrix), torch.cat([gate.dequantized, up.dequantized]))


@pytest.mark.parametrize("columns", [96, 37])
def test_packed_int8_needs_no_config(columns):
    quantized = QUANTIZERS["ct_int8_packed_channel_asym"](generate_weight(10, columns))
    matrix = parse_weight(convert_tensors(quantized.tensors), QuantizationSpec())
    assert matrix.format == "int8"
    assert np.array_equal(decode_matrix(matrix), quantized.dequantized)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("nvfp4", "format differs from the config: stored unknown, declared nvfp4"),
        ("exl3", None),
        (None, None),
    ],
)
def test_an_unknown_format_mismatches_only_a_known_declaration(declared, expected):
    tensors = convert_tensors({"trellis": torch.zeros(4, 16, dtype=torch.int16)})
    assert compare_formats(tensors, QuantizationSpec(declared)).mismatch == expected
