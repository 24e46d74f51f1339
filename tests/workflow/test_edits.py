"""A change costs only what it affects, and never mixes old bytes with new."""

import json
import os
import shutil

from testbed.checkpoints import edit_tensor
from tests.workflow.checks import (
    CLOSING,
    assert_exact,
    assert_one_message,
    count_selected_bytes,
    run_hotslice,
    snapshot_files,
)


def test_each_key_reruns_only_its_stages(project, hub, tmp_path):
    project.config["part_size"] = "8GB"
    project.run()
    config = project.config

    def rerun(**change):
        hub.reset()
        config.update(change)
        # Snakemake's own notes stay behind in the last working directory.
        directory = tmp_path / os.urandom(4).hex()
        directory.mkdir()
        return project.run(cwd=directory).rules.keys() - CLOSING

    before = snapshot_files(project.results)
    config["verify"] = {"device": "cpu", "min_cosine": 0.5}
    assert "verify" in project.run("--dry-run").rules
    assert snapshot_files(project.results) == before

    config["verify"] = {"device": "cpu"}
    assert rerun(download={"connections": 2}, pruned={"keep_experts": True}) == set()
    assert rerun(verify={"device": "cpu", "min_cosine": 0.9}) == {"verify"}
    assert not hub.log
    assert project.read_json("report.json")["provenance"]["config"]["verify"]["min_cosine"] == 0.9

    assert rerun(verify=config["verify"] | {"seed": 1}, store_size="1TB") == {
        "sample",
        "verify",
        "trim_store",
    }
    assert not hub.log.where(repo="org/source")

    # Two changes at once: one that leaves every plan as it was, and one downstream of it.
    stages = rerun(coalesce={"max_gap": 0}, verify=config["verify"] | {"min_cosine": 0.95})
    assert (
        {"manifest", "verify"} <= stages <= {"manifest", "verify", "gather_experts", "trim_store"}
    )
    assert not hub.log


def test_an_edited_assignment_fetches_only_what_is_new(project, pair, hub):
    project.config["verify"] |= {"coverage": 0.5, "whole_tensors": 0}
    project.run()
    rows = project.read_json("report.json")["cost"]["reference"]["bytes_wanted"]

    # An older file takes the place of the assignment.
    edited, older = {"1": [0, 1, 4, 6, 9], "2": [2, 3, 5, 7, 9]}, project.directory / "older.json"
    older.write_text(json.dumps(edited))
    os.utime(older, (0, 0))
    project.config["assignment"] = older.replace(project.directory / "hot.json")
    project.run("plan")
    project.run("--list-rules")
    assert (
        run_hotslice(project, "check", project.results).status == 0
    )  # Looking ahead lost nothing.
    hub.reset()
    rules = project.run().rules
    project.config["assignment"] = edited
    assert_exact(project, pair.source)
    assert (rules["download"], rules["sample"], rules["verify"]) == (1, 1, 1)
    expert = count_selected_bytes(project, pair.source) / 10
    assert expert <= hub.log.where(repo="org/source").bytes_served <= 1.1 * expert
    assert 0 < hub.log.where(repo="org/reference").bytes_served <= 1.1 * rows / 10

    # Dropping a whole part reruns no other, and leaves the store with only what is linked.
    project.config |= {"assignment": {"1": edited["1"]}, "store_size": 0}
    rules = project.run("--until", "gather_experts").rules
    assert not (project.results / "report.json").exists()
    assert not (rules + project.run().rules).keys() & {"download", "sample", "verify"}
    assert_exact(project, pair.source)
    assert {row["layer"] for row in project.read_table()} == {"1"}
    entries = project.results.glob("store/*/entries/*/*.safetensors")
    assert {path.stat().st_nlink for path in entries} == {2}


def test_a_branch_stays_pinned_until_index_is_forced(project, pair, hub, tmp_path):
    project.config |= {"reference": None, "assignment": {"1": [0]}, "part_size": "8GB"}
    project.run("plan")
    pinned, old = hub.commit("org/source"), shutil.copytree(pair.source, tmp_path / "old")
    for layer in (1, 2):
        edit_tensor(pair.source, f"model.layers.{layer}.mlp.experts.0.up_proj.weight", lambda c: ~c)
    moved = hub.publish("org/source", pair.source)

    project.config["assignment"] = {"1": [0], "2": [0]}
    project.run()
    assert_exact(project, old)
    assert project.read_json("report.json")["provenance"]["source"]["commit"] == pinned

    project.run("--forcerun", "index")
    assert_exact(project, pair.source)
    assert project.read_json("report.json")["provenance"]["source"]["commit"] == moved != pinned


def test_damage_is_named_and_mended(project, pair, hub):
    project.config |= {"part_size": "8GB", "reference": None}
    project.run()
    assert run_hotslice(project, "check", project.results).status == 0
    damaged, lost, *_ = sorted(project.results.glob("experts/*.safetensors"))
    damaged.chmod(0o644)
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    damaged.chmod(0o444)
    lost.unlink()
    outcome = run_hotslice(project, "check", project.results)
    assert_one_message(outcome, "Run the same workflow command again")
    assert f"damaged: experts/{damaged.name}\nmissing: experts/{lost.name}" in outcome.output

    hub.reset()
    project.env["HF_HUB_OFFLINE"] = "1"
    assert_one_message(project.run(check=False), "HF_HUB_OFFLINE")
    assert not hub.log
    assert not (project.results / "SHA256SUMS").exists()

    project.env["HF_HUB_OFFLINE"] = "0"
    project.run()
    assert_exact(project, pair.source)
    assert hub.log.bytes_served <= 1.1 * count_selected_bytes(project, pair.source) / 10
