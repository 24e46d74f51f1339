"""The commands, on the real workflow."""

import os
import resource
import signal
import subprocess
import time

import yaml

from testbed import faults
from testbed.checkpoints import write_glm_pair
from testbed.project import HOTSLICE, SNAKEMAKE
from tests.workflow.checks import assert_exact, assert_one_message, run_hotslice


def test_fetch_saves_a_config_that_snakemake_repeats(project, pair, hub):
    project.write_config()
    command = ("fetch", "org/source", "--assignment", "hot.json", "--verify.device", "cpu")
    dry_run = run_hotslice(project, *command, "--dry-run")
    assert "hotslice plan" in dry_run.output.splitlines()[-1]
    assert not project.results.exists()

    outcome = run_hotslice(project, *command)
    assert outcome.status == 0, outcome.output
    assert_exact(project, pair.source)
    assert outcome.output.startswith("Reading the index...\n") and not outcome.rules
    (log,) = (project.directory / ".snakemake" / "log").iterdir()
    assert "rule download:" in log.read_text()

    saved = project.results / "config.yaml"
    assert yaml.safe_load(saved.read_text())["assignment"] == str(project.directory / "hot.json")
    repeat = [*SNAKEMAKE, "--configfile", saved, "--cores", "1"]
    process = subprocess.run(repeat, cwd=pair.source.parent, capture_output=True, text=True)
    assert "Nothing to be done" in process.stderr

    # With nothing stale, the summary is still printed and the config is still saved.
    repeated = run_hotslice(project, *command, "--download.connections", "3")
    summary = outcome.output.partition("\n\n")[2]
    assert repeated.output.startswith("Nothing to be done") and repeated.output.endswith(summary)
    assert yaml.safe_load(saved.read_text())["download"] == {"connections": 3}


def test_plan_takes_a_config_file_and_leaves_it_unmodified(project):
    project.config |= {"results": ".", "reference": None}
    content = project.write_config().read_text()
    outcome = run_hotslice(project, "plan", "config.yaml", "--skip-layers", "2")
    assert outcome.status == 0, outcome.output
    project.results = project.directory
    assert {row["layer"] for row in project.read_table("selection.tsv")} == {"1"}
    assert (project.directory / "config.yaml").read_text() == content
    saved = yaml.safe_load((project.directory / "state" / "config.yaml").read_text())
    assert saved["skip_layers"] == [2]


def test_snakemakes_own_output_passes_through_the_plugin(project):
    assert "download" in run_hotslice(project, "run", "--list-rules").output
    assert not project.results.exists()


def test_ctrl_c_gets_one_message(project, hub):
    hub.fault = faults.always(faults.stall(None))
    process = subprocess.Popen(
        [HOTSLICE, "plan", project.write_config()],
        cwd=project.directory,
        env=project.env,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while not hub.log.where(faulted=True):
            assert process.poll() is None
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 130
    assert output.split("\n\n")[-2] == "hotslice: Stopped. The same command resumes the run."
    assert "Error" not in output


def test_an_unwritable_working_directory_gets_one_message(project):
    (project.directory / ".snakemake").touch()  # Permissions would not stop root.
    assert_one_message(run_hotslice(project, "run"), ".snakemake", "writable")


def test_a_low_limit_on_open_files_and_a_latin_1_file_name_stop_nothing(project, tmp_path):
    source = write_glm_pair(tmp_path / "wide", layers=1, experts=80, reference=False).source
    (source / os.fsdecode(b"caf\xe9.txt")).touch()
    project.config |= {"source": source, "reference": None, "assignment": {"1": [*range(0, 80, 2)]}}
    outcome = run_hotslice(
        project,
        "fetch",
        project.write_config(),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24)),
    )
    assert outcome.status == 0, outcome.output
    assert_exact(project, source)


def test_prune_keeps_the_same_share_of_every_layer(project, pair):
    scores = {"1": {str(n): n + 0.5 for n in range(10)}, "2": {str(n): 99.5 - n for n in range(10)}}
    project.config["assignment"] = scores
    project.write_config()
    arguments = ("--assignment", "hot.json", "--keep", "80%")
    outcome = run_hotslice(project, "prune", pair.source, *arguments)
    assert outcome.status == 0, outcome.output
    assert project.read_json("pruned/expert_map.json") == {"1": [*range(2, 10)], "2": [*range(8)]}


def test_a_wrong_value_gets_only_its_message(project):
    output = run_hotslice(project, "export", "org/source", "--dtype", "int8").output
    assert output.strip().startswith("hotslice: The config's `export.dtype`")
    assert "\n" not in output.strip()
