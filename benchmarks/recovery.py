"""What a kill, an edit and a faulty network cost, at full size, with every byte checked."""

import os
import signal
import subprocess
import time
from pathlib import Path

from safetensors import safe_open

from benchmarks.harness import (
    GBIT,
    NETWORK,
    create_scratch_directory,
    prepare_large_glm,
    print_table,
)
from testbed import faults
from testbed.checkpoints import list_expert_tensors, read_weight_map
from testbed.hub import LoopbackHub
from testbed.project import Project

REPO = "org/glm"


def check_experts(project: Project, source: Path) -> int:
    """Compare experts/ with the source, as safetensors reads both, and return its size."""
    import torch

    shards, found, size = read_weight_map(source), set(), 0
    originals = {shard: safe_open(source / shard, "pt") for shard in set(shards.values())}
    for path in (project.results / "experts").glob("*.safetensors"):
        file = safe_open(path, "pt")
        for name in file.keys():  # noqa: SIM118
            actual, expected = file.get_tensor(name), originals[shards[name]].get_tensor(name)
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
            assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (actual, expected))), name
            found.add(name)
            size += actual.nbytes
    assert found == list_expert_tensors(source, project.config["assignment"])
    return size


def kill_at_half(project: Project, hub: LoopbackHub, size: int) -> None:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        project.build_command(),
        cwd=project.directory,
        env=project.env,
        start_new_session=True,
        **quiet,
    ) as run:
        while hub.log.bytes_served < size / 2 and run.poll() is None:
            time.sleep(0.01)
        os.killpg(run.pid, signal.SIGKILL)


def main() -> None:
    pair, hot = prepare_large_glm()
    rows = []
    with LoopbackHub({REPO: pair.source}, **NETWORK, link_rate=4 * GBIT) as hub:

        def record(case: str, needed: float) -> None:
            rows.append((case, needed / 1e6, f"{hub.log.bytes_served / needed:.4f}"))
            hub.reset()

        with create_scratch_directory() as output_directory:
            project = Project(output_directory, hub.env, source=REPO, assignment=hot)
            project.run()
            size = check_experts(project, pair.source)
            record("a clean run, with index and headers", size)

            unused = {layer: sorted(set(range(100)) - set(ids)) for layer, ids in hot.items()}
            edited = {layer: ids[3:] + unused[layer][::25] for layer, ids in hot.items()}
            project.config["assignment"] = edited
            project.run()
            check_experts(project, pair.source)
            record("a tenth of the experts swapped", size / 10)

        with create_scratch_directory() as output_directory:
            project = Project(output_directory, hub.env, source=REPO, assignment=hot)
            kill_at_half(project, hub, size)
            project.run()
            check_experts(project, pair.source)
            record("kill -9 at half way, both runs", size)

        with create_scratch_directory() as output_directory:
            hub.fault = faults.one_in(5, seed=0)
            project = Project(output_directory, hub.env, source=REPO, assignment=hot)
            project.run()
            check_experts(project, pair.source)
            record("a fault on one request in five", size)
    print_table("Bytes served; each result is exact", ("", "MB needed", "served / needed"), rows)


if __name__ == "__main__":
    main()
