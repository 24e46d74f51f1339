"""A subset of `python -m testbed.sweep`: a model type for each rule of the family table."""

import pytest

from testbed.sweep import format_support_table
from testbed.sweep_checks import Support, check_model_type
from testbed.tiny_models import list_moe_model_types

PRUNED_TYPES = {
    "aria_text": "fc1 and fc2, transposed; moe_topk",
    "dbrx": "flattened stacks; counts in ffn_config",
    "ergo": "stacks outside `experts`; the router's last axis; a norm for each expert",
    "ernie4_5_moe": "moe_statics",
    "gemma4_text": "no block module; top_k_experts",
    "hunyuan_v1_moe": "moe_topk",
    "inkling2_text": "interleaved w13",
    "inkling_text": "router rows for shared experts",
    "kolibri1": "a router bias outside the experts' block",
    "longcat_flash": "zero experts",
    "muse_spark_text": "latent projections",
    "openai_privacy_filter": "gpt-oss's names, but not interleaved",
    "qwen3_omni_moe": "counts two sections deep; a second tower with experts",
    "step3p7": "moe.*_proj",
    "zaya": "a router with hidden layers and a skip output",
}


@pytest.mark.parametrize("model_type", PRUNED_TYPES)
def test_a_type_is_read_hashed_and_pruned(model_type, tmp_path):
    assert check_model_type(model_type, tmp_path) == Support(is_read=True, is_pruned=True)


@pytest.mark.parametrize(
    ("model_type", "is_read", "cause"),
    [
        ("jetmoe", True, "attention experts"),
        ("doge", False, "one row of two embedding tables"),
        ("nllb-moe", False, "encoder and its decoder"),
    ],
)
def test_a_refusal_gives_the_cause(model_type, is_read, cause, tmp_path):
    support = check_model_type(model_type, tmp_path)
    assert (support.is_read, support.is_pruned) == (is_read, False)
    assert cause in support.refusal


def test_the_sweep_finds_text_and_multimodal_types():
    model_types = set(list_moe_model_types())
    assert {*PRUNED_TYPES, "mixtral", "qwen3_vl_moe"} <= model_types
    assert not {"llama", "llava"} & model_types


def test_the_table_groups_types_by_result():
    refused = Support(True, False, "the model cannot be pruned: it is odd. Use another.")
    table = format_support_table({"a": Support(True, True), "b": refused, "c": Support(True, True)})
    assert "reads the experts of 3 and prunes 2" in table
    assert table.endswith("| `a`, `c` | yes | yes |  |\n| `b` | yes | no | It is odd. |\n")
