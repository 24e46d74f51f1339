"""Whole runs: each kind of location, each target, and the verdict."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.torch import save_file

from testbed import faults
from testbed.checkpoints import INDEX, edit_tensor, read_tensors, swap_experts
from testbed.project import Project
from tests.workflow.checks import (
    assert_exact,
    assert_one_message,
    count_selected_bytes,
    run_hotslice,
    snapshot_files,
)


def test_plan_then_run_then_regions_from_a_gated_hub(project, pair, hub):
    hub.gated = ["org/source", "org/reference"]
    project.env["HF_TOKEN"] = hub.token
    project.config["download"] = {"connections": 3}
    expected_bytes = count_selected_bytes(project, pair.source)

    assert "10 of 20" in project.run("plan").output
    assert not (project.results / "experts").exists()

    hub.reset()
    hub.latency = 0.02
    assert project.run("--cores", "8").rules["download"] == 2
    assert_exact(project, pair.source)
    assert expected_bytes <= hub.log.where(repo="org/source").bytes_served <= 1.01 * expected_bytes
    assert hub.log.where(origin="cdn").peak_concurrency <= 3
    assert [row["status"] for row in project.read_table()] == ["pass"] * 30

    provenance = project.read_json("report.json")["provenance"]
    assignment = (project.directory / "hot.json").read_bytes()
    assert provenance["source"]["commit"] == hub.commit("org/source")
    assert provenance["reference"]["commit"] == hub.commit("org/reference")
    assert provenance["assignment_sha256"] == hashlib.sha256(assignment).hexdigest()

    project.run("regions")
    manifest = project.read_json("manifest.json")
    (project.results / manifest[0]["out"]).unlink()
    hub.reset()
    project.run("regions")
    assert not hub.log
    for entry in manifest:
        shard = (pair.source / Path(entry["url"]).name).read_bytes()
        region = shard[entry["start"] :][: entry["length"]]
        assert (project.results / entry["out"]).read_bytes() == region

    for path in snapshot_files(project.directory):
        assert hub.token.encode() not in path.read_bytes(), path
        assert b"Signature=" not in path.read_bytes(), path


def test_planted_faults_fail_by_name_until_the_directory_is_mended(project, pair, tmp_path):
    project.config |= {"source": pair.source, "reference": pair.reference, "part_size": "8GB"}
    sound = shutil.copytree(pair.source, tmp_path / "sound")
    scaled, swapped = (
        "model.layers.1.mlp.experts.4.up_proj",
        "model.layers.1.mlp.experts.9.down_proj",
    )
    edit_tensor(pair.source, f"{scaled}.weight_scale_2", lambda scale: 2 * scale, np.float32)
    edit_tensor(pair.source, f"{swapped}.weight", lambda codes: codes << 4 | codes >> 4)
    swap_experts(pair.source, 2, 2, 3)

    for _ in range(2):
        outcome = project.run(check=False)
        assert_one_message(outcome, "failed for 8 of 30")
        assert scaled in outcome.output
        assert project.read_json("report.json")["verdict"] == "fail"
    assert outcome.rules.keys() == {"verdict"}
    failed = {row["module"] for row in project.read_table() if row["status"] == "fail"}
    assert failed == {scaled, swapped} | {
        f"model.layers.2.mlp.experts.{expert}.{name}_proj"
        for expert in (2, 3)
        for name in ("gate", "up", "down")
    }

    # The copies are older than the files that they replace, and of the same sizes.
    shutil.copytree(sound, pair.source, dirs_exist_ok=True)
    project.run()
    assert_exact(project, sound)


def test_a_faulty_url_and_then_another_source_in_one_file(project, pair, hub, tmp_path):
    project.config |= {"source": hub.get_directory_url("org/source"), "part_size": "8GB"}
    hub.fault = faults.one_in(5)
    project.run()
    assert hub.log.where(faulted=True, origin="static")
    assert_exact(project, pair.source)
    assert project.read_json("report.json")["verdict"] == "pass"

    single = tmp_path / "single"
    single.mkdir()
    save_file(read_tensors(pair.reference), single / "model.safetensors")
    shutil.copy(pair.reference / "config.json", single)
    assert not (single / INDEX).exists()

    project.config |= {"source": single, "reference": None}
    output = project.run().output
    assert_exact(project, pair.reference)
    assert project.read_json("report.json")["verdict"] == "unverified"
    assert "passed" not in output


def test_the_demo_keeps_apart_from_a_real_run(tmp_path, pair):
    project = Project(tmp_path / "a directory", {"HF_HUB_OFFLINE": "1"})
    project.config |= {"source": pair.source, "assignment": {"1": [2]}}
    (project.directory / "default").mkdir()  # Snakemake would take it for a profile.
    assert run_hotslice(project, "run", project.write_config(), "plan").status == 0
    real = snapshot_files(project.results)

    assert "rule index" in run_hotslice(project, "run", "-np").output
    outcome = run_hotslice(project, "run")
    assert outcome.status == 0, outcome.output
    assert json.loads((project.results / "demo" / "report.json").read_text())["verdict"] == "pass"
    assert real.items() <= snapshot_files(project.results).items()
    assert_one_message(run_hotslice(project, "run", "--config", "results=results"), "real run")
