import shutil

import pytest

from hotslice.errors import HotsliceError
from hotslice.pipeline.cleaning import clean_results
from hotslice.pipeline.results import Results
from hotslice.pipeline.stages import model_files
from hotslice.pipeline.startup import lock_results
from testbed.stages import run_target
from tests.workflow.checks import assert_exact, run_hotslice


@pytest.fixture
def results(project, hub):
    project.config |= {key: hub.get_directory_url(f"org/{key}") for key in ("source", "reference")}
    project.write_config()
    config = project.config | {"assignment": project.directory / "hot.json"}
    return run_target("all", **config)


def measure_weight_files(directory):
    stats = (path.stat() for path in directory.rglob("*.safetensors"))
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())


def test_clean_frees_only_what_the_user_has_deleted(project, pair, results):
    initial_size = measure_weight_files(results.root)
    assert clean_results(results) == (0, 0)
    assert measure_weight_files(results.root) == initial_size
    assert_exact(project, pair.source)

    shutil.rmtree(results.experts)
    (results.parts / ".shard.0123456789ab.partial").write_bytes(b"12345")
    (results.state / "calibration" / "activations").mkdir(parents=True)
    (results.state / "calibration" / "activations" / "layer").write_bytes(b"12")
    (results.root / "notes.txt").write_text("mine")
    assert clean_results(results).size == initial_size + 7
    assert measure_weight_files(results.root) == 0
    assert (results.root / "notes.txt").read_text() == "mine"
    assert run_hotslice(project, "clean", "results").output.startswith("Freed 0 bytes")


def test_cleaning_a_copy_leaves_the_originals_store(results, tmp_path):
    copy = Results(shutil.copytree(results.root, tmp_path / "copy"))
    shutil.rmtree(results.experts)
    initial_size = measure_weight_files(results.root / "store")
    assert clean_results(copy).entry_count > 0
    assert measure_weight_files(results.root / "store") == initial_size


def test_clean_is_refused_during_a_run(results):
    with lock_results(results), pytest.raises(HotsliceError, match="Another run"):
        clean_results(results)


def test_clean_frees_the_fetched_bytes_of_an_abandoned_export(project, hub, monkeypatch):
    def fail_write(*_):
        raise HotsliceError("injected")

    monkeypatch.setattr(model_files, "write_tensors", fail_write)
    results = Results(project.directory / "results")
    with pytest.raises(HotsliceError, match="injected"):
        run_target("export", source=hub.get_directory_url("org/source"), results=results.root)
    results.exported_model.staging.mkdir(exist_ok=True)
    clean_results(results)
    assert measure_weight_files(results.root) > 0

    shutil.rmtree(results.exported_model.staging)
    clean_results(results)
    assert measure_weight_files(results.root) == 0
