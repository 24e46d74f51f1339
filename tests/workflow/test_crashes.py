"""After any interruption the same command finishes the job."""

import os
import resource
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

from testbed import faults
from testbed.project import Project
from tests.workflow.checks import (
    assert_exact,
    assert_one_message,
    count_selected_bytes,
    run_hotslice,
)


@contextmanager
def start_workflow(project):
    with (project.directory / "output.txt").open("w") as output:
        process = subprocess.Popen(
            project.build_command(),
            cwd=project.directory,
            env=project.env,
            stdout=output,
            stderr=output,
            start_new_session=True,
            # A test run that was started in the background ignores Ctrl-C, and passes that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGKILL), (os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT)],
    ids=["kill everything", "kill Snakemake alone", "Ctrl-C"],
)
def test_a_run_stopped_half_way_fetches_only_the_rest(project, pair, hub, send, number):
    project.config |= {"reference": None, "part_size": "8GB", "download": {"connections": 1}}

    def count_entries():
        return len(list(project.results.glob("store/*/entries/*/*.safetensors")))

    # By bytes, because an entry is committed some time after its last request.
    limit = 0.6 * count_selected_bytes(project, pair.source)
    hub.fault = lambda _: faults.stall(None) if hub.log.bytes_served > limit else None
    with start_workflow(project) as process:
        wait_until(lambda: hub.log.where(faulted=True) and count_entries() >= 5, process)
        if send is os.kill:
            assert_one_message(project.run(check=False), "Another run is using")
        send(process.pid, number)
        assert process.wait() != 0
        missing = 10 - count_entries()
        hub.fault = None
        hub.reset()
        project.run()

    assert "Traceback" not in (project.directory / "output.txt").read_text()
    assert_exact(project, pair.source)
    assert (
        0 < hub.log.bytes_served <= 1.01 * count_selected_bytes(project, pair.source) * missing / 10
    )
    assert not list(project.results.rglob("*.partial"))


def test_a_full_disk_loses_nothing(project, pair, hub):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))

    project.config |= {"reference": None, "part_size": "8GB"}
    outcome = run_hotslice(project, "run", project.write_config(), preexec_fn=limit_files)
    assert_one_message(outcome, "The disk is full")
    assert not project.run().rules.keys() & {"index", "headers", "select", "manifest"}
    assert_exact(project, pair.source)


def test_runs_share_a_store(project, pair, hub, tmp_path):
    project.config |= {"store": tmp_path / "our store", "store_size": 0, "reference": None}
    project.config["part_size"] = "8GB"
    shared = {key: value for key, value in project.config.items() if key != "results"}
    second = Project(tmp_path / "second", hub.env, **shared)
    hub.latency = 0.1
    with start_workflow(project) as one, start_workflow(second) as other:
        assert (one.wait(), other.wait()) == (0, 0)
    second.env["HF_HUB_OFFLINE"] = "1"
    shutil.rmtree(second.results / "experts")
    second.run()
    for each in (project, second):
        assert_exact(each, pair.source)
