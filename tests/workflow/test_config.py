import subprocess
import sys

import msgspec
import pytest
import yaml

from hotslice.errors import HotsliceError
from hotslice.pipeline.config import check_config_file, resolve_config
from hotslice.pipeline.graph import JobGraph
from hotslice.pipeline.parts import PartIndex, PartSummary
from hotslice.pipeline.results import JobId
from hotslice.pipeline.run import Invocation
from hotslice.pipeline.schema import Config, Section
from testbed.project import ROOT

MINIMAL = {"source": "org/model", "assignment": "all"}
FETCH_STAGES = ("index", "select", "manifest", "download", "verify", "trim_store", "report")


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_published_schema_is_current():
    printed = subprocess.check_output([sys.executable, "-m", "hotslice.pipeline.schema"], text=True)
    assert (ROOT / "workflow" / "schemas" / "config.schema.yaml").read_text() == printed


def iter_keys(section=Config, prefix=""):
    for field in msgspec.structs.fields(section):
        if field.type in Section.__subclasses__():
            yield from iter_keys(field.type, f"{field.name}.")
        else:
            yield prefix + field.name


def nest_value(key, value):
    section, _, inner = key.partition(".")
    return {section: {inner: value} if inner else value}


@pytest.mark.parametrize("key", list(iter_keys()))
def test_each_key_is_documented_and_survives_any_value(key):
    assert f"| `{key}` |" in (ROOT / "docs" / "config.md").read_text()
    with pytest.raises(HotsliceError, match=f"`{key}` is .*, but it must be"):
        resolve_config(MINIMAL | nest_value(key, {"a": 1}), ROOT)
    for value in (True, -1, 2**70, 0.5, float("inf"), float("nan"), "", "a\0b", "~nobody-", [1]):
        try:
            run = resolve_config(MINIMAL | nest_value(key, value), ROOT)
        except HotsliceError:
            continue
        assert msgspec.json.decode(msgspec.json.encode(run), type=type(run)) == run, value


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"sorce": "x"}, "`sorce`. Did you mean `source`?"),
        ({"min_cosine": 0.9}, "`min_cosine`, indented under `verify:`"),
        ({"verify": {"min_cosine": 98}}, "is 98, but it must be a number from 0 to 1"),
        ({"verify": {"coverage": "2%"}}, "such as 0.02"),
        ({"keep": 0.3}, '"30%"'),
        ({"verify": False}, "must be a section"),
        ({"skip_layers": "3-5"}, "such as [3, 4]"),
        ({"store_size": "1,5TB"}, "`store_size`: '1,5TB' is not a size"),
        ({"reference": "./absent"}, "`reference`: There is no directory"),
        ({"assignment": "absent.json"}, "There is no assignment file"),
        ({"source": None}, "`assignment` but no `source`"),
        ({"source": ".", "results": "."}, "would write into"),
        ({"results": "{x}"}, "braces"),
    ],
)
def test_a_wrong_config_is_explained(written, message):
    with pytest.raises(HotsliceError) as refusal:
        resolve_config(MINIMAL | written, ROOT)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no keys"),
        ("# source: a\n", "no keys"),
        ("source: a\nverify:\n\tseed: 1\n", "line 3"),
        ("source: a\nsource: b\n", "given twice"),
        ("source: a\nskip_layers: [010]\n", "010, on line 2"),
        ("keep: 1:30\n", "1:30, on line 1"),
    ],
)
def test_a_file_that_snakemake_would_misread_is_refused(tmp_path, text, message):
    (tmp_path / "my.yaml").write_text(text)
    with pytest.raises(HotsliceError, match=message):
        check_config_file(tmp_path / "my.yaml")


@pytest.mark.parametrize(
    ("name", "kind", "normalized"),
    [
        ("org/GLM-5.2-REAP", "hub", "org/GLM-5.2-REAP@main"),
        ("hf://org/model.v2", "hub", "org/model.v2@main"),
        ("s3://bucket/pruned", "s3", "s3://bucket/pruned"),
        ("lists", "folder", "{}/lists"),
    ],
)
def test_the_assignment_can_be_a_models_location(tmp_path, name, kind, normalized):
    (tmp_path / "lists").mkdir()
    run = resolve_config(MINIMAL | {"assignment": name}, ROOT)
    assert run.assignment_location.kind == kind
    assert run.config.assignment == normalized.format(tmp_path)
    assert resolve_config(msgspec.to_builtins(run.config), ROOT) == run


@pytest.mark.parametrize("name", ["hot.json", "hot", "absent/hot.csv", "lists/hot", "./a/b"])
def test_a_missing_assignment_file_is_not_a_hub_id(tmp_path, name):
    (tmp_path / "lists").mkdir()
    with pytest.raises(HotsliceError, match="There is no assignment file"):
        resolve_config(MINIMAL | {"assignment": name}, ROOT)


def test_only_local_replacements_become_absolute_paths(tmp_path):
    (tmp_path / "other").mkdir()
    export = {"replace": {"*.mlp": "other", "*.self_attn": "s3://bucket/model"}}
    run = resolve_config(MINIMAL | {"export": export}, ROOT)
    expected = [("*.mlp", str(tmp_path / "other")), ("*.self_attn", "s3://bucket/model")]
    assert list(run.config.export.replace.items()) == expected
    assert [(k, location.address) for k, location in run.replacements.items()] == expected


@pytest.mark.parametrize("name", ["pruned", "exported/inner", "parts/trunk", "store/v1/a"])
def test_an_input_inside_an_output_directory_is_refused(tmp_path, name):
    path = tmp_path / "results" / name
    path.mkdir(parents=True)
    inputs = [{key: str(path)} for key in ("source", "reference", "assignment")]
    for values in (*inputs, {"export": {"replace": {"*": str(path)}}}):
        with pytest.raises(HotsliceError, match="would write into"):
            resolve_config(MINIMAL | values, ROOT)


def test_a_result_file_cannot_be_the_assignment(tmp_path):
    (tmp_path / "selection.tsv").touch()
    with pytest.raises(HotsliceError, match="overwrite its own assignment"):
        resolve_config(MINIMAL | {"assignment": "selection.tsv", "results": "."}, ROOT)


def test_values_given_as_text_are_understood():
    verify = {"coverage": "1e-3", "seed": "7"}
    config = resolve_config(MINIMAL | {"invert": "false", "verify": verify}, ROOT).config
    assert (config.invert, config.verify.coverage, config.verify.seed) == (False, 0.001, 7)


def test_coverage_and_store_follow_other_keys(tmp_path):
    remote = resolve_config(MINIMAL | {"reference": "org/original", "results": "out"}, ROOT)
    assert (remote.coverage, remote.store_directory) == (0.02, str(tmp_path / "out" / "store"))
    assert resolve_config(MINIMAL | {"reference": "."}, ROOT).coverage == 1


@pytest.mark.parametrize("path", sorted((ROOT / "config").glob("*.yaml")), ids=lambda p: p.name)
def test_the_example_configs_are_valid(path, tmp_path):
    (tmp_path / "hot.json").touch()
    check_config_file(path)
    run = resolve_config(yaml.safe_load(path.read_text()), ROOT)
    assert run.is_demo == (path.name == "config.yaml")


@pytest.mark.parametrize(
    ("key", "value", "stages"),
    [
        ("keep", 3, {"select"}),
        ("field", "sal", {"select"}),
        ("invert", True, {"select"}),
        ("uniform", True, {"select"}),
        ("skip_layers", [3], {"select"}),
        ("source", "org/model@other", {"index", "report"}),
        ("reference", "org/original", {"manifest", "report"}),
        ("part_size", "1GB", {"manifest"}),
        ("coalesce.max_waste", 0.1, {"manifest"}),
        ("coalesce.max_gap", "4096KiB", set()),
        ("verify.device", "cpu", {"verify", "report"}),
        ("store", "elsewhere", {"trim_store"}),
        ("download.connections", 1, set()),
    ],
)
def test_a_key_is_an_input_of_only_its_stages(key, value, stages):
    def describe_jobs(values):
        graph = JobGraph(resolve_config(values, ROOT), Invocation("token", frozenset({"all"})))
        graph.part_index = PartIndex({"source": PartSummary([], 0, "digest", None)}, [], 0, {}, 0)
        jobs = {stage: graph.describe(JobId(stage, "source")) for stage in FETCH_STAGES}
        return {stage: (job.dependencies, job.settings()) for stage, job in jobs.items()}

    before, after = describe_jobs(MINIMAL), describe_jobs(MINIMAL | nest_value(key, value))
    changed = {stage for stage in before if before[stage] != after[stage]}
    # A remote reference also adds the `sample` jobs, which these two wait for.
    assert changed == stages | ({"verify", "trim_store"} if key == "reference" else set())
