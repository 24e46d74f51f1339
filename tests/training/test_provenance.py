import runpy
import subprocess
from pathlib import Path

import pytest
import torch

from hotslice import HotsliceError
from hotslice import load_training_checkpoint as load
from tests.training import tiny

TESTS = Path(tiny.__file__).parent
SOURCE = """
from tests.training.tiny import Tiny

class Mine(Tiny):
    def forward(self, tokens):
        return super().forward(tokens)
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/mine.py").write_text(SOURCE)
    return tmp_path / "code/mine.py"


def test_provenance_names_files_commit_and_variables(run, source, monkeypatch):
    def run_git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=source.parent, text=True)

    run_git("init", "-q")
    run_git("add", source.name)
    run_git("commit", "-qm", "Add the model")
    commit = run_git("rev-parse", "HEAD").strip()
    build = runpy.run_path(source, run_name="mine")["Mine"]
    monkeypatch.setenv("MOE_BACKEND", "grouped")
    monkeypatch.delenv("MOE_ROUTING", raising=False)

    found = load(run, build, env=["MOE_BACKEND", "MOE_ROUTING"]).info["provenance"]
    assert found["files"] == {
        "mine.Mine": str(source),
        "tests.training.tiny.Tiny": tiny.__file__,
        "tests.training.tiny.Block": tiny.__file__,
    }
    assert found["git"][str(source)] == {"commit": commit, "dirty": False}
    assert found["env"] == {"MOE_BACKEND": "grouped", "MOE_ROUTING": None}
    assert (found["commit"], found["torch"], found["device"]) == (commit, torch.__version__, "cpu")

    source.write_text(SOURCE + "# edited")
    assert load(run, build).info["provenance"]["dirty"] is True


def test_code_root_refuses_classes_from_elsewhere(run, source):
    build = runpy.run_path(source, run_name="mine")["Mine"]
    assert load(run, tiny.Tiny, code_root=TESTS).info["step"] == 40
    assert load(run, build, code_root=[TESTS, source.parent]).info["step"] == 40
    with pytest.raises(HotsliceError, match=r"mine\.Mine from .*mine\.py"):
        load(run, build, code_root=TESTS)
    with pytest.raises(HotsliceError, match=r"Tiny from .*Block from "):
        load(run, build, code_root=source.parent)
