"""Each public library call of `benchmarks.interfaces`, in this process."""

import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from benchmarks.harness import measure_best_time
from benchmarks.interfaces_commands import Timing
from hotslice import Checkpoint, WeightChecker, load_training_checkpoint
from testbed.checkpoints import Pair, locate_tensor

Action = Callable[[], object]


def compare_actions(action: Action, peer: str, peer_action: Action, repeats: int = 50) -> Timing:
    seconds, peer_seconds = (measure_best_time(a, repeats) for a in (action, peer_action))
    return Timing(seconds, peer, peer_seconds)


def time_checkpoint(pair: Pair) -> dict[str, Timing]:

    dense, quantized = Checkpoint(pair.reference), Checkpoint(pair.source)
    shard = pair.source / "model.safetensors"
    expert_names = list(dense.get_expert_tensors(0, 0))
    name = next(name for name in expert_names if ".down_proj." in name or ".w2." in name)
    file = safe_open(shard, "pt")
    files = {n: safe_open(locate_tensor(pair.reference, n)[0], "pt") for n in expert_names}
    norm, shards = "model.norm.weight", list(pair.reference.glob("*.safetensors"))
    keys = [(layer, expert, "down") for layer, ids in dense.experts.items() for expert in ids]
    weights = [weight.clone() for _, weight in dense.stream(keys)]

    def dequantize_eagerly() -> torch.Tensor:
        return file.get_tensor(name).bfloat16() * file.get_tensor(f"{name}_scale")

    return {
        "Checkpoint()": compare_actions(
            lambda: Checkpoint(pair.reference),
            "safe_open",
            lambda: [safe_open(path, "pt") for path in shards],
        ),
        "get_tensor, a norm": compare_actions(
            lambda: quantized.get_tensor(norm), "safetensors", lambda: file.get_tensor(norm)
        ),
        "get_expert, dense": compare_actions(
            lambda: dense.get_expert(0, 0, "down"),
            "safetensors",
            lambda: files[name].get_tensor(name),
        ),
        "get_expert, dense, and its sum": compare_actions(
            lambda: dense.get_expert(0, 0, "down").sum(),
            "safetensors",
            lambda: files[name].get_tensor(name).sum(),
        ),
        "get_expert_tensors": compare_actions(
            lambda: dense.get_expert_tensors(0, 0),
            "safetensors",
            lambda: {n: file.get_tensor(n) for n, file in files.items()},
        ),
        "get_expert, FP8": compare_actions(
            lambda: quantized.get_expert(0, 0, "down"), "eager torch", dequantize_eagerly
        ),
        "get_weight, FP8": compare_actions(
            lambda: quantized.get_weight(name), "eager torch", dequantize_eagerly
        ),
        "stream, and a sum of each": compare_actions(
            lambda: [weight.sum() for _, weight in dense.stream(keys)],
            "the sums alone",
            lambda: [weight.sum() for weight in weights],
            repeats=3,
        ),
    }


def time_weight_checker(model: torch.nn.Module) -> dict[str, Timing]:
    checker, tensors = WeightChecker(model), list(model.state_dict().values())
    copies = [tensor.clone() for tensor in tensors]
    arrays = [tensor.view(torch.uint8).numpy() for tensor in tensors]
    peers: dict[str, tuple[str, Action]] = {
        "snapshot": ("clone", lambda: [tensor.clone() for tensor in tensors]),
        "compare": ("torch.equal", lambda: all(map(torch.equal, tensors, copies))),
        "checksum": ("xxhash", lambda: [xxhash.xxh3_128_hexdigest(array) for array in arrays]),
        "reset_tensors": ("copy_", lambda: list(map(torch.Tensor.copy_, tensors, copies))),
    }
    return {
        f"WeightChecker.{action}": compare_actions(getattr(checker, action), *peer, repeats=2)
        for action, peer in peers.items()
    }


def time_training_loader(model: torch.nn.Module, directory: Path) -> Timing:
    with warnings.catch_warnings(action="ignore"):  # That there is no process group.
        dcp.save({"model": model.state_dict()}, checkpoint_id=directory, no_dist=True)
        return compare_actions(
            lambda: load_training_checkpoint(directory, lambda *_: model),
            "dcp.load",
            lambda: dcp.load({"model": model.state_dict()}, checkpoint_id=directory, no_dist=True),
            repeats=2,
        )


def time_calls(pair: Pair, directory: Path) -> dict[str, Timing]:
    model = AutoModelForCausalLM.from_pretrained(pair.reference, dtype=torch.bfloat16)
    timings = time_checkpoint(pair) | time_weight_checker(model)
    return timings | {"load_training_checkpoint": time_training_loader(model, directory)}
