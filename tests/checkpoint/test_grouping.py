"""Grouping tensors into weights, and classifying their modules."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hotslice.checkpoint.grouping import group_weights
from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.model_config import ModelConfig
from hotslice.checkpoint.module_kinds import classify_module, classify_weight, find_declaration_kind
from hotslice.checkpoint.weight import TensorInfo
from hotslice.storage.location import Location
from testbed.tiny_models import build_tiny_model


def build_layout(shapes, dtypes=None, **config):
    """Each tensor is in a shard of its own name, so a slice's `shard` names its stack."""
    tensors = {
        name: TensorInfo((dtypes or {}).get(name, "F32"), tuple(shape), name, 0, 64)
        for name, shape in shapes.items()
    }
    return Layout(tensors, ModelConfig(Location("folder", "model"), config, {}))


def test_codes_are_grouped_with_their_scales_and_other_parameters_stand_alone():
    names = ["q.weight", "q.scale", "q.input_scale", "q.bias", "q.k_scale", "r.weight", "r.scale"]
    layout = build_layout(
        dict.fromkeys([*names, "sink", "c.bias"], (4, 4)), {"q.weight": "F8_E4M3"}
    )
    assert {w.name: sorted(w.tensor_names.values()) for w in group_weights(layout)} == {
        "q.weight": ["q.bias", "q.input_scale", "q.scale", "q.weight"],
        **{name: [name] for name in ("q.k_scale", "r.weight", "r.scale", "sink", "c.bias")},
    }


MODULES = [
    f"{tower}.{module}"
    for tower in ("model.layers.0", "model.layers.1", "mtp.0", "visual.blocks.0")
    for module in (
        *("mlp.experts.0.w1", "mlp.experts.1.up_proj", "mlp.experts.1.norm", "mlp.experts.w2"),
        *("mlp.experts.gate_up_proj", "mlp.shared_experts.0.w1", "moe.up_proj", "attn.q"),
    )
]


@given(
    st.dictionaries(
        st.builds(
            "{}.{}".format,
            st.sampled_from(MODULES),
            st.sampled_from(["weight", "weight_scale", "scale", "bias", "other"]),
        ),
        st.sampled_from([(), (2,), (4, 4), (2, 4, 4)]),
    ),
    st.sampled_from([None, 2]),
)
def test_every_tensor_is_in_a_weight(shapes, expert_count):
    weights = list(group_weights(build_layout(shapes, num_experts=expert_count)))
    assert {tensor.shard for weight in weights for tensor in weight.tensors.values()} == set(shapes)
    assert len({weight.name for weight in weights}) == len(weights)


def test_a_dense_model_has_layers_but_no_experts():
    names = [f"visual.blocks.{number}.fc.weight" for number in range(5)]
    names += ["model.layers.0.mlp.up_proj.weight", "model.layers.1.moe.up_proj.weight"]
    layout = build_layout(dict.fromkeys(names, (4, 4)), is_moe=False, num_experts=16)
    assert (layout.layers, layout.unreadable_reason, layout.layer_count) == ({}, None, 2)
    assert [layout.find_layer(name) for name in names[-3:]] == [None, 0, 1]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model.layers.1.norm.weight", False),
        ("model.layers.2.eh_proj.weight", True),
        ("model.mtp.fc.weight", True),
        ("mtp.layers.0.norm.weight", True),
        ("visual.blocks.7.norm.weight", False),
    ],
)
def test_mtp_tensors_are_detected(name, expected):
    layout = build_layout({"model.layers.0.mlp.experts.0.w1.weight": (4, 4)}, num_hidden_layers=2)
    assert layout.is_mtp(name) == expected


@pytest.mark.parametrize("model_type", ["glm4_moe", "qwen3_5_moe_text", "gemma4_text"])
def test_module_kinds_agree_with_the_classes_of_transformers(model_type):
    model = build_tiny_model(model_type)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    layout = build_layout(shapes, **model.config.to_dict())
    kinds = {"RMSNorm": "norm", "Router": "router", "Attention": "attention", "MLP": "dense MLP"}
    checked = set()
    for name, module in model.named_modules():
        kind = next((k for end, k in kinds.items() if type(module).__name__.endswith(end)), None)
        if isinstance(module, nn.Embedding) or module is model.get_output_embeddings():
            kind = "embedding" if isinstance(module, nn.Embedding) else "head"
        if kind == "dense MLP" and "shared" in name:
            kind = "shared expert"
        for child, linear in module.named_modules(prefix=name) if kind else ():
            if (linear is module and hasattr(module, "weight")) or isinstance(linear, nn.Linear):
                assert classify_module(layout, child).kind == kind, child
                checked.add(kind)
    assert {"norm", "router", "attention", "embedding", "head"} <= checked
    counts = Counter(classify_weight(layout, weight) for weight in group_weights(layout))
    assert counts["routed expert", 3] == 8 * 3


@pytest.mark.parametrize(("config", "expected"), [({}, []), ({"num_experts": 2}, [0])])
def test_a_prefix_like_a_towers_is_the_language_models_if_it_declares_experts(config, expected):
    layout = build_layout({"audio_llm.layers.0.mlp.experts.0.w1.weight": (4, 4)}, **config)
    assert list(layout.layers) == expected


def test_only_matrices_are_declared_by_a_quantization_config():
    expected = {
        "model.embed_tokens.weight": "Embedding",
        "model.layers.0.mlp.gate.weight": "Router",
        "model.layers.0.mlp.gate_proj.weight": "Linear",
        "model.layers.0.attn.sinks": None,
        "model.norm.weight": None,
    }
    layout = build_layout(dict.fromkeys(expected, (4, 4)) | {"model.norm.weight": (4,)})
    assert {w.name: find_declaration_kind(layout, w) for w in group_weights(layout)} == expected
