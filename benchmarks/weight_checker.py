"""Time each action of WeightChecker beside the plain torch and hashlib way of doing it.

python -m benchmarks.weight_checker [--experts 16] [--repeats 3] [--device cpu]
"""

import argparse
import hashlib
import timeit
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from tabulate import tabulate
from torch import Tensor, nn

from hotslice import HotsliceError, WeightChecker

HIDDEN, INNER = 4096, 1024
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def build_model(experts: int, quantized: bool) -> nn.Module:
    """One layer of stacked experts, named as serving engines name them."""
    stacks = nn.Module()
    for stem, (rows, columns) in {"w13": (2 * INNER, HIDDEN), "w2": (HIDDEN, INNER)}.items():
        if quantized:
            scales = torch.rand(experts, rows, columns // 16) + 1
            tensors = {
                "weight": torch.randint(256, (experts, rows, columns // 2), dtype=torch.uint8),
                "weight_scale": scales.to(torch.float8_e4m3fn),
                "weight_scale_2": torch.full((experts,), 0.01),
            }
        else:
            tensors = {"weight": torch.randn(experts, rows, columns, dtype=torch.bfloat16)}
        for role, tensor in tensors.items():
            stacks.register_buffer(f"{stem}_{role}", tensor)
    return nn.Sequential(nn.ModuleDict({"experts": stacks}))


class BaselineChecker:
    """A baseline in plain torch and hashlib, for this model only."""

    def __init__(self, model: nn.Module) -> None:
        self.live = model.state_dict()
        self.saved: dict[str, Tensor] = {}

    def snapshot(self) -> None:
        self.saved = {name: tensor.to("cpu", copy=True) for name, tensor in self.live.items()}

    def reset_tensors(self) -> None:
        for tensor in self.live.values():
            if tensor.dtype == torch.uint8:
                tensor.random_()
            else:
                tensor.copy_(torch.rand(tensor.shape, device=tensor.device))

    def compare(self) -> list[tuple[float, float, int]]:
        differences = []
        for before, after in zip(_iter_values(self.saved), _iter_values(self.live), strict=True):
            before = before.to(after.device)
            if not torch.equal(before, after):
                errors = (before.float() - after.float()).abs()
                differences.append(
                    (float(errors.max()), float(errors.mean()), int((errors > 0).sum()))
                )
        return differences

    def checksum(self) -> list[str]:
        return [
            hashlib.sha256(values.bfloat16().view(torch.uint8).cpu().numpy().data).hexdigest()
            for values in _iter_values(self.live)
        ]


def _iter_values(tensors: dict[str, Tensor]) -> Iterator[Tensor]:
    for name in (name for name in tensors if name.endswith("_weight")):
        for expert, weight in enumerate(tensors[name]):
            if weight.dtype == torch.uint8:
                codes = torch.stack([weight & 15, weight >> 4], -1).view(len(weight), -1, 16)
                scales = tensors[f"{name}_scale"][expert].float()
                scales *= tensors[f"{name}_scale_2"][expert]
                weight = (E2M1.to(weight.device)[codes.int()] * scales[..., None]).flatten(1)
            yield weight


def measure_best_time(action: Callable[[], object], repeats: int, device: torch.device) -> float:
    def run() -> None:
        with suppress(HotsliceError):
            action()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    return min(timeit.repeat(run, number=1, repeat=repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()

    steps = {
        "snapshot": "snapshot",
        "compare, all equal": "compare",
        "checksum": "checksum",
        "reset_tensors": "reset_tensors",
        "compare, all different": "compare",
    }
    rows = []
    for name in ("bf16", "nvfp4"):
        model = build_model(options.experts, name == "nvfp4").to(options.device)
        checkers = BaselineChecker(model), WeightChecker(model)
        for step, action in steps.items():
            plain, hotslice_seconds = (
                measure_best_time(getattr(checker, action), options.repeats, options.device)
                for checker in checkers
            )
            rows.append((name, step, plain, hotslice_seconds, plain / hotslice_seconds))
    weights = options.experts * 3 * HIDDEN * INNER
    print(f"{weights:,} weights on {options.device}; threads: {torch.get_num_threads()}")
    print(tabulate(rows, ["format", "action", "plain s", "hotslice s", "ratio"], floatfmt=".3f"))


if __name__ == "__main__":
    main()
