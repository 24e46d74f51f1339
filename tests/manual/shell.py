"""Running one line of an `sh` block, or checking it where it cannot run."""

import contextlib
import importlib.util
import io
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import msgspec

from hotslice.cli import launcher
from hotslice.cli.app import run_command
from testbed.project import ROOT
from testbed.stages import run_target
from tests.cli.test_arguments import resolve_arguments


def run_line(line):
    """Return the standard output. A path that the line's comment names must exist afterwards."""
    command, _, comment = line.partition(" # ")
    assert not re.search("https?://", command), "An example that runs must name no real host."
    handler = next(function for pattern, function in _HANDLERS if re.match(pattern, command))
    output = handler(command.strip())
    for path in re.findall(r"\w+/[\w./-]+", comment):
        assert Path(path).exists(), f"`{command}` did not write {path}"
    return output or ""


def _check_extras(command):
    """Installing needs a package index. `make check-wheel` installs the project in CI."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.fullmatch(r"pip install '\.\[(.+)\]'", command)[1].split(",")
    assert set(extras) <= project["optional-dependencies"].keys()


def _check_make_target(command):
    """These targets install packages, run this test suite or need a GPU."""
    _run_in_bash(f"{command} --dry-run --directory {shlex.quote(str(ROOT))}")


def _check_benchmark_module(command):
    """Benchmarks need real models or gigabytes of input."""
    assert importlib.util.find_spec(command.split()[2])


def _parse_arguments(command):
    """Return what hotslice would pass to Snakemake."""
    with mock.patch.object(launcher, "args_to_api", return_value=True) as start_snakemake:
        assert run_command(shlex.split(command)[1:]) == 0
    return start_snakemake.call_args.args[0]


def _check_config(command):
    """tests/workflow/test_slurm.py and tests/gpu run jobs on Slurm and on a GPU."""
    resolve_arguments(_parse_arguments(command))


def _run_stages(command):
    """Run the jobs in this process, which saves each from importing torch and transformers."""
    arguments = _parse_arguments(command)
    config = msgspec.to_builtins(resolve_arguments(arguments).config)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_target(*arguments.targets, **config)
    return output.getvalue()


def _run_snakemake(command):
    """In a clone, Snakemake finds the Snakefile in the working directory."""
    return _run_in_bash(f"{command} --snakefile {shlex.quote(str(ROOT / 'Snakefile'))}")


def _run_in_bash(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.run(
        ["bash", "-o", "pipefail", "-c", command],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, f"{command}\n{process.stdout}{process.stderr}"
    return process.stdout


def _refuse_command(command):
    raise AssertionError(f"No handler in {__file__} matches `{command}`.")


# The first pattern that matches the start of a command decides.
_HANDLERS = [
    (r"pip install ", _check_extras),
    (r"make ", _check_make_target),
    (r"python -m benchmarks", _check_benchmark_module),
    (r"hotslice .*(--profile slurm|device cuda)", _check_config),
    (r"hotslice .* (-- |--dry-run)", _run_in_bash),
    (r"hotslice (plan|fetch|audit|calibrate|prune|export) ", _run_stages),
    (r"snakemake ", _run_snakemake),
    (r"hotslice |rm |cd \w+ && sha256sum ", _run_in_bash),
    (r"", _refuse_command),
]
