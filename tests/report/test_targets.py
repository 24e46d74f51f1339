"""Each target leaves a report, and the report follows the results beside it."""

import json
import shutil

import numpy as np
import pytest
import torch

from hotslice.errors import HotsliceError
from hotslice.pipeline.stages import audit
from testbed.checkpoints import edit_tensor, read_raw, write_glm_pair
from testbed.project import Project
from testbed.stages import run_target
from testbed.tiny_models import save_tiny_model
from tests.calibrate.harness import DATASET

SECTIONS = {"verdict", "audit", "calibration", "pruned", "exported"}
# The keys that format version 1 was released with.
RELEASED_KEYS = {
    *("format_version", "verdict", "counts", "coverage", "problems", "selection", "formats"),
    *("root", "cost", "provenance"),
}


@pytest.fixture
def project(tmp_path):
    source, reference = write_glm_pair(tmp_path / "pair", model_type="synthetic")
    (tmp_path / "hot.json").write_text(
        json.dumps({1: [10, 20, 0, 0, 30, 0, 0, 40], 2: [1] * 7 + [93]})
    )
    options = {"assignment": tmp_path / "hot.json", "keep": 2}
    return Project(tmp_path, source=source, reference=reference, **options)


def run(project, target, **changes):
    """Return report.json after `target`."""
    run_target(target, **project.config | changes)
    return project.read_json("report.json")


def count_bytes(directory):
    return sum(len(tensor["data"]) for tensor in read_raw(directory).values())


def test_each_target_adds_its_section_and_keeps_the_others(project, tab):
    assert run(project, "audit").keys() & SECTIONS == {"audit"}
    report = run(project, "all")
    assert report.keys() >= RELEASED_KEYS | {"audit"}
    assert report["audit"]["counts"]["pass"] == len(project.read_table("audit.tsv"))

    report = run(project, "pruned")
    assert (report["audit"]["subject"], report["pruned"]["score_share"]) == ("pruned", 0.82)
    assert report["pruned"]["size"] == count_bytes(project.results / "pruned")

    export = {
        "dtype": "float32",
        "num_layers": 2,
        "replace": {"*.self_attn": project.config["reference"]},
    }
    report = run(project, "export", export=export)
    assert report["exported"]["size"] == count_bytes(project.results / "exported")
    tab.open(project.results / "report.html")
    assert tab.get_text("nav") == "Pruned model Exported model Experts Audit"
    assert tab.get_text("#pruned h1") == "Pruned to 2 of 8 experts a layer"
    assert "Score kept 82% with 25% of the experts" in tab.get_text("#pruned")
    assert tab.get_text("#exported h1") == "Exported 2 layers in float32"
    assert "model.layers.{0-1}.self_attn from reference" in tab.get_text("#exported")
    assert "every weight of the exported model" in tab.get_text("#audit")
    assert str(project.directory) not in tab.page.content()


def test_the_pruned_section_follows_the_scores_and_the_selection(project, tab):
    run(project, "pruned")
    scores = {1: [0, 0, 0, 0, 30, 0, 0, 40], 2: [1] + [0] * 6 + [93]}
    project.config["assignment"].write_text(json.dumps(scores))
    assert run(project, "pruned")["pruned"]["score_share"] == 1

    assert run(project, "all", keep=3)["pruned"]["is_outdated"]
    tab.open(project.results / "report.html")
    assert tab.get_text("#pruned h1").startswith("OUT OF DATE")
    shutil.rmtree(project.results / "pruned")
    assert "pruned" not in run(project, "all")


def test_a_model_is_current_again_once_its_source_is(project):
    run(project, "pruned")
    other = project.config["reference"]
    assert run(project, "audit", source=other, reference=None)["pruned"]["is_outdated"]
    assert not run(project, "all")["pruned"]["is_outdated"]


@pytest.mark.parametrize("change", ["another directory of the same name", "an edit in place"])
def test_sections_on_different_checkpoints_say_so(project, tab, tmp_path, change):
    run(project, "all")
    run(project, "audit")
    tab.open(project.results / "report.html")
    assert "From another run" not in tab.page.content()
    source = project.config["source"]
    if change == "an edit in place":
        edit_tensor(source, "model.norm.weight", lambda data: data)
    else:
        source = shutil.copytree(source, tmp_path / "other" / source.name)
    run(project, "audit", source=source)
    tab.open(project.results / "report.html")
    assert "From another run" in tab.get_text("#audit")


def test_a_failed_audit_is_in_the_report_of_a_model_that_it_withholds(project, tab):
    edit_tensor(project.config["source"], "lm_head.weight", np.flip, np.uint16)
    with pytest.raises(HotsliceError, match="audit failed"):
        run(project, "pruned")
    tab.open(project.results / "report.html")
    assert tab.get_text("nav") == "Audit Experts"
    assert "That model was not written" in tab.get_text("#audit")
    assert "lm_head" in tab.get_text("#audit .problems")


def test_a_section_is_absent_while_its_results_change(project, monkeypatch):
    run(project, "all")
    run(project, "audit")
    assert run(project, "all", keep=3, until="download").keys() & SECTIONS == {"audit"}
    run(project, "all")

    def interrupt(*_):
        assert not list(project.results.glob("report.*"))
        raise KeyboardInterrupt

    monkeypatch.setattr(audit, "encode_table", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(project, "audit", reference=None)
    assert project.read_json("report.json").keys() & SECTIONS == {"verdict"}


@pytest.mark.parametrize("target", ["all", "audit"])
def test_a_rerun_restores_a_deleted_or_damaged_report(project, target):
    expected = run(project, target).keys()
    (project.results / "report.html").unlink()
    run(project, target)
    assert (project.results / "report.html").exists()
    (section,) = project.results.glob("state/report/*.json")
    section.write_text("{")
    assert run(project, target).keys() == expected
    assert json.loads(section.read_text())


def test_a_prune_from_text_shows_quality_tsv_and_no_path_of_the_text(tmp_path, tab, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    save_tiny_model("mixtral", tmp_path / "model", num_hidden_layers=2)
    paths = {name: tmp_path / "private" / f"{name}.jsonl" for name in ("code", "legal")}
    (tmp_path / "private").mkdir()
    for name, path in paths.items():
        sequences = (DATASET.calibration | DATASET.held_out)[name]
        path.write_text("\n".join(json.dumps({"input_ids": ids}) for ids in sequences))
    calibration = {"text": [paths["code"]], "held_out": [paths["legal"]]}
    project = Project(tmp_path, source=tmp_path / "model", calibration=calibration)
    assert run(project, "scores")["calibration"]["candidates"] == []
    tab.open(project.results / "report.html")
    assert tab.list_panels() == ["Scores", "Concentration", "Provenance"]

    report = run(project, "pruned", keep=4)
    rows = project.read_table("quality.tsv")
    candidates = {(c["keep"], c["field"]): c for c in report["calibration"]["candidates"]}
    actual = {key: each["domains"]["legal.jsonl"]["kl"] for key, each in candidates.items()}
    assert actual == pytest.approx({(r["keep"], r["field"]): float(r["kl"]) for r in rows})
    (selected,) = (row for row in rows if row["selected"] == "true")
    assert candidates["4", selected["field"]]["size"] == count_bytes(project.results / "pruned")
    tab.open(project.results / "report.html")
    assert f"KL from the full model {float(selected['kl']):#.3g}" in tab.get_text("#pruned")
    assert tab.get_text("#calibration .scores [aria-pressed=true]") == selected["field"]
    assert "4 of 8 experts keep" in tab.hover("calibration-kept-share", 0, 0, (1, 2))
    for name in ("report.json", "report.html"):
        assert "/private" not in (project.results / name).read_text()


def test_snakemakes_report_embeds_the_page_of_concurrent_targets(project, browser):
    project.run("pruned", "audit")
    assert project.read_json("report.json").keys() & SECTIONS == {"verdict", "audit", "pruned"}
    project.run("pruned", "audit", "--report", "all.html")
    # In a tab of its own, because Snakemake's page writes warnings to the console.
    with browser.new_page(offline=True) as outer:
        outer.goto((project.directory / "all.html").as_uri())
        outer.get_by_text("Results").click()
        outer.locator("table a").first.click()
        text = outer.frame_locator("iframe").locator("body[data-drawn]").inner_text()
    assert project.read_json("report.json")["root"] in text
    assert "Pruned to 2 of 8 experts a layer" in text
