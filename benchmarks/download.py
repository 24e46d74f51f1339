"""Whole commands against the loopback Hub: hotslice, hf download, aria2c and today's script."""

import sys
from pathlib import Path
from statistics import median

from benchmarks.harness import (
    GBIT,
    NETWORK,
    create_scratch_directory,
    monitor_core_loads,
    prepare_large_glm,
    print_table,
    run_cases,
    time_command,
    time_idle_snakemake,
    time_workflow,
    warm_page_cache,
)
from testbed.hub import LoopbackHub
from testbed.project import ROOT, Project

REPO = "org/glm"


def list_shard_urls(hub: LoopbackHub, source: Path) -> list[str]:
    names = sorted(path.name for path in source.glob("*.safetensors"))
    return [f"{hub.endpoint}/{REPO}/resolve/main/{name}" for name in names]


def measure_link_utilization() -> None:
    pair, hot = prepare_large_glm()
    rows = []
    for gbits, part_size in ((1, "auto"), (4, "auto"), (4, "4GB")):
        with (
            LoopbackHub({REPO: pair.source}, **NETWORK, link_rate=gbits * GBIT) as hub,
            create_scratch_directory() as output_directory,
        ):
            project = Project(
                output_directory, hub.env, source=REPO, assignment=hot, part_size=part_size
            )
            project.run("plan")
            hub.reset()
            warm_page_cache(pair.source)
            cost = time_workflow(project)
            weights = hub.log.where(origin="cdn")
            requested_bytes = project.read_json("report.json")["cost"]["source"]["bytes_wanted"]
            rows.append(
                (
                    gbits,
                    len(project.read_json("parts/index.json")["parts"]),
                    100 * requested_bytes / weights.seconds / (gbits * GBIT),
                    100 * (weights.bytes_served / requested_bytes - 1),
                    len(weights),
                    hub.log.resolves,
                    cost.memory["download"] / 1e6,
                )
            )
    columns = ("Gbit/s", "parts", "% of link", "% waste", "requests", "resolves", "peak MB")
    print_table("From the first byte of a weight to the last", columns, rows)


def measure_fixed_cost() -> None:
    """Whole fetches beside idle Snakemake runs. Each figure is the median of five."""
    pair, hot = prepare_large_glm()
    rows = []
    for assignment in (dict(list(hot.items())[:2]), hot):
        times, idle_times = [], []
        for _ in range(5):
            with (
                LoopbackHub({REPO: pair.source}, **NETWORK, link_rate=4 * GBIT) as hub,
                create_scratch_directory() as directory,
            ):
                project = Project(directory / "run", hub.env, source=REPO, assignment=assignment)
                warm_page_cache(pair.source)
                idle_times.append(time_idle_snakemake(directory).seconds)
                times.append(time_workflow(project).seconds)
                size = project.read_json("report.json")["cost"]["source"]["bytes_wanted"]
        seconds, link, idle = median(times), size / (4 * GBIT), median(idle_times)
        rows.append((size / 1e9, seconds, link, idle, (seconds - link) / idle))
    columns = ("GB", "s", "the link alone, s", "idle Snakemake, s", "the rest, in idle runs")
    print_table("A whole fetch at 4 Gbit/s", columns, rows)


def compare_commands(gbits: int, verified: bool) -> None:
    pair, hot = prepare_large_glm()
    reference = pair.reference if verified else None
    with LoopbackHub({REPO: pair.source}, **NETWORK, link_rate=gbits * GBIT) as hub:

        def build_commands(output_directory: Path) -> dict[str, list]:
            project = Project(output_directory, source=REPO, reference=reference, assignment=hot)
            script = [sys.executable, "-m", "benchmarks.todays_script", REPO]
            script += [output_directory / "hot.json", output_directory / "regions"]
            hf = Path(sys.executable).with_name("hf")
            # One connection a file: a signed URL refuses aria2c's further ranges.
            aria2c = [
                "aria2c",
                "-Z",
                "-j16",
                "-x1",
                "--file-allocation=none",
                "-d",
                output_directory,
            ]
            partial_downloads = {
                "hotslice": project.build_command("--directory", str(output_directory)),
                "today's script": [*script, *(["--reference", reference] if reference else [])],
            }
            full_downloads = {
                "hf download": [hf, "download", REPO, "--local-dir", output_directory / "model"],
                "aria2c": [*aria2c, *list_shard_urls(hub, pair.source)],
            }
            return partial_downloads if verified else partial_downloads | full_downloads

        times: dict[str, float] = {}
        with create_scratch_directory() as output_directory:
            names = list(build_commands(output_directory))
        # Short commands run twice, because one second of noise would change their ratio.
        for name in names * (2 if verified else 1):
            warm_page_cache(pair.source, *([reference] if reference else []))
            with create_scratch_directory() as output_directory:
                seconds = time_command(build_commands(output_directory)[name], hub.env).seconds
            times[name] = min(seconds, times.get(name, seconds))
    rows = [(name, seconds, seconds / times["hotslice"]) for name, seconds in times.items()]
    work = "every row verified against a local reference" if verified else "fetching"
    print_table(f"{gbits} Gbit/s, {work}", ("", "s", "times hotslice"), rows)


def measure_cpu_per_gb(tls: bool) -> None:
    """The best of three runs each, as the cost of fresh memory varies from run to run."""
    pair, hot = prepare_large_glm()

    def time_download_jobs(project: Project) -> float:
        parts = project.read_json("parts/index.json")["parts"]
        job = [sys.executable, ROOT / "scripts" / "download.py", project.results]
        seconds = sum(time_command([*job, part], hub.env).cpu_seconds for part in parts)
        return seconds / sum(part["size"] for part in parts.values())

    def time_curl_and_openssl(project: Project) -> float:
        output_directory = project.directory / "shards"
        output_directory.mkdir()
        urls = list_shard_urls(hub, pair.source)[1:3]
        curl = time_command(["curl", "-sfL", "--remote-name-all", *urls], hub.env, output_directory)
        digest = time_command(["openssl", "sha256", *output_directory.iterdir()])
        size = sum(path.stat().st_size for path in output_directory.iterdir())
        return (curl.cpu_seconds + digest.cpu_seconds) / size

    costs = []
    with LoopbackHub({REPO: pair.source}, tls=tls) as hub:
        for baseline in (time_download_jobs, time_curl_and_openssl) * 3:
            # The same steps come before both, so that both find memory in the same state.
            with create_scratch_directory() as output_directory:
                project = Project(output_directory, hub.env, source=REPO, assignment=hot)
                project.run("plan")
                warm_page_cache(pair.source)
                costs.append(1e9 * baseline(project))
    hotslice_cost, baseline_cost = min(costs[0::2]), min(costs[1::2])
    columns = ("download jobs, s/GB", "curl and openssl, s/GB", "ratio")
    title = f"CPU time with no cap on the link, over {'TLS' if tls else 'HTTP'}"
    print_table(title, columns, [(hotslice_cost, baseline_cost, hotslice_cost / baseline_cost)])


def measure_core_utilization() -> None:
    """Several parts and no cap. The Hub runs on the same cores, and its time counts as busy."""
    pair, hot = prepare_large_glm()
    rows = []
    for tls in (False, True):
        with (
            LoopbackHub({REPO: pair.source}, tls=tls) as hub,
            create_scratch_directory() as output_directory,
        ):
            project = Project(
                output_directory, hub.env, source=REPO, assignment=hot, part_size="2GB"
            )
            project.run("plan")
            hub.reset()
            warm_page_cache(pair.source)
            with monitor_core_loads() as load_between:
                time_workflow(project)
            weights = hub.log.where(origin="cdn")
            loads = load_between(weights[0].start, weights[0].start + weights.seconds)
            rate = weights.bytes_served / weights.seconds / GBIT
            rows.append(("TLS" if tls else "HTTP", rate, len(loads), 100 * min(loads)))
    columns = ("", "Gbit/s", "cores", "% busy, the idlest")
    print_table("Four parts with no cap on the link, first byte to last", columns, rows)


CASES = {
    "link": measure_link_utilization,
    "fixed": measure_fixed_cost,
    "fetch": lambda: compare_commands(1, verified=False),
    "fetch4": lambda: compare_commands(4, verified=False),
    "verified": lambda: compare_commands(4, verified=True),
    "cpu": lambda: [measure_cpu_per_gb(tls) for tls in (False, True)],
    "cores": measure_core_utilization,
}


if __name__ == "__main__":
    run_cases(__doc__, CASES)
