"""What the benchmarks share: their checkpoints, and timing a whole command."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from tabulate import tabulate

from testbed.checkpoints import Pair, sample_hot_experts, write_glm_pair
from testbed.project import ROOT, Project

# Checkpoints are made once and kept here; they take about 25 GB.
DATA = Path(os.environ.get("HOTSLICE_BENCH_DATA", Path(tempfile.gettempdir(), "hotslice-bench")))
NETWORK = {"latency": 0.04, "connection_rate": 50e6}
GBIT = 125e6


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    memory: dict[str, int]  # the peak of each stage's script, in bytes
    open_files: int


def prepare_checkpoint(name: str, **shape: Any) -> Pair:
    directory = DATA / name
    if not (directory / "complete").exists():
        shutil.rmtree(directory, ignore_errors=True)
        write_glm_pair(directory, **shape)
        (directory / "complete").touch()
    return Pair(directory / "source", directory / "reference")


def prepare_large_glm() -> tuple[Pair, dict[str, list[int]]]:
    """8.9 GB with GLM-5.2's matrices, its hot 30%, and a reference that holds those."""
    small = prepare_checkpoint("ids", layers=4, experts=100, hidden=32, inner=16, reference=False)
    hot = sample_hot_experts(small, 0.3)
    shape = {"layers": 4, "experts": 100, "hidden": 6144, "inner": 2048, "shards": 8}
    return prepare_checkpoint("large", **shape, reference=hot), hot


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    DATA.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as directory:
        yield Path(directory)


def warm_page_cache(*directories: Path) -> None:
    """Start each contestant alike: nothing waiting to be written, and its input in memory."""
    os.sync()
    for path in (path for directory in directories for path in directory.rglob("*.safetensors")):
        with path.open("rb") as file, Path(os.devnull).open("wb") as null:
            while os.sendfile(null.fileno(), file.fileno(), None, 1 << 30):
                pass


def time_command(
    command: Sequence[object], env: Mapping[str, str] | None = None, cwd: Path = ROOT
) -> Cost:
    with tempfile.TemporaryFile() as output:
        start_time = time.perf_counter()
        environment = {**os.environ, **(env or {})}
        process = psutil.Popen(
            list(map(str, command)), cwd=cwd, env=environment, stdout=output, stderr=output
        )
        watcher = _Watcher(process)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        watcher.finished.set()
        output.seek(0)
        if status:
            raise subprocess.SubprocessError(output.read().decode(errors="replace")[-3000:])
    return Cost(seconds, usage.ru_utime + usage.ru_stime, watcher.memory, watcher.open_files)


def time_workflow(project: Project, *arguments: str) -> Cost:
    return time_command(project.build_command(*arguments), project.env, project.directory)


def time_idle_snakemake(directory: Path) -> Cost:
    (directory / "Snakefile").write_text('rule all:\n    input: "Snakefile"\n')
    return time_command([sys.executable, "-m", "snakemake", "--cores", "all"], cwd=directory)


@contextmanager
def monitor_core_loads() -> Iterator[Callable[[float, float], list[float]]]:
    """Yields a function that gives each core's busy share between two `time.monotonic`s."""
    samples: list[tuple[float, list[float]]] = []
    finished = threading.Event()

    def sample() -> None:
        while not finished.wait(0.05):
            idle = [core.idle + core.iowait for core in psutil.cpu_times(percpu=True)]
            samples.append((time.monotonic(), idle))

    def compute_loads(start: float, end: float) -> list[float]:
        (first, before), *_, (last, after) = (s for s in samples if start <= s[0] <= end)
        return [1 - (b - a) / (last - first) for a, b in zip(before, after, strict=True)]

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield compute_loads
    finally:
        finished.set()


def measure_best_time(action: Callable[[], object], repeats: int = 7) -> float:
    """After one call to warm up."""
    times = []
    for _ in range(repeats + 1):
        start_time = time.perf_counter()
        action()
        times.append(time.perf_counter() - start_time)
    return min(times[1:])


def run_cases(description: str | None, cases: Mapping[str, Callable[[], object]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; by default all")
    for name in parser.parse_args().cases or cases:
        cases[name]()


def print_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n\n{tabulate(rows, columns, 'github', floatfmt='.4g')}", flush=True)


class _Watcher:
    def __init__(self, process: psutil.Process) -> None:
        self.memory: dict[str, int] = defaultdict(int)
        self.open_files = 0
        self.finished = threading.Event()
        threading.Thread(target=self._watch, args=[process], daemon=True).start()

    def _watch(self, process: psutil.Process) -> None:
        while not self.finished.wait(0.2):
            with suppress(psutil.Error, OSError, IndexError):
                for job in (process, *process.children(recursive=True)):
                    status = Path(f"/proc/{job.pid}/status").read_text()
                    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
                    name = job.name()  # A forked job has the name of its script.
                    self.memory[name] = max(self.memory[name], peak)
                    self.open_files = max(self.open_files, job.num_fds())
