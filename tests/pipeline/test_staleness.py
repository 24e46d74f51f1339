"""Content decides what reruns, never a timestamp."""

import json
import os
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest

from hotslice.errors import HotsliceError
from hotslice.pipeline import registry
from hotslice.pipeline.stages import selection
from hotslice.storage import digests
from testbed import faults
from testbed.checkpoints import edit_tensor, locate_tensor, write_glm_pair
from testbed.messages import Span
from tests.pipeline.workspace import FIRST, SECOND, flip_byte, set_times


@pytest.mark.parametrize("order", [sorted, lambda paths: sorted(paths, reverse=True)])
def test_a_copy_made_after_planning_an_edit_gets_the_new_selection(workspace, order):
    workspace.run()
    workspace.kept = SECOND
    workspace.run("plan")
    copy = workspace.directory / "copy"
    for path in order(filter(os.path.isfile, workspace.results.rglob("*"))):
        destination = copy / path.relative_to(workspace.results)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, destination)
    workspace.results = copy
    workspace.run()
    workspace.assert_model()


@pytest.mark.parametrize("offset", [3600, -3600])
def test_shifted_timestamps_hide_no_edit_and_cost_no_fetch(workspace, hub, offset):
    workspace.run()
    set_times(workspace.results, lambda _: time.time() + offset)
    hub.reset()
    workspace.run()
    assert not hub.log
    workspace.kept = SECOND
    workspace.run()
    workspace.assert_model()


def test_a_rerun_with_nothing_to_do_hashes_no_file(workspace, monkeypatch):
    workspace.run()
    records = sorted(workspace.results.glob("state/records/**/*.json"))
    monkeypatch.setattr(registry, "compute_sha256", None)
    monkeypatch.setattr(digests, "compute_digests", None)
    workspace.run()
    assert sorted(workspace.results.glob("state/records/**/*.json")) == records


def test_a_damaged_expert_is_fetched_again(workspace, hub):
    workspace.run("all")
    expert = workspace.results / "experts" / "layer-001-expert-002.safetensors"
    flip_byte(expert)
    hub.reset()
    workspace.run("all")
    assert 0 < hub.log.where(origin="cdn").bytes_served <= expert.stat().st_size + 1000
    workspace.assert_experts()


@pytest.mark.parametrize("last_stage", ["download", "verify"])
def test_damage_that_no_metadata_shows_is_found_on_reading(workspace, monkeypatch, last_stage):
    monkeypatch.setattr(registry, "_get_fingerprint", lambda path: "x" if path.exists() else None)
    workspace.run(until=last_stage)
    flip_byte(workspace.results / "experts" / "layer-001-expert-002.safetensors")
    workspace.run()
    workspace.assert_model()
    workspace.assert_experts()


def test_a_source_replaced_with_equal_sizes_and_times_is_read_again(workspace):
    workspace.config = {"source": workspace.source}
    set_times(workspace.source, lambda _: 1)
    workspace.run()
    other = write_glm_pair(workspace.directory / "other", seed=1, model_type="synthetic").source
    shutil.copytree(other, workspace.source, dirs_exist_ok=True)
    set_times(workspace.source, lambda _: 1)
    workspace.run()
    workspace.assert_model()


def test_a_write_to_one_model_damages_no_other_and_is_repaired(workspace):
    workspace.config["store"] = workspace.directory / "store"
    workspace.run()
    first, workspace.results = workspace.results, workspace.directory / "second"
    workspace.run()
    assert {path.stat().st_nlink for path in workspace.model.iterdir()} == {1}
    flip_byte(first / "pruned" / "model-trunk-01.safetensors")
    damaged = (first / "pruned" / "model-trunk-01.safetensors").read_bytes()
    workspace.assert_model()

    workspace.results = first
    assert workspace.find_faults() == {"pruned/model-trunk-01.safetensors": "damaged"}
    workspace.run()
    workspace.assert_model()
    assert [path.read_bytes() for path in first.glob("pruned.modified/*/*")] == [damaged]


@pytest.mark.parametrize("side", ["source", "reference"])
def test_a_weight_corrupted_in_transit_is_fetched_again_before_it_fails(workspace, hub, side):
    name = "model.layers.2.mlp.experts.1.up_proj.weight"
    shard, start, length = locate_tensor(getattr(workspace, side), name)
    corrupted = []

    def corrupt(request, response):
        body = response.body
        first, end = max(start - body.start, 0), min(start + length - body.start, len(body))
        if not isinstance(body, Span) or first >= end or corrupted:
            return response
        corrupted.append(request)
        content = body.read()
        return replace(response, body=content[:first] + content[first:end][::-1] + content[end:])

    workspace.config["verify"] = {"coverage": 1}
    hub.fault = faults.always(corrupt, repo=f"org/{side}", origin="cdn", file=shard.name)
    workspace.run()
    assert corrupted
    workspace.assert_model()
    workspace.assert_experts()


def test_a_model_of_an_earlier_selection_is_reported_as_out_of_date(workspace, capsys):
    workspace.run()
    assert "out of date" not in capsys.readouterr().out
    workspace.kept = SECOND
    workspace.run("all")
    assert "pruned is out of date" in capsys.readouterr().out
    assert workspace.find_faults() == {"pruned": "out of date"}
    workspace.assert_model(FIRST)


def test_a_model_of_an_earlier_source_is_reported_as_out_of_date(workspace):
    workspace.config = {"source": workspace.source}
    workspace.run()
    edit_tensor(workspace.source, "lm_head.weight", np.flip, np.uint16)
    workspace.run("all")
    assert workspace.find_faults() == {"pruned": "out of date"}


def test_an_edit_that_is_made_during_a_job_and_undone_later_leaves_nothing_behind(
    workspace, monkeypatch
):
    select_experts = selection.select_experts

    def edit_and_select(*arguments, **options):
        (workspace.directory / "hot.json").write_text(json.dumps(SECOND))
        return select_experts(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(selection, "select_experts", edit_and_select)
        workspace.run("plan")
    workspace.run()
    workspace.assert_model(FIRST)


def test_releasing_leaves_the_entries_that_another_run_links_to(workspace, hub):
    workspace.config["store"] = workspace.directory / "store"
    workspace.run("all")
    linked = sorted(workspace.directory.glob("store/*/entries/*/*.safetensors"))
    workspace.results = workspace.directory / "second"
    workspace.config["pruned"] = {"keep_experts": False}
    workspace.run()
    assert sorted(workspace.directory.glob("store/*/entries/*/*.safetensors")) == linked


def test_released_experts_come_back_from_the_model_unless_it_is_damaged(workspace, hub):
    workspace.config |= {"reference": None, "pruned": {"keep_experts": False}}
    workspace.run()
    hub.fault = faults.always(faults.status(402))
    workspace.run("all")
    workspace.assert_experts()

    workspace.run()
    flip_byte(next(workspace.model.glob("model-layers-*")))
    with pytest.raises(HotsliceError, match="egress"):
        workspace.run("all")
