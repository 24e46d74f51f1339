"""The pruned model's configs: counts, MTP layers, and quantization entries for single experts."""

import re

import pytest
from transformers import AutoConfig
from transformers.quantizers.quantizers_utils import should_convert_module

from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.model_config import ModelConfig
from hotslice.checkpoint.weight import TensorInfo
from hotslice.errors import HotsliceError
from hotslice.export.configs import build_pruned_configs
from hotslice.export.pruning_layout import PruningLayout
from hotslice.export.validation import require_prunable
from hotslice.storage.location import Location
from testbed.tiny_models import build_tiny_config

EXPERTS = "model.layers.0.mlp.experts"
KEPT = {0: [2, 3, 5, 7]}


def build_pruning_layout(config, quant_config=None, blocks=("model.layers.0.mlp",)):
    shapes = {f"{block}.gate.weight": (8, 64) for block in blocks} | {
        f"{block}.experts.{expert}.up_proj.weight": (4, 64)
        for block in blocks
        for expert in range(8)
    }
    tensors = {
        name: TensorInfo("U8", shape, "", 0, shape[0] * 64) for name, shape in shapes.items()
    }
    model_config = ModelConfig(Location("folder", "model"), config, quant_config or {})
    return PruningLayout(Layout(tensors, model_config))


def prune_configs(config, quant_config=None, **options):
    return build_pruned_configs(build_pruning_layout(config, quant_config, **options), KEPT)


@pytest.mark.parametrize("block", ["quantization_config", "compression_config"])
@pytest.mark.parametrize("key", ["ignore", "ignored_layers", "modules_to_not_convert"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_transformers_skips_the_same_experts_after_pruning(block, key, is_nested):
    ignored = [f"{EXPERTS}.{expert}.up_proj" for expert in (0, 5, 7)]
    config = {"num_experts": 8, block: {key: ignored}}
    pruned = prune_configs({"text_config": config} if is_nested else config)["config.json"]
    renumbered = pruned.get("text_config", pruned)[block][key]
    before = [should_convert_module(f"{EXPERTS}.{old}.up_proj", ignored) for old in KEPT[0]]
    after = [should_convert_module(f"{EXPERTS}.{new}.up_proj", renumbered) for new in range(4)]
    assert before == after == [True, True, False, False]


def test_a_flat_hf_quant_config_is_renumbered():
    configs = prune_configs({"num_experts": 8}, {"exclude_modules": [f"{EXPERTS}.5"]})
    assert configs["hf_quant_config.json"] == {"exclude_modules": [f"{EXPERTS}.2"]}


def test_globs_and_partial_names_are_renumbered_but_not_a_vision_towers_experts():
    vision = "model.visual.blocks.0.mlp.experts.5"
    ignore = ["model.layers.*.mlp.experts.3", "mlp.experts.7", vision]
    config = prune_configs({"num_experts": 8, "quantization_config": {"ignore": ignore}})
    assert config["config.json"]["quantization_config"]["ignore"] == [
        f"{EXPERTS}.1.up_proj",
        f"{EXPERTS}.3.up_proj",
        vision,
    ]


def test_gptq_expressions_match_the_same_experts():
    dynamic = {r"-:.*experts\.5\..*": {}, r".*attn.*": {"bits": 8}}
    config = prune_configs({"num_experts": 8, "quantization_config": {"dynamic": dynamic}})
    skipped, unrelated = config["config.json"]["quantization_config"]["dynamic"]
    assert (skipped[:2], unrelated) == ("-:", r".*attn.*")
    assert [e for e in range(4) if re.match(skipped[2:], f"{EXPERTS}.{e}.up_proj")] == [2]


@pytest.mark.parametrize("blocks", [["model.layers.0.mlp"], ["model.layers.0.mlp", "mtp.0.mlp"]])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen4_moe_text", {"num_mtp_layers": 1}),
        ("glm4_moe", {"num_nextn_predict_layers": 1}),
        ("mellum", {"num_nextn_predict_layers": 1}),
        ("inkling_mm_model", {"mtp_config": {"num_nextn_predict_layers": 1}}),
    ],
)
def test_a_model_without_mtp_tensors_declares_no_mtp_layer(model_type, settings, blocks):
    def count_mtp_layers(config):
        return AutoConfig.for_model(**config).get_text_config().num_mtp_layers

    config = build_tiny_config(model_type, **settings).to_dict()
    assert count_mtp_layers(config | {}) == 1
    assert not count_mtp_layers(prune_configs(config, blocks=blocks)["config.json"])


def test_counts_for_each_layer_are_read_and_rewritten():
    config = {"num_experts": [8], "moe_topk": [3], "per_layer_config": {"0": {"num_experts": 8}}}
    assert prune_configs(config)["config.json"] == {
        "num_experts": [4],
        "moe_topk": [3],
        "per_layer_config": {"0": {"num_experts": 4}},
    }
    with pytest.raises(HotsliceError, match="at least 3"):
        require_prunable(build_pruning_layout(config), {0: [1, 2]})


def test_a_checkpoint_without_a_config_is_refused_for_that_cause():
    with pytest.raises(HotsliceError, match=r"no config\.json"):
        require_prunable(build_pruning_layout({}), KEPT)


def test_a_pattern_still_matches_the_modules_outside_the_experts():
    ignore = [r"re:.*(experts\.5\.up_proj|mlp\.gate)$"]
    config = prune_configs({"num_experts": 8, "quantization_config": {"ignore": ignore}})
    assert config["config.json"]["quantization_config"]["ignore"] == [
        f"{EXPERTS}.2.up_proj",
        "model.layers.0.mlp.gate",
    ]


def test_the_expert_count_of_an_mtp_section_is_rewritten():
    config = {"num_experts": 8, "mtp_config": {"num_experts": 8}}
    assert prune_configs(config)["config.json"]["mtp_config"] == {"num_experts": 4}
