"""`Checkpoint` beside one urllib request for each tensor, and its cache as it grows."""

import itertools
import os
import statistics
import time
import urllib.request
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from benchmarks.harness import (
    GBIT,
    NETWORK,
    create_scratch_directory,
    measure_best_time,
    prepare_checkpoint,
    prepare_large_glm,
    print_table,
    warm_page_cache,
)
from testbed.checkpoints import locate_tensor
from testbed.process import serve_in_process

REPO = "org/bf16"
NAMES = ("gate_proj", "up_proj", "down_proj")


def measure_median_time(action: Callable[..., object], keys: Iterable[tuple]) -> float:
    times = []
    for key in keys:
        start_time = time.perf_counter()
        action(*key)
        times.append(time.perf_counter() - start_time)
    return statistics.median(times)


def benchmark_fetching(hub, reference: Path, keys: list[tuple]) -> None:
    from hotslice import Checkpoint

    ranges = {
        k: locate_tensor(reference, "model.layers.{}.mlp.experts.{}.{}.weight".format(*k))
        for k in keys
    }

    def fetch_with_urllib(*key: object) -> torch.Tensor:
        shard, start, length = ranges[key]
        url = f"{hub.endpoint}/{REPO}/resolve/main/{shard.name}"
        request = urllib.request.Request(
            url, headers={"Range": f"bytes={start}-{start + length - 1}"}
        )
        with urllib.request.urlopen(request) as response:
            return torch.frombuffer(bytearray(response.read()), dtype=torch.bfloat16)

    baseline_time = measure_median_time(fetch_with_urllib, keys[:8])
    with create_scratch_directory() as cache, Checkpoint(REPO, cache) as teacher:
        cold = measure_median_time(teacher.get_expert, keys[:20])
        start_time = time.perf_counter()
        streamed = sum(1 for _ in teacher.stream(keys[20:]))
        stream = (time.perf_counter() - start_time) / streamed
        times = {"urllib": baseline_time, "get_expert, cold": cold, "stream": stream}
        times["get_expert, warm"] = measure_median_time(teacher.get_expert, keys)
    rows = [(name, 1e3 * seconds, baseline_time / seconds) for name, seconds in times.items()]
    print_table("25 MB tensors at 4 Gbit/s", ("", "ms each", "times as fast"), rows)


def benchmark_full_cache(hub) -> None:
    from hotslice import Checkpoint

    hub.latency, hub.connection_rate, hub.link_rate = 0, None, None
    rows = []
    for count in (10, 20_000):
        with create_scratch_directory() as cache:
            experts = Checkpoint("org/many", cache).experts
            keys = [
                (layer, e, name) for layer, ids in experts.items() for e in ids for name in NAMES
            ]
            for _ in Checkpoint("org/many", cache).stream(keys[:count]):
                pass
            cache_size = sum(path.stat().st_size for path in cache.rglob("*.safetensors"))
            os.sync()
            teacher = Checkpoint("org/many", cache, cache_size=cache_size)
            read = measure_median_time(teacher.get_expert, keys[:10] * 30)
            insert = measure_median_time(teacher.get_expert, keys[count : count + 300])
        rows.append((count, 1e3 * read, 1e3 * insert))
    print_table(
        "A cache_size cache", ("entries", "warm read, ms", "fetch, insert and evict, ms"), rows
    )


def benchmark_dequantizing(source: Path) -> None:
    from safetensors import safe_open

    from benchmarks.todays_script import dequantize_eagerly
    from hotslice import Checkpoint

    name = "model.layers.1.mlp.experts.0.up_proj.weight"
    names = [name + end for end in ("", "_scale", "_scale_2")]
    files = [safe_open(locate_tensor(source, name)[0], "pt") for name in names]
    local = Checkpoint(source)
    hotslice_time = measure_best_time(lambda: local.get_expert(1, 0, "up"))
    baseline_time = measure_best_time(
        lambda: dequantize_eagerly(*map(safe_open.get_tensor, files, names)).bfloat16()
    )
    columns = ("get_expert, ms", "safetensors and eager torch, ms", "ratio")
    print_table(
        "A local NVFP4 projection",
        columns,
        [(1e3 * hotslice_time, 1e3 * baseline_time, baseline_time / hotslice_time)],
    )


def benchmark_warm_reads(repo: str) -> None:
    """Each read maps the entry again and checks its digests."""
    from hotslice import Checkpoint

    with create_scratch_directory() as cache, Checkpoint(repo, cache) as checkpoint:
        layer = next(iter(checkpoint.experts))
        first, second, *_ = checkpoint.experts[layer]
        size = checkpoint.get_expert(layer, first, "up").nbytes
        checkpoint.get_expert_tensors(layer, second)
        rows = [
            (name, size / 1e9 / measure_median_time(checkpoint.get_expert, [(layer, e, "up")] * 50))
            for e, name in ((first, "a projection"), (second, "a whole expert"))
        ]
    print_table(f"A warm read of {size / 1e6:.0f} MB", ("the entry holds", "GB/s"), rows)


def benchmark_local_reads(directory: Path) -> None:
    from safetensors import safe_open

    from hotslice import Checkpoint

    checkpoint, rows = Checkpoint(directory), []
    expert = min(checkpoint.experts[1])
    projection = f"model.layers.1.mlp.experts.{expert}.up_proj.weight"
    for method, arguments, name in [
        (checkpoint.get_tensor, ("model.norm.weight",), "model.norm.weight"),
        (checkpoint.get_expert, (1, expert, "up"), projection),
    ]:
        file = safe_open(locate_tensor(directory, name)[0], "pt")
        seconds = measure_median_time(method, [arguments] * 1000)
        baseline_time = measure_median_time(file.get_tensor, [(name,)] * 1000)
        rows.append((method.__name__, 1e6 * seconds, 1e6 * baseline_time, seconds / baseline_time))
    print_table("A local dense tensor", ("", "hotslice, us", "safetensors, us", "ratio"), rows)


def main() -> None:
    pair, hot = prepare_large_glm()
    many = prepare_checkpoint("many", layers=28, experts=256, hidden=32, inner=16)
    keys = [(int(layer), e, name) for layer, ids in hot.items() for e in ids for name in NAMES]
    repos = {REPO: pair.reference, "org/many": many.reference}
    warm_page_cache(pair.reference)
    with serve_in_process(repos, **NETWORK, link_rate=4 * GBIT) as hub:
        os.environ.update(hub.env)  # The Hub's client reads this once, as it is imported.
        benchmark_fetching(hub, pair.reference, list(itertools.islice(keys, 140)))
        benchmark_full_cache(hub)
        benchmark_warm_reads(REPO)
    benchmark_dequantizing(pair.source)
    benchmark_local_reads(pair.reference)


if __name__ == "__main__":
    main()
