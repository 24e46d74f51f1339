"""The `export` target from the loopback Hub: its cost, its reruns, and what it leaves on disk."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from hotslice.errors import HotsliceError
from hotslice.export import plan
from hotslice.pipeline.integrity import check_results_directory
from hotslice.pipeline.stages import model_files
from hotslice.sizes import format_size
from testbed.checkpoints import read_raw, write_glm_pair
from testbed.project import Project
from testbed.stages import run_target
from tests.pipeline.conftest import hub
from tests.pipeline.workspace import assert_checksums, flip_byte

__all__ = ["hub"]

TOKENS = torch.arange(3, 103).reshape(4, -1)


@pytest.fixture
def skip_loader_check(monkeypatch):
    """The check imports transformers in a new process. These tests load the model itself."""
    monkeypatch.setattr(plan, "check_planned_model", lambda *_: [])


def read_tensors(directory):
    return {n: t for path in directory.glob("*.safetensors") for n, t in load_file(path).items()}


def read_config(directory, name="config.json"):
    return json.loads((directory / name).read_text())


def load_model(model_class, directory):
    model, problems = model_class.from_pretrained(directory, output_loading_info=True)
    assert not any(problems.values()), problems
    return model


def measure_disk(directory):
    stats = (path.stat() for path in directory.rglob("*") if path.is_file())
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())


def get_inodes(model):
    return {path.name: path.stat().st_ino for path in model.glob("*.safetensors")}


@pytest.fixture
def source(tmp_path, hub):
    shape = {"layers": 4, "hidden": 1024, "inner": 256, "mtp": True, "model_type": "synthetic"}
    pair = write_glm_pair(tmp_path / "hub", **shape)
    hub.publish("org/source", pair.source)
    hub.publish("org/original", pair.reference)
    return pair.source


@pytest.fixture
def run(tmp_path, source):
    def run_export(target="export", **settings):
        config = {"source": "org/source", "results": tmp_path / "results", "part_size": 1}
        return run_target(target, **config, export=settings).exported

    return run_export


def test_a_truncated_model_fetches_only_its_own_bytes(run, source, hub):
    model = run(num_layers=3)
    removed = tuple(f"model.layers.{layer}." for layer in (3, 4, 5))
    expected = {n: t for n, t in read_raw(source).items() if not n.startswith(removed)}
    assert read_raw(model) == expected
    size = sum(path.stat().st_size for path in model.iterdir())
    assert hub.log.bytes_served <= 1.02 * size
    assert_checksums(model)
    assert measure_disk(model.parent / "store") < 0.01 * size


def test_plan_gives_the_size_and_fetches_no_weight(run, capsys):
    model = run("plan", dtype="bfloat16")
    text = capsys.readouterr().out
    assert not list(model.parent.rglob("*.safetensors"))
    size = sum(len(tensor["data"]) for tensor in read_raw(run(dtype="bfloat16")).values())
    assert f"Exported   {format_size(size)}" in text


def test_only_changed_and_damaged_shards_are_rewritten(run):
    model = run(num_layers=3, dtype="bfloat16")
    before, expected = get_inodes(model), read_raw(model)
    flip_byte(model / "model-layers-001-001-01.safetensors")
    after = get_inodes(run(num_layers=4, dtype="bfloat16"))
    changed = {name for name in after if after[name] != before.get(name)}
    assert changed == {f"model-layers-00{n}-00{n}-01.safetensors" for n in (1, 3)}
    assert expected.items() <= read_raw(model).items()
    assert get_inodes(run(num_layers=2, dtype="bfloat16")).keys() < before.keys()
    assert_checksums(model)


def test_a_failed_export_keeps_the_old_model_and_resumes(run, source, hub, monkeypatch):
    expected = read_raw(model := run(num_layers=1))
    write_tensors = model_files.write_tensors

    def fail_in_layer_4(path, *arguments):
        if "004" in path.name:
            raise OSError("no space left")
        return write_tensors(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(model_files, "write_tensors", fail_in_layer_4)
        with pytest.raises(OSError, match="no space left"):
            run(num_layers=5)
    assert read_raw(model) == expected
    hub.reset()
    tensors = read_raw(run(num_layers=5))
    assert tensors == {n: t for n, t in read_raw(source).items() if "layers.5." not in n}
    assert hub.log.bytes_served < 10_000


def test_too_little_disk_for_a_second_model_is_refused_first(run, hub, monkeypatch):
    expected = read_raw(model := run(num_layers=2))
    usage = shutil.disk_usage(model)._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    hub.reset()
    with pytest.raises(HotsliceError, match="too little disk space for both"):
        run(dtype="float32")
    assert (read_raw(model), hub.log.bytes_served) == (expected, 0)


def test_a_model_that_fails_its_audit_is_not_published(tmp_path):
    source = write_glm_pair(tmp_path, model_type="synthetic").reference
    with max(source.glob("*.safetensors")).open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"\xc0\x7f")
    with pytest.raises(HotsliceError, match="The audit failed for 1 "):
        run_target("export", source=source, results=tmp_path / "results")
    assert not (tmp_path / "results/exported").exists()


def test_every_setting_with_pruning_and_a_reference(tmp_path, source, prune):
    original = read_tensors(source.with_name("reference"))
    settings = {
        "dtype": "bfloat16",
        "num_layers": 3,
        "replace": {"*.2.mlp.experts": "org/original"},
    }
    kept = {layer: [1, 3, 4, 6] for layer in range(1, 5)}
    results = prune("org/source", kept, reference="org/original", export=settings, part_size=1)
    tensors = read_tensors(results.pruned)
    assert {tensor.dtype for tensor in tensors.values()} <= {torch.bfloat16, torch.float32}
    name = "model.layers.{}.mlp.experts.{}.up_proj.weight".format
    assert torch.equal(tensors[name(2, 3)], original[name(2, 6)])
    decoded, expected = tensors[name(1, 3)].float(), original[name(1, 6)].float()
    assert 0.05 < (decoded - expected).norm() / expected.norm() < 0.12
    assert not any("layers.3." in name for name in tensors)
    assert read_config(results.pruned, "expert_map.json").keys() == {"1", "2"}
    assert not list(results.experts.glob("layer-003-*"))
    assert not any(check_results_directory(results.root).values())


def test_a_quantizers_own_config_is_copied_only_while_it_is_true(tmp_path):
    source, original = write_glm_pair(tmp_path, model_type="synthetic")
    (source / "quantize_config.json").write_text("{}")
    for settings in ({}, {"replace": {"*.1.mlp": original}}, {"dtype": "float32"}):
        results = run_target("export", source=source, results=tmp_path / "out", export=settings)
        assert (results.exported / "quantize_config.json").exists() == (not settings)


def test_the_workflow_runs_the_target_and_then_has_nothing_to_do(tmp_path, source, hub):
    settings = {"num_layers": 3, "replace": {"*.2.mlp.experts": "org/original"}}
    project = Project(tmp_path / "project", hub.env, source="org/source", export=settings)
    project.run("export")
    assert_checksums(project.results / "exported")
    assert not project.run("export").rules
