"""Tiny transformers models whose matrices are quantized by each format's own library."""

import itertools
import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from testbed.families import get_expert_weight, save_tiny
from testbed.quantizers import QUANTIZERS


class QuantizedModel:
    """A tiny model whose matrices are quantized by the quantizer that is chosen for each."""

    def __init__(self, directory, family, choose_quantizer):
        self.directory, self.values, self.configs, self.quantizers = directory, {}, {}, {}
        save_tiny(family, directory, torch.bfloat16)
        tensors = {k: v.clone() for k, v in load_file(directory / "model.safetensors").items()}
        for name in [name for name, tensor in tensors.items() if tensor.ndim == 2]:
            module = name.removesuffix(".weight")
            if module.endswith("_proj") and (quantizer := choose_quantizer(module)):
                quantized = QUANTIZERS[quantizer](tensors.pop(name))
                tensors |= {f"{module}.{role}": t.clone() for role, t in quantized.tensors.items()}
                self.values[module], self.quantizers[module] = quantized.dequantized, quantizer
                self.configs[quantizer] = quantized.config
        save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})

    def declare(self, settings, **others):
        path = self.directory / "config.json"
        config = json.loads(path.read_text()) | {"quantization_config": settings} | others
        path.write_text(json.dumps(config))
        return self.directory

    def edit(self, change):
        path = self.directory / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(tensors)
        save_file(tensors, path, metadata={"format": "pt"})

    def quantize_block_fp8(self, block, experts=range(8)):
        """Replaces experts of layer 0 with random codes, in blocks of any size."""

        def change(tensors):
            for expert, projection in itertools.product(experts, ("gate", "up", "down")):
                module = f"model.layers.0.mlp.experts.{expert}.{projection}_proj"
                codes = torch.randn(tensors[f"{module}.weight"].shape).to(torch.float8_e4m3fn)
                rows, columns = (-(-size // block) for size in codes.shape)
                scales = (1 + torch.arange(rows * columns).reshape(rows, columns)) / 64
                tensors |= {f"{module}.weight": codes, f"{module}.weight_scale_inv": scales}
                expanded = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)
                self.values[module] = codes.float() * expanded[: len(codes), : codes.shape[1]]

        self.edit(change)
        return self.declare({"quant_method": "fp8", "weight_block_size": [block, block]})

    def quantize_stacked_mxfp4(self):
        """Converts the experts of a gpt-oss to its published format."""

        def change(tensors):
            for name in [name for name in tensors if name.endswith("_proj")]:
                experts = [QUANTIZERS["ct_mxfp4"](matrix.T).tensors for matrix in tensors.pop(name)]
                codes = torch.stack([expert["weight_packed"] for expert in experts])
                tensors[f"{name}_blocks"] = codes.unflatten(-1, (-1, 16))
                tensors[f"{name}_scales"] = torch.stack([e["weight_scale"] for e in experts])

        self.edit(change)


def measure_load_error(directory, quantized):
    """Loads `directory` in transformers, and compares each matrix with its quantizer's values."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        directory, output_loading_info=True
    )
    assert not info["missing_keys"]
    model(torch.tensor([[3, 4, 5]]))  # compressed-tensors decompresses on the first pass.
    errors = []
    for name, expected in quantized.values.items():
        if expert := re.search(r"(\d+)\.\w+\.experts\.(\d+)\.(\w+)_proj", name):
            loaded = get_expert_weight(model, int(expert[1]), int(expert[2]), expert[3])
        else:
            loaded = model.get_submodule(name.replace("backbone.", "model.")).weight
        errors.append(float((loaded.detach().float() - expected).norm() / expected.norm()))
    return max(errors)
