"""The targets that calibrate."""

import csv
import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from benchmarks.calibration_bounds import measure_disk
from hotslice.errors import HotsliceError
from hotslice.storage.store import Store
from testbed.checkpoints import edit_tensor
from testbed.project import Project
from testbed.stages import run_target
from testbed.tiny_models import save_tiny_model
from tests.calibrate.harness import DATASET, compute_log_probabilities, measure_fetched_share


@pytest.fixture(autouse=True)
def keep_thread_count(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


@pytest.fixture
def model(tmp_path):
    return save_tiny_model(
        "mixtral", tmp_path / "model", num_hidden_layers=2, intermediate_size=512
    )


@pytest.fixture
def config(model, serve, tmp_path):
    """`results` lies inside the directory of text."""
    for name, sequences in (("text/code", DATASET.calibration["code"]), *DATASET.held_out.items()):
        path = tmp_path / f"{name}.jsonl"
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(json.dumps({"input_ids": ids}) for ids in sequences))
    return {
        "source": serve(tmp_path / "model"),
        "results": tmp_path / "text/results",
        "calibration": {"text": [tmp_path / "text"], "held_out": [tmp_path / "legal.jsonl"]},
        "verify": {"device": "cpu"},
    }


def read_table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file, dialect="excel-tab"))


def test_pruned_model_has_the_reported_loss(model, config, hub, tmp_path, capsys):
    results = run_target("pruned", keep=4, **config)
    rows = read_table(results.quality)
    (selected,) = (row for row in rows if row["selected"] == "true")
    assert float(selected["kl"]) == min(float(row["kl"]) for row in rows if row["keep"] == "4")
    assert f"selected by `{selected['field']}`" in capsys.readouterr().out

    before, after = (
        torch.cat([compute_log_probabilities(m, ids) for ids in DATASET.held_out["legal"]])
        for m in (model, AutoModelForCausalLM.from_pretrained(results.pruned))
    )
    kl = functional.kl_div(after, before, reduction="batchmean", log_target=True).item()
    assert float(selected["kl"]) == pytest.approx(kl, rel=1e-3)
    assert 1 <= measure_fetched_share(hub, tmp_path / "model") < 1.005

    hub.reset()
    run_target("pruned", keep=4, **config)
    assert not hub.log


def test_extra_disk_of_the_trunk_does_not_grow_with_depth(config, serve, tmp_path, monkeypatch):
    """Disk use peaks just before a store entry is removed."""
    sizes, remove_entry = [], Store.remove

    def record_disk_use(store, key):
        sizes.append(measure_disk(config["results"]))
        remove_entry(store, key)

    monkeypatch.setattr("hotslice.pipeline.stages.model_inputs._ENTRY_SIZE", 100_000)
    source = tmp_path / "deep"
    save_tiny_model("mixtral", source, num_hidden_layers=12, hidden_size=256, head_dim=64)
    config |= {"source": serve(source), "keep": 4}
    config["calibration"]["held_out"] = []
    run_target("pruned", until="design_pruned", **config)
    monkeypatch.setattr(Store, "remove", record_disk_use)
    results = run_target("pruned", until="fetch_trunk", **config)
    tensors = load_file(source / "model.safetensors")
    layer_size = sum(t.nbytes for n, t in tensors.items() if "layers.0.self_attn" in n)
    assert max(sizes) - measure_disk(results.root) < 2 * layer_size


def test_an_inverted_selection_reports_no_loss(config):
    assert "KL" in (run_target("pruned", keep=4, **config).pruned / "README.md").read_text()
    card = (run_target("pruned", keep=4, invert=True, **config).pruned / "README.md").read_text()
    assert "KL" not in card
    assert "not measured, because the selection is inverted" in card


def test_another_directory_of_one_commit_is_scored_again(config, hub, tmp_path, monkeypatch):
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
    for name in ("HF_TOKEN_PATH", "HF_HUB_CACHE"):
        monkeypatch.setattr(constants, name, hub.env[name])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for step in ("100", "200"):
        shutil.copytree(tmp_path / "model", tmp_path / "repo" / step)
    name = "model.layers.0.post_attention_layernorm.weight"
    edit_tensor(tmp_path / "repo/200", name, lambda data: data * 0)
    hub.publish("org/steps", tmp_path / "repo")
    first, second = (
        run_target("scores", **config | {"source": f"hf://org/steps/{step}"}).scores.read_text()
        for step in ("100", "200")
    )
    assert first != second


def test_pruned_model_is_an_assignment(config, tmp_path):
    kept = {"0": [1, 4, 6], "1": [0, 2, 7]}
    (tmp_path / "hot.json").write_text(json.dumps(kept))
    pruned = run_target("pruned", assignment=tmp_path / "hot.json", **config).pruned
    config |= {"results": tmp_path / "b", "assignment": pruned}
    rows = read_table(run_target("all", until="select", **config).selection)
    assert {n: [int(r["expert"]) for r in rows if r["layer"] == n] for n in "01"} == kept
    with pytest.raises(HotsliceError, match="has no scores"):
        run_target("all", keep=2, **config)
    with pytest.raises(HotsliceError, match="no router with fewer experts"):
        run_target("all", **config | {"assignment": tmp_path / "model"})


def test_scores_are_an_assignment_and_follow_the_text(config, tmp_path):
    results = run_target("scores", keep=4, **config)
    assert not list(results.root.glob("store/**/*.safetensors"))
    rows = read_table(results.scores)
    assert list(rows[0])[:6] == ["layer", "expert", "token_count", "gate_sum", "reap", "energy"]
    assert sum(int(row["token_count"]) for row in rows) == 121 * 2 * 2

    options = {"assignment": results.scores, "keep": 1, "field": "reap", "results": tmp_path / "b"}
    selection = read_table(run_target("all", until="select", **config | options).selection)
    best = max(rows[:8], key=lambda row: float(row["reap"]))
    assert selection[0]["expert"] == best["expert"]

    (tmp_path / "text/more.jsonl").write_text('{"input_ids": [5, 6, 7]}')
    run_target("scores", **config)
    assert sum(int(row["token_count"]) for row in read_table(results.scores)) == 124 * 2 * 2
    assert not results.quality.exists()


def test_plan_counts_a_second_pass_and_fetches_no_weight(config, hub, tmp_path, capsys):
    run_target("plan", keep=4, **config)
    output = capsys.readouterr().out
    assert "in 1 pass" in output
    assert "8 of 16" in output
    run_target("plan", keep="3MB", **config)
    assert "in 2 passes" in capsys.readouterr().out
    assert measure_fetched_share(hub, tmp_path / "model") == 0


@pytest.mark.parametrize(
    ("target", "changes", "message"),
    [
        ("all", {}, "needs `keep`"),
        ("scores", {"calibration": {}}, "no `calibration.text`"),
        ("pruned", {"keep": 1}, "at least 2"),
        ("all", {"keep": 4, "skip_layers": [7]}, "layer 7 has no experts"),
    ],
)
def test_bad_config_is_refused_before_any_weight(target, changes, message, config, hub, tmp_path):
    with pytest.raises(HotsliceError, match=message):
        run_target(target, **config | changes)
    assert measure_fetched_share(hub, tmp_path / "model") == 0


def test_snakemake_requests_a_gpu_only_for_cuda(config, tmp_path):
    for device in ("cuda", "auto"):
        config["calibration"]["device"] = device
        output = Project(tmp_path, **config).run("scores", "--dry-run").output
        resources = output.partition("rule calibrate:")[2].partition("resources:")[2].split("\n")[0]
        assert "mem_mb" in resources
        assert ("gpu=1" in resources) == (device == "cuda")
