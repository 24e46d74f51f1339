"""Synthetic checkpoints in GLM's layout: a ModelOpt NVFP4 source and its BF16 reference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import TensorSpec, serialize_file

from hotslice.checkpoint.shards import encode_index
from hotslice.files import write_bytes, write_json

BLOCK = 16
WEIGHT_STD = 0.02
_VOCABULARY, _HEADS, _HEAD_SIZE = 256, 2, 16
# Not taken from hotslice.formats: a mistake there must not cancel itself in these checkpoints.
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_E4M3 = np.array(
    [code / 512 if code < 8 else (8 + code % 8) * 2.0 ** (code // 8 - 10) for code in range(127)],
    np.float32,
)


class Tensor(NamedTuple):
    dtype: str  # as torch spells it; for a type that numpy lacks, the array holds the bits
    array: np.ndarray


class Projection(NamedTuple):
    original: Tensor
    codes: Tensor
    scales: Tensor
    global_scale: Tensor


Tensors = dict[str, Tensor]
Expert = dict[str, Projection]
Save = Callable[[Tensors, Path], None]


@dataclass(frozen=True)
class Architecture:
    layers: int  # those with experts, which follow `first_layer` dense ones
    experts: int
    hidden: int
    inner: int
    first_layer: int = 1
    mtp: bool = False
    model_type: str = "glm4_moe"

    @property
    def expert_layers(self) -> range:
        return range(self.first_layer, self.first_layer + self.layers + self.mtp)

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        up = (self.inner, self.hidden)
        return {"gate_proj": up, "up_proj": up, "down_proj": up[::-1]}

    @property
    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["Glm4MoeForCausalLM"],
            "model_type": self.model_type,
            "dtype": "bfloat16",
            "vocab_size": _VOCABULARY,
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "moe_intermediate_size": self.inner,
            "num_hidden_layers": self.first_layer + self.layers,
            "first_k_dense_replace": self.first_layer,
            "num_nextn_predict_layers": int(self.mtp),
            "num_attention_heads": _HEADS,
            "num_key_value_heads": _HEADS,
            "head_dim": _HEAD_SIZE,
            "n_routed_experts": self.experts,
            "n_shared_experts": 1,
            "num_experts_per_tok": min(max(self.experts // 4, 1), 8),
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "tie_word_embeddings": False,
        }


def generate_weights(generator: np.random.Generator, shape: int | tuple[int, ...]) -> np.ndarray:
    """Float32 values that BF16 holds exactly."""
    values = generator.standard_normal(shape, dtype=np.float32)
    values *= WEIGHT_STD
    values.view(np.uint32)[...] &= 0xFFFF0000
    return values


def to_bfloat16(values: np.ndarray) -> Tensor:
    return Tensor("bfloat16", (values.view(np.uint32) >> 16).astype(np.uint16))


def _find_nearest_code(grid: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
    """Round to the grid, with ties going to the even code."""
    midpoints = (grid[:-1] + grid[1:]) / 2
    midpoints[1::2] = np.nextafter(midpoints[1::2], 0)
    return np.searchsorted(midpoints, magnitudes).astype(np.uint8)


def quantize_nvfp4(weight: np.ndarray, peak: float) -> Projection:
    """Quantize float32 `[out, in]` values whose magnitudes reach `peak` at most."""
    global_scale = np.float32(peak) / (_E2M1[-1] * _E4M3[-1])
    blocks = np.abs(weight).reshape(len(weight), -1, BLOCK)
    ideal = blocks.max(axis=-1) / (_E2M1[-1] * global_scale)
    # As in ModelOpt, a block of zeros gets a scale of one.
    scales = _find_nearest_code(_E4M3, np.where(ideal > 0, ideal, 1)).clip(min=1)
    blocks /= (_E4M3[scales] * global_scale)[..., None]
    codes = _find_nearest_code(_E2M1, blocks).reshape(weight.shape)
    codes |= (weight < 0).view(np.uint8) << 3
    return Projection(
        to_bfloat16(weight),
        Tensor("uint8", codes[:, 0::2] | codes[:, 1::2] << 4),
        Tensor("float8_e4m3fn", scales),
        Tensor("float32", np.array(global_scale)),
    )


def quantize_expert(weights: dict[str, np.ndarray]) -> Expert:
    peaks = {name: float(np.abs(weight).max()) for name, weight in weights.items()}
    # Serving engines fuse gate and up, so the two must share one global scale.
    peaks["gate_proj"] = peaks["up_proj"] = max(peaks["gate_proj"], peaks["up_proj"])
    return {name: quantize_nvfp4(weight, peaks[name]) for name, weight in weights.items()}


def generate_experts(model: Architecture, generator: np.random.Generator) -> Iterator[Expert]:
    while True:
        shapes = model.projections.items()
        yield quantize_expert({name: generate_weights(generator, shape) for name, shape in shapes})


def save_file(tensors: Tensors, path: Path) -> None:
    """Write C-contiguous arrays with the stock serializer, which copies none of them."""
    specs = {
        name: TensorSpec(
            dtype=dtype, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes
        )
        for name, (dtype, array) in tensors.items()
    }
    serialize_file(specs, path, metadata={"format": "pt"})


def write_pair(
    directory: Path,
    model: Architecture,
    experts: Iterator[Expert],
    generator: np.random.Generator,
    *,
    shards: int,
    in_reference: Callable[[int, int], bool] | None = lambda layer, expert: True,
    save: Save = save_file,
) -> None:
    """Write `directory/source` and, unless `in_reference` is None, `directory/reference`."""
    source: Tensors = {}
    reference: Tensors = {}
    input_scales: Tensors = {}
    input_scale = Tensor("float32", np.array(0.004, np.float32))
    for layer, dense in _generate_dense_tensors(model, generator):
        source |= dense
        reference |= dense
        for expert in range(model.experts if layer in model.expert_layers else 0):
            for name, projection in next(experts).items():
                module = f"model.layers.{layer}.mlp.experts.{expert}.{name}"
                source[f"{module}.weight"] = projection.codes
                source[f"{module}.weight_scale"] = projection.scales
                source[f"{module}.weight_scale_2"] = projection.global_scale
                input_scales[f"{module}.input_scale"] = input_scale
                if in_reference and in_reference(layer, expert):
                    reference[f"{module}.weight"] = projection.original

    files = _split_shards(source, shards) | {"model-inputscales.safetensors": input_scales}
    config = model.config | {"quantization_config": _build_quantization_config(model)}
    write_checkpoint(directory / "source", files, config, save)
    if in_reference:
        write_checkpoint(
            directory / "reference", _split_shards(reference, shards), model.config, save
        )


def write_checkpoint(
    directory: Path, files: dict[str, Tensors], config: dict[str, Any], save: Save = save_file
) -> None:
    write_json(directory / "config.json", config, indent=True)
    for file, tensors in files.items():
        save(tensors, directory / file)
    size = sum(tensor.array.nbytes for tensors in files.values() for tensor in tensors.values())
    weight_map = {name: file for file, tensors in files.items() for name in tensors}
    write_bytes(directory / "model.safetensors.index.json", encode_index(weight_map, size))


def _split_shards(tensors: Tensors, count: int) -> dict[str, Tensors]:
    """Split into at most `count` files of like size, cutting only through an expert."""
    names = list(tensors)
    inside = np.flatnonzero(
        [".experts." in name and not name.endswith("gate_proj.weight") for name in names]
    )
    ends = np.cumsum([tensor.array.nbytes for tensor in tensors.values()])
    even = np.searchsorted(ends[inside], np.arange(1, count) * (ends[-1] / count))
    cuts = np.unique(inside[even[even < len(inside)]]).tolist()
    return {
        f"model-{number:05}-of-{len(cuts) + 1:05}.safetensors": {
            name: tensors[name] for name in names[start:stop]
        }
        for number, (start, stop) in enumerate(pairwise([0, *cuts, len(names)]), 1)
    }


def _generate_dense_tensors(
    model: Architecture, generator: np.random.Generator
) -> Iterator[tuple[int, Tensors]]:
    """All but the routed experts, by layer; what belongs to no layer comes under -1."""
    hidden, attention = model.hidden, _HEADS * _HEAD_SIZE
    # Matrices are windows on one run of noise, so that many large layers take no more memory.
    largest = hidden * max(model.inner, model.experts, _VOCABULARY)
    noise = to_bfloat16(generate_weights(generator, largest + (1 << 16))).array
    norm = to_bfloat16(np.ones(hidden, np.float32))

    def slice_matrix(rows: int, columns: int) -> Tensor:
        start = generator.integers(len(noise) - rows * columns)
        return Tensor("bfloat16", noise[start : start + rows * columns].reshape(rows, columns))

    yield -1, {"model.embed_tokens.weight": slice_matrix(_VOCABULARY, hidden)}
    for layer in range(model.expert_layers.stop):
        tensors = {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm}
        tensors |= {
            f"self_attn.{name}_proj.weight": slice_matrix(attention, hidden) for name in "qkv"
        }
        tensors["self_attn.o_proj.weight"] = slice_matrix(hidden, attention)
        mlp = "mlp.shared_experts" if layer in model.expert_layers else "mlp"
        tensors |= {
            f"{mlp}.{name}.weight": slice_matrix(*s) for name, s in model.projections.items()
        }
        if layer in model.expert_layers:
            bias = Tensor("float32", generate_weights(generator, model.experts))
            tensors["mlp.gate.weight"] = slice_matrix(model.experts, hidden)
            tensors["mlp.gate.e_score_correction_bias"] = bias
        yield layer, {f"model.layers.{layer}.{name}": tensor for name, tensor in tensors.items()}
    yield -1, {"model.norm.weight": norm, "lm_head.weight": slice_matrix(_VOCABULARY, hidden)}


def _build_quantization_config(model: Architecture) -> dict[str, Any]:
    scheme = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": BLOCK}
    group = {"input_activations": scheme, "weights": scheme, "targets": ["Linear"]}
    dense_layers = [f"model.layers.{layer}.*" for layer in range(model.first_layer)]
    dense_modules = ["*.self_attn.*", "*.mlp.gate", "*.mlp.shared_experts.*"]
    return {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "group_size": BLOCK,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "model.embed_tokens", *dense_layers, *dense_modules],
    }
