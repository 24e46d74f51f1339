"""A download over TLS with no rate limit. It uses no GPU, only the many cores beside one."""

import json
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.numpy import save_file

import hotslice
from benchmarks.harness import GBIT, create_scratch_directory, print_table, time_command
from testbed.gpu_compat import prepare_interpreter
from testbed.process import serve_in_process

REPO = "org/model"
LAYER_COUNT, EXPERT_COUNT = 16, 4
PROJECTION_SHAPES = {"gate_proj": (2048, 6144), "up_proj": (2048, 6144), "down_proj": (6144, 2048)}


def write_checkpoint(directory: Path) -> list[Path]:
    """Write 4.8 GB of float16 experts, a shard for each layer, and return the shards."""
    values = np.random.default_rng(0).random(2048 * 6144, np.float32).astype(np.float16)
    weight_map = {}
    for layer in range(LAYER_COUNT):
        tensors = {
            f"model.layers.{layer}.mlp.experts.{expert}.{projection}.weight": values.reshape(shape)
            for expert in range(EXPERT_COUNT)
            for projection, shape in PROJECTION_SHAPES.items()
        }
        shard = f"model-{layer + 1:05}-of-{LAYER_COUNT:05}.safetensors"
        save_file(tensors, directory / shard)
        weight_map |= dict.fromkeys(tensors, shard)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (directory / "config.json").write_text(json.dumps({"num_experts": EXPERT_COUNT}))
    return sorted(directory.glob("*.safetensors"))


def time_hotslice(url: str, connection_count: int) -> tuple[float, float]:
    """Return the wall-clock and CPU seconds to download, hash and store every expert."""
    with (
        create_scratch_directory() as cache,
        hotslice.Checkpoint(url, cache, connections=connection_count) as checkpoint,
    ):
        keys = [
            (layer, expert, projection)
            for layer, experts in checkpoint.experts.items()
            for expert in experts
            for projection in PROJECTION_SHAPES
        ]
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        for _ in checkpoint.stream(keys, dtype=torch.float16, ahead="2GB"):
            pass
        return time.perf_counter() - start_time, time.process_time() - start_cpu_time


def measure_tls_download() -> None:
    prepare_interpreter()
    with create_scratch_directory() as source:
        shards = write_checkpoint(source)
        os.sync()
        with (
            serve_in_process({REPO: source}, tls=True) as hub,
            mock.patch.dict(os.environ, hub.env),
        ):
            url = hub.get_directory_url(REPO)
            costs = {f"hotslice, {n} connections": time_hotslice(url, n) for n in (8, 32)}
            if shutil.which("curl"):
                with create_scratch_directory() as output_directory:
                    command = [
                        "curl",
                        "-sf",
                        "--parallel",
                        "--parallel-immediate",
                        "--remote-name-all",
                    ]
                    command += [f"{url.rstrip('/')}/{shard.name}" for shard in shards]
                    costs["curl --parallel, with no hash"] = time_command(
                        command, cwd=output_directory
                    )[:2]
        size = sum(shard.stat().st_size for shard in shards)
    rows = [(name, size / seconds / GBIT, cpu / seconds) for name, (seconds, cpu) in costs.items()]
    print_table(
        "A download over TLS on loopback, with no rate limit", ("", "Gbit/s", "busy cores"), rows
    )


if __name__ == "__main__":
    measure_tls_download()
