"""Published layouts that transformers does not save, and checkpoints that are ambiguous."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM

from hotslice import Checkpoint, HotsliceError, WeightChecker
from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.storage.location import parse_location
from testbed.checkpoints import read_tensors, save_checkpoint
from testbed.quantizers import QUANTIZERS
from testbed.stages import run_target
from testbed.tiny_models import build_tiny_model, save_tiny_model
from testbed.tiny_oracles import get_live_experts

BLOCK = "model.layers.0.mlp"
CONFIG = {"hidden_size": 64, "num_hidden_layers": 1, "num_experts": 8, "num_experts_per_tok": 2}
KEPT = [1, 3, 4, 6]


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def build_experts(block, width=64):
    stacks = {"w1": draw(8, 32, width), "w3": -draw(8, 32, width), "w2": draw(8, width, 32)}
    return {f"{block}.experts.{e}.{n}.weight": s[e] for n, s in stacks.items() for e in range(8)}


def prune_first_layer(directory, tensors, **config):
    source = save_checkpoint(directory / "source", tensors, **config)
    (directory / "kept.json").write_text(json.dumps({0: KEPT}))
    settings = {"assignment": directory / "kept.json", "results": directory / "results"}
    return run_target("pruned", source=source, **settings).pruned


def assert_experts_equal(directory, expected):
    checkpoint = Checkpoint(directory)
    for key, matrix in expected.items():
        assert torch.equal(checkpoint.get_expert(*key, dtype=torch.float32), matrix), key


@pytest.mark.parametrize("width", [48, 64])
def test_mlx_stacks_are_read_and_pruned(tmp_path, width):
    stacks = {"gate": draw(8, width, 64), "up": -draw(8, width, 64), "down": 2 * draw(8, 64, width)}
    tensors = {f"{BLOCK}.switch_mlp.{name}_proj.weight": stack for name, stack in stacks.items()}
    tensors[f"{BLOCK}.gate.weight"] = draw(8, 64)
    pruned = prune_first_layer(tmp_path, tensors, **CONFIG)
    assert_experts_equal(
        tmp_path / "source", {(0, 5, f"{name}_proj"): stack[5] for name, stack in stacks.items()}
    )
    torch.testing.assert_close(read_tensors(pruned), {n: t[KEPT] for n, t in tensors.items()})


def test_flattened_nvfp4_stacks_are_read_and_pruned(tmp_path):
    tensors, values = {f"{BLOCK}.gate.weight": draw(8, 64)}, {}
    for name, shape in {"gate_up_proj": (8 * 64, 64), "down_proj": (8 * 64, 32)}.items():
        quantized = QUANTIZERS["ct_nvfp4"](draw(*shape).bfloat16())
        tensors |= {f"{BLOCK}.experts.{name}.{role}": t for role, t in quantized.tensors.items()}
        values[name] = quantized.dequantized.unflatten(0, (8, -1))
    pruned = prune_first_layer(tmp_path, tensors, **CONFIG)

    for directory, expert in ((tmp_path / "source", 4), (pruned, KEPT.index(4))):
        checkpoint = Checkpoint(directory)
        for name, expected in {
            "up": values["gate_up_proj"][4, 32:],
            "down": values["down_proj"][4],
        }.items():
            actual = checkpoint.get_expert(0, expert, name, dtype=torch.float32)
            torch.testing.assert_close(actual, expected, rtol=1e-2, atol=0)
    assert read_tensors(pruned)[f"{BLOCK}.experts.down_proj.weight_packed"].shape == (4 * 64, 16)


@pytest.mark.parametrize("latent_size", [48, 8])
def test_latent_projections_are_copied_unchanged(tmp_path, latent_size):
    block = "language_model.model.layers.0.block_sparse_moe"
    latent = {
        f"{block}.routed_expert_down_proj.weight": draw(latent_size, 64),
        f"{block}.routed_expert_norm.weight": draw(latent_size),
        f"{block}.routed_expert_up_proj.weight": draw(64, latent_size),
    }
    tensors = build_experts(block, latent_size) | latent | {f"{block}.gate.weight": draw(8, 64)}
    pruned = read_tensors(prune_first_layer(tmp_path, tensors, text_config=CONFIG))
    torch.testing.assert_close({name: pruned[name] for name in latent}, latent)
    assert torch.equal(pruned[f"{block}.gate.weight"], draw(8, 64)[KEPT])


def test_activation_scales_under_another_stem_join_their_projection(tmp_path):
    stems = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    tensors = {}
    for name, alias in stems.items():
        tensors[f"{BLOCK}.experts.0.{name}.weight"] = torch.zeros(128, 64, dtype=torch.int8)
        tensors[f"{BLOCK}.experts.0.{name}.weight_scale_inv"] = torch.ones(128, 1)
        tensors[f"{BLOCK}.experts.0.{alias}.input_scale"] = torch.ones(1)
    metadata = CheckpointMetadata(
        *read_index_and_headers(parse_location(save_checkpoint(tmp_path, tensors)))
    )
    for name, alias in stems.items():
        weight = metadata.layout.get_expert(0, 0).projections[name]
        assert weight.module == f"{BLOCK}.experts.0.{name}"
        assert weight.tensor_names == {
            "weight": f"{weight.module}.weight",
            "weight_scale_inv": f"{weight.module}.weight_scale_inv",
            "input_scale": f"{BLOCK}.experts.0.{alias}.input_scale",
        }


@pytest.mark.parametrize("model_type", ["qwen3_moe", "nemotron_h"])
def test_vllm_names_give_the_digests_of_transformers_names(model_type):
    model = build_tiny_model(model_type)
    served = torch.nn.Module()
    for name, tensor in model.state_dict().items():
        block, found, stem = name.partition(".experts.")
        if found:
            parent = served
            for part in f"{block}.experts.routed_experts".split("."):
                parent.add_module(part, getattr(parent, part, torch.nn.Module()))
                parent = getattr(parent, part)
            parent.register_buffer("w2_weight" if stem == "down_proj" else "w13_weight", tensor)
    expected = WeightChecker(model).checksum()["checksums"]
    names = [f"layers.{layer}.experts.{e}.{name}" for layer, e, name in get_live_experts(model)]
    assert WeightChecker(served).checksum()["checksums"] == {name: expected[name] for name in names}


def test_nemo_stacks_are_read_as_transformers_reads_them(tmp_path):
    model = save_tiny_model("nemo_speechlm", tmp_path)
    tensors = {n: t for n, t in read_tensors(tmp_path).items() if ".experts." not in n}
    for name, stack in model.state_dict().items():
        if ".experts." in name:
            stem = "down_projs" if name.endswith("down_proj") else "gate_and_up_projs"
            layer = name.partition(".layers.")[2].partition(".")[0]
            tensors[f"llm.model.layers.{layer}.mixer.experts.{stem}"] = stack.mT
    config = json.loads((tmp_path / "config.json").read_text())
    stacked = save_checkpoint(tmp_path / "stacked", tensors, **config)
    assert_experts_equal(
        stacked, get_live_experts(AutoModelForMultimodalLM.from_pretrained(stacked))
    )


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("nemotron_h", {"moe_intermediate_size": 64, "moe_latent_size": 32}),
        ("ergo", {"moe_intermediate_size": 64}),
        ("dbrx", {"ffn_config": {"ffn_hidden_size": 64}}),
    ],
)
@pytest.mark.parametrize("original_format", [True, False])
def test_sizes_that_coincide_do_not_change_the_orientation(
    tmp_path, model_type, sizes, original_format
):
    save_tiny_model(model_type, tmp_path, original_format=original_format, **sizes)
    assert_experts_equal(tmp_path, get_live_experts(AutoModelForCausalLM.from_pretrained(tmp_path)))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (build_experts(BLOCK) | build_experts("model.layers.0.mlp2"), "both .* hold experts of"),
        (build_experts("encoder.0.ffn") | build_experts("decoder.0.ffn"), "both 'decoder.' and"),
        ({f"{BLOCK}.experts.down_proj": draw(64, 8 * 32)}, r"down_proj', with shape \[64, 256\]"),
        ({f"{BLOCK}.experts.up_proj": draw(60, 64)}, "does not divide by rows into the 8"),
        ({f"{BLOCK}.moe_bank.left": draw(8, 4, 4)}, "declares 8 in a layer.*moe_bank.left"),
        (
            build_experts(BLOCK) | {f"{BLOCK}.experts.0.up_proj.weight": draw(32, 64)},
            "name the same tensor",
        ),
        (
            {
                f"{BLOCK}.experts.gate_up_proj": draw(8, 64, 64),
                f"{BLOCK}.experts.gate_up_proj_bias": draw(8, 64),
            },
            "interleaved .* concatenated",
        ),
    ],
)
def test_an_ambiguous_checkpoint_is_refused_before_any_weight_is_fetched(tmp_path, tensors, cause):
    with pytest.raises(HotsliceError, match=cause):
        prune_first_layer(tmp_path, tensors, **CONFIG)
    assert not list((tmp_path / "results").rglob("*.safetensors"))
    name = next(iter(tensors))
    assert torch.equal(Checkpoint(tmp_path / "source").get_tensor(name), tensors[name])


def test_a_block_scale_with_as_many_columns_as_experts_is_not_sliced(tmp_path):
    router = {f"{BLOCK}.gate.weight": draw(8, 64), f"{BLOCK}.gate.weight_scale_inv": draw(1, 8)}
    with pytest.raises(HotsliceError, match=r"weight_scale_inv', with shape \[1, 8\], has no axis"):
        prune_first_layer(tmp_path, build_experts(BLOCK) | router, **CONFIG)


def test_an_unknown_vector_with_an_entry_for_each_expert_is_refused(tmp_path):
    router = {f"{BLOCK}.gate.weight": draw(8, 64), f"{BLOCK}.load_offset": draw(8)}
    with pytest.raises(HotsliceError, match="load_offset"):
        prune_first_layer(tmp_path, build_experts(BLOCK) | router, **CONFIG)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_router_with_as_many_groups_as_experts_is_not_sliced_by_group(tmp_path, method):
    # 8 groups of 8 inputs. The experts are on the last axis, and share the words of `qzeros`.
    router = {
        f"{BLOCK}.gate.qweight": torch.ones((8, 8) if method == "gptq" else (64, 1)).int(),
        f"{BLOCK}.gate.qzeros": torch.ones(8, 1).int(),
        f"{BLOCK}.gate.scales": draw(8, 8).half(),
    }
    with pytest.raises(HotsliceError, match="packs several experts into each word"):
        prune_first_layer(tmp_path, build_experts(BLOCK) | router, **CONFIG)


def test_a_routers_column_scales_are_not_sliced(tmp_path):
    router = {f"{BLOCK}.gate.weight": draw(8, 8), f"{BLOCK}.gate.pre_quant_scale": draw(8)}
    config = CONFIG | {"hidden_size": 8}
    pruned = read_tensors(prune_first_layer(tmp_path, build_experts(BLOCK, 8) | router, **config))
    assert torch.equal(pruned[f"{BLOCK}.gate.weight"], draw(8, 8)[KEPT])
    assert torch.equal(pruned[f"{BLOCK}.gate.pre_quant_scale"], draw(8))


@pytest.mark.parametrize(
    "experts",
    [
        build_experts("model.mtp_block.mlp"),
        {"model.layers.1.mlp.experts.bank": draw(8 * 32, 64)},
    ],
)
def test_unrecognized_experts_beside_recognized_ones_are_refused(tmp_path, experts):
    tensors = build_experts(BLOCK) | {f"{BLOCK}.gate.weight": draw(8, 64)} | experts
    with pytest.raises(HotsliceError, match="would keep all of its experts"):
        prune_first_layer(tmp_path, tensors, **CONFIG | {"num_hidden_layers": 2})


@pytest.mark.parametrize(
    ("model_type", "prefix", "gate_rows"),
    [("gpt_oss", "model", slice(0, None, 2)), ("qwen3_moe", "model.llm.model", slice(32))],
)
def test_the_model_type_gives_the_row_order_of_w13(tmp_path, model_type, prefix, gate_rows):
    stacks = {"w13_weight": draw(8, 64, 48), "w2_weight": draw(8, 48, 32)}
    tensors = {f"{prefix}.layers.0.mlp.experts.{name}": t for name, t in stacks.items()}
    source = save_checkpoint(tmp_path, tensors, model_type=model_type)
    assert_experts_equal(source, {(0, 5, "gate_proj"): stacks["w13_weight"][5, gate_rows]})
