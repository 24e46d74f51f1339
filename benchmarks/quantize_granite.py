"""Quantize real Granite's experts with each format's library, to calibrate the verifier.

    python -m benchmarks.quantize_granite OUT [--formats ...] [--layers ...] [--experts ...]

Writes OUT/<format>/{model.safetensors,config.json}, holding routed experts only.
envs/calibration.txt lists the libraries to install.
"""

import argparse
import json
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import silu

from testbed.quantizers import (
    QUANTIZERS,
    Calibration,
    Quantized,
    apply_awq_clipping,
    compute_awq_factors,
)

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FOLDED_AWQ = "awq_int4_folded"
# These need each expert's real inputs and take seconds per expert, so they default to a sample.
CALIBRATED = ("gptq_int4_sym", "gptq_int4_asym", FOLDED_AWQ)
SAMPLED_LAYERS = (0, 6, 12, 18, 23)
SAMPLED_EXPERTS = range(0, 32, 4)
PASSAGES, PASSAGE_TOKENS = 8, 256

Expert = tuple[int, int]  # layer, expert
Matrices = dict[str, Tensor]  # by projection


def read_expert(checkpoint: Any, layer: int, expert: int) -> Matrices:
    block = f"model.layers.{layer}.block_sparse_moe"
    gate, up = checkpoint.get_slice(f"{block}.input_linear.weight")[expert].chunk(2)
    down = checkpoint.get_slice(f"{block}.output_linear.weight")[expert]
    return {"gate": gate, "up": up, "down": down}


@torch.no_grad()
def record_inputs(layers: Sequence[int]) -> dict[Expert, Tensor]:
    """Run Granite on Python's own manual and keep the hidden states routed to each expert."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    longest = sorted(topics.values(), key=len)[-PASSAGES:]
    batch = tokenizer(longest, truncation=True, max_length=PASSAGE_TOKENS, return_tensors="pt")
    model = AutoModel.from_pretrained(GRANITE, dtype=torch.float32)
    inputs: dict[Expert, Tensor] = {}

    def record(layer: int, experts: Any, arguments: tuple[Tensor, ...]) -> None:
        hidden, selected, _ = arguments
        for expert in range(experts.num_experts):
            inputs[layer, expert] = hidden[(selected == expert).any(-1)]

    for layer in layers:
        experts = model.layers[layer].block_sparse_moe.experts
        experts.register_forward_pre_hook(partial(record, layer))
    model(**batch, use_cache=False)
    return inputs


def compute_projection_inputs(weights: Matrices, hidden: Tensor) -> Matrices:
    inner = silu(hidden @ weights["gate"].float().T) * (hidden @ weights["up"].float().T)
    return {"gate": hidden, "up": hidden, "down": inner}


def fold_and_clip(weights: Matrices, inputs: Matrices) -> Matrices:
    """AWQ's preparation. The inverse of `outer` belongs to the preceding norm, not written here."""
    outer = compute_awq_factors(torch.cat([weights["gate"], weights["up"]]), inputs["gate"])
    inner = compute_awq_factors(weights["down"], inputs["down"])
    return {
        "gate": apply_awq_clipping(weights["gate"] * outer, inputs["gate"] / outer),
        "up": apply_awq_clipping(weights["up"] * outer / inner[:, None], inputs["up"] / outer),
        "down": apply_awq_clipping(weights["down"] * inner, inputs["down"] / inner),
    }


def quantize_expert(name: str, weights: Matrices, hidden: Tensor | None) -> dict[str, Quantized]:
    inputs = {} if hidden is None else compute_projection_inputs(weights, hidden)
    if name == FOLDED_AWQ:
        name, weights = "awq_int4", fold_and_clip(weights, inputs)
    fused_peak = torch.maximum(weights["gate"].abs().max(), weights["up"].abs().max())
    peaks = {"gate": fused_peak, "up": fused_peak}
    return {
        projection: QUANTIZERS[name](
            weight, Calibration(peaks.get(projection), inputs.get(projection))
        )
        for projection, weight in weights.items()
    }


def write_checkpoint(
    directory: Path, name: str, experts: dict[Expert, Tensor | None], config: dict[str, Any]
) -> None:
    """Quantize `experts`, each given with its inputs if the format needs them."""
    tensors = {}
    with safe_open(hf_hub_download(GRANITE, "model.safetensors"), "pt") as checkpoint:
        for (layer, expert), hidden in experts.items():
            weights = read_expert(checkpoint, layer, expert)
            for projection, quantized in quantize_expert(name, weights, hidden).items():
                module = f"model.layers.{layer}.mlp.experts.{expert}.{projection}_proj"
                for suffix, tensor in quantized.tensors.items():
                    tensors[f"{module}.{suffix}"] = tensor.contiguous()
    directory.mkdir(parents=True, exist_ok=True)
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    # GPTQ deviates most from the original in the experts that saw the fewest tokens.
    tokens = {f"{a}.{b}": len(hidden) for (a, b), hidden in experts.items() if hidden is not None}
    if tokens:
        (directory / "calibration_tokens.json").write_text(json.dumps(tokens, indent=2) + "\n")
    config = config | {"quantization_config": quantized.config}
    (directory / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def main() -> None:
    formats = [*QUANTIZERS, FOLDED_AWQ]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    sample = f"default: all, or a sample for {', '.join(CALIBRATED)}"
    parser.add_argument("--layers", nargs="+", type=int, help=sample)
    parser.add_argument("--experts", nargs="+", type=int, help=sample)
    options = parser.parse_args()

    config = json.loads(Path(hf_hub_download(GRANITE, "config.json")).read_text())
    inputs: dict[Expert, Tensor] = {}
    for name in options.formats:
        selected: dict[Expert, Tensor | None]
        if name in CALIBRATED:
            inputs = inputs or record_inputs(options.layers or SAMPLED_LAYERS)
            expert_ids = options.experts or SAMPLED_EXPERTS
            # GPTQ would zero an expert that no token reached.
            selected = {key: x for key, x in inputs.items() if key[1] in expert_ids and len(x)}
        else:
            selected = {
                (layer, expert): None
                for layer in options.layers or range(config["num_hidden_layers"])
                for expert in options.experts or range(config["num_local_experts"])
            }
        if not selected:
            parser.error("no calibration token reached these experts; choose others")
        start = time.perf_counter()
        write_checkpoint(options.out / name, name, selected, config)
        print(f"{name}: {len(selected)} experts in {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
