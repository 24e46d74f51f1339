"""The small model that the workflow runs on when it is given no source."""

from pathlib import Path

import numpy as np

from hotslice.files import write_json
from hotslice.synthetic import Architecture, generate_experts, write_pair

MODEL = Architecture(layers=3, experts=8, hidden=128, inner=64)
HOT = {"1": [0, 3, 6], "2": [1, 2, 7], "3": [0, 4, 5]}


def write_demo(directory: Path) -> None:
    """Write `source` (NVFP4), `reference` (BF16) and `hot.json`, the same on every call."""
    generator = np.random.default_rng(0)
    write_pair(directory, MODEL, generate_experts(MODEL, generator), generator, shards=3)
    write_json(directory / "hot.json", HOT)
