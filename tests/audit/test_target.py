"""The `audit` target, and the audit that `pruned` makes, through the workflow's stages."""

import csv
from dataclasses import replace

import numpy as np
import pytest

from hotslice.errors import HotsliceError
from testbed import faults
from testbed.checkpoints import edit_tensor, write_glm_pair
from testbed.project import Project
from testbed.stages import run_target, run_verification
from tests.audit.models import build_pair, save_model

KEPT = {"1": [6, 1, 4, 3], "2": [0, 2, 5, 7]}
ROUTER, EMBEDDING = "model.layers.2.mlp.gate.weight", "model.embed_tokens.weight"
Q_PROJ = "model.layers.1.self_attn.q_proj.weight"


def read_statuses(results):
    with (results / "audit.tsv").open(newline="") as file:
        return {row["name"]: row["status"] for row in csv.DictReader(file, dialect="excel-tab")}


@pytest.fixture
def pair(tmp_path):
    return write_glm_pair(tmp_path, model_type="synthetic")


@pytest.fixture
def prune(pair, tmp_path):
    (tmp_path / "hot.json").write_text(str(KEPT).replace("'", '"'))

    def run(reference):
        sides = {"source": pair.source, "reference": reference}
        return run_target(
            "pruned", results=tmp_path / "r", assignment=tmp_path / "hot.json", **sides
        )

    return run


def test_the_workflow_plans_scatters_fails_and_resumes(tmp_path, hub):
    source, original = build_pair(moe=False)
    source[0]["model.norm.weight"] = source[0]["model.norm.weight"] + 1
    hub.publish("org/source", save_model(tmp_path / "source", source))
    hub.publish("org/original", save_model(tmp_path / "original", original))
    sides = {"source": "org/source", "reference": "org/original"}
    project = Project(tmp_path / "p", hub.env, **sides, part_size=1, verify={"whole_tensors": 0})
    assert "requests" in project.run("plan").output
    header_bytes = hub.log.where(origin="cdn").bytes_served

    result = project.run("audit", check=False)
    assert (result.status, result.rules["audit_part"], result.rules["audit_plan"]) == (1, 2, 0)
    assert "model.norm.weight: shifted by one" in result.output
    assert "of the values, which were not fetched" in result.output
    rows = project.read_table("audit.tsv")
    assert list(rows[0])[:4] == ["name", "format", "status", "reason"]
    assert [row["name"] for row in rows if row["status"] != "pass"] == ["model.norm.weight"]
    assert hub.log.where(origin="cdn").bytes_served - header_bytes < 60_000

    hub.reset()
    again = project.run("audit", check=False)
    assert (again.status, again.rules["audit_part"], len(hub.log)) == (1, 0, 0)


def test_a_corrupted_reply_fails_no_weight(pair, tmp_path, hub, serve):
    def invert_body(_, reply):
        return replace(reply, body=(~np.frombuffer(reply.body.read(), np.uint8)).tobytes())

    config = {"source": serve(pair.source), "reference": pair.reference, "results": tmp_path / "r"}
    run_target("plan", **config)
    hub.fault = faults.first(3, invert_body)
    assert set(read_statuses(run_target("audit", **config).root).values()) == {"pass"}


def test_a_recipe_declares_smoothing(tmp_path, serve):
    source, original = build_pair(moe=False)
    norm = "model.layers.0.input_layernorm.weight"
    source[0][norm] = source[0][norm] * 2
    directory = save_model(tmp_path / "source", source)
    config = {"reference": save_model(tmp_path / "original", original), "results": tmp_path / "r"}
    with pytest.raises(HotsliceError, match="failed for 1 of the weights"):
        run_target("audit", source=directory, **config)
    (directory / "recipe.yaml").write_text("stage: {modifiers: {AWQModifier: {}}}")
    assert read_statuses(run_target("audit", source=directory, **config).root)[norm] == "warn"


def test_pruned_audits_its_other_weights_and_passes_as_a_source(pair, prune, tmp_path, serve):
    reference = serve(pair.reference)
    results = prune(reference)
    statuses = read_statuses(results.root)
    assert set(statuses.values()) == {"pass"}
    assert ROUTER in statuses and not any(".experts." in name for name in statuses)

    verified = run_verification(tmp_path / "v", results.pruned, reference)
    assert [result.status for result in verified.values()] == ["pass"] * 24
    audited = run_target(
        "audit", source=results.pruned, reference=reference, results=tmp_path / "a"
    )
    assert list(read_statuses(audited.root).values()) == ["pass"] * (len(statuses) + 24)


def test_damage_outside_the_experts_withholds_the_pruned_model(pair, prune, tmp_path, serve):
    edit_tensor(pair.source, Q_PROJ, lambda data: np.r_[data[:-1], 0x7FC0].astype("u2"), np.uint16)
    edit_tensor(pair.source, EMBEDDING, lambda data: data * (np.arange(len(data)) >= 512))
    edit_tensor(pair.source, ROUTER, lambda data: data.reshape(8, -1)[::-1])
    with pytest.raises(HotsliceError, match="3 of the weights, so pruned/ was not written"):
        prune(serve(pair.reference))
    statuses = read_statuses(tmp_path / "r")
    assert {name for name in statuses if statuses[name] != "pass"} == {Q_PROJ, EMBEDDING, ROUTER}
    assert not (tmp_path / "r" / "pruned").exists()


def test_the_summary_says_what_was_not_checked(prune, capsys):
    prune(None)
    output = capsys.readouterr().out
    assert "UNVERIFIED" not in output
    assert "only these routed experts" in output
    assert "equality with the original, which needs `reference`" in output


def test_an_export_is_audited_again_when_the_reference_loses_its_recipe(pair, tmp_path):
    norm = "model.layers.1.input_layernorm.weight"
    edit_tensor(pair.source, norm, lambda bits: bits + 1, np.uint16)
    (recipe := pair.reference / "recipe.yaml").write_text("stage: {modifiers: {AWQModifier: {}}}")
    sides = {"source": pair.source, "reference": pair.reference}
    config = sides | {"results": tmp_path / "r", "export": {"dtype": "bfloat16"}}
    assert read_statuses(run_target("export", **config).root)[norm] == "warn"
    recipe.unlink()
    with pytest.raises(HotsliceError, match="failed for 1 of the weights"):
        run_target("export", **config)
