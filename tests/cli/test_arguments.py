"""From a command line to the arguments that Snakemake receives. No workflow runs here."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import yaml
from snakemake.cli import parse_config
from snakemake.utils import update_config

from hotslice import cli
from hotslice.cli import launcher
from hotslice.errors import HotsliceError
from hotslice.pipeline.config import resolve_config
from hotslice.pipeline.schema import Config
from testbed.project import ROOT

COMMANDS = "plan fetch audit calibrate prune export run check clean inspect probe".split()  # noqa: SIM905


@pytest.fixture
def invoke(tmp_path, monkeypatch, capsys):
    """Returns the exit status, the output, and Snakemake's arguments."""
    monkeypatch.chdir(tmp_path)
    Path("my.yaml").write_text("source: org/model\nassignment: all\nverify: {seed: 5}\n")
    Path("hot.yaml").write_text("1: [0]\n")

    def invoke_command(line):
        calls = []
        monkeypatch.setattr(launcher, "args_to_api", lambda args, _: not calls.append(args))
        monkeypatch.setattr(sys, "argv", ["hotslice", *shlex.split(line)])
        return cli.main(), "".join(capsys.readouterr()), calls[0] if calls else None

    return invoke_command


def resolve_arguments(arguments):
    values = {}
    for path in arguments.configfile:
        update_config(values, yaml.safe_load(path.read_text()))
    update_config(values, parse_config(arguments.config))
    return resolve_config(values, ROOT)


@pytest.mark.parametrize(
    ("command", "target"),
    [
        *[("plan", "plan"), ("fetch", "all"), ("audit", "audit")],
        *[("calibrate", "scores"), ("prune", "pruned"), ("export", "export")],
    ],
)
def test_each_command_runs_its_target(invoke, command, target):
    status, _, arguments = invoke(f"{command} s3://bucket/model -- --cores 1")
    assert (status, arguments.targets, arguments.cores) == (0, [target], 1)
    assert resolve_arguments(arguments).config.source == "s3://bucket/model"


def test_every_config_key_is_a_flag(invoke, tmp_path):
    _, output, arguments = invoke(
        """plan --source org/a@0123456 --reference hf://org/b --assignment hot.yaml --keep 30%
        --field 007 --invert --uniform --skip-layers 4 3 --results 'é "x": #y' --store=st
        --store-size 1GB --part_size 2GB --coalesce.max-gap 1MB --coalesce.max_waste 1e-3
        --download.connections 2 --verify.device cpu --verify.coverage 1 --verify.whole-tensors 0
        --verify.min-cosine .5 --verify.seed 9 --text a b --held-out --calibration.max-tokens 8
        --calibration.sequence-length 4 --calibration.device cpu --no-pruned.keep-experts
        --dtype float16 --num-layers 4 --replace '*.mlp=org/c' --replace '*.a[01]=s3://d/e=f'"""
    )
    assert output == ""
    config = msgspec.to_builtins(resolve_arguments(arguments).config)
    assert config == {
        "source": "org/a@0123456",
        "reference": "org/b@main",
        "assignment": str(tmp_path / "hot.yaml"),
        "keep": "30%",
        "field": "007",
        "invert": True,
        "uniform": True,
        "skip_layers": [3, 4],
        "results": str(tmp_path / 'é "x": #y'),
        "store": str(tmp_path / "st"),
        "store_size": "1GB",
        "part_size": "2GB",
        "coalesce": {"max_gap": "1MB", "max_waste": 0.001},
        "download": {"connections": 2},
        "verify": dict(device="cpu", coverage=1, whole_tensors=0, min_cosine=0.5, seed=9),  # noqa: C408
        "calibration": {
            "text": [str(tmp_path / "a"), str(tmp_path / "b")],
            "held_out": [],
            "max_tokens": 8,
            "sequence_length": 4,
            "device": "cpu",
        },
        "pruned": {"keep_experts": False},
        "export": {
            "dtype": "float16",
            "num_layers": 4,
            "replace": {"*.mlp": "org/c@main", "*.a[01]": "s3://d/e=f"},
        },
    }
    assert config.keys() == set(Config.__struct_fields__)


@pytest.mark.parametrize(
    "line",
    [
        "plan my.yaml --verify.coverage 1",
        "plan my.yaml -- --config verify.coverage=1",
        "run my.yaml --config verify.coverage=1 plan",
    ],
)
def test_a_nested_key_overrides_only_itself_in_a_config_file(invoke, line):
    arguments = invoke(line)[2]
    verify = resolve_arguments(arguments).config.verify
    assert (arguments.targets, verify.coverage, verify.seed) == (["plan"], 1, 5)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("prune my.yaml --keep 30%", True),
        ("prune config/granite.yaml", True),
        ("prune my.yaml --keep 30% --no-uniform", False),
        ("prune my.yaml", False),
        ("prune saved.yaml --keep 30%", True),
        ("fetch my.yaml --keep 30%", False),
    ],
)
def test_prune_makes_a_budget_uniform(invoke, line, expected):
    Path("saved.yaml").write_bytes(msgspec.yaml.encode(Config(source="org/model")))
    assert resolve_arguments(invoke(line)[2]).config.uniform == expected


@pytest.mark.parametrize(
    ("patterns", "expected"), [("'*.mlp=org/c'", {"*.mlp": "org/c@main"}), ("", {})]
)
def test_replace_overrides_every_pattern_of_a_config_file(invoke, patterns, expected):
    export = {"dtype": "float16", "replace": {"*.mlp": "org/a", "model.layers.0": "org/b"}}
    Path("mix.yaml").write_bytes(msgspec.yaml.encode({"source": "org/model", "export": export}))
    actual = resolve_arguments(invoke(f"export mix.yaml --replace {patterns}")[2]).config.export
    assert (actual.dtype, actual.replace) == ("float16", expected)


@pytest.mark.parametrize("patterns", ["org/other", "a=org/b a=org/c"])
def test_replace_needs_one_location_for_each_pattern(invoke, patterns):
    with pytest.raises(HotsliceError, match="PATTERN=LOCATION"):
        resolve_arguments(invoke(f"export org/model --replace {patterns}")[2])


@pytest.mark.parametrize(
    ("line", "targets", "files", "expected"),
    [
        ("", [], [], {"cores": len(os.sched_getaffinity(0)), "logger": ["hotslice"]}),
        ("my.yaml plan --cores 3", ["plan"], ["my.yaml"], {"cores": 3, "nolock": True}),
        ("--cores 4 my.yaml", [], ["my.yaml"], {"cores": 4}),
        ("my.yaml -j 1 plan", ["plan"], ["my.yaml"], {"cores": None, "jobs": 1}),
        ("-np my.yaml", [], ["my.yaml"], {"dryrun": True, "logger": []}),
        ("my.yaml --config keep=24 pruned", ["pruned"], ["my.yaml"], {"config": ["keep=24"]}),
        ("--config assignment=hot.yaml --until plan", [], [], {"until": {"plan"}}),
        ("--configfile my.yaml hot.yaml", [], ["my.yaml", "hot.yaml"], {}),
        ("my.yaml --forcerun index -- plan", ["plan"], ["my.yaml"], {"forcerun": {"index"}}),
        ("my.yaml -- --until trim_store", [], ["my.yaml"], {"until": {"trim_store"}}),
        ("my.yaml --profile slurm", [], ["my.yaml"], {"executor": "slurm", "cores": 8}),
        ("config/granite.yaml pruned", ["pruned"], [ROOT / "config/granite.yaml"], {}),
    ],
)
def test_run_finds_configs_and_targets_among_snakemakes_options(
    invoke, line, targets, files, expected
):
    arguments = invoke(f"run {line}")[2]
    assert (arguments.targets, arguments.configfile) == (targets, list(map(Path, files)))
    assert {name: getattr(arguments, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("fech org/model", 'Did you mean "fetch"?'),
        ("fetch org/model --asignment all", "Did you mean --assignment?"),
        ("fetch org/model --verify.sead 1", "Did you mean --verify.seed?"),
        ("fetch org/model --cores 4", "options go after `--`"),
        ("fetch org/model hot.json", "hot.json"),
        ("fetch", "needs a SOURCE"),
        ("fetch org/a --source org/b", "Give only one"),
        ("fetch absent.yaml", "no config file"),
        ("fetch org/model -- --corse 4", "Did you mean --cores?"),
        ("fetch org/model -- pruned", "before `--`"),
        ("export org/model --keep 24", "does not use --keep"),
        ("fetch my.yaml --dtype bfloat16", "does not use --dtype"),
        ("audit org/model --skip-layers 3", "does not use --skip-layers"),
        ("calibrate org/model --text a --reference org/b", "does not use --reference"),
        ("prune my.yaml --text a --keep 2", "--text would have no effect"),
        ("run my.yaml --config keep=2 -C invert=true", "the last --config"),
        ("run --source x", "`--config source=VALUE`"),
        ("run --cores many", "cores"),
        ("run --config 1=2", "KEY=VALUE"),
        ("run org/model", "`hotslice fetch`"),
        ("clean .", "no valid record of a run"),
    ],
)
def test_a_wrong_command_line_gets_one_line(invoke, line, phrase):
    status, output, arguments = invoke(line)
    assert status != 0 and arguments is None
    assert output.startswith("hotslice: ") and output.count("\n") == 1
    assert phrase in output


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_fits_a_screen_and_has_an_example(invoke, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    status, output, _ = invoke(f"{command} --help")
    lines = output.splitlines()
    assert status == 0 and len(lines) <= 30 and max(map(len, lines)) <= 80
    assert f"  hotslice {command}" in output.partition("Example")[2]


@pytest.mark.parametrize("arguments", [["--help"], ["prune", "--help"]])
def test_help_imports_no_large_library(arguments):
    code = "import sys, hotslice.cli as c; c.main(); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
    assert not {"snakemake", "numpy", "requests", "torch"} & set(output.splitlines()[-1].split())


def test_jobs_import_no_command_line_library():
    code = "import sys, hotslice.pipeline.script; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert not {"cyclopts", "snakemake", "tqdm"} & set(output.split())


@pytest.mark.parametrize("module", ["cyclopts", "snakemake.cli"])
def test_ctrl_c_during_an_import_prints_nothing(module, tmp_path):
    code = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Interrupter:
    def find_spec(name, *_):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Interrupter)
from hotslice.cli import main
sys.exit(main())"""
    command = [sys.executable, "-c", code, "run"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (130, "")
