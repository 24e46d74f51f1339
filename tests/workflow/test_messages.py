"""A user's mistake gets one message and no traceback, however the workflow was started."""

import pytest

from tests.workflow.checks import assert_one_message, run_hotslice


@pytest.mark.parametrize(
    ("change", "assignment", "phrases"),
    [
        ({"verify": {"min_cosin": 0.9}}, "{}", ["`verify.min_cosin`", "`min_cosine`"]),
        ({"assignment": "absent.json"}, "{}", ["absent.json", "Correct `assignment`"]),
        ({"assignment": None}, "{}", ["no `assignment`"]),
        ({}, '{"1": [0,]}', ["hot.json", "line 1, column 9"]),
        ({}, '{"1": [10]}', ["hot.json", "no expert 10", "0-9"]),
    ],
    ids=["mistyped key", "missing file", "no assignment", "malformed JSON", "expert out of range"],
)
def test_a_mistake_is_explained(project, change, assignment, phrases):
    (project.directory / "hot.json").write_text(assignment)
    project.config |= {"assignment": "hot.json", "reference": None, **change}
    assert_one_message(project.run(check=False), *phrases)
    assert_one_message(run_hotslice(project, "run", "config.yaml"), *phrases)
    assert not list(project.results.rglob("*.safetensors"))


def test_hotslice_run_reads_the_config_before_snakemake_does(project):
    (project.directory / "bad.yaml").write_text("source: a\n  reference: b\n")
    assert_one_message(run_hotslice(project, "run", "bad.yaml"), "bad.yaml", "line 2")
    assert_one_message(run_hotslice(project, "run", "--configfile=absent.yaml"), "no config file")
    assert_one_message(run_hotslice(project, "run", "prune"), "no target", "pruned")


def test_another_programs_results_are_left_alone(project):
    project.results.mkdir()
    (project.results / "report.html").write_text("mine")
    assert_one_message(project.run(check=False), "report.html", "choose another `results`")
    assert [path.read_text() for path in project.results.iterdir()] == ["mine"]
