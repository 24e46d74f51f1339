"""`export.num_layers`, against the hidden states of the full model in transformers."""

import json
import os

import pytest
import torch
import transformers

from hotslice.errors import HotsliceError
from testbed.checkpoints import write_glm_pair
from testbed.stages import run_target
from testbed.tiny_models import TOKENS, compute_logits, list_moe_model_types, save_tiny_model
from tests.export.test_export import load_model, read_config, skip_loader_check

pytestmark = pytest.mark.usefixtures(skip_loader_check.__name__)

DENSE_TYPES = ("llama", "gemma3_text", "qwen3", "smollm3")
ENCODER_DECODERS = ("nllb-moe", "switch_transformers")


def truncate(source, results, count):
    return run_target("export", source=source, results=results, export={"num_layers": count})


def record_layer_outputs(model):
    """The output of each decoder layer of the language model, in the order of execution."""
    outputs = []
    for name, module in model.named_modules():
        if isinstance(module, transformers.modeling_layers.GradientCheckpointingLayer) or (
            name.split(".")[-2:-1] == ["layers"]
        ):
            module.register_forward_hook(lambda _, __, output: outputs.append(output))
    compute_logits(model, TOKENS[:1])
    return [output[0] if isinstance(output, tuple) else output for output in outputs]


def list_model_types():
    """With HOTSLICE_SWEEP set, every MoE type. Otherwise, one for each rule of truncation."""
    if os.environ.get("HOTSLICE_SWEEP"):
        return [*DENSE_TYPES, *(t for t in list_moe_model_types() if t not in ENCODER_DECODERS)]
    moe_types = "dbrx diffusion_gemma gemma4_text inkling2_text kimi_linear llama4_text nemotron_h"
    return [*DENSE_TYPES[:2], *moe_types.split(), "longcat_flash"]


@pytest.mark.parametrize("model_type", list_model_types())
def test_a_truncated_model_equals_the_first_layers(model_type, tmp_path):
    settings = {"layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 2}
    settings = {"gemma4_text": settings, "gemma4": {"text_config": settings}}
    settings["diffusion_gemma"] = settings["gemma4"]
    full = save_tiny_model(model_type, tmp_path / "source", **settings.get(model_type, {}))
    expected = record_layer_outputs(full)
    count = min(len(expected) - 1, 3)
    model = load_model(type(full), truncate(tmp_path / "source", tmp_path / "out", count).exported)
    outputs = record_layer_outputs(model)
    # DiffusionGemma's encoder and decoder run the same layers in turn.
    assert len(outputs) == count * (2 if model_type == "diffusion_gemma" else 1)
    torch.testing.assert_close(outputs[:count], expected[:count], atol=1e-5, rtol=1e-5)


def test_lists_of_the_config_and_of_the_quantization_config_are_cut(tmp_path):
    source = write_glm_pair(tmp_path, layers=3, mtp=True, model_type="synthetic").source
    names = [f"model.layers.{layer}.self_attn*" for layer in range(5)]
    config = read_config(source)
    config |= {
        "eos_token_id": [1, 2, 3, 4],
        "layer_types": list("abcd"),
        "compress_ratios": [0, 4, 0, 4, 0],
        "mlp_only_layers": [0, 3],
        "no_rope_layers": [1, 1, 1, 0],
        "hybrid_override_pattern": "M*E-",
        "linear_attn_config": {"kda_layers": [1, 2, 4], "full_attn_layers": [3]},
    }
    config["quantization_config"]["ignore"] = ["lm_head", "visual.layers.3.mlp", *names]
    (source / "config.json").write_text(json.dumps(config))
    expected = config | {
        "num_hidden_layers": 2,
        "num_nextn_predict_layers": 0,
        "layer_types": ["a", "b"],
        "compress_ratios": [0, 4],
        "mlp_only_layers": [0],
        "no_rope_layers": [1, 1],
        "hybrid_override_pattern": "M*",
        "linear_attn_config": {"kda_layers": [1, 2], "full_attn_layers": []},
    }
    expected["quantization_config"]["ignore"] = ["lm_head", "visual.layers.3.mlp", *names[:2]]
    assert read_config(truncate(source, tmp_path / "results", 2).exported) == expected


def test_more_layers_than_the_source_has_are_refused(tmp_path):
    source = write_glm_pair(tmp_path, model_type="synthetic").source
    with pytest.raises(HotsliceError, match=r"is 4, but .* has 3 decoder layers"):
        truncate(source, tmp_path / "results", 4)


@pytest.mark.parametrize(
    ("model_type", "message"),
    [("nllb-moe", "has an encoder and a decoder"), ("gemma4_text", "full attention.* one of 4")],
)
def test_a_model_that_would_differ_is_refused(model_type, message, tmp_path):
    save_tiny_model(model_type, tmp_path / "source")
    with pytest.raises(HotsliceError, match=message):
        truncate(tmp_path / "source", tmp_path / "results", 1)
