"""Families whose routers are unusual, pruned and then audited against their originals."""

import json

import pytest

from hotslice.modeling import plan_check
from hotslice.modeling.shape_worker import build_report
from testbed.stages import run_target
from testbed.tiny_models import build_tiny_model

KEPT = [0, 3, 5, 6]


@pytest.mark.parametrize(
    "model_type",
    ["ergo", "ernie4_5_moe", "gemma4_text", "gpt_oss", "inkling_text", "longcat_flash", "zaya"],
)
def test_a_pruned_model_passes(model_type, tmp_path, audit, open_checkpoint, monkeypatch):
    monkeypatch.setattr(plan_check, "compare_shapes", build_report)
    source = tmp_path / "source"
    build_tiny_model(model_type).save_pretrained(source)
    layers = open_checkpoint(source)[0].layout.layers
    (tmp_path / "kept.json").write_text(json.dumps(dict.fromkeys(layers, KEPT)))
    sides = {"source": source, "reference": source}
    results = run_target(
        "pruned", results=tmp_path / "r", assignment=tmp_path / "kept.json", **sides
    )
    audited = audit(results.pruned, source)
    assert {name: r.reason for name, r in audited.items() if r.status != "pass"} == {}
    assert {r.expert for r in audited.values()} == {None, 0, 1, 2, 3}
