"""The `verify` and `report` stages on local directories, against eager torch on the same cores."""

import sys
from pathlib import Path

from benchmarks.harness import (
    create_scratch_directory,
    prepare_large_glm,
    print_table,
    time_command,
    time_workflow,
    warm_page_cache,
)
from testbed.project import HOTSLICE, Project


def verify_eagerly(experts: Path, reference: Path) -> None:
    from safetensors import safe_open

    from benchmarks.todays_script import compute_eager_cosine
    from testbed.checkpoints import read_weight_map

    weight_map = read_weight_map(reference)
    shards = {shard: safe_open(reference / shard, "pt") for shard in set(weight_map.values())}
    for path in experts.glob("*.safetensors"):
        file = safe_open(path, "pt")
        for name in filter(weight_map.__contains__, file.keys()):
            stored = (file.get_tensor(name + suffix) for suffix in ("", "_scale", "_scale_2"))
            assert compute_eager_cosine(*stored, shards[weight_map[name]].get_tensor(name)) > 0.98


def main() -> None:
    pair, hot = prepare_large_glm()
    with create_scratch_directory() as directory:
        project = Project(directory, source=pair.source, reference=pair.reference, assignment=hot)
        project.run()
        experts = project.results / "experts"
        script = [sys.executable, "-m", "benchmarks.verify", experts, pair.reference]
        runs = []
        for _ in range(2):
            warm_page_cache(experts, pair.reference)
            runs.append((time_workflow(project, "--forcerun", "verify"), time_command(script)))
        workflow, baseline = map(min, zip(*runs, strict=True))
        check = time_command([HOTSLICE, "check", project.results])
        sha256sum = time_command(["sha256sum", "-c", "SHA256SUMS"], cwd=project.results)
        openssl = time_command(["openssl", "sha256", *experts.iterdir()])
    row = (
        workflow.seconds,
        baseline.seconds,
        baseline.seconds / workflow.seconds,
        workflow.memory["verify"] / 1e6,
    )
    print_table(
        "360 projections, every row", ("hotslice, s", "eager torch, s", "ratio", "peak MB"), [row]
    )
    costs = {"hotslice check": check, "openssl sha256": openssl, "sha256sum -c": sha256sum}
    rows = [(name, cost.seconds, cost.seconds / check.seconds) for name, cost in costs.items()]
    print_table("Rereading 2.5 GB", ("", "s", "times hotslice"), rows)


if __name__ == "__main__":
    verify_eagerly(*map(Path, sys.argv[1:])) if sys.argv[1:] else main()
