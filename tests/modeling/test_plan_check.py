import json
import re
import subprocess
import sys

import pytest
import torch

from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.errors import HotsliceError
from hotslice.modeling import plan_check, shape_check
from hotslice.modeling.plan_check import check_planned_model
from hotslice.modeling.shape_worker import build_report
from hotslice.storage.location import parse_location
from testbed.families import FAMILIES, save_tiny
from testbed.quantizers import DEV_QUANTIZERS, QUANTIZERS
from tests.formats.quantized_model import QuantizedModel, measure_load_error


@pytest.fixture(autouse=True)
def run_worker_in_process(monkeypatch):
    """Saves importing transformers for every test."""
    monkeypatch.setattr(plan_check, "compare_shapes", build_report)


def read_metadata(directory):
    return CheckpointMetadata(*read_index_and_headers(parse_location(directory)))


def list_tensors(source):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in source.tensors.items()}


def check_copy(directory, **config_changes):
    source = read_metadata(directory)
    configs = {"config.json": source.model_config.config | config_changes}
    return check_planned_model(source, configs, list_tensors(source))


def plan_four_experts(source):
    """Prunes a GLM from eight experts to four."""
    tensors = {
        name: (dtype, (4, *shape[1:]) if ".mlp.gate." in name else shape)
        for name, (dtype, shape) in list_tensors(source).items()
        if not re.search(r"\.experts\.[4-7]\.", name)
    }
    return {"config.json": source.model_config.config | {"n_routed_experts": 4}}, tensors


@pytest.mark.parametrize("family", FAMILIES)
def test_what_transformers_saved_has_no_mismatch(tmp_path, family):
    save_tiny(family, tmp_path)
    assert check_copy(tmp_path) == []


@pytest.mark.parametrize("quantizer", [None, "ct_int4_g32"])
@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("2.mlp.gate.e_score_correction_bias", (8,), r"correction_bias as \[4\], not \[8\]"),
        ("2.mlp.experts.4.down_proj.weight", (64, 96), r"down_proj as \[4, 64, 96\], not \[5,"),
        ("2.mlp.experts.4.up_proj.weight", (96, 64), "cannot assemble.*gate_up_proj"),
        ("2.mlp.gate.weight", None, "no tensor fills model.layers.2.mlp.gate.weight"),
        ("2.mlp.extra", (4,), "no parameter takes model.layers.2.mlp.extra"),
    ],
)
def test_a_mismatch_that_pruning_caused_is_an_error(tmp_path, quantizer, name, shape, message):
    source = read_metadata(QuantizedModel(tmp_path, "glm4_moe", lambda _: quantizer).directory)
    configs, tensors = plan_four_experts(source)
    check_planned_model(source, configs, tensors)
    tensors[f"model.layers.{name}"] = ("BF16", shape)
    with pytest.raises(HotsliceError, match=message):
        check_planned_model(source, configs, {k: v for k, v in tensors.items() if v[1]})


def test_a_mismatch_of_the_source_is_reported_and_hides_no_other(tmp_path):
    model = QuantizedModel(tmp_path, "glm4_moe", lambda _: None)
    source = read_metadata(model.declare(None, moe_intermediate_size=32))
    configs, tensors = plan_four_experts(source)
    (sentence,) = check_planned_model(source, configs, tensors)
    assert "same mismatch in the source" in sentence
    tensors = {name: entry for name, entry in tensors.items() if ".experts.3." not in name}
    with pytest.raises(HotsliceError, match=r"as \[4, .*not \[3, "):
        check_planned_model(source, configs, tensors)


def assert_warns_only_if_the_load_is_wrong(model):
    sentences = check_copy(model.directory)
    try:
        is_correct = measure_load_error(model.directory, model) < 0.01
    except (RuntimeError, AssertionError):
        is_correct = False
    assert bool(sentences) != is_correct, sentences
    assert all("will not load this model correctly" in sentence for sentence in sentences)


@pytest.mark.parametrize(
    ("quantizer", "scope"),
    [
        *(
            (name, ".experts.")
            for name in DEV_QUANTIZERS
            if not re.search("block|g128|4_asym", name)
        ),
        *((name, "self_attn") for name in ("ct_nvfp4", "ct_fp8_channel", "ct_int4_g32")),
        ("modelopt_nvfp4", ".experts."),
    ],
)
def test_load_faults_are_those_of_a_real_load(tmp_path, quantizer, scope):
    model = QuantizedModel(tmp_path, "qwen3_moe", lambda name: quantizer * (scope in name))
    ignored = "re:.*experts" if scope == "self_attn" else "re:.*self_attn"
    model.declare(model.configs[quantizer] | {"ignore": ["lm_head", ignored]})
    assert_warns_only_if_the_load_is_wrong(model)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, FP8 stays quantized")
@pytest.mark.parametrize(("block", "dense_expert"), [(32, None), (64, None), (32, 3)])
def test_load_faults_of_block_fp8(tmp_path, block, dense_expert):
    model = QuantizedModel(tmp_path, "qwen3_moe", lambda _: None)
    model.quantize_block_fp8(block, [expert for expert in range(8) if expert != dense_expert])
    assert_warns_only_if_the_load_is_wrong(model)


def test_load_faults_of_compressed_tensors_block_fp8(tmp_path):
    model = QuantizedModel(tmp_path, "qwen3_moe", lambda _: None)
    model.quantize_block_fp8(32)
    model.edit(lambda ts: ts.update({n[:-4]: ts.pop(n) for n in list(ts) if n.endswith("_inv")}))
    settings = QUANTIZERS["ct_fp8_block"](torch.ones(128, 128)).config
    group = settings["config_groups"]["group_0"]
    group["weights"]["block_structure"], group["targets"] = [32, 32], ["re:.*0.mlp.experts.*_proj"]
    group["input_activations"] = None
    model.declare(settings)
    assert_warns_only_if_the_load_is_wrong(model)


def test_stacked_mxfp4_is_compared(tmp_path):
    model = QuantizedModel(tmp_path, "gpt_oss", lambda _: None)
    model.quantize_stacked_mxfp4()
    assert check_copy(model.declare({"quant_method": "mxfp4"})) == []
    with pytest.raises(HotsliceError, match="_proj"):
        check_copy(tmp_path, intermediate_size=32)


def test_the_worker_process_reports_and_runs_no_remote_code(tmp_path, monkeypatch):
    monkeypatch.setattr(plan_check, "compare_shapes", shape_check.compare_shapes)
    model = QuantizedModel(tmp_path, "glm4_moe", lambda _: None)
    for name in ("own.py", "torch.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    monkeypatch.chdir(tmp_path)
    model.declare(None, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    with pytest.raises(HotsliceError, match=r"as \[4, "):
        check_copy(tmp_path, n_routed_experts=4)
    assert not (tmp_path / "executed").exists()


def test_a_config_cannot_exhaust_the_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(plan_check, "compare_shapes", shape_check.compare_shapes)
    monkeypatch.setattr(shape_check, "MAX_CPU_SECONDS", 1)
    model = QuantizedModel(tmp_path, "qwen3_vl_moe", lambda _: None)
    vision = json.loads((tmp_path / "config.json").read_text())["vision_config"]
    (sentence,) = check_copy(model.declare(None, vision_config=vision | {"depth": 10**12}))
    assert "transformers was terminated" in sentence


def test_an_unknown_model_type_imports_neither_transformers_nor_torch(tmp_path):
    QuantizedModel(tmp_path, "mixtral", lambda _: None).declare(None, model_type="own")
    code = f"""
import sys
from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.modeling.plan_check import check_planned_model
from hotslice.storage.location import parse_location
source = CheckpointMetadata(*read_index_and_headers(parse_location({str(tmp_path)!r})))
print(*check_planned_model(source, {{}}, {{}}))
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "does not know the model_type 'own'" in output
