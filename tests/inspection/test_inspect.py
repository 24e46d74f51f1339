import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from testbed.checkpoints import write_glm_pair
from testbed.families import EXPERTS, FAMILIES
from testbed.hub import LoopbackHub
from testbed.quantizers import QUANTIZERS


@pytest.fixture
def run_inspect(hotslice):
    def run(directory):
        status, text = hotslice("inspect", directory, "--json")
        assert status == 0, text
        data = json.loads(text)
        data["mismatched"] = {m["name"]: m["mismatch"] for m in data["modules"] if m["mismatch"]}
        return data

    return run


def write_checkpoint(directory, tensors, settings=None):
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return directory


def test_nemotron_mix_and_one_injected_mismatch(nemotron, run_inspect, hotslice):
    data = run_inspect(nemotron.directory)
    assert (data["family"], data["experts_per_layer"]) == ("nemotron_h", {"1": 8, "3": 8})
    assert (data["mismatched"], data["warnings"]) == ({}, [])
    assert data["bytes_per_expert"] == [{"bytes": 2 * (96 * 32 + 96 * 4 + 8), "experts": 16}]
    formats = {m["name"]: (m["stored"], m["declared"]) for m in data["modules"]}
    for name, quantizer in nemotron.quantizers.items():
        assert formats[name] == ("nvfp4" if "nvfp4" in quantizer else "fp8-tensor",) * 2
    assert {formats[name] for name in formats if "embed" in name} == {("bf16", "dense")}

    dense_module = "backbone.layers.3.mixer.shared_experts.up_proj"

    def dequantize_module(tensors):
        del tensors[f"{dense_module}.weight_scale"], tensors[f"{dense_module}.input_scale"]
        tensors[f"{dense_module}.weight"] = nemotron.values[dense_module].bfloat16()

    nemotron.edit(dequantize_module)
    assert list(run_inspect(nemotron.directory)["mismatched"]) == [dense_module]
    _, text = hotslice("inspect", nemotron.directory)
    row, line = (line for line in text.splitlines() if line.startswith("!"))
    assert row.split()[-2:] == ["bf16", "fp8-tensor"]
    assert dense_module in line
    assert len(text.splitlines()) < 30


def test_the_two_configs_must_agree(nemotron, run_inspect):
    nemotron.declare({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]})
    mismatched = run_inspect(nemotron.directory)["mismatched"]
    assert "config.json says nvfp4" in mismatched["backbone.layers.0.mixer.in_proj"]
    assert not any(".experts." in name for name in mismatched)


def test_a_linear_target_covers_no_embedding_norm_router_or_convolution(create_model, run_inspect):
    model = create_model("nemotron_h", lambda _: "ct_fp8_channel")
    settings = model.configs["ct_fp8_channel"] | {"ignore": ["lm_head", "re:.*gate$"]}
    assert run_inspect(model.declare(settings | {"ignore": ["lm_head"]}))["mismatched"] == {}
    assert list(run_inspect(model.declare(settings | {"ignore": []}))["mismatched"]) == ["lm_head"]
    (warning,) = run_inspect(model.declare(settings | {"format": "pack-quantized"}))["warnings"]
    assert "float-quantized" in warning


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "deepseek_v4", "kimi_k25", "llama4"])
def test_every_byte_is_in_one_module(create_model, run_inspect, family):
    directory = create_model(family).directory
    data, content = run_inspect(directory), (directory / "model.safetensors").read_bytes()
    assert data["bytes"] == len(content) - 8 - int.from_bytes(content[:8], "little")
    assert data["experts"] == EXPERTS * len(FAMILIES[family].expert_layers)
    assert data["mismatched"] == {}


@pytest.mark.parametrize(
    ("stored", "declared", "dropped", "cause"),
    [
        ("ct_int4_g32", "ct_int4_g128", None, "stored in groups of 32"),
        ("ct_int4_asym", "ct_int4_g128", None, "declared symmetric"),
        ("ct_fp8_channel", "ct_fp8_block", None, "stored fp8-channel, declared fp8-block"),
        ("modelopt_nvfp4", "ct_nvfp4", None, "ModelOpt's weight_scale_2"),
        ("ct_nvfp4", "modelopt_nvfp4", None, "weight_global_scale"),
        ("ct_nvfp4", "ct_nvfp4", "weight_global_scale", "weight_global_scale missing"),
        ("ct_nvfp4", "ct_nvfp4", "input_global_scale", "activation scale missing"),
        ("ct_nvfp4", None, None, "no config declares it"),
    ],
)
def test_each_kind_of_disagreement(tmp_path, run_inspect, stored, declared, dropped, cause):
    weight = torch.randn(256, 256).bfloat16()
    model = QUANTIZERS[stored](weight).tensors
    tensors = {f"layers.0.q_proj.{role}": t for role, t in model.items() if role != dropped}
    data = run_inspect(
        write_checkpoint(tmp_path, tensors, declared and QUANTIZERS[declared](weight).config)
    )
    assert cause in data["mismatched"]["layers.0.q_proj"]


def test_no_experts_and_text_kept_as_text(tmp_path, hotslice):
    tensors = {"\x1b[2J\nx.weight": torch.zeros(2, 2)}
    tensors |= {f"m{n}.weight": torch.zeros(2, 2) for n in range(300)}
    directory = write_checkpoint(tmp_path, tensors, {"quant_algo": "\x1b[31m", "format": "\x07"})
    status, text = hotslice("inspect", directory)
    assert status == 0
    assert "no routed experts" in text
    assert r"\x1b[2J\nx" in text
    assert text.replace("\n", "").isprintable()
    assert "101 more groups" in text


def test_reads_a_hub_checkpoint_without_torch(tmp_path):
    source = write_glm_pair(tmp_path, layers=20, mtp=True, reference=False, sparse=True).source
    code = "import sys, hotslice.cli as c; c.main(); assert 'torch' not in sys.modules"
    with LoopbackHub() as hub:
        hub.publish("org/model", source)
        command = [sys.executable, "-c", code, "inspect", "org/model"]
        done = subprocess.run(command, env=hub.env, capture_output=True, text=True, check=True)
    assert "8 in each of layers 1-21 (multi-token prediction: 21)" in done.stdout
    assert len(done.stdout.splitlines()) < 25


def test_an_expert_that_differs_from_its_layer_is_identified_separately(
    tmp_path, run_inspect, hotslice
):
    names = [f"model.layers.0.mlp.experts.{expert}.up_proj" for expert in range(12)]
    tensors = {f"{name}.weight": torch.zeros(4, 4, dtype=torch.bfloat16) for name in names}
    tensors[f"{names[10]}.weight"] = torch.zeros(4, 4, dtype=torch.float16)
    save_file(tensors, tmp_path / "model.safetensors")
    stored = {module["name"]: module["stored"] for module in run_inspect(tmp_path)["modules"]}
    assert stored == dict.fromkeys(names, "bf16") | {names[10]: "f16"}
    assert "12 in layer 0" in hotslice("inspect", tmp_path)[1]


def test_a_declared_mtp_layer_without_tensors_is_reported(create_model, run_inspect):
    model = create_model("glm4_moe")  # transformers saves no MTP layer, whatever the config says.
    assert run_inspect(model.declare(None, num_nextn_predict_layers=0))["warnings"] == []
    (warning,) = run_inspect(model.declare(None, num_nextn_predict_layers=1))["warnings"]
    assert "1 multi-token prediction layer, but no tensor" in warning
    model.edit(lambda tensors: tensors.update({"model.mtp.fc.weight": torch.ones(2, 2)}))
    assert run_inspect(model.directory)["warnings"] == []


def test_a_dense_router_that_the_ignore_list_omits_is_reported(create_model, run_inspect, hotslice):
    model = create_model("qwen3_moe", lambda _: "modelopt_nvfp4")
    settings = model.configs["modelopt_nvfp4"]
    _, text = hotslice("inspect", model.declare(settings))
    assert "omits 3 dense routers, such as model.layers.0.mlp.gate" in text
    assert "agree with the config" not in text
    data = run_inspect(model.declare(settings | {"ignore": ["lm_head", "*.mlp.gate"]}))
    assert (data["warnings"], data["mismatched"]) == ([], {})


def test_declared_experts_are_never_reported_as_absent(tmp_path, hotslice):
    write_checkpoint(tmp_path, {"model.layers.0.mlp.novel.weight": torch.zeros(8, 4, 4)})
    (tmp_path / "config.json").write_text('{"num_experts": 8, "num_experts_per_tok": 2}')
    (line,) = (x for x in hotslice("inspect", tmp_path)[1].splitlines() if x.startswith("Experts"))
    assert "declares" in line
    assert "no routed experts" not in line
