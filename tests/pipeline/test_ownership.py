"""hotslice changes only what it wrote, and replaces a finished model only by a finished one."""

import json
import shutil

import pytest

from hotslice.errors import HotsliceError
from testbed import faults
from testbed.checkpoints import write_glm_pair
from tests.pipeline.workspace import FIRST, SECOND


def test_the_users_files_in_the_model_survive_a_rebuild(workspace):
    workspace.run()
    files = {"README.md": "mine", "notes/a.txt": "a", "model-extra.bin": "b", ".git/HEAD": "c"}
    for name, text in files.items():
        (workspace.model / name).parent.mkdir(exist_ok=True)
        (workspace.model / name).write_text(text)
    (workspace.model / "empty").mkdir()
    (workspace.model / "link").symlink_to("notes")
    assert workspace.find_faults() == {"pruned/README.md": "modified"}

    workspace.kept = SECOND
    workspace.run()
    workspace.assert_model()
    assert {name: (workspace.model / name).read_text() for name in files} == files
    assert (workspace.model / "empty").is_dir()
    assert (workspace.model / "link").readlink().name == "notes"


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("pruned/model.safetensors", "unexpected"),
        ("pruned/hf_quant_config.json", "unexpected"),
        ("pruned/adapter_config.json", "unexpected"),
        ("pruned/config.json", "modified"),
        ("pruned/tokenizer.json", "modified"),
        ("experts/config.json", "modified"),
        ("verification.tsv", "modified"),
        ("selection.tsv", None),
        ("report.html", None),
    ],
)
def test_a_file_that_a_rerun_would_replace_or_conflict_with_is_refused(workspace, name, state):
    workspace.run()
    (workspace.results / name).write_text("mine")
    assert workspace.find_faults() == ({name: state} if state else {})
    workspace.kept = SECOND
    with pytest.raises(HotsliceError, match=f"{name} was .* Move it away"):
        workspace.run()
    assert (workspace.results / name).read_text() == "mine"

    (workspace.results / name).unlink()
    workspace.run()
    workspace.assert_model()


@pytest.mark.parametrize("kept", [FIRST, {1: [1, 2]}])
def test_a_replaced_expert_is_set_aside(workspace, kept):
    workspace.run("all")
    path = workspace.results / "experts" / "layer-001-expert-000.safetensors"
    path.unlink()
    path.write_text("mine")
    workspace.kept = kept
    workspace.run("all")
    workspace.assert_experts()
    assert [p.read_text() for p in workspace.results.glob("experts.modified/*/*")] == ["mine"]


def test_a_model_behind_a_symbolic_link_is_refused(workspace):
    workspace.run()
    workspace.model.symlink_to(workspace.model.rename(workspace.directory / "other disk"))
    workspace.kept = SECOND
    with pytest.raises(HotsliceError, match="is a symbolic link"):
        workspace.run()


def test_a_loader_file_in_the_unfinished_model_is_not_published(workspace):
    workspace.run(until="export_part")
    (workspace.results / "pruned.unfinished" / "model.safetensors").write_text("mine")
    with pytest.raises(HotsliceError, match="a loader would use it"):
        workspace.run()


def test_results_beside_the_users_own_directories(workspace):
    names = ("logs/index.log", "logs/errors.txt", "pruned.unfinished/config.json", "notes.txt")
    for name in names:
        (workspace.results / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace.results / name).write_text("mine")
    workspace.run("all")
    with pytest.raises(HotsliceError, match=r"pruned\.unfinished was not written"):
        workspace.run()
    assert {(workspace.results / name).read_text() for name in names} == {"mine"}


def test_a_file_with_an_experts_name_is_neither_replaced_nor_deleted(workspace):
    workspace.run("all")
    path = workspace.results / "experts" / "layer-002-expert-007.safetensors"
    path.write_text("mine")
    workspace.kept = {1: [0]}
    workspace.run("all")
    workspace.kept = SECOND
    with pytest.raises(HotsliceError, match="no record of writing it"):
        workspace.run("all")
    assert path.read_text() == "mine"


@pytest.mark.parametrize("keep_experts", [True, False])
def test_a_finished_model_survives_a_failed_edit_and_a_wrong_reference(
    workspace, hub, keep_experts
):
    workspace.config["pruned"] = {"keep_experts": keep_experts}
    workspace.run()
    workspace.kept, hub.fault = SECOND, faults.always(faults.status(402))
    with pytest.raises(HotsliceError, match="egress"):
        workspace.run()
    workspace.assert_model(FIRST)

    hub.fault = None
    workspace.config["reference"] = write_glm_pair(workspace.directory / "other", seed=1).reference
    with pytest.raises(HotsliceError, match="Verification failed"):
        workspace.run()
    workspace.assert_model(FIRST)


def test_too_little_disk_for_both_models_is_refused_before_any_change(workspace, hub, monkeypatch):
    workspace.run()
    usage = shutil.disk_usage(workspace.directory)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    workspace.run()
    workspace.kept = SECOND
    hub.reset()
    for _ in range(2):
        with pytest.raises(HotsliceError, match=f"Remove {workspace.model}"):
            workspace.run()
    assert not hub.log.where(origin="cdn")
    workspace.assert_model(FIRST)


def test_the_page_holds_no_absolute_path(workspace):
    workspace.config |= {"source": workspace.source, "reference": workspace.reference}
    workspace.config["calibration"] = {"text": [workspace.directory / "text"]}
    assert str(workspace.directory) not in workspace.run("all").page.read_text()


def test_pruning_again_keeps_the_original_ids(workspace):
    workspace.kept = {1: [1, 2, 4, 6, 7], 2: [0, 3, 4, 5, 6]}
    steps = [{1: [0, 2, 4], 2: [1, 2, 3]}, {1: [1, 2], 2: [0, 2]}]
    for index, kept in enumerate(steps):
        workspace.config = {"source": workspace.run().pruned}
        workspace.results, workspace.kept = workspace.directory / f"step-{index}", kept
    workspace.run()
    original_ids = json.loads((workspace.model / "original_expert_map.json").read_text())
    assert original_ids == {"1": [4, 7], "2": [3, 5]}
    assert json.loads((workspace.model / "expert_map.json").read_text())["1"] == [1, 2]
