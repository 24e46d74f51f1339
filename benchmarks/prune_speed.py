"""Time the writing of a pruned model against `cp` and `openssl sha256`, and watch the disk.

    python -m benchmarks.prune_speed

The source is a synthetic NVFP4 checkpoint on a loopback Hub. Writing is the `export_part` jobs and
`finish_pruned`, one process after another, start-up included; the baseline gets the experts' files
alone. Both read from the page cache and neither syncs.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from benchmarks.harness import create_scratch_directory, time_command
from hotslice.pipeline.results import Results
from hotslice.pipeline.scheduling import PARTS_IN_FLIGHT
from testbed.checkpoints import sample_hot_experts, write_glm_pair
from testbed.process import serve_in_process
from testbed.project import ROOT, Project

# A child starts with its parent's peak memory, so a small parent does the measuring.
_PEAK_OF_CHILD = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)


def measure_disk_usage(directory: Path) -> int:
    sizes = {}
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                stat = Path(parent, name).stat()
                sizes[stat.st_ino] = stat.st_blocks * 512
    return sum(sizes.values())


def time_commands(commands: list[list]) -> float:
    os.sync()
    return sum(time_command(command).seconds for command in commands)


def time_writing(project: Project, repeats: int) -> None:
    results, copy = Results(project.results), project.directory / "copy"
    parts = list(project.read_json("parts/index.json")["parts"])
    names = [path.name for path in results.experts.glob("*.safetensors")]
    ours = [[sys.executable, ROOT / "scripts/export_part.py", results.root, p] for p in parts]
    ours.append([sys.executable, ROOT / "scripts/finish_pruned.py", results.root])
    ours = [[*command, "--log", project.directory / "log"] for command in ours]
    baseline = [
        ["cp", "-r", results.experts, copy],
        ["openssl", "sha256", *(copy / name for name in names)],
    ]
    ratios = []
    for _ in range(repeats):
        for shard in results.pruned.glob("model-layers-*"):
            shard.unlink()
        writing, copying = time_commands(ours), time_commands(baseline)
        shutil.rmtree(copy)
        print(f"writing {writing:.2f} s, cp and openssl {copying:.2f} s")
        ratios.append(writing / copying)
    print(f"time / baseline: {statistics.median(ratios):.2f} (median; the target is 1)")
    peak = int(subprocess.check_output([sys.executable, "-c", _PEAK_OF_CHILD, *ours[0]]))
    print(f"peak memory / 1 GB: {peak / 1e9:.2f}")


def measure_peak_disk(project: Project, target: str) -> int:
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(project.run, target)
        while not run.done():
            peak = max(peak, measure_disk_usage(project.results))
            time.sleep(0.02)
    run.result()
    return peak


def watch_disk(project: Project) -> None:
    peak = measure_peak_disk(project, "pruned")
    size = measure_disk_usage(project.results / "pruned")
    parts = sorted(part["size"] for part in project.read_json("parts/index.json")["parts"].values())
    allowed = size + sum(parts[-PARTS_IN_FLIGHT:])
    print(f"keep_experts: false, {len(parts)} parts: peak disk / model: {peak / size:.2f}")
    print(f"peak disk / (model + {PARTS_IN_FLIGHT} parts): {peak / allowed:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with create_scratch_directory() as directory:
        pair = write_glm_pair(
            directory, layers=8, experts=64, hidden=4096, inner=1024, reference=False
        )
        config = {"source": "org/model", "assignment": sample_hot_experts(pair, 0.75)}
        with serve_in_process({"org/model": pair.source}) as hub:
            project = Project(directory / "kept", hub.env, **config)
            project.run("pruned")
            size = sum(path.stat().st_size for path in (project.results / "pruned").iterdir())
            print(f"model {size / 1e9:.2f} GB; fetched / model: {hub.log.bytes_served / size:.4f}")
            time_writing(project, arguments.repeats)
            shutil.rmtree(project.directory)
            lean = {"part_size": 1, "pruned": {"keep_experts": False}}
            watch_disk(Project(directory / "released", hub.env, **config, **lean))


if __name__ == "__main__":
    main()
