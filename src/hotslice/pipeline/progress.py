"""One progress display for all the jobs of a run that fetch, wherever they are running."""

import sys
import threading
import time

from tqdm import tqdm

from hotslice.pipeline.invalidation import JobPlanner
from hotslice.pipeline.progress_file import Progress, read_progress
from hotslice.pipeline.results import JobId

REFRESH_SECONDS = 0.25
LINE_INTERVAL_SECONDS = 30
_COUNTS = "{n_fmt}B of {total_fmt}B, {rate_fmt}, {remaining} left"
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| " + _COUNTS
_LINE_FORMAT = "{desc} {percentage:.0f}%: " + _COUNTS


def measure_progress(planner: JobPlanner) -> Progress:
    """Once the first download has reported, the total includes the jobs that are still waiting."""
    graph, results = planner.graph, planner.graph.run.results
    files = {path: read_progress(path) for path in results.progress.glob("*")}
    reports = {path: report for path, report in files.items() if report}
    if any(path.name.startswith("download.") for path in reports):
        sizes = {name: part.size for name, part in graph.part_index.parts.items()}
        for job in graph.list_part_jobs("download"):
            reused_bytes = sizes[job.scope] if planner.is_finished(job) else 0
            default = Progress(reused_bytes, 0, sizes[job.scope])
            reports.setdefault(results.get_progress_file(job), default)

        # The size of a part's reference rows is known only to its job, so it is extrapolated.
        samples = graph.list_part_jobs("sample") if graph.run.fetches_reference else []
        paths = {job: results.get_progress_file(job) for job in samples}
        known = [(reports[p].total_bytes, sizes[j.scope]) for j, p in paths.items() if p in reports]
        sample_bytes, source_bytes = map(sum, zip((0, 0), *known, strict=True))
        ratio = sample_bytes / source_bytes if source_bytes else graph.run.coverage
        for job, path in paths.items():
            if path not in reports and not planner.is_finished(job):
                reports[path] = Progress(0, 0, round(ratio * sizes[job.scope]))
    return Progress(*map(sum, zip((0, 0, 0), *reports.values(), strict=True)))


def describe_activity(planner: JobPlanner) -> str:
    """Calibration counts the weights that it has run the text through, fetched or not."""
    path = planner.graph.run.results.get_progress_file(JobId("calibrate"))
    reused, done, total = read_progress(path) or (0, 0, 0)
    return "Calibrating" if reused + done < total else "Downloading"


class ProgressDisplay:
    """A bar on a terminal, and otherwise a line at intervals, while bytes remain to be fetched."""

    def __init__(self) -> None:
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        tqdm.set_lock(threading.RLock())  # Its default lock would start a helper process.

    def start(self, planner: JobPlanner) -> None:
        self._thread = threading.Thread(target=self._monitor, args=[planner], daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread:
            self._thread.join()

    def write(self, line: str) -> None:
        """Print `line` above the bar."""
        tqdm.write(line, file=sys.stderr)

    def _monitor(self, planner: JobPlanner) -> None:
        is_terminal = sys.stderr.isatty()
        while not self._stopped.wait(REFRESH_SECONDS if is_terminal else LINE_INTERVAL_SECONDS / 6):
            reused, fetched, total = measure_progress(planner)
            if reused + fetched < total:
                show = self._draw_bar if is_terminal else self._print_lines
                show(planner, initial_bytes=fetched)

    def _draw_bar(self, planner: JobPlanner, initial_bytes: int) -> None:
        options = {"unit": "B", "unit_scale": True, "dynamic_ncols": True, "leave": False}
        with tqdm(total=1, bar_format=_BAR_FORMAT, **options) as bar:
            while True:
                reused, fetched, bar.total = measure_progress(planner)
                # The rate is the mean since `initial`, and excludes bytes reused from the store.
                bar.n, bar.initial = reused + fetched, reused + initial_bytes
                bar.set_description_str(describe_activity(planner))
                if bar.n >= bar.total or self._stopped.wait(REFRESH_SECONDS):
                    return

    def _print_lines(self, planner: JobPlanner, initial_bytes: int) -> None:
        start_time, timeout = time.monotonic(), LINE_INTERVAL_SECONDS / 6
        while not self._stopped.wait(timeout):
            reused, fetched, total = measure_progress(planner)
            elapsed, timeout = time.monotonic() - start_time, LINE_INTERVAL_SECONDS
            options = {"unit": "B", "unit_scale": True, "initial": reused + initial_bytes}
            options["prefix"] = describe_activity(planner)
            self.write(
                tqdm.format_meter(
                    reused + fetched, total, elapsed, bar_format=_LINE_FORMAT, **options
                )
            )
            if reused + fetched >= total:
                return
