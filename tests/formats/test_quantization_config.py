import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hotslice.checkpoint.mapping import map_file
from hotslice.errors import HotsliceError
from hotslice.formats.identification import identify_format
from hotslice.formats.quantization_config import QuantizationConfig
from hotslice.formats.schemes import QuantizationSpec

ORACLES = Path(__file__).parents[3] / "shared" / "oracles"
EXPERT = "model.layers.3.mlp.experts.7.up_proj"
ATTENTION = "model.layers.3.self_attn.q_proj"


def parse_config(**inline):
    return QuantizationConfig([{"quantization_config": inline}], {})


def build_group(*targets, **weights):
    return {"targets": list(targets), "weights": {"num_bits": 8, "type": "float"} | weights}


@pytest.mark.skipif(not ORACLES.is_dir(), reason="no oracles beside the project")
def test_library_exports_declare_what_they_store():
    cases = sorted(ORACLES.glob("*/quantized.safetensors"))
    assert cases
    for path in cases:
        files = (path.with_name(name) for name in ("config.json", "hf_quant_config.json"))
        config, hf_quant_config = (json.loads(f.read_text()) if f.exists() else {} for f in files)
        tensors = map_file(path)
        module = min(tensors).rpartition(".")[0]
        for quantization_config in (
            QuantizationConfig([config], hf_quant_config),
            QuantizationConfig([config], {}),
        ):
            if "gptoss" in path.parent.name:
                assert quantization_config.get_spec(f"{module}.gate_up_proj").name == "mxfp4"
                continue
            declared = quantization_config.get_spec(module)
            stored = identify_format(
                {n.rpartition(".")[2]: t for n, t in tensors.items()}, declared
            )
            assert declared.name == stored.name, path
            assert declared.block in (None, stored.block), path
            assert not declared.static_activations or any("input" in n for n in tensors), path


@pytest.mark.parametrize(
    "ignore", [[], ["layers"], ["re:.*b$"], ["layers.0.a", "b"], ["Linear"], ["layers.*"]]
)
def test_matches_modules_as_compressed_tensors_does(ignore):
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    def layer():
        return torch.nn.ModuleDict({name: torch.nn.Linear(8, 8) for name in ("a", "b", "ab")})

    layers = torch.nn.ModuleList([layer(), layer()])
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(8, 8), "layers": layers})
    targets = [["Linear"], ["re:layers.1"], ["re:.*a$", "layers.0"], ["layers.1.a"], ["Linear"]]
    groups = {f"g{n}": build_group(*t, type="int", num_bits=n + 2) for n, t in enumerate(targets)}
    inline = {"config_groups": groups, "ignore": ignore}
    apply_quantization_config(model, QuantizationConfig.model_validate(inline))
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            scheme = getattr(module, "quantization_scheme", None)
            expected = f"int{scheme.weights.num_bits}" if scheme else "dense"
            assert parse_config(**inline).get_spec(name, type(module).__name__).name == expected, (
                name
            )


@pytest.mark.parametrize(
    "preset",
    [
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "NVFP4",
        "NVFP4A16",
        "MXFP4",
        "W4A16_ASYM",
        "W8A8",
        "W8A16",
    ],
)
def test_a_preset_means_what_it_expands_to(preset):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = json.loads(preset_name_to_scheme(preset, ["Linear"]).model_dump_json())
    short = parse_config(config_groups={preset: ["Linear"]}).get_spec(EXPERT)
    long = parse_config(config_groups={"group_0": scheme}).get_spec(EXPERT)
    for field in ("name", "static_activations", "asymmetric"):
        assert getattr(short, field) == getattr(long, field)


@pytest.mark.parametrize(
    ("weights", "name", "block"),
    [
        ({}, "fp8-tensor", None),
        ({"group_size": -1}, "fp8-channel", None),
        ({"group_size": 128}, "fp8-block", (1, 128)),
        ({"strategy": "block", "block_structure": "64x128"}, "fp8-block", (64, 128)),
        ({"num_bits": 6, "group_size": 32}, "mxfp6", (1, 32)),
    ],
)
def test_infers_what_a_group_leaves_out(weights, name, block):
    declared = parse_config(config_groups={"g": build_group("Linear", **weights)}).get_spec(EXPERT)
    assert (declared.name, declared.block) == (name, block)


@pytest.mark.parametrize(
    "key", ["ignore", "exclude", "exclude_modules", "modules_to_not_convert", "ignored_layers"]
)
@pytest.mark.parametrize(
    ("pattern", "ignored"),
    [
        ("model.layers.3", True),
        ("self_attn.q_proj", True),
        ("self_attn", True),
        ("model.layers.*.self_attn", True),
        ("model.layers.3*", True),
        ("*attn*", True),
        ("re:.*q_proj$", True),
        ("model.layers.30", False),
        ("model.layers.*.self", False),
        ("attn", False),
        ("re:q_proj", False),
        ("re:(", False),
    ],
)
def test_ignore_lists(key, pattern, ignored):
    declared = parse_config(quant_algo="NVFP4", **{key: [pattern, "re:(?i)other"]}).get_spec(
        ATTENTION
    )
    assert declared.name == ("dense" if ignored else "nvfp4")


def test_mixed_precision():
    layers = {"model.layers.3.mlp": {"quant_algo": "NVFP4", "group_size": 16}}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "ignore": ["*attn*"]}
    quantization_config = QuantizationConfig([], {"quantization": mixed})
    assert quantization_config.get_spec(EXPERT) == QuantizationSpec(
        "nvfp4", block=(1, 16), static_activations=True
    )
    assert quantization_config.get_spec(EXPERT.replace("3", "30")).name == "dense"
    assert quantization_config.get_spec("model.layers.3.mlp.gate", "Router").name == "dense"
    converted = parse_config(**mixed, quant_method="fp8", weight_block_size=[128, 128])
    assert [converted.get_spec(name).name for name in (EXPERT, ATTENTION)] == ["nvfp4", "fp8-block"]


def test_methods_skip_the_modules_that_their_quantizers_skip():
    assert parse_config(quant_method="mxfp4").get_spec(ATTENTION).name == "dense"
    assert parse_config(quant_method="fp8").get_spec("lm_head").name == "dense"
    gptq = parse_config(
        quant_method="gptq", format="gptq_v2", lm_head=True, dynamic={"-:.*attn": {}}
    )
    assert gptq.get_spec("lm_head") == QuantizationSpec("gptq", zero_offset=0)
    assert gptq.get_spec(ATTENTION).name == "dense"
    assert parse_config(quant_method="bitsandbytes").get_spec(EXPERT) == QuantizationSpec()


def test_long_lists_of_names_are_accepted_and_of_patterns_are_refused():
    names = [f"model.layers.{n}.self_attn{end}" for n in range(6_000) for end in ("", "*")]
    quantization_config = parse_config(quant_algo="FP8", ignore=names)
    assert all(
        quantization_config.get_spec(f"{name[:-1]}.o").name == "dense" for name in names[1::2]
    )
    with pytest.raises(HotsliceError, match="limit"):
        parse_config(quant_algo="FP8", ignore=[f"*{name}" for name in names])
    with pytest.raises(HotsliceError, match="too long"):
        parse_config(quant_algo="FP8", ignore=["re:(a|aa)+$"]).get_spec("a" * 80 + "b")


VOCABULARY = """
quant_method quant_algo quantized_layers config_groups targets weights input_activations
num_bits bits type strategy group_size block_structure weight_block_size format ignore dynamic
fp8 gptq awq float int Linear NVFP4 FP8_PB_WO MIXED_PRECISION model re:.* re:[ * -:("""
WORDS = VOCABULARY.split()
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS)
JSON_VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2)
    ),
    max_leaves=4,
)
VALID_CONFIGS = [
    {"quant_method": "gptq", "bits": 4, "group_size": 128, "format": "gptq", "dynamic": {}},
    {"quant_method": "fp8", "weight_block_size": [128, 128], "ignore": ["x"]},
    {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model": {"quant_algo": "FP8"}}},
    {"quant_algo": "FP8_PB_WO", "group_size": 128, "config_groups": {"g": build_group("Linear")}},
    {
        "config_groups": {
            "g": build_group("Linear", strategy="block", group_size=1, block_structure=[])
        }
    },
]


def corrupt(value, data):
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 5)) == 5:
        return data.draw(JSON_VALUES)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    corrupted = value.copy()
    corrupted[key] = corrupt(value[key], data)
    return corrupted


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(VALID_CONFIGS), st.data())
def test_a_value_of_the_wrong_type_is_unspecified(valid, data):
    corrupted = corrupt(valid, data)
    for files in (([{"quantization_config": corrupted}], {}), ([], {"quantization": corrupted})):
        declared = QuantizationConfig(*files).get_spec(EXPERT)
        hash(declared)
        assert type(declared.name) in (str, type(None))
        assert type(declared.bits) in (int, type(None))
        assert all(type(size) is int and size > 0 for size in declared.block or ())
