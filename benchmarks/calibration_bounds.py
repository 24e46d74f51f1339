"""Show that calibration's memory and disk do not grow with depth, and that a kill loses nothing.

    python -m benchmarks.calibration_bounds

The checkpoints are NVFP4 with GLM-5.2's matrices, behind the loopback Hub.
"""

import json
import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from benchmarks.calibration_text import write_sequences
from benchmarks.harness import create_scratch_directory, print_table, time_workflow
from testbed.checkpoints import write_glm_pair
from testbed.hub import LoopbackHub
from testbed.project import Project

SHAPE = {"experts": 8, "hidden": 6144, "inner": 2048, "reference": False}


def measure_disk(directory: Path, *, counts_unused: bool = True) -> int:
    """Hard links count once. An unused store entry is one that no result links to."""
    sizes = {}
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                stat = Path(parent, name).stat()
                is_unused = stat.st_nlink == 1 and Path(parent).is_relative_to(directory / "store")
                if counts_unused or not is_unused:
                    sizes[stat.st_ino] = stat.st_blocks * 512
    return sum(sizes.values())


def measure_run(project: Project, target: str) -> tuple[int, int]:
    """Return the peak memory of calibration, and the peak disk beyond what the result keeps."""
    peak_disk = 0
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(time_workflow, project, target)
        while wait([future], timeout=0.1).not_done:
            peak_disk = max(peak_disk, measure_disk(project.results))
    kept_disk = measure_disk(project.results, counts_unused=False)
    return future.result().memory["calibrate"], peak_disk - kept_disk


def kill_after_layer(project: Project, layer: int) -> None:
    command = project.build_command("scores")
    output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        command, cwd=project.directory, env=project.env, process_group=0, **output
    ) as process:
        while process.poll() is None:
            states = project.results.glob("state/calibration/activations/*/state.json")
            if any(json.loads(path.read_bytes())["next_layer"] > layer for path in states):
                os.killpg(process.pid, signal.SIGKILL)
                return
            time.sleep(0.05)
    raise RuntimeError(f"the run ended before it could be killed after layer {layer}")


def measure_depth(directory: Path, layer_count: int) -> list[list[object]]:
    source = write_glm_pair(directory / "model", layers=layer_count, **SHAPE).source
    size = sum(path.stat().st_size for path in source.iterdir())
    generator = random.Random(0)
    sequences = [generator.choices(range(256), k=16) for _ in range(10)]
    config = {
        "source": "org/model",
        "calibration": {"text": [write_sequences(directory / "a.jsonl", sequences)]},
    }
    cases = {
        "scores": ("scores", {}),
        "prune": ("pruned", {"keep": 4}),
        "prune with `field`": ("pruned", {"keep": 4, "field": "energy"}),
        "scores, killed": ("scores", {}),
    }
    rows, expected_scores = [], None
    with LoopbackHub({"org/model": source}) as hub:
        for name, (target, options) in cases.items():
            hub.reset()
            with create_scratch_directory() as scratch:
                project = Project(scratch, hub.env, **config, **options)
                if "killed" in name:
                    kill_after_layer(project, layer_count // 2)
                memory, disk = measure_run(project, target)
                scores = project.read_table("scores.tsv")
            expected_scores = expected_scores or scores
            share = hub.log.bytes_served / size
            rows.append(
                [name, layer_count, memory / 1e6, disk / 1e6, share, scores == expected_scores]
            )
    return rows


def main() -> None:
    for layer_count in (2, 8):
        with create_scratch_directory() as directory:
            print_table(
                f"Calibration of {layer_count} layers of {SHAPE['experts']} experts",
                ["", "layers", "memory, MB", "extra disk, MB", "fetched share", "same scores"],
                measure_depth(directory, layer_count),
            )


if __name__ == "__main__":
    main()
