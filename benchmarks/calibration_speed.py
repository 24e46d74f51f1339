"""Time the scoring of Granite's experts: hotslice, llm-compressor, and the matrix products alone.

    python -m benchmarks.calibration_speed --peer DIRECTORY [--tokens 16384]

envs/llm-compressor.txt says how to fill DIRECTORY. Both tools run as whole commands, on the same
tokens, and in the dtype that is fastest on this CPU.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from statistics import median

import torch

from benchmarks.calibration_text import (
    GRANITE,
    SEQUENCE_LENGTH,
    download_model,
    sample_sequences,
    write_sequences,
)
from benchmarks.harness import (
    create_scratch_directory,
    measure_best_time,
    print_table,
    time_command,
    time_workflow,
    warm_page_cache,
)
from hotslice.calibrate.devices import choose_compute_settings
from testbed.project import ROOT, Project


def time_matrix_products(model: Path, token_count: int, dtype: torch.dtype) -> float:
    """The linear layers' products at this machine's best rate, without attention's own."""
    config = json.loads((model / "config.json").read_text())
    width, expert_width = config["hidden_size"], config["intermediate_size"]
    key_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
    expert_values = config["num_experts_per_tok"] * 3 * width * expert_width
    layer_values = 2 * width * (width + key_width) + expert_values
    inputs, weight = torch.randn(4096, width).to(dtype), torch.randn(width, width).to(dtype)
    outputs = torch.empty_like(inputs)
    seconds = measure_best_time(lambda: torch.mm(inputs, weight.T, out=outputs), repeats=20)
    product_count = token_count * config["num_hidden_layers"] * layer_values
    return seconds * product_count / (len(inputs) * weight.numel())


def print_agreement(project: Project, report: Path) -> None:
    expected = [value for layer in json.loads(report.read_text())["saliency"] for value in layer]
    actual = [float(row["reap"]) for row in project.read_table("scores.tsv")]
    errors = [abs(a / e - 1) for a, e in zip(actual, expected, strict=True) if e]
    print(f"\n`reap` differs by {median(errors):.4%} at the median, and {max(errors):.2%} at most.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="where llm-compressor is; omit it to skip that")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--model", type=Path, help="a local copy of Granite")
    arguments = parser.parse_args()
    model = arguments.model or download_model(GRANITE)
    dtype = choose_compute_settings("cpu").dtype
    dtype_name = str(dtype).removeprefix("torch.")
    sequences = sample_sequences(model, arguments.tokens // SEQUENCE_LENGTH)
    token_count = sum(map(len, sequences))
    with create_scratch_directory() as directory:
        tokens, report = write_sequences(directory / "code.jsonl", sequences), directory / "a.json"
        calibration = {"text": [tokens], "held_out": [], "max_tokens": token_count, "device": "cpu"}
        project = Project(directory, source=model, calibration=calibration)
        warm_page_cache(model)
        costs = {"hotslice": time_workflow(project, "scores")}
        if arguments.peer:
            paths = [arguments.peer.resolve(), ROOT, *os.environ.get("PYTHONPATH", "").split(":")]
            command = ["-m", "benchmarks.calibration_peer", model, tokens, report, dtype_name]
            environment = {"PYTHONPATH": ":".join(map(str, paths))}
            costs["llm-compressor"] = time_command([sys.executable, *command], environment)
        products, seconds = time_matrix_products(model, token_count, dtype), costs["hotslice"][0]
        rows = [
            [name, c.seconds, c.seconds / seconds, c.cpu_seconds, sum(c.memory.values()) / 1e9]
            for name, c in costs.items()
        ]
        print_table(
            f"Scoring {token_count:,} tokens in {dtype_name} on {torch.get_num_threads()} threads",
            ["", "seconds", "relative to hotslice", "CPU seconds", "memory of all processes, GB"],
            [*rows, ["matrix products alone", products, products / seconds, None, None]],
        )
        if arguments.peer:
            print_agreement(project, report)


if __name__ == "__main__":
    main()
