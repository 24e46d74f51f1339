"""`export.replace`: the bytes, the config that describes the mix, and what is refused."""

import json

import pytest
import torch
from safetensors.torch import save_file

from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.errors import HotsliceError
from hotslice.modeling.modules import list_modules
from hotslice.storage.location import parse_location
from testbed.checkpoints import read_raw, write_glm_pair
from testbed.stages import run_target
from tests.export.test_export import read_config, read_tensors, skip_loader_check
from tests.formats.quantized_model import QuantizedModel, measure_load_error

pytestmark = pytest.mark.usefixtures(skip_loader_check.__name__)


@pytest.fixture
def quantize(tmp_path):
    def write_checkpoint(quantizer, pattern="", family="qwen3_moe"):
        directory = tmp_path / f"{family}-{quantizer}"
        model = QuantizedModel(directory, family, lambda name: quantizer * (pattern in name))
        if quantizer:
            dense = [n.removesuffix(".weight") for n in read_raw(directory) if "_proj.weight" in n]
            ignored = [n for n in dense if n.endswith("_proj") and n not in model.values]
            model.declare(model.configs[quantizer] | {"ignore": ["lm_head", *ignored]})
        return model

    return write_checkpoint


@pytest.fixture
def replace(tmp_path):
    def run_export(source, replacements, **settings):
        settings["replace"] = replacements
        return run_target(
            "export", source=source, results=tmp_path / "out", export=settings
        ).exported

    return run_export


def assert_no_disagreement(directory):
    layout = CheckpointMetadata(*read_index_and_headers(parse_location(directory))).layout
    assert not [(m.name, m.comparison) for m in list_modules(layout) if m.comparison.mismatch]


def assert_merged(model, source, other, is_replaced):
    expected = {name: t for name, t in read_raw(source).items() if not is_replaced(name)}
    expected |= {name: t for name, t in read_raw(other).items() if is_replaced(name)}
    assert read_raw(model) == expected
    assert_no_disagreement(model)


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
@pytest.mark.parametrize("quantized_in_source", ["", ".experts."])
def test_fp8_attention_with_int4_experts_loads(quantize, replace, family, quantized_in_source):
    source = quantize("ct_int4_g32", quantized_in_source, family)
    other = quantize("ct_fp8_channel", family=family)
    model = replace(source.directory, {"*.self_attn": other.directory})
    assert_merged(model, source.directory, other.directory, lambda name: ".self_attn." in name)
    assert read_config(model)["quantization_config"]["format"] == "mixed-precision"
    source.values |= {name: v for name, v in other.values.items() if ".self_attn." in name}
    assert measure_load_error(model, source) < 0.01


@pytest.mark.parametrize("is_source_dense", [False, True])
def test_dense_modules_are_ignored_by_the_config(quantize, replace, is_source_dense):
    dense, quantized = quantize("").directory, quantize("ct_int4_g32")
    if is_source_dense:
        model = replace(dense, {"*.experts": quantized.directory})
    else:
        model = replace(quantized.directory, {"*.self_attn": dense})
    assert_merged(model, dense, quantized.directory, lambda name: ".experts." in name)
    quantized.values = {name: v for name, v in quantized.values.items() if ".experts." in name}
    assert measure_load_error(model, quantized) < 0.01


def test_the_summary_says_that_transformers_cannot_mix_expert_schemes(quantize, replace, capsys):
    source, other = quantize("ct_int4_g32"), quantize("ct_fp8_channel").directory
    model = replace(source.directory, {"*.0.mlp.experts": other})
    assert_merged(model, source.directory, other, lambda name: ".0.mlp.experts." in name)
    assert "applies one scheme to the experts" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        measure_load_error(model, source)


def test_modelopt_declares_a_layer_of_dense_experts_in_both_configs(tmp_path, replace):
    source, original = write_glm_pair(tmp_path, model_type="synthetic")
    model = replace(source, {"model.layers.1.mlp.experts": original})
    assert_merged(model, source, original, lambda name: "layers.1.mlp.experts." in name)
    assert "model.layers.1.mlp.experts" in read_config(model)["quantization_config"]["ignore"]


def test_modelopt_lists_each_module_of_a_mix(tmp_path, quantize, replace):
    source, other = quantize("ct_fp8_tensor"), quantize("ct_fp8_channel")
    source.declare({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]})
    algorithm = "FP8_PER_CHANNEL_PER_TOKEN"
    other.declare({"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]})
    model = replace(source.directory, {"*.0.mlp": other.directory})
    assert_merged(model, source.directory, other.directory, lambda name: "layers.0.mlp." in name)
    settings = read_config(model)["quantization_config"]
    assert settings["quant_algo"] == "MIXED_PRECISION"
    assert settings["quantized_layers"]["model.layers.0.mlp.experts"] == {"quant_algo": algorithm}
    assert settings["quantized_layers"]["model.layers.1.mlp.experts"] == {"quant_algo": "FP8"}


def test_an_mtp_layer_that_the_source_lacks_is_added_whole(tmp_path, replace):
    source = write_glm_pair(tmp_path / "a", model_type="synthetic").source
    other = write_glm_pair(tmp_path / "b", model_type="synthetic", mtp=True).reference
    with pytest.raises(HotsliceError, match="takes a part of the MTP layers"):
        replace(source, {"model.layers.3.mlp": other})
    model = replace(source, {"model.layers.3": other})
    assert_merged(model, source, other, lambda name: name.startswith("model.layers.3."))
    assert read_config(model)["num_nextn_predict_layers"] == 1


@pytest.mark.parametrize(
    ("pattern", "quantizer", "family", "message"),
    [
        ("self_attn", "ct_fp8_channel", "qwen3_moe", "matches no module"),
        ("*.self_attn", "", "deepseek_v3", "has shape .* but is absent"),
        ("*.experts", "", "glm4_moe_stacked", "has shape .* but is absent"),
        ("*.experts.3", "ct_fp8_channel", "qwen3_moe", "for the experts of a layer"),
        ("*.q_proj", "ct_fp8_channel", "qwen3_moe", "for fused projections"),
        ("*.k_proj", "", "qwen3_moe", "for fused projections"),
    ],
)
def test_a_bad_mix_is_refused_before_any_fetch(
    tmp_path, quantize, replace, serve, pattern, quantizer, family, message
):
    source, other = quantize("ct_int4_g32"), quantize(quantizer, family=family)
    with pytest.raises(HotsliceError, match=message):
        replace(serve(source.directory), {pattern: serve(other.directory)})
    assert not list((tmp_path / "out").rglob("*.safetensors"))


def test_transformers_fp8_exempts_dense_modules_and_mixes_with_no_other(quantize, replace):
    source, dense = quantize("ct_fp8_tensor"), quantize("").directory
    source.declare({"quant_method": "fp8", "activation_scheme": "static"})
    model = replace(source.directory, {"*.1.self_attn": dense})
    assert_merged(model, source.directory, dense, lambda name: ".1.self_attn." in name)
    exempt = set(read_config(model)["quantization_config"]["modules_to_not_convert"])
    assert {"lm_head", *(f"model.layers.1.self_attn.{p}_proj" for p in "qkvo")} <= exempt
    with pytest.raises(HotsliceError, match="No single quantization config"):
        replace(source.directory, {"*.self_attn": quantize("ct_int4_g32").directory})


def test_different_shapes_are_refused(tmp_path, replace):
    source = write_glm_pair(tmp_path / "a", model_type="synthetic").source
    other = write_glm_pair(tmp_path / "b", model_type="synthetic", inner=32).source
    with pytest.raises(HotsliceError, match=r"has shape \[64, 128\] .* has shape \[32, 128\]"):
        replace(source, {"*.experts": other})


def test_a_part_of_an_awq_layer_is_refused(quantize, replace):
    source, dense = quantize("ct_fp8_tensor"), quantize("")
    source.declare({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"})
    with pytest.raises(HotsliceError, match="quantized with AWQ"):
        replace(source.directory, {"*.self_attn": dense.directory}, dtype="bfloat16")


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ("[10-11]", [10, 11]),
        ("[9-10]", [9, 10]),
        ("[2, 10-11]", [2, 10, 11]),
        ("[3-5]", [3, 4, 5]),
        ("1[01]", [10, 11]),
    ],
)
def test_a_range_in_a_pattern_is_one_of_numbers(tmp_path, replace, indices, expected):
    names = [f"model.layers.{layer}.norm.weight" for layer in range(12)]
    for value, name in enumerate(("source", "other")):
        (tmp_path / name).mkdir()
        tensors = {n: torch.full((4,), float(value)) for n in names}
        save_file(tensors, tmp_path / name / "model.safetensors")
    model = replace(tmp_path / "source", {f"*.layers.{indices}": tmp_path / "other"})
    tensors = read_tensors(model)
    assert [layer for layer, name in enumerate(names) if tensors[name].any()] == expected


@pytest.mark.parametrize("pattern", ["*.experts", "*.mlp.gate"])
def test_experts_and_routers_of_another_selection_are_refused(tmp_path, replace, prune, pattern):
    original = write_glm_pair(tmp_path / "a", model_type="synthetic").reference
    source, other = (
        prune(original, {"1": ids, "2": ids}, results=f"pruned-{ids[0]}").pruned
        for ids in ([0, 1, 2, 3], [4, 5, 6, 7])
    )
    with pytest.raises(HotsliceError, match="kept different experts"):
        replace(source, {pattern: other})
    assert replace(source, {"*.self_attn": other}).exists()


def test_a_tied_head_is_replaced_only_with_the_embeddings(tmp_path, replace):
    pair = write_glm_pair(tmp_path / "a", model_type="synthetic")
    config = read_config(pair.source) | {"tie_word_embeddings": True}
    (pair.source / "config.json").write_text(json.dumps(config))
    with pytest.raises(HotsliceError, match="tie_word_embeddings"):
        replace(pair.source, {"lm_head": pair.reference})
    assert replace(pair.source, dict.fromkeys(("lm_head", "*.embed_tokens"), pair.reference))
