"""Start-up, and growth: the demo, `plan` on real-sized headers, and whole runs at two extremes."""

import random

from benchmarks.harness import (
    GBIT,
    NETWORK,
    create_scratch_directory,
    prepare_checkpoint,
    print_table,
    run_cases,
    time_command,
    time_idle_snakemake,
    time_workflow,
)
from testbed.checkpoints import sample_hot_experts
from testbed.hub import LoopbackHub
from testbed.project import HOTSLICE, Project

GLM = {"experts": 256, "first_layer": 3, "mtp": True}
HOT_PER_LAYER = 5642 / 75


def time_demo() -> None:
    with create_scratch_directory() as out:
        Project(out / "compile").run()
        idle = time_idle_snakemake(out)
        project = Project(out / "demo")
        costs = {"snakemake, nothing to do": idle, "demo": time_workflow(project)}
        costs["demo, nothing to do"] = time_workflow(project)
    rows = [(name, cost.seconds, cost.seconds / idle.seconds) for name, cost in costs.items()]
    print_table("Start-up", ("", "s", "ratio"), rows)


def time_plan() -> None:
    real = {**GLM, "hidden": 6144, "inner": 2048, "sparse": True, "reference": False}
    shapes = {
        "tiny": {"reference": False},
        "headers": {**real, "layers": 75, "shards": 86},
        "headers-x10": {**real, "layers": 759, "shards": 869},
    }
    rows = []
    for name, shape in shapes.items():
        pair = prepare_checkpoint(name, **shape)
        with create_scratch_directory() as out, LoopbackHub({"org/glm": pair.source}) as hub:
            project = Project(out, hub.env, source="org/glm", assignment=sample_hot_experts(pair))
            cost = time_workflow(project, "plan")
            inspect = time_command([HOTSLICE, "inspect", "org/glm"], hub.env)
            tensors = len(project.read_json("index.json")["weight_map"])
        ratio = cost.seconds / (rows[0][1] if rows else cost.seconds)
        rows.append(
            (tensors, cost.seconds, ratio, max(cost.memory.values()) / 1e6, inspect.seconds)
        )
    print_table("plan", ("tensors", "s", "times tiny", "peak MB", "inspect, s"), rows)


def time_whole_run(title: str, shape: dict, count: int) -> None:
    pair = prepare_checkpoint(title.replace(" ", "-"), **shape)
    all_experts = [(layer, e) for layer, ids in sample_hot_experts(pair, 1).items() for e in ids]
    hot: dict[str, list[int]] = {}
    for layer, expert in random.Random(0).sample(all_experts, count):
        hot.setdefault(layer, []).append(expert)
    repos = {"org/nvfp4": pair.source, "org/bf16": pair.reference}
    with (
        create_scratch_directory() as out,
        LoopbackHub(repos, **NETWORK, link_rate=4 * GBIT, quota=3000) as hub,
    ):
        project = Project(out, hub.env, source="org/nvfp4", reference="org/bf16", assignment=hot)
        cost, report = time_workflow(project), project.read_json("report.json")
        facts = (
            report["verdict"],
            cost.seconds,
            len(list(project.results.glob("logs/**/*.log"))),
            len(hub.log),
            hub.log.resolves,
            len(hub.log.where(status=429)),
            cost.open_files,
            time_workflow(project).seconds,
        )
    columns = ("verdict", "s", "jobs", "requests", "resolves", "429s", "open files", "rerun, s")
    print_table(f"{title}: {count:,} experts", columns, [facts])
    stages = report["cost"]["job_seconds"]
    memory = {**cost.memory, "select": cost.memory.get("select_experts", 0)}
    rows = [
        (stage, seconds, memory.get(stage, 0) / 1e6 or None) for stage, seconds in stages.items()
    ]
    print_table("Its stages", ("stage", "s, all jobs", "peak MB"), rows)


def time_many_experts() -> None:
    for layers in (15, 75):
        shape = {**GLM, "layers": layers, "hidden": 128, "inner": 64, "shards": 86 * layers // 75}
        time_whole_run(f"{layers} layers of small experts", shape, round(HOT_PER_LAYER * layers))


def time_large_experts() -> None:
    shape = {"layers": 1, "experts": 3, "hidden": 16384, "inner": 8192, "shards": 2}
    time_whole_run("very large experts", shape, 2)


CASES = {
    "demo": time_demo,
    "plan": time_plan,
    "many": time_many_experts,
    "large": time_large_experts,
}


if __name__ == "__main__":
    run_cases(__doc__, CASES)
