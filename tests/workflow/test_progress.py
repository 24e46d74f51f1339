import io
import re
import time

import pytest

from hotslice.pipeline.config import resolve_config
from hotslice.pipeline.graph import JobGraph
from hotslice.pipeline.invalidation import JobPlanner
from hotslice.pipeline.parts import PartIndex, PartSummary
from hotslice.pipeline.progress import ProgressDisplay, measure_progress
from hotslice.pipeline.progress_file import write_progress
from hotslice.pipeline.results import JobId
from hotslice.pipeline.run import Invocation
from testbed.checkpoints import write_glm_pair
from testbed.project import ROOT
from testbed.stages import run_target

# Three NVFP4 matrices of 128 x 64, each with 4,096 + 512 + 4 + 4 bytes.
EXPERT_SIZE = 3 * 4616


def test_progress_counts_finished_parts_but_not_stale_ones(tmp_path):
    source, assignment = write_glm_pair(tmp_path, layers=3).source, tmp_path / "hot.json"
    config = {"source": str(source), "assignment": str(assignment), "part_size": 1}
    config["results"] = str(tmp_path / "results")
    assignment.write_text('{"1": [0, 1, 2, 3], "2": [0]}')
    run_target("all", until="download", **config)
    assignment.write_text('{"1": [0, 1, 2, 3], "2": [0, 1], "3": [5]}')
    results = run_target("plan", **config)
    planner = JobPlanner(JobGraph(resolve_config(config, ROOT), Invocation("t", frozenset())))

    assert measure_progress(planner) == (0, 0, 0)
    running = results.get_progress_file(JobId("download", "layers-003-003"))
    write_progress(running, 10, 5, EXPERT_SIZE)
    assert measure_progress(planner) == (4 * EXPERT_SIZE + 10, 5, 7 * EXPERT_SIZE)
    write_progress(results.get_progress_file(JobId("sample", "layers-001-001")), 0, 100, 4000)
    assert measure_progress(planner) == (4 * EXPERT_SIZE + 10, 105, 7 * EXPERT_SIZE + 4000)


@pytest.fixture
def planner(tmp_path):
    """Three parts of two experts each, with a remote reference and nothing fetched."""
    config = {"source": "org/a", "reference": "org/b", "assignment": "all"}
    run = resolve_config(config | {"results": str(tmp_path)}, ROOT)
    graph = JobGraph(run, Invocation("t", frozenset()))
    parts = {name: PartSummary([], 10**9, "source", "reference") for name in "abc"}
    graph.part_index = PartIndex(parts, [], 0, {}, 0)
    return JobPlanner(graph)


def report_progress(planner, stage, *counts):
    write_progress(planner.graph.run.results.get_progress_file(JobId(stage, "a")), *counts)


def test_the_total_includes_reference_rows_before_their_jobs_start(planner):
    report_progress(planner, "download", 0, 5, 10**9)
    assert measure_progress(planner) == (0, 5, 3_060_000_000)
    report_progress(planner, "sample", 0, 2, 70_000_000)
    assert measure_progress(planner) == (0, 7, 3_210_000_000)


@pytest.mark.parametrize(
    ("is_terminal", "pattern"),
    [
        (False, r"^Downloading 16%: 500MB of 3.06GB, [\d.]+.B/s, [\d:]+ left\n"),
        (True, r"\rDownloading  16%\|.*\| 500MB of 3.06GB, [\d.]+.B/s, [\d:]+ left"),
    ],
)
def test_progress_is_shown_with_rate_and_time_left(planner, monkeypatch, is_terminal, pattern):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr("hotslice.pipeline.progress.LINE_INTERVAL_SECONDS", 0.06)
    report_progress(planner, "download", 0, 0, 10**9)
    display, deadline = ProgressDisplay(), time.monotonic() + 10
    display.start(planner)
    while not re.search(pattern, stream.getvalue(), re.M) and time.monotonic() < deadline:
        if stream.getvalue():
            report_progress(planner, "download", 0, 500_000_000, 10**9)
        time.sleep(0.02)
    display.stop()
    assert re.search(pattern, stream.getvalue(), re.M)
    assert ("\r" in stream.getvalue()) == is_terminal
