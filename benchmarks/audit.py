"""The cost of an audit of GLM-shaped pairs behind the loopback Hub.

`bytes` counts what is fetched, `speed` times the command against `hf download` of both
checkpoints, `plan` plans GLM-5.2 at its real size, and `counts` audits a pair with its counts of
layers, experts and shards.
"""

import sys
from pathlib import Path

from benchmarks.harness import (
    GBIT,
    NETWORK,
    create_scratch_directory,
    prepare_checkpoint,
    print_table,
    run_cases,
    time_command,
    time_workflow,
)
from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.storage.location import parse_location
from hotslice.verify.audit.plan import plan_audit
from testbed.checkpoints import Pair
from testbed.hub import LoopbackHub
from testbed.project import Project

REPOSITORIES = {"source": "org/nvfp4", "reference": "org/bf16"}
GLM_MATRICES = {"hidden": 6144, "inner": 2048}
# 282 shards of about 5 GB hold 1.5 TB. A quantization has fewer, so this is an upper bound.
GLM_COUNTS = {"layers": 75, "experts": 256, "first_layer": 3, "mtp": True, "shards": 282}
ANONYMOUS_QUOTA, CONNECTION_COUNT = 3000, 32


def open_hub(pair: Pair, **options: float) -> LoopbackHub:
    return LoopbackHub(dict(zip(REPOSITORIES.values(), pair, strict=True)), **options)


def sum_sizes(pair: Pair) -> int:
    return sum(path.stat().st_size for side in pair for path in side.iterdir())


def require_pass(project: Project) -> None:
    assert {row["status"] for row in project.read_table("audit.tsv")} == {"pass"}


def count_bytes() -> None:
    pair = prepare_checkpoint("audit-small", layers=2, experts=12, shards=4, **GLM_MATRICES)
    rows = []
    for whole_count in (0, 10):
        with create_scratch_directory() as directory, open_hub(pair) as hub:
            verify = {"whole_tensors": whole_count}
            project = Project(directory, hub.env, **REPOSITORIES, verify=verify)
            cost = time_workflow(project, "audit")
            require_pass(project)
            fetched, peak = hub.log.bytes_served, max(cost.memory.values())
            rows.append((whole_count, fetched / 1e6, 100 * fetched / sum_sizes(pair), peak / 1e6))
    title = f"Audit of {sum_sizes(pair) / 1e9:.1f} GB"
    print_table(title, ("whole_tensors", "MB fetched", "%", "peak MB"), rows)


def compare_speed() -> None:
    """Both sides transfer real, incompressible weights. `hf download` needs 17 GB more disk."""
    pair = prepare_checkpoint("audit-large", layers=4, experts=52, shards=16, **GLM_MATRICES)
    with open_hub(pair, **NETWORK, link_rate=GBIT) as hub:
        with create_scratch_directory() as directory:
            Project(directory / "compile").run()  # numba compiles once for an installation.
            project = Project(directory, hub.env, **REPOSITORIES)
            audit = time_workflow(project, "audit")
            require_pass(project)
        fetched, download_seconds = hub.log.bytes_served, 0.0
        for repository in REPOSITORIES.values():
            with create_scratch_directory() as directory:
                hf = Path(sys.executable).with_name("hf")
                command = [hf, "download", repository, "--local-dir", directory]
                download_seconds += time_command(command, hub.env).seconds
    row = (audit.seconds, download_seconds, download_seconds / audit.seconds, fetched / 1e6)
    title = f"{sum_sizes(pair) / 1e9:.1f} GB at 1 Gbit/s"
    print_table(title, ("audit, s", "hf download, s", "ratio", "MB fetched"), [row])


def plan_real_size() -> None:
    """Only headers are read, so the files are sparse."""
    pair = prepare_checkpoint("audit-headers", **GLM_COUNTS, **GLM_MATRICES, sparse=True)
    with open_hub(pair) as hub:
        locations = (parse_location(hub.get_directory_url(name)) for name in REPOSITORIES.values())
        sides = [CheckpointMetadata(*read_index_and_headers(location)) for location in locations]
    overview = plan_audit(*sides, coverage=0.02, seed=1234, whole_count=10).overview
    costs = overview.source, overview.reference
    fetched, requests = sum(c.fetched_bytes for c in costs), sum(c.request_count for c in costs)
    row = {
        "parts": len(overview.part_names),
        "GB": fetched / 1e9,
        "%": 100 * fetched / sum_sizes(pair),
        "requests": requests,
        "s at 40 ms": requests * NETWORK["latency"] / CONNECTION_COUNT,
        "s at 1 Gbit/s": fetched / GBIT,
    }
    print_table("The plan at GLM-5.2's real size", list(row), [list(row.values())])


def run_real_counts() -> None:
    """The matrices are small, so that the pair takes 1.3 GB."""
    pair = prepare_checkpoint("audit-counts", **GLM_COUNTS, hidden=128, inner=64)
    with create_scratch_directory() as directory, open_hub(pair, quota=ANONYMOUS_QUOTA) as hub:
        project = Project(directory, hub.env, **REPOSITORIES)
        cost = time_workflow(project, "audit")
        require_pass(project)
        row = {
            "weights": len(project.read_table("audit.tsv")),
            "requests": len(hub.log),
            "resolves": hub.log.resolves,
            "429s": len(hub.log.where(status=429)),
            "CPU s": cost.cpu_seconds,
        }
    print_table("An audit at GLM-5.2's counts", list(row), [list(row.values())])
    print_table(
        "Its jobs", ("script", "peak MB"), [(n, size / 1e6) for n, size in cost.memory.items()]
    )


if __name__ == "__main__":
    cases = {"bytes": count_bytes, "speed": compare_speed}
    run_cases(__doc__, cases | {"plan": plan_real_size, "counts": run_real_counts})
