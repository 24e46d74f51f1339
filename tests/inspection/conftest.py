import json
import os
import sys
from dataclasses import replace

import pytest

from hotslice import cli
from testbed.families import FAMILIES
from testbed.quantizers import import_modelopt
from tests.formats.quantized_model import QuantizedModel


@pytest.fixture
def create_model(tmp_path, monkeypatch):
    moe = FAMILIES["qwen3_moe"]
    dense = replace(moe, settings=moe.settings | {"mlp_only_layers": [0, 1, 2]})
    monkeypatch.setitem(FAMILIES, "no_experts", dense)
    return lambda family, choose_quantizer=lambda _: None: QuantizedModel(
        tmp_path / "model", family, choose_quantizer
    )


@pytest.fixture
def nemotron(create_model):
    """ModelOpt's mix: NVFP4 experts, FP8 shared experts and mixers, the rest dense."""

    def choose_quantizer(module):
        if ".experts." in module:
            return "modelopt_nvfp4"
        is_mixer = module.endswith(("in_proj", "out_proj"))
        return "modelopt_fp8_tensor" if is_mixer or "shared_experts" in module else None

    import_modelopt()
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    model = create_model("nemotron_h", choose_quantizer)
    nvfp4, fp8 = {"quant_algo": "NVFP4", "group_size": 16}, {"quant_algo": "FP8"}
    layers = {name: nvfp4 if ".experts." in name else fp8 for name in model.values}
    hf_quant_config = {
        "quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    }
    (model.directory / "hf_quant_config.json").write_text(json.dumps(hf_quant_config))
    model.declare(convert_hf_quant_config_format(hf_quant_config))
    return model


@pytest.fixture
def hotslice(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit status and output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hotslice", *map(str, arguments)])
        monkeypatch.setattr("os.environ", dict(os.environ))  # probe sets variables
        capsys.readouterr()
        status = cli.main()
        return status, "".join(capsys.readouterr())

    return run
