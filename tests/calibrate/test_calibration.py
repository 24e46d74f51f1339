"""Budgets, resuming, and what is fetched and kept."""

import json
import subprocess
import sys

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from hotslice.calibrate.dataset_checks import limit_to_context
from hotslice.calibrate.datasets import Dataset
from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.errors import HotsliceError
from hotslice.storage.location import parse_location
from testbed.tiny_models import save_tiny_model
from tests.calibrate.harness import (
    DATASET,
    compute_expected_loss,
    measure_fetched_share,
    run_calibration,
    select_best,
)

LAYER_COUNT = 4
SHORT_DATASET = Dataset(DATASET.calibration, {"legal": DATASET.held_out["legal"][:1]})


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module", autouse=True)
def model(source):
    return save_tiny_model(
        "mixtral", source, num_hidden_layers=LAYER_COUNT, max_position_embeddings=256
    )


@pytest.fixture(scope="module")
def reference(source, model, tmp_path_factory):
    return run_calibration(source, tmp_path_factory.mktemp("run"), selection={"keep": 4})


def list_stored_tensors(directory):
    return {name for path in directory.glob("store/**/*.safetensors") for name in load_file(path)}


def list_stored_experts(directory):
    names = [name.split(".") for name in list_stored_tensors(directory) if ".experts." in name]
    return {(int(parts[2]), int(parts[5])) for parts in names}


def test_each_criterion_is_measured_at_three_budgets(model, reference):
    fields = ["energy", "reap", "token_count", "gate_sum"]
    rows = [(m.keep, m.field) for m in reference.measurements]
    assert rows == [(keep, field) for keep in "345" for field in fields]
    kl = {}
    for m in reference.measurements:
        kept = select_best(reference.scores, m.field, int(m.keep))
        expected = compute_expected_loss(model, kept, DATASET.held_out["legal"])
        assert msgspec.structs.astuple(m.loss) == pytest.approx((*expected, 57), rel=1e-3)
        kl[m.keep, m.field] = expected[2]
    assert kl["4", reference.summary.field] == min(kl["4", field] for field in fields)


def test_size_is_spent_over_all_layers(source, model, reference, tmp_path):
    tensors = load_file(source / "model.safetensors")
    size = sum(t.nbytes for n, t in tensors.items() if "layers.0." in n and ".experts.0." in n)
    selection = {"keep": f"{24 * size}B", "field": "gate_sum"}
    result = run_calibration(source, tmp_path, dataset=SHORT_DATASET, selection=selection)
    pairs = [(n, expert) for n, experts in reference.scores.items() for expert in experts]
    best = sorted(pairs, key=lambda pair: -reference.scores[pair[0]][pair[1]].gate_sum)[:24]
    kept = {layer: [e for n, e in best if n == layer] for layer in range(LAYER_COUNT)}
    assert len(set(map(len, kept.values()))) > 1
    expected = compute_expected_loss(model, kept, SHORT_DATASET.held_out["legal"])
    assert result.summary.loss.kl == pytest.approx(expected[2], rel=1e-3)


def test_fewer_experts_than_top_k_are_measured(source, reference, tmp_path):
    result = run_calibration(source, tmp_path, dataset=SHORT_DATASET, selection={"keep": 1})
    assert result.summary.loss.kl > reference.summary.loss.kl


def test_store_holds_two_layers_and_ends_empty(source, serve, tmp_path):
    def check_store(layer, _):
        assert {n for n, _ in list_stored_experts(tmp_path)} <= {layer}

    run_calibration(serve(source), tmp_path, report_progress=check_store)
    assert not list_stored_tensors(tmp_path)
    assert not (tmp_path / "work/activations").exists()


def test_kept_experts_stay_and_nothing_is_fetched_twice(source, hub, serve, tmp_path):
    selection = {"keep": 4}
    result = run_calibration(
        serve(source),
        tmp_path,
        dataset=SHORT_DATASET,
        selection=selection,
        retention="model",
    )
    kept = select_best(result.scores, result.summary.field, 4)
    assert select_best(result.scores, "reap", 4) != select_best(result.scores, "token_count", 4)
    assert list_stored_experts(tmp_path) == {(n, e) for n, ids in kept.items() for e in ids}
    dense = {name for name in load_file(source / "model.safetensors") if ".experts." not in name}
    assert dense <= list_stored_tensors(tmp_path)
    assert 1 <= measure_fetched_share(hub, source) < 1.005


class Killed(BaseException):
    pass


def kill_at(killed_layer):
    def report_progress(layer, _):
        if layer == killed_layer:
            raise Killed

    return report_progress


@pytest.mark.parametrize("is_damaged", [False, True])
def test_killed_run_resumes_with_the_same_result(is_damaged, source, reference, serve, tmp_path):
    url, layers = serve(source), []
    with pytest.raises(Killed):
        run_calibration(url, tmp_path, selection={"keep": 4}, report_progress=kill_at(2))
    for path in tmp_path.glob("work/activations/*/*/0-0.pt") if is_damaged else ():
        path.write_bytes(bytes(path.stat().st_size))
    result = run_calibration(
        url, tmp_path, selection={"keep": 4}, report_progress=lambda n, _: layers.append(n)
    )
    assert layers == ([0, 1, 2, 3] if is_damaged else [2, 3])
    assert result == reference
    assert not list_stored_tensors(tmp_path)


def test_scores_survive_a_change_of_keep_or_field(source, reference, tmp_path, monkeypatch):
    run_calibration(source, tmp_path)
    monkeypatch.setattr("hotslice.calibrate.passes.LayerPasses._record_scores", None)
    assert run_calibration(source, tmp_path, selection={"keep": 4}) == reference
    selection = {"keep": 4, "field": "gate_sum"}
    result = run_calibration(source, tmp_path, selection=selection, report_progress=kill_at(0))
    assert (result.scores, result.measurements) == reference[:2]
    assert result.summary.field == "gate_sum"


def test_other_text_is_scored_again(source, tmp_path):
    run_calibration(source, tmp_path)
    result = run_calibration(source, tmp_path, dataset=Dataset({"a": [[5, 6] * 40]}, {}))
    assert sum(score.token_count for score in result.scores[0].values()) == 160


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": Dataset({"a": [[5] * 63]}, {})}, "gives 63 tokens, but at least 64"),
        ({"dataset": Dataset({"a": [[128] * 64]}, {})}, "token id 128.*has 128 tokens"),
        ({"dataset": Dataset({"a": [[5] * 257]}, {})}, "257 `input_ids`.*length is 256 tokens"),
        ({"selection": {"keep": 9}}, "`keep: 9` is more than"),
        ({"selection": {"keep": 4, "field": "hot"}}, "`field: hot` is not a criterion"),
    ],
)
def test_bad_input_is_refused_before_any_layer(options, message, source, tmp_path):
    with pytest.raises(HotsliceError, match=message):
        run_calibration(source, tmp_path, report_progress=kill_at(0), **options)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, 5000),
        ({"max_position_embeddings": 1024, "rope_scaling": None}, 1024),
        ({"max_position_embeddings": 1024, "rope_scaling": {"factor": 4.0}}, 4096),
        ({"max_position_embeddings": 1024, "rope_parameters": {"full": {"factor": 8}}}, 5000),
    ],
)
def test_sequence_length_is_limited_to_the_context(config, expected, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
    metadata = CheckpointMetadata(*read_index_and_headers(parse_location(tmp_path)))
    assert limit_to_context(5000, metadata.model_config) == expected


def test_nan_weight_is_reported_with_its_layer(source, tmp_path):
    tensors = {name: t.clone() for name, t in load_file(source / "model.safetensors").items()}
    tensors["model.layers.1.self_attn.o_proj.weight"][0, 0] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((source / "config.json").read_text())
    with pytest.raises(HotsliceError, match=r"Layer 1 of .* NaN"):
        run_calibration(tmp_path, tmp_path / "run")


def test_cost_needs_neither_torch_nor_transformers(source):
    program = """
import sys, msgspec
from hotslice.calibrate.cost import estimate_cost
from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.storage.location import parse_location
layout = CheckpointMetadata(*read_index_and_headers(parse_location(sys.argv[1]))).layout
cost = estimate_cost(
    layout, calibration_tokens=1000, held_out_tokens=0, sequence_length=100, request=None
)
assert not {"torch", "transformers"} & sys.modules.keys()
print(msgspec.json.encode(cost).decode())
"""
    cost = json.loads(subprocess.check_output([sys.executable, "-c", program, source]))
    sizes = {name: t.nbytes for name, t in load_file(source / "model.safetensors").items()}
    assert cost["read_bytes"] == sum(sizes.values())
    assert cost["weight_disk"] == sum(n for k, n in sizes.items() if k[13:15] not in ("2.", "3."))
