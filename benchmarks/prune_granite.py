"""Check a pruned Granite against the full model, and measure what pruning costs.

    hotslice prune config/granite.yaml
    python -m benchmarks.prune_granite results/pruned

Everything runs in float32, on topics of Python's manual that the routing counts did not see.
"""

import argparse
import json
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.granite_routing import GRANITE, select_passages
from testbed.tiny_oracles import mask_routers


def compute_perplexity(model: Any, texts: Sequence[torch.Tensor]) -> float:
    losses = [model(text, labels=text, use_cache=False).loss.item() for text in texts]
    return math.exp(sum(losses) / len(losses))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pruned", type=Path)
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=3, help="how many random selections")
    arguments = parser.parse_args()
    expert_map = json.loads((arguments.pruned / "expert_map.json").read_bytes())
    kept = {int(layer): ids for layer, ids in expert_map.items()}
    tokenizer = AutoTokenizer.from_pretrained(arguments.pruned)
    texts = select_passages(tokenizer, held_out=True)[: arguments.passages]

    pruned, loading = AutoModelForCausalLM.from_pretrained(
        arguments.pruned, dtype=torch.float32, output_loading_info=True
    )
    print("loading:", loading)
    logits = pruned(texts[0]).logits
    print(f"perplexity, pruned: {compute_perplexity(pruned, texts):.2f}", flush=True)
    del pruned

    full = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    with mask_routers(full, kept):
        difference = (full(texts[0]).logits - logits).abs().max().item()
    unmasked = (full(texts[0]).logits - logits).abs().max().item()
    print(f"largest logit difference: {difference:.2g} masked, {unmasked:.2g} unmasked")
    print(f"perplexity, full: {compute_perplexity(full, texts):.2f}", flush=True)
    experts = range(full.config.num_local_experts)
    for seed in range(arguments.seeds):
        generator = random.Random(seed)
        chosen = {layer: generator.sample(experts, len(ids)) for layer, ids in kept.items()}
        with mask_routers(full, chosen):
            print(f"perplexity, random {seed}: {compute_perplexity(full, texts):.2f}", flush=True)
    if any(loading.values()) or difference > 1e-3:
        raise SystemExit("The pruned model is not the masked one.")


if __name__ == "__main__":
    main()
