"""Each command of `benchmarks.interfaces`, as a whole process."""

import json
import os
import random
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import time_command, time_idle_snakemake
from hotslice import Checkpoint
from testbed.checkpoints import Pair
from testbed.project import HOTSLICE

_SEQUENCE_COUNT, _SEQUENCE_LENGTH = 16, 128
_COPYING = "idle Snakemake, cp, openssl"
_FORWARD_PASS = """
import json, sys, torch, transformers
from hotslice.calibrate.devices import choose_compute_settings
dtype = choose_compute_settings("cpu").dtype
model = transformers.AutoModel.from_pretrained(sys.argv[1], dtype=dtype)
with torch.inference_mode():
    model(torch.tensor([json.loads(line)["input_ids"] for line in open(sys.argv[2])]))
"""
_LIST_TENSORS = """
import sys, safetensors
with safetensors.safe_open(sys.argv[1], "numpy") as file:
    print([file.get_slice(name).get_shape() for name in file.keys()])
"""


class Timing(NamedTuple):
    seconds: float
    peer: str
    peer_seconds: float


def write_inputs(model: Path, directory: Path) -> None:
    """Write `hot.json` with half of the experts, and `tokens.jsonl` with random sequences."""
    checkpoint, generator = Checkpoint(model), random.Random(0)
    hot = {layer: ids[::2] for layer, ids in checkpoint.experts.items()}
    (directory / "hot.json").write_text(json.dumps(hot))
    vocabulary = range(checkpoint.config["vocab_size"])
    sequences = (generator.choices(vocabulary, k=_SEQUENCE_LENGTH) for _ in range(_SEQUENCE_COUNT))
    lines = (json.dumps({"input_ids": ids}) + "\n" for ids in sequences)
    (directory / "tokens.jsonl").write_text("".join(lines))


def list_files(*directories: Path) -> list[Path]:
    return [path for directory in directories for path in directory.rglob("*") if path.is_file()]


def time_commands(pair: Pair, directory: Path) -> dict[str, Timing]:
    directory.mkdir()
    write_inputs(pair.reference, directory)
    results, copy = directory / "results", directory / "copy"

    def time_process(*words: object) -> float:
        os.sync()
        return time_command(words, cwd=directory).seconds

    def time_python(*words: object) -> float:
        return time_process(sys.executable, "-c", *words)

    def time_writing(output: str, *words: object) -> Timing:
        seconds = time_process(HOTSLICE, *words)
        copying = time_process("cp", "-r", results / output, copy)
        hashing = time_process("openssl", "sha256", *list_files(copy))
        shutil.rmtree(copy)
        return Timing(seconds, _COPYING, idle + copying + hashing)

    def time_cleaning() -> Timing:
        time_process("cp", "-r", results / "experts", copy)
        deleting = time_process("rm", "-r", copy) + time_python("pass")
        for name in ("experts", "regions"):
            shutil.rmtree(results / name)
        return Timing(time_process(HOTSLICE, "clean", results), "Python's start, rm", deleting)

    def time_checking() -> Timing:
        lines = (results / "SHA256SUMS").read_text().splitlines()
        files = (results / line.split(maxsplit=1)[1] for line in lines)
        hashing = time_process("openssl", "sha256", *files)
        return Timing(time_process(HOTSLICE, "check", results), "openssl", hashing)

    time_process(HOTSLICE, "run")  # numba compiles once for an installation.
    shutil.rmtree(results)
    (directory / "idle").mkdir()
    idle = time_idle_snakemake(directory / "idle").seconds
    sides = pair.source, "--reference", pair.reference
    fetch = *sides, "--assignment", "hot.json"

    timings = {"plan": Timing(time_process(HOTSLICE, "plan", *fetch), "idle Snakemake", idle)}
    shutil.rmtree(results)
    timings["fetch"] = time_writing("experts", "fetch", *fetch)
    timings["fetch again"] = Timing(time_process(HOTSLICE, "fetch", *fetch), "idle Snakemake", idle)
    timings["check"] = time_checking()
    timings["regions"] = time_writing("regions", "run", results / "config.yaml", "regions")
    timings["clean"] = time_cleaning()
    shutil.rmtree(results)

    reading = time_process("cksum", *list_files(*pair))
    seconds = time_process(HOTSLICE, "audit", *sides)
    timings["audit"] = Timing(seconds, "idle Snakemake, cksum of both", idle + reading)
    shutil.rmtree(results)

    text = "--text", "tokens.jsonl", "--held-out", "--calibration.device", "cpu"
    forward_pass = time_python(_FORWARD_PASS, pair.reference, "tokens.jsonl")
    seconds = time_process(HOTSLICE, "calibrate", pair.reference, *text)
    timings["calibrate"] = Timing(seconds, "a forward pass in transformers", forward_pass)
    shutil.rmtree(results)

    timings["prune"] = time_writing("pruned", "prune", pair.reference, "--assignment", "hot.json")
    shutil.rmtree(results)
    timings["export"] = time_writing("exported", "export", pair.source, "--dtype", "bfloat16")
    shutil.rmtree(results)

    listing = time_python(_LIST_TENSORS, pair.source / "model.safetensors")
    seconds = time_process(HOTSLICE, "inspect", pair.source)
    timings["inspect"] = Timing(seconds, "a safetensors script", listing)
    importing = time_python("from transformers import PreTrainedModel")
    seconds = time_process(HOTSLICE, "probe", pair.source)
    timings["probe"] = Timing(seconds, "importing transformers", importing)
    return timings
