import json
import shutil

from hotslice.sizes import format_size
from testbed.checkpoints import read_raw, write_glm_pair
from testbed.stages import run_target

KEPT = {1: [0, 1], 2: [2, 3]}


def test_plan_states_the_size_and_suggests_releasing(tmp_path, prune, capsys, monkeypatch):
    source = write_glm_pair(tmp_path, reference=False, model_type="synthetic").source
    size = sum(len(tensor["data"]) for tensor in read_raw(prune(source, KEPT).pruned).values())
    (tmp_path / "hot.json").write_text(json.dumps(KEPT))

    def read_plan():
        capsys.readouterr()
        run_target("plan", source=source, assignment=tmp_path / "hot.json", results=tmp_path / "r")
        return capsys.readouterr().out

    text = read_plan()
    assert f"Pruned     {format_size(size)}" in text
    assert "keep_experts" not in text
    usage = shutil.disk_usage(tmp_path)._replace(free=size // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "keep_experts: false" in read_plan()
