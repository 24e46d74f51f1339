"""Time each command and library call on a small and a large model, beside its limit or its peer.

    python -m benchmarks.interfaces [--inputs small large] [--groups commands calls]

No other benchmark uses these models: a tiny Mixtral, and 1.4 GB of Qwen3-30B-A3B's matrices. Each
is a local directory in BF16, with a second one whose experts are quantized to FP8.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from benchmarks.harness import create_scratch_directory, print_table, warm_page_cache
from benchmarks.interfaces_calls import time_calls
from benchmarks.interfaces_commands import Timing, time_commands
from testbed.checkpoints import Pair, read_tensors, save_checkpoint
from testbed.families import save_tiny
from testbed.quantizers import QUANTIZERS

GROUPS = {"commands": time_commands, "calls": time_calls}


def save_mixtral(directory: Path) -> None:
    save_tiny("mixtral", directory, torch.bfloat16)


def save_qwen(directory: Path) -> None:
    config = Qwen3MoeConfig(
        num_hidden_layers=4, num_experts=32, num_experts_per_tok=4, vocab_size=8192
    )
    torch.manual_seed(0)
    model = Qwen3MoeForCausalLM._from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(directory, max_shard_size="400MB")


INPUTS = {"small": save_mixtral, "large": save_qwen}


def quantize_experts(original: Path, output_directory: Path) -> Path:
    tensors, ignored = {}, []
    for name, tensor in read_tensors(original).items():
        module = name.removesuffix(".weight")
        if ".experts." in name:
            quantized = QUANTIZERS["ct_fp8_channel"](tensor)
            tensors |= {f"{module}.{role}": value for role, value in quantized.tensors.items()}
        else:
            tensors[name] = tensor
            ignored.append(module)
    config = json.loads((original / "config.json").read_bytes())
    config["quantization_config"] = quantized.config | {"ignore": ignored}
    return save_checkpoint(output_directory, tensors, **config)


def time_input(name: str, groups: list[str]) -> dict[str, Timing]:
    timings = {}
    with create_scratch_directory() as directory:
        original = directory / "original"
        INPUTS[name](original)
        pair = Pair(quantize_experts(original, directory / "quantized"), original)
        for group in groups:
            warm_page_cache(*pair)
            timings |= GROUPS[group](pair, directory / group)
    return timings


def format_time(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{factor * seconds:.3g} {unit}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    options = parser.parse_args()
    columns, rows = ["", "beside"], {}
    for name in options.inputs:
        columns += [name, "beside", "ratio"]
        for interface, (seconds, peer, peer_seconds) in time_input(name, options.groups).items():
            row = rows.setdefault(interface, [interface, peer])
            row += [format_time(seconds), format_time(peer_seconds), seconds / peer_seconds]
    print_table("Interfaces", columns, list(rows.values()))


if __name__ == "__main__":
    main()
