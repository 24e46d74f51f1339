"""Count how often Granite routes a token to each expert, on Python's own manual.

    python -m benchmarks.granite_routing config/granite-routing.json

The topics of `pydoc` are sorted by name. Every other one is used here; the rest are held out for
measuring perplexity.
"""

import argparse
import json
import platform
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PASSAGE_TOKENS = 256


def select_passages(tokenizer: Any, *, held_out: bool) -> list[torch.Tensor]:
    """The opening of each topic that is long enough. Some topics share theirs."""
    encoded = (tuple(tokenizer(topics[name]).input_ids[:PASSAGE_TOKENS]) for name in sorted(topics))
    complete = [ids for ids in dict.fromkeys(encoded) if len(ids) == PASSAGE_TOKENS]
    return [torch.tensor([ids]) for ids in complete[held_out::2]]


@torch.no_grad()
def count_routes(model: Any, texts: list[torch.Tensor]) -> torch.Tensor:
    """Return the number of routed tokens, as [layers, experts]."""
    config = model.config
    counts = torch.zeros(config.num_hidden_layers, config.num_local_experts, dtype=torch.int64)
    for row, layer in zip(counts, model.layers, strict=True):

        def count_batch(router: Any, inputs: tuple[torch.Tensor], row: torch.Tensor = row) -> None:
            expert_ids = (inputs[0] @ router.weight.T).topk(config.num_experts_per_tok).indices
            row += expert_ids.flatten().bincount(minlength=len(row))

        layer.block_sparse_moe.router.register_forward_pre_hook(count_batch)
    for text in texts:
        model(text, use_cache=False)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path)
    output_path = parser.parse_args().output_path
    texts = select_passages(AutoTokenizer.from_pretrained(GRANITE), held_out=False)
    counts = count_routes(AutoModel.from_pretrained(GRANITE, dtype=torch.float32), texts)
    rows = (
        f'  "{layer}": {json.dumps(dict(enumerate(row)))}'
        for layer, row in enumerate(counts.tolist())
    )
    output_path.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    print(f"{len(texts)} passages of {PASSAGE_TOKENS} tokens, Python {platform.python_version()}")


if __name__ == "__main__":
    main()
