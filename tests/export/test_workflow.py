"""The `pruned` target under Snakemake. Each test is one project's history, as runs are slow."""

import os
import signal
import subprocess
import time

import numpy as np

from testbed.checkpoints import edit_tensor, read_raw, write_glm_pair
from testbed.hub import LoopbackHub
from testbed.project import HOTSLICE, Project

KEPT = {1: [1, 4, 6, 7], 2: [0, 2, 5, 7]}


def assert_is_pruned(project, source):
    """Against the source's own bytes, with every checksum true and no file that none covers."""
    model, kept = project.results / "pruned", project.config["assignment"]
    expected = {}
    for name, tensor in read_raw(source).items():
        words = name.split(".")
        ids = kept.get(int(words[2])) if words[1] == "layers" else None
        if ".mlp.gate." in name:
            rows = np.frombuffer(tensor["data"], np.uint8).reshape(8, -1)
            expected[name] = rows[ids].tobytes()
        elif ".mlp.experts." not in name:
            expected[name] = tensor["data"]
        elif int(words[5]) in ids:
            words[5] = str(ids.index(int(words[5])))
            expected[".".join(words)] = tensor["data"]
    assert {name: tensor["data"] for name, tensor in read_raw(model).items()} == expected
    for directory in (project.results, model):
        subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=directory, check=True)
    listed = {line.split()[1] for line in (model / "SHA256SUMS").read_text().splitlines()}
    assert {path.name for path in model.iterdir()} == listed | {"SHA256SUMS"}
    assert not (project.results / "pruned.unfinished").exists()


def list_fetched_files(project):
    directories = (project.results / name for name in ("experts", "store", "parts"))
    return [path for directory in directories for path in directory.rglob("*.safetensors")]


def kill_once_a_part_is_released(project):
    command = project.build_command("pruned", "--cores", "1")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        command, cwd=project.directory, env=project.env, start_new_session=True, **quiet
    ) as run:
        while not any(project.results.glob("state/records/export_part/*/*.json")):
            assert run.poll() is None
            time.sleep(0.005)
        os.killpg(run.pid, signal.SIGKILL)


def test_released_experts_through_a_kill_an_edit_and_new_settings(tmp_path):
    source, reference = write_glm_pair(tmp_path, hidden=1024, inner=512, model_type="synthetic")
    (source / "odd-tokenizer.txt").write_text("words")
    with LoopbackHub({"org/model": source, "org/original": reference}) as hub:
        project = Project(tmp_path / "project", hub.env, source="org/model", part_size=1)
        project.config |= {"assignment": KEPT, "pruned": {"keep_experts": False}}
        project.config |= {"reference": "org/original", "verify": {"whole_tensors": 0}}
        model = project.results / "pruned"
        kill_once_a_part_is_released(project)
        assert not model.exists()
        hub.reset()
        project.run("pruned")
        part_size = next(model.glob("*-002-002-*")).stat().st_size
        trunk_size = next(model.glob("*-trunk-*")).stat().st_size
        assert hub.log.where(repo="org/model").bytes_served < 1.02 * (part_size + trunk_size)
        assert_is_pruned(project, source)
        assert (model / "odd-tokenizer.txt").read_text() == "words"
        assert not list_fetched_files(project)
        assert not project.run("pruned").rules

        hub.reset()
        project.config["assignment"] = KEPT | {2: [1, 2, 3, 4]}
        assert project.run("pruned").rules["download"] == 1
        assert_is_pruned(project, source)
        fetched = hub.log.where(repo="org/model").bytes_served
        assert fetched < 1.02 * next(model.glob("*-002-002-*")).stat().st_size

        project.config["verify"]["seed"] = 1
        assert project.run("pruned").rules["verify"] == 2
        assert_is_pruned(project, source)
        assert not list_fetched_files(project)

        project.run()
        assert len(list(project.results.glob("experts/*.safetensors"))) == 8
        assert_is_pruned(project, source)


def test_kept_experts_through_a_refusal_damage_and_a_failed_verification(tmp_path):
    source, reference = write_glm_pair(tmp_path, hidden=1024, inner=512, model_type="synthetic")
    with LoopbackHub({"org/model": source}) as hub:
        project = Project(tmp_path / "project", hub.env, source="org/model", reference=reference)
        model = project.results / "pruned"
        project.config["assignment"] = {1: KEPT[1]}
        refused = project.run("pruned", check=False)
        assert refused.status and "none are selected in layer 2" in refused.output
        assert not list_fetched_files(project)

        project.config["assignment"] = KEPT
        project.run("pruned")
        assert_is_pruned(project, source)
        assert hub.log.bytes_served <= 1.01 * sum(path.stat().st_size for path in model.iterdir())

        shard = next(model.glob("model-layers-*"))
        shard.write_bytes(b"damaged")
        check = subprocess.run([HOTSLICE, "check", project.results], capture_output=True, text=True)
        assert check.returncode and f"damaged: pruned/{shard.name}" in check.stdout
        shard.unlink()
        (model / "adapter.safetensors").write_text("the user's own")
        assert project.run("pruned").rules.keys() == {
            "export_part",
            "finish_pruned",
            "pruned",
            "audit_pruned",
            "audit_verdict",
        }
        (model / "adapter.safetensors").unlink()
        assert_is_pruned(project, source)

        edit_tensor(reference, "model.layers.2.mlp.experts.5.up_proj.weight", np.flip, np.uint16)
        failed = project.run("pruned", check=False)
        assert failed.status and project.read_json("report.json")["verdict"] == "fail"
        assert_is_pruned(project, source)
