import pytest
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import AutoModelForCausalLM

from hotslice import Checkpoint, WeightChecker
from testbed.families import EXPERTS, FAMILIES, get_expert_weight, save_tiny
from testbed.project import Project
from tests.live.models import build_module, get_differences, hash_tensor, make_random_tensor

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def get_expert_digests(model):
    checksums = WeightChecker(model).checksum()["checksums"]
    return {key: value for key, value in checksums.items() if key.startswith("layers.")}


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_has_the_digests_of_its_saved_experts(name, tmp_path):
    family, model = FAMILIES[name], save_tiny(name, tmp_path, torch.bfloat16)
    keys = {
        f"layers.{layer}.experts.{expert}.{kind}_proj": (layer, expert, kind)
        for layer in family.expert_layers
        for expert in range(EXPERTS)
        for kind in family.projections
    }
    live = get_expert_digests(model)
    assert live == {
        key: hash_tensor(get_expert_weight(model, *indices)) for key, indices in keys.items()
    }
    with Checkpoint(tmp_path) as saved:
        assert live == {
            key: hash_tensor(saved.get_expert(*indices)) for key, indices in keys.items()
        }

    weights = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    checker = WeightChecker(model)
    checker.snapshot()
    checker.reset_tensors()
    assert not any(torch.equal(weights[key], tensor) for key, tensor in model.state_dict().items())
    assert get_differences(checker).keys() == checker.checksum()["checksums"].keys()
    model.load_state_dict(weights)
    checker.compare()


def test_modules_and_a_serving_engines_stacks_are_the_same_experts():
    gate, up, down = (
        make_random_tensor(3, 6, 4),
        make_random_tensor(3, 6, 4, seed=1),
        make_random_tensor(3, 4, 6, seed=2),
    )
    block = "model.layers.1.block_sparse_moe.experts"
    stacks = {"w1": gate, "w3": up, "w2": down}
    current = build_module(
        {f"{block}.{e}.{stem}.weight": stack[e] for stem, stack in stacks.items() for e in range(3)}
    )
    checker = WeightChecker(lambda: current)
    checker.snapshot()
    before = checker.checksum()
    assert before["checksums"]["layers.1.experts.2.up_proj"] == hash_tensor(up[2])

    fused = {f"{block}.w13_weight": torch.cat([gate, up], 1), f"{block}.w2_weight": down}
    current = build_module(fused)
    checker.compare()
    assert checker.checksum() == before

    current.get_parameter(f"{block}.w13_weight")[2, -1, -1] += 1
    (found,) = get_differences(checker).values()
    assert (found.name, found.num_exceed) == ("layers.1.experts.2.up_proj", 1)
    assert found.tensors == (f"{block}.w13_weight[2]",)


@pytest.mark.parametrize("container", ["experts", "experts.routed_experts"])
@pytest.mark.parametrize("kinds", [("gate", "up", "down"), ("up", "down")], ids="-".join)
def test_vllm_stacks_have_a_digest_for_each_projection(container, kinds):
    stacks = {kind: make_random_tensor(3, 6, 4, seed=seed) for seed, kind in enumerate(kinds)}
    stacks["down"] = stacks["down"].mT
    prefix = f"model.layers.1.mlp.{container}"
    first = torch.cat([stacks[kind] for kind in kinds[:-1]], dim=1)
    model = build_module({f"{prefix}.w13_weight": first, f"{prefix}.w2_weight": stacks["down"]})
    assert WeightChecker(model).checksum()["checksums"] == {
        f"layers.1.experts.{expert}.{kind}_proj": hash_tensor(stack[expert])
        for kind, stack in stacks.items()
        for expert in range(3)
    }


def test_a_flattened_stack_has_a_digest_for_each_expert():
    stacks = {
        stem: make_random_tensor(3, 6, 4, seed=i) for i, stem in enumerate(["w1", "v1", "w2"])
    }
    tensors = {
        f"transformer.blocks.0.ffn.experts.mlp.{s}": t.flatten(0, 1) for s, t in stacks.items()
    }
    config = {"model_type": "dbrx", "d_model": 4, "ffn_config": {"moe_num_experts": 3}}
    matrices = {"gate": stacks["w1"], "up": stacks["v1"], "down": stacks["w2"].mT}
    assert WeightChecker(build_module(tensors, config)).checksum()["checksums"] == {
        f"layers.0.experts.{expert}.{kind}_proj": hash_tensor(stack[expert])
        for kind, stack in matrices.items()
        for expert in range(3)
    }


def test_real_granite(tmp_path):
    try:
        directory = snapshot_download(GRANITE, allow_patterns="model.*", local_files_only=True)
    except LocalEntryNotFoundError:
        pytest.skip(f"{GRANITE} is not in the Hugging Face cache")
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16)
    project = Project(tmp_path, source=directory, assignment={0: [0, 31], 12: [7], 23: [5, 6]})
    project.run()
    downloaded = project.read_json("checksums.json")["checksums"]
    assert len(downloaded) == 15
    assert downloaded.items() <= get_expert_digests(model).items()

    checker = WeightChecker(model)
    checker.snapshot()
    checker.reset_tensors()
    name = "model.layers.12.block_sparse_moe.experts.down_proj"
    stack = model.get_parameter(name).detach()
    noise = stack[7].clone()
    model.load_state_dict(
        AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16).state_dict()
    )
    checker.compare()

    stack[7] = noise
    (found,) = get_differences(checker, allow_quant_error=True).values()
    assert (found.name, found.tensors) == ("layers.12.experts.7.down_proj", (f"{name}[7]",))
    assert found.num_exceed == noise.numel()
