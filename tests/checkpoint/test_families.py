"""Every family, as transformers saves it, against the matrices that its live model applies."""

import pytest
import torch

from hotslice import Checkpoint, HotsliceError
from testbed.checkpoints import read_tensors, save_checkpoint
from testbed.families import FAMILIES, get_expert_weight, save_tiny
from testbed.quantizers import QUANTIZERS, Calibration
from testbed.stages import run_verification

SELECTED = [1, 6]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_sliced_and_paired_with_another_layout(family, tmp_path, serve):
    model = save_tiny(family, tmp_path / "saved", torch.bfloat16)
    layers, projections = FAMILIES[family].expert_layers, FAMILIES[family].projections
    expected = {
        (layer, expert, f"{name}_proj"): get_expert_weight(model, layer, expert, name).detach()
        for layer in layers
        for expert in SELECTED
        for name in projections
    }
    quantized, peak = {}, Calibration(max(weight.abs().max() for weight in expected.values()))
    for (layer, expert, name), weight in expected.items():
        result = QUANTIZERS["ct_nvfp4"](weight.contiguous(), peak)
        module = f"model.layers.{layer}.mlp.experts.{expert}.{name}"
        quantized |= {f"{module}.{role}": tensor for role, tensor in result.tensors.items()}
        if family == "gpt_oss":
            experts = model.model.layers[layer].mlp.experts
            gate, up = experts.gate_up_proj_bias[expert].view(-1, 2).T
            biases = {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj_bias[expert]}
            quantized[f"{module}.bias"] = biases[name].detach()
    nvfp4 = save_checkpoint(tmp_path / "nvfp4", quantized)
    (tmp_path / "hot.json").write_text(
        str({str(layer): SELECTED for layer in layers}).replace("'", '"')
    )
    config = {"assignment": tmp_path / "hot.json", "verify": {"whole_tensors": 1, "coverage": 0.1}}

    as_source = run_verification(tmp_path / "a", tmp_path / "saved", serve(nvfp4), **config)
    as_reference = run_verification(tmp_path / "b", nvfp4, serve(tmp_path / "saved"), **config)
    for findings in (as_source, as_reference):
        assert {key: (f.status, f.reason) for key, f in findings.items()} == dict.fromkeys(
            expected, ("pass", "")
        )
        assert sum(f.weights_compared == f.rows * f.columns for f in findings.values()) == 1

    sliced = Checkpoint(tmp_path / "a" / "experts")
    assert sliced.experts == dict.fromkeys(layers, SELECTED)
    assert all(torch.equal(sliced.get_expert(*key), weight) for key, weight in expected.items())
    whole = read_tensors(tmp_path / "saved")
    for name, tensor in read_tensors(tmp_path / "a" / "experts").items():
        stack, _, expert = name.rpartition(".")
        assert torch.equal(tensor, whole[name] if name in whole else whole[stack][int(expert)])


def build_checkpoint(directory, names, **config):
    tensors = {name: torch.full((2, 4), float(number)) for number, name in enumerate(names)}
    return Checkpoint(save_checkpoint(directory, tensors, **config))


@pytest.mark.parametrize(
    "prefix", ["mtp.layers.0", "mtp.0", "model.mtp.layers.0", "model.layers.2"]
)
@pytest.mark.parametrize("config", [{}, {"num_hidden_layers": 2}])
def test_an_mtp_layer_is_a_layer_of_its_own(prefix, config, tmp_path):
    names = [f"{start}.mlp.experts.0.w2.weight" for start in ("model.layers.0", prefix)]
    checkpoint = build_checkpoint(tmp_path, [*names, "model.layers.1.norm.weight"], **config)
    assert checkpoint.experts == {0: [0], 2: [0]}
    assert checkpoint.get_expert(2, 0, "down")[0, 0] == 1


def test_all_leaves_mtp_layers_out(tmp_path):
    names = [f"model.layers.{layer}.mlp.experts.0.w2.weight" for layer in (0, 1)]
    build_checkpoint(tmp_path / "model", names, num_hidden_layers=1)
    assert list(run_verification(tmp_path / "results", tmp_path / "model", None)) == [
        (0, 0, "down_proj")
    ]


def test_shared_and_vision_experts_are_not_routed_experts(tmp_path):
    names = [
        "language_model.backbone.layers.5.mixer.experts.9.up_proj.weight",
        "language_model.backbone.layers.5.mixer.shared_experts.up_proj.weight",
        "language_model.backbone.layers.5.mixer.shared_experts.0.up_proj.weight",
        "vision_tower.layers.5.mlp.experts.0.up_proj.weight",
    ]
    assert build_checkpoint(tmp_path, names).experts == {5: [9]}


def test_a_slice_beside_its_stack_is_refused(tmp_path):
    stack = "model.layers.0.mlp.experts.down_proj"
    tensors = {stack: torch.ones(2, 4, 4), f"{stack}.1": torch.zeros(4, 4)}
    source = save_checkpoint(tmp_path / "source", tensors)
    with pytest.raises(HotsliceError, match="both by itself and within a stack"):
        run_verification(tmp_path / "results", source, None)
