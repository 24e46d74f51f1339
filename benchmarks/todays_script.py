"""The one-off script that people write to fetch hot experts: the baseline for benchmarks.

    HF_ENDPOINT=... python -m benchmarks.todays_script org/model hot.json out --reference bf16

It uses nothing from hotslice, and imports torch only to verify.
"""

import argparse
import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.request import Request, urlopen

if TYPE_CHECKING:
    from torch import Tensor

THREADS = 16
MAX_GAP = 4 << 20
MIN_COSINE = 0.98
INDEX = "model.safetensors.index.json"
EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.")
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


@dataclass
class Region:
    url: str
    data_start: int
    start: int  # counted, like `end`, from `data_start`
    end: int
    path: Path
    tensors: dict[str, Any]


def open_range(url: str, start: int, end: int) -> HTTPResponse:
    return urlopen(Request(url, headers={"Range": f"bytes={start}-{end - 1}"}), timeout=60)


def plan_shard(url: str, names: list[str], directory: Path) -> list[Region]:
    with open_range(url, 0, 8) as response:
        data_start = 8 + int.from_bytes(response.read(), "little")
    with open_range(url, 8, data_start) as response:
        header = json.load(response)
    regions: list[Region] = []
    for name in sorted(names, key=lambda name: header[name]["data_offsets"]):
        start, end = header[name]["data_offsets"]
        if not regions or start - regions[-1].end > MAX_GAP:
            regions.append(Region(url, data_start, start, end, directory / f"{start}.bin", {}))
        regions[-1].end = end
        regions[-1].tensors[name] = header[name]
    return regions


def download(region: Region) -> None:
    region.path.parent.mkdir(parents=True, exist_ok=True)
    start, end = region.data_start + region.start, region.data_start + region.end
    with open_range(region.url, start, end) as response, region.path.open("wb") as file:
        shutil.copyfileobj(response, file, 1 << 20)


def fetch(repo: str, hot: dict[str, list[int]], output_directory: Path) -> list[Region]:
    base = f"{os.environ['HF_ENDPOINT']}/{repo}/resolve/main"
    with urlopen(f"{base}/{INDEX}", timeout=60) as response:
        weight_map = json.load(response)["weight_map"]
    shards: dict[str, list[str]] = {}
    for name, shard in weight_map.items():
        if (match := EXPERT.match(name)) and int(match[2]) in hot.get(match[1], ()):
            shards.setdefault(shard, []).append(name)
    with ThreadPoolExecutor(THREADS) as pool:
        plans = pool.map(
            lambda s: plan_shard(f"{base}/{s}", shards[s], output_directory / s), shards
        )
        regions = [region for plan in plans for region in plan]
        list(pool.map(download, regions))
    return regions


def dequantize_eagerly(codes: "Tensor", scales: "Tensor", global_scale: "Tensor") -> "Tensor":
    """NVFP4's `weight`, `weight_scale` and `weight_scale_2` as a float32 matrix."""
    import torch

    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).view(len(codes), -1, 16)
    values = torch.tensor(E2M1, device=codes.device)[nibbles.long()]
    return (values * (scales.float() * global_scale).unsqueeze(-1)).flatten(1)


def compute_eager_cosine(
    codes: "Tensor", scales: "Tensor", global_scale: "Tensor", reference: "Tensor"
) -> float:
    """Table look-up, scale, float32 cosine."""
    values = dequantize_eagerly(codes, scales, global_scale).flatten()
    original = reference.float().flatten()
    return float(values @ original / (values.norm() * original.norm()))


def verify(regions: list[Region], reference: Path) -> dict[str, float]:
    import numpy as np
    import torch
    from safetensors import safe_open

    dtypes = {"U8": torch.uint8, "F8_E4M3": torch.float8_e4m3fn, "F32": torch.float32}
    regions_by_name = {name: region for region in regions for name in region.tensors}
    weight_map = json.loads((reference / INDEX).read_bytes())["weight_map"]
    shards = {shard: safe_open(reference / shard, "pt") for shard in set(weight_map.values())}

    def load(name: str) -> "Tensor":
        region = regions_by_name[name]
        entry = region.tensors[name]
        start, end = entry["data_offsets"]
        data = np.fromfile(region.path, np.uint8, end - start, offset=start - region.start)
        return torch.from_numpy(data).view(dtypes[entry["dtype"]]).view(entry["shape"])

    return {
        name: compute_eager_cosine(
            load(name),
            load(f"{name}_scale"),
            load(f"{name}_scale_2"),
            shards[weight_map[name]].get_tensor(name),
        )
        for name in regions_by_name
        if name.endswith(".weight")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Fetch hot experts the way a one-off script does.")
    parser.add_argument("repo")
    parser.add_argument("assignment", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--reference", type=Path, help="a local BF16 checkpoint to verify against")
    args = parser.parse_args()
    regions = fetch(args.repo, json.loads(args.assignment.read_bytes()), args.output_directory)
    print(f"{len(regions)} regions, {sum(r.end - r.start for r in regions)} bytes")
    if args.reference:
        cosines = verify(regions, args.reference).values()
        print(f"{len(cosines)} tensors, lowest cosine {min(cosines):.4f}")
        sys.exit(not all(cosine >= MIN_COSINE for cosine in cosines))


if __name__ == "__main__":
    main()
