"""The Slurm profile on a real scheduler. testbed/slurm.sh starts one and runs these."""

import os
import re
import subprocess

import pytest

from testbed import faults
from testbed.project import ROOT, SNAKEMAKE
from tests.workflow.checks import assert_exact, assert_one_message, run_hotslice

pytestmark = pytest.mark.skipif(
    not os.environ.get("HOTSLICE_TEST_SLURM"), reason="testbed/slurm.sh runs these"
)


def list_submitted_jobs(project):
    """The rule, CPUs, memory and time limit of each job that Slurm ran for this project."""
    command = ["squeue", "--noheader", "--states=all", "--format=%k|%C|%m|%l|%Z"]
    rows = (line.split("|") for line in subprocess.check_output(command, text=True).splitlines())
    return sorted(
        (re.match(r"rule_([a-z]+)", comment)[1], *request)
        for comment, *request, directory in rows
        if directory == str(project.directory)
    )


def test_a_run_of_several_parts(project, pair):
    project.config["download"] = {"connections": 4}
    config, profile = project.write_config(), ROOT / "profiles" / "slurm"
    command = [*SNAKEMAKE, "--profile", profile, "--configfile", config]
    subprocess.run(command, cwd=project.directory, env=project.env, check=True, timeout=600)

    assert_exact(project, pair.source)
    assert project.read_json("report.json")["verdict"] == "pass"
    # Jobs on different nodes share no slots, so each must keep to its share.
    logs = [path.read_text() for path in project.results.glob("logs/download/*.log")]
    assert re.findall(r"with (\d+) connections", "".join(logs)) == ["2", "2"]
    assert list_submitted_jobs(project) == [
        *[("download", "2", "1000M", "4:00:00")] * 2,
        *[("sample", "2", "1000M", "4:00:00")] * 2,
        *[("verify", "8", "2000M", "1:00:00")] * 2,
    ]


def test_hotslice_run_shows_a_jobs_error_and_then_resumes(project, pair, hub):
    del project.config["reference"]
    project.run("plan")
    command = ("run", project.write_config(), "--profile", "slurm")
    hub.fault = faults.always(faults.status(401, {"X-Error-Code": "GatedRepo"}))
    assert_one_message(run_hotslice(project, *command), "org/source")

    hub.fault = None
    outcome = run_hotslice(project, *command)
    assert outcome.status == 0, outcome.output
    assert "SLURM run ID: " in outcome.output
    assert_exact(project, pair.source)


def test_a_job_that_reaches_its_time_limit_gets_a_remedy(project, pair, hub):
    """It takes up to 90 s: Slurm's shortest limit is a minute, and it checks twice a minute."""
    project.write_config()
    arguments = ("org/source", "--assignment", "hot.json", "--verify.device", "cpu")
    assert run_hotslice(project, "plan", *arguments).status == 0
    hub.fault = faults.always(faults.stall(None))
    command = ("fetch", *arguments, "--", "--profile", "slurm")
    outcome = run_hotslice(project, *command, "--set-resources", "download:runtime=1")
    assert_one_message(outcome, "time limit", "--set-resources download:runtime=MINUTES")

    hub.fault = None
    outcome = run_hotslice(project, *command)
    assert outcome.status == 0, outcome.output
    assert_exact(project, pair.source)


def test_a_gpu_model_requests_one_gpu(project):
    """This node has no GPU, so Slurm refuses the job, and the message quotes the request."""
    project.config |= {"reference": None, "verify": {"device": "auto"}, "part_size": "8GB"}
    options = ("--profile", "slurm", "--set-resources", "verify:gpu_model=a100")
    outcome = run_hotslice(project, "run", project.write_config(), *options)
    assert "--gpus=a100:1 " in outcome.output
