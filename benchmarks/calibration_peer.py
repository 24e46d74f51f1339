"""Score a model's experts with llm-compressor's REAP, as its documentation describes.

    python -m benchmarks.calibration_peer MODEL TOKENS.jsonl REPORT.json DTYPE

envs/llm-compressor.txt describes the environment.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modeling.restructures.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.pruning import REAPPruningModifier
from transformers import AutoModelForCausalLM


def main() -> None:
    model_name, tokens, report, dtype = sys.argv[1:]
    sequences = [json.loads(line)["input_ids"] for line in Path(tokens).read_text().splitlines()]
    masks = [[1] * len(sequence) for sequence in sequences]
    with load_quantizable_moe():
        model = AutoModelForCausalLM.from_pretrained(model_name, dtype=getattr(torch, dtype))
    oneshot(
        model=model,
        dataset=Dataset.from_dict({"input_ids": sequences, "attention_mask": masks}),
        recipe=REAPPruningModifier(sparsity=0.0, report_path=report),
        num_calibration_samples=len(sequences),
        moe_calibrate_all_experts=False,
        batch_size=4,
    )


if __name__ == "__main__":
    main()
