"""GLM-shaped checkpoints of any size, and ways to read and damage them."""

import itertools
import json
import math
import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from hotslice import synthetic
from hotslice.synthetic import BLOCK, Architecture, Expert, Projection, Tensor, Tensors

if TYPE_CHECKING:
    import torch

INDEX = "model.safetensors.index.json"
# About this many values are drawn and quantized; a larger model's experts overlap.
FRESH_VALUES = 1 << 26
# In the order in which the stock serializer lays them out.
_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "uint8": "U8"}
_EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.")

Assignment = Mapping[Any, Collection[int]]  # layers as numbers or, as in JSON, as text


class Pair(NamedTuple):
    source: Path
    reference: Path


def write_glm_pair(
    directory: Path,
    *,
    layers: int = 2,
    experts: int = 8,
    hidden: int = 128,
    inner: int = 64,
    shards: int = 3,
    first_layer: int = 1,
    mtp: bool = False,
    seed: int = 0,
    reference: bool | Assignment = True,
    sparse: bool = False,
    model_type: str = "glm4_moe",
) -> Pair:
    """Write an NVFP4 checkpoint and its BF16 original.

    `layers` layers of experts follow `first_layer` dense ones, and `mtp` adds one more. An expert
    straddles every cut between `shards`; the input scales have a further file. `reference` may
    name the only experts to write there. `sparse` files hold headers, then a hole. With a
    `model_type` that transformers does not know, pruning skips the seconds of its load check.
    """
    model = Architecture(layers, experts, hidden, inner, first_layer, mtp, model_type)
    generator = np.random.default_rng(seed)
    group = math.ceil(len(model.expert_layers) * experts * 3 * hidden * inner / FRESH_VALUES)
    values = synthetic.generate_experts(model, generator)
    if sparse:
        values = itertools.repeat(next(values))
    elif group > 1:
        values = _generate_overlapping_experts(model, generator, group)
    selected = None if isinstance(reference, bool) else _list_pairs(reference)
    synthetic.write_pair(
        directory,
        model,
        values,
        generator,
        shards=shards,
        in_reference=(lambda *key: selected is None or key in selected) if reference else None,
        save=_save_header if sparse else synthetic.save_file,
    )
    return Pair(directory / "source", directory / "reference")


def _generate_overlapping_experts(
    model: Architecture, generator: np.random.Generator, group: int
) -> Iterator[Expert]:
    """Experts that are views, each a block further along, of one quantized run of noise.

    At any one position two experts hold independent values, so they are uncorrelated.
    """
    blocks = model.hidden * model.inner // BLOCK
    while True:
        runs = {}
        for name in model.projections:
            run = synthetic.generate_weights(generator, (blocks + group, BLOCK))
            # Every view must hold the peak that sets the global scale.
            peak = np.abs(run[group:blocks]).max()
            runs[name] = run.clip(-peak, peak, out=run)
        quantized = synthetic.quantize_expert(runs)
        for start in range(group):
            yield {
                name: _slice_projection(quantized[name], slice(start, start + blocks), rows)
                for name, (rows, _) in model.projections.items()
            }


def _slice_projection(run: Projection, blocks: slice, rows: int) -> Projection:
    original, codes, scales = (
        Tensor(dtype, array[blocks].reshape(rows, -1)) for dtype, array in run[:3]
    )
    return Projection(original, codes, scales, run.global_scale)


def _save_header(tensors: Tensors, path: Path) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for dtype, code in _DTYPES.items():
        for name in sorted(name for name, tensor in tensors.items() if tensor.dtype == dtype):
            array = tensors[name].array
            start, end = end, end + array.nbytes
            header[name] = {"dtype": code, "shape": array.shape, "data_offsets": (start, end)}
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def _list_pairs(assignment: Assignment) -> set[tuple[int, int]]:
    return {(int(layer), expert) for layer, ids in assignment.items() for expert in ids}


def sample_hot_experts(pair: Pair, share: float = 0.3, seed: int = 0) -> dict[str, list[int]]:
    """An assignment that takes this share of each layer's experts, the MTP layer aside."""
    config = json.loads((pair.source / "config.json").read_bytes())
    ids, generator = range(config["n_routed_experts"]), random.Random(seed)
    return {
        str(layer): sorted(generator.sample(ids, max(round(share * len(ids)), 1)))
        for layer in range(config["first_k_dense_replace"], config["num_hidden_layers"])
    }


def read_weight_map(directory: Path) -> dict[str, str]:
    return json.loads((directory / INDEX).read_bytes())["weight_map"]


def list_expert_tensors(directory: Path, assignment: Assignment) -> set[str]:
    selected = _list_pairs(assignment)
    matches = filter(None, map(_EXPERT.match, read_weight_map(directory)))
    return {match.string for match in matches if (int(match[1]), int(match[2])) in selected}


def read_tensors(directory: Path) -> dict[str, "torch.Tensor"]:
    """Every tensor of every shard, through stock safetensors."""
    from safetensors.torch import load

    shards = sorted(directory.rglob("*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in load(shard.read_bytes()).items()}


def read_raw(directory: Path) -> dict[str, dict[str, Any]]:
    """The same without torch, and ready for `==`: each tensor's `dtype`, `shape` and `data`."""
    from safetensors import deserialize

    shards = sorted(directory.rglob("*.safetensors"))
    return dict(entry for shard in shards for entry in deserialize(shard.read_bytes()))


def locate_tensor(directory: Path, name: str) -> tuple[Path, int, int]:
    """A tensor's shard, first byte and length."""
    shard = directory / (
        read_weight_map(directory)[name] if (directory / INDEX).exists() else "model.safetensors"
    )
    with shard.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, end = header[name]["data_offsets"]
        return shard, file.tell() + start, end - start


def edit_tensor(
    directory: Path, name: str, edit: Callable[[np.ndarray], np.ndarray], dtype: Any = np.uint8
) -> None:
    """Overwrite a tensor in its shard with what `edit` makes of its bytes, seen flat as `dtype`.

    For example, `edit_tensor(source, name, lambda scale: 2 * scale, np.float32)`.
    """
    shard, start, length = locate_tensor(directory, name)
    edited = edit(np.fromfile(shard, np.uint8, length, offset=start).view(dtype)).tobytes()
    if len(edited) != length:
        raise ValueError(f"{name} has {length} bytes, but the edit made {len(edited)}")
    with shard.open("r+b") as file:
        file.seek(start)
        file.write(edited)


def swap_experts(directory: Path, layer: int, one: int, other: int) -> None:
    for name in list_expert_tensors(directory, {layer: [one]}):
        twin = name.replace(f".experts.{one}.", f".experts.{other}.")
        places = locate_tensor(directory, twin), locate_tensor(directory, name)
        contents = [np.fromfile(shard, np.uint8, size, offset=at) for shard, at, size in places]
        for target, content in zip((name, twin), contents, strict=True):
            edit_tensor(directory, target, lambda _, content=content: content)  # type: ignore[misc]


def save_checkpoint(directory: Path, tensors: Mapping[str, "torch.Tensor"], **config: Any) -> Path:
    """A checkpoint of one shard, written by stock safetensors."""
    from safetensors.torch import save_file

    directory.mkdir(parents=True, exist_ok=True)
    own = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(own, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    return directory
