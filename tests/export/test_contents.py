"""What the pruned directory holds, and what is refused."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from hotslice.errors import HotsliceError
from hotslice.files import read_json
from hotslice.verify.result import PartVerification
from testbed.checkpoints import read_raw, read_weight_map, write_glm_pair

KEPT = {1: [1, 4, 6, 7], 2: [0, 2, 5, 7]}


@pytest.fixture
def source(tmp_path):
    return write_glm_pair(tmp_path, mtp=True, reference=False, model_type="synthetic").source


def configure(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def count_tensor_bytes(directory):
    return sum(len(tensor["data"]) for tensor in read_raw(directory).values())


def read_value_digests(results):
    parts = (read_json(path, PartVerification) for path in results.parts.glob("*/verified.json"))
    return {(f.layer, f.expert, f.projection): f.digest for part in parts for f in part.findings}


def test_a_quantized_model_keeps_every_value_digest(source, prune):
    results = prune(source, KEPT)
    old_ids = read_json(results.pruned / "expert_map.json")
    after = read_value_digests(prune(results.pruned, "all", results="again", until="verify"))
    assert len(set(after.values())) == 24
    renamed = {(n, old_ids[str(n)][new], name): digest for (n, new, name), digest in after.items()}
    assert renamed == read_value_digests(results)


@pytest.mark.parametrize("mtp", [{}, {3: [0, 1, 2, 6]}])
def test_an_mtp_layer_is_pruned_or_left_out(source, prune, mtp, capsys):
    pruned = prune(source, KEPT | mtp).pruned
    config, tensors = read_json(pruned / "config.json"), read_raw(pruned)
    assert (config["n_routed_experts"], config["num_nextn_predict_layers"]) == (4, len(mtp))
    assert any(name.startswith("model.layers.3.") for name in tensors) == bool(mtp)
    assert all(t["shape"][0] == 4 for name, t in tensors.items() if ".mlp.gate." in name)
    assert ("layer 3 left out" in capsys.readouterr().out) != bool(mtp)
    assert read_weight_map(pruned).keys() == tensors.keys()
    metadata = read_json(pruned / "model.safetensors.index.json")["metadata"]
    assert metadata["total_size"] == count_tensor_bytes(pruned)


def test_a_byte_budget_counts_the_whole_model(source, prune):
    size = count_tensor_bytes(prune(source, KEPT).pruned)
    scores = {layer: {expert: 0.5 + expert for expert in range(8)} for layer in KEPT}
    for budget, best in ((size, [4, 5, 6, 7]), (size - 1, [5, 6, 7])):
        pruned = prune(source, scores, f"r{budget}", keep=f"{budget}B", uniform=True).pruned
        assert read_json(pruned / "expert_map.json") == {"1": best, "2": best}


@pytest.mark.parametrize(
    ("kept", "config", "message"),
    [
        ({1: [0, 1, 2], 2: [0, 1]}, {}, "layer 2 has 2 experts and layer 1 has 3"),
        ({1: [0, 1]}, {}, "none are selected in layer 2"),
        ({1: [0], 2: [1]}, {}, "Keep at least 2"),
        ({1: [0, 1, 2, 4], 2: [0, 1, 4, 5]}, {"n_group": 2}, r"layer 1 keeps \[3, 1\]"),
        ({1: [0, 1], 2: [0, 1]}, {"n_group": 2}, r"keeps \[2, 0\]"),
        ({1: [0, 4], 2: [0, 4]}, {"n_group": 2}, "at least 2 experts in each group"),
        ({n: [0, 1, 4, 5] for n in KEPT}, {"n_group": 2, "num_experts_per_tok": 3}, "least 6"),
        (KEPT, {"n_routed_experts": None}, "no expert count"),
        (KEPT, {"n_routed_experts": 4}, "declares 4"),
        (KEPT, {"n_routed_experts": 9}, "no axis of 9"),
    ],
)
def test_what_no_loader_could_run_is_refused(source, prune, tmp_path, kept, config, message):
    configure(source, **config)
    with pytest.raises(HotsliceError, match=message):
        prune(source, kept)
    assert not list((tmp_path / "results").rglob("*.safetensors"))


def test_a_directory_that_is_not_ours_is_left_alone(source, prune, tmp_path):
    theirs = tmp_path / "results" / "pruned" / "config.json"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("{}")
    with pytest.raises(HotsliceError, match="Move it away"):
        prune(source, KEPT)
    assert theirs.read_text() == "{}"


def test_quantization_lists_follow_the_new_ids(source, prune):
    one, two = (f"model.layers.{layer}.mlp.experts" for layer in KEPT)
    untouched = ["lm_head", "*.experts.*.w1", one, "model.layers.3.*"]
    ignore = [f"{one}.4.up_proj", f"{one}.0.up_proj", f"{two}.5*", r"re:.*experts\.[04]\.down"]
    groups = {"gone": {"targets": [f"{one}.3"]}, "moved": {"targets": [f"{two}.7"]}}
    configure(source, quantization_config={"ignore": untouched + ignore, "config_groups": groups})
    table = {f"{one}.{expert}.up_proj": {"was": expert} for expert in (0, 1, 6)}
    (source / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quantized_layers": table}})
    )
    configs = read_json(prune(source, KEPT, until="design_pruned").pruned_model.plan)["configs"]

    settings = configs["config.json"]["quantization_config"]
    assert settings["ignore"] == [
        *untouched,
        f"{one}.1.up_proj",
        *(f"{two}.2.{name}_proj" for name in ("gate", "up", "down")),
        f"{one}.1.down_proj",
        f"{two}.0.down_proj",
    ]
    assert settings["config_groups"] == {"moved": {"targets": [f"{two}.3"]}}
    assert configs["hf_quant_config.json"]["quantization"]["quantized_layers"] == {
        f"{one}.0.up_proj": {"was": 1},
        f"{one}.2.up_proj": {"was": 6},
    }


def test_small_files_are_copied_and_never_run(source, prune, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    files = {"modeling.py": code, "__init__.py": "", "additional_chat_templates/a.jinja": "{{ x }}"}
    (source / "additional_chat_templates").mkdir()
    for name, text in (files | {"pytorch_model.bin": "weights", ".gitattributes": "*"}).items():
        (source / name).write_text(text)
    configure(source, time_step_limit=[0, math.inf], auto_map={"AutoModel": "modeling.Model"})
    pruned = prune(source, KEPT).pruned
    assert {name: (pruned / name).read_text() for name in files} == files
    for path in (pruned / "pytorch_model.bin", pruned / ".gitattributes", tmp_path / "ran"):
        assert not path.exists()
    assert json.loads((pruned / "config.json").read_text())["time_step_limit"] == [0, math.inf]


def test_packed_stacks_common_scales_and_a_second_axis(prune, tmp_path):
    block, ids = "model.layers.0.mlp", [0, 3, 4]
    generator = torch.Generator().manual_seed(0)
    stacks = {}
    for name, rows in (("gate_up_proj", 64), ("down_proj", 32)):
        codes = torch.randint(256, (5, rows, 1, 16), generator=generator, dtype=torch.uint8)
        stacks[f"{block}.experts.{name}_blocks"] = codes
        stacks[f"{block}.experts.{name}_scales"] = 120 + codes[..., 0] % 4
    stacks[f"{block}.router.weight"] = torch.randn(5, 32, generator=generator)
    common = {f"{block}.experts.down_proj_input_scale": torch.tensor(0.5)}
    bias, values = f"{block}.moe_statics.e_score_correction_bias", torch.arange(10.0).view(2, 5)
    source = tmp_path / "source"
    source.mkdir()
    save_file(stacks | common | {bias: values}, source / "model.safetensors")
    (source / "config.json").write_text('{"num_local_experts": 5}')

    pruned = prune(source, {0: ids}).pruned
    found = {n: t for shard in pruned.glob("*.safetensors") for n, t in load_file(shard).items()}
    expected = {name: stack[ids] for name, stack in stacks.items()} | common
    torch.testing.assert_close(found, expected | {bias: values[:, ids]}, atol=0, rtol=0)
    metadata = read_json(pruned / "model.safetensors.index.json")["metadata"]
    assert metadata["total_size"] == count_tensor_bytes(pruned)
