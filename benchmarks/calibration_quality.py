"""Prune a real model from text, and check the reported loss in stock transformers.

    python -m benchmarks.calibration_quality DIRECTORY [--model NAME] [--keep 24]

The model is calibrated on modules of Python's standard library. Other modules, and Python's manual,
are held out. A run resumes from DIRECTORY.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.calibration_text import (
    GRANITE,
    SEQUENCE_LENGTH,
    download_model,
    write_text_directories,
)
from benchmarks.harness import print_table
from hotslice.calibrate.datasets import Sequences, build_dataset
from hotslice.calibrate.scores import CRITERIA
from testbed.project import Project


@torch.no_grad()
def compute_log_probabilities(model: Path, domains: dict[str, Sequences]) -> list[torch.Tensor]:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return [
        torch.cat([loaded(torch.tensor([ids])).logits[0, :-1] for ids in sequences]).log_softmax(1)
        for sequences in domains.values()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--keep", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=16384)
    arguments = parser.parse_args()
    directory, model = arguments.directory.resolve(), download_model(arguments.model)
    write_text_directories(directory)
    text = {
        "text": [str(directory / "code")],
        "held_out": [str(directory / "held-out-code"), str(directory / "held-out-prose")],
        "max_tokens": arguments.tokens,
        "sequence_length": SEQUENCE_LENGTH,
    }
    project = Project(directory, source=model, keep=arguments.keep, calibration=text)
    project.run("pruned")

    rows = project.read_table("quality.tsv")
    kl = {(row["keep"], row["domain"], row["field"]): float(row["kl"]) for row in rows}
    print_table(
        "KL(full ‖ pruned) on held-out text, in nats per token",
        ["keep", "domain", *CRITERIA],
        [
            [keep, Path(domain).name, *(kl[keep, domain, field] for field in CRITERIA)]
            for keep, domain in sorted({key[:2] for key in kl})
        ],
    )
    load_tokenizer = partial(AutoTokenizer.from_pretrained, model)
    held_out = build_dataset(**text, load_tokenizer=load_tokenizer).held_out
    before, after = (
        compute_log_probabilities(path, held_out) for path in (model, project.results / "pruned")
    )
    selected = {row["domain"]: row for row in rows if row["selected"] == "true"}
    compute_kl = partial(functional.kl_div, reduction="batchmean", log_target=True)
    print_table(
        "The pruned model",
        ["domain", "criterion", "reported KL", "KL in stock transformers"],
        [
            [
                Path(name).name,
                selected[name]["field"],
                selected[name]["kl"],
                compute_kl(a, b).item(),
            ]
            for name, b, a in zip(held_out, before, after, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
