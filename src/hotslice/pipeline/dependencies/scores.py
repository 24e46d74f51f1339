"""The jobs that score experts on text."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotslice.calibrate.documents import list_files
from hotslice.calibrate.summary import CalibrationSummary
from hotslice.errors import HotsliceError
from hotslice.files import read_json
from hotslice.pipeline.dependencies.inputs import (
    JobInputs,
    Stage,
    fingerprint_location,
    list_checkpoint_jobs,
)
from hotslice.pipeline.results import JobId, Results
from hotslice.pipeline.run import Run

if TYPE_CHECKING:
    from hotslice.pipeline.graph import JobGraph

CALIBRATE = JobId("calibrate")


def selects_from_scores(run: Run) -> bool:
    return run.config.assignment is None and bool(run.config.calibration.text)


def get_work_directory(results: Results) -> Path:
    return results.state / "calibration"


def get_summary_path(results: Results) -> Path:
    return results.state / "calibration.json"


def read_calibration_summary(results: Results) -> CalibrationSummary:
    """It describes the selection only if `selects_from_scores`."""
    return read_json(get_summary_path(results), CalibrationSummary)


def list_output_directories(run: Run) -> list[Path]:
    """They may lie inside a directory of text, and are no part of the text."""
    return [run.results.root.resolve(), run.store.root.resolve()]


def describe_calibrate(graph: "JobGraph", _: str) -> JobInputs:
    run, config = graph.run, graph.config
    if not config.calibration.text:
        raise HotsliceError(
            "The config has no `calibration.text`. Name the files or directories of text to score "
            "the experts on, as in `--text code/ chat.jsonl`."
        )
    options = run.keep, run.field, config.uniform, config.skip_layers, selects_from_scores(run)
    return JobInputs(
        list_checkpoint_jobs("source"),
        lambda: [
            run.release,
            config.calibration,
            options,
            config.invert,
            _fingerprint_text(run),
            fingerprint_location(run.source, ["*token*", "*vocab*", "*template*", "merges.txt"]),
        ],
    )


def describe_estimate_calibration(graph: "JobGraph", _: str) -> JobInputs:
    # It reports free disk space, so every command runs it.
    return JobInputs(list_checkpoint_jobs("source"), lambda: graph.invocation.token)


def list_selection_jobs(graph: "JobGraph") -> list[JobId]:
    """The jobs whose outputs `select` reads in place of an assignment."""
    if not selects_from_scores(graph.run):
        return []
    if graph.run.keep is None:
        raise HotsliceError(
            "Selecting experts by `calibration.text` needs `keep`. Set it to a count for each "
            'layer (24), a share ("30%") or a size (120GB).'
        )
    return [CALIBRATE]


def list_plan_jobs(graph: "JobGraph") -> list[JobId]:
    """The jobs whose summaries `plan` prints."""
    return [JobId("estimate_calibration")] if graph.config.calibration.text else []


def _fingerprint_text(run: Run) -> list[Any]:
    """A file that was only touched reruns the job, which finds its tokens unchanged and stops."""
    calibration, excluded = run.config.calibration, list_output_directories(run)
    paths = [*calibration.text, *(calibration.held_out or ())]
    stats = ((file, file.stat()) for path in paths for file in list_files(Path(path), excluded))
    return [(bytes(file), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats]


STAGES = {
    "calibrate": Stage(describe_calibrate),
    "estimate_calibration": Stage(describe_estimate_calibration),
}
TARGETS: dict[str, Callable[["JobGraph"], list[JobId]]] = {"scores": lambda _: [CALIBRATE]}
