import subprocess
import sys
import tomllib
import zipfile

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from testbed.project import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def parse_requirements(lines):
    requirements = (Requirement(line) for line in lines if not line.startswith("#"))
    return {canonicalize_name(each.name): each.specifier for each in requirements}


def test_the_lock_satisfies_every_dependency():
    lock = parse_requirements((ROOT / "envs" / "requirements.lock").read_text().splitlines())
    extras = [line for extra in PROJECT["optional-dependencies"].values() for line in extra]
    for name, allowed in parse_requirements([*PROJECT["dependencies"], *extras]).items():
        assert name == "hotslice" or next(iter(lock[name])).version in allowed, name


def test_the_conda_environment_installs_the_project_with_the_locked_versions():
    directory = ROOT / "envs"
    python, _, section = yaml.safe_load((directory / "environment.yaml").read_text())[
        "dependencies"
    ]
    constraint, project = section["pip"]
    assert python == f"python={(ROOT / '.python-version').read_text().strip()}"
    assert (directory / constraint.removeprefix("--constraint ")).is_file()
    assert (directory / project).resolve() == ROOT


def test_the_wheel_runs_the_demo_from_any_directory(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    (tmp_path / "empty").mkdir()
    done = subprocess.run(
        [sys.executable, "-c", "import sys, hotslice.cli; sys.exit(hotslice.cli.main())", "run"],
        cwd=tmp_path / "empty",
        env={"PYTHONPATH": str(tmp_path / "site"), "HOME": str(tmp_path), "PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (log,) = (tmp_path / "empty" / ".snakemake" / "log").iterdir()
    assert str(tmp_path / "site" / "hotslice" / "_workflow") in log.read_text()
    assert "PASS" in done.stdout
