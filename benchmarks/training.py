"""Time load_training_checkpoint beside `dcp.load`, each filling a model that exists already.

python -m benchmarks.training
"""

import warnings
from collections.abc import Iterator

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from benchmarks.harness import create_scratch_directory, measure_best_time, print_table
from hotslice import load_training_checkpoint

# Each is 400 MB of float32.
COUNTS_AND_WIDTHS = [(24, 2048), (1500, 256)]


def compare_loaders(count: int, width: int) -> Iterator[list[object]]:
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))
    # Neither side reads the optimizer's values, but both parse its entries in the metadata.
    optim = {key: {name: torch.zeros(1) for name in "abc"} for key in model.state_dict()}
    with create_scratch_directory() as directory:
        dcp.save(
            {"model": model.state_dict(), "optim": optim}, checkpoint_id=directory, no_dist=True
        )
        for dtype in (torch.float32, torch.bfloat16):
            model.to(dtype)
            baseline_time = measure_best_time(
                lambda: dcp.load(
                    {"model": model.state_dict()}, checkpoint_id=directory, no_dist=True
                )
            )
            hotslice_time = measure_best_time(
                lambda: load_training_checkpoint(directory, lambda *_: model)
            )
            yield [f"{count:,} of {width} x {width}", dtype, baseline_time, hotslice_time]


def main() -> None:
    with warnings.catch_warnings(action="ignore"):  # That there is no process group.
        rows = [row for size in COUNTS_AND_WIDTHS for row in compare_loaders(*size)]
    columns = ["tensors", "model", "dcp.load, s", "hotslice, s"]
    print_table("Loading a training checkpoint from the page cache", columns, rows)


if __name__ == "__main__":
    main()
