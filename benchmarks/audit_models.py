"""Audit real models that their formats' own libraries have quantized whole. None may fail.

    python -m benchmarks.audit_models [granite] [smollm2]

Every linear module of the decoder layers is rounded to nearest. Each result is audited in full
from directories, and on the default samples from the loopback Hub.
"""

import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open

from benchmarks.harness import create_scratch_directory, print_table, run_cases
from testbed.checkpoints import save_checkpoint
from testbed.hub import LoopbackHub
from testbed.project import Project
from testbed.quantizers import QUANTIZERS, Calibration

MODELS = {
    "granite": (
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        ("ct_nvfp4", "ct_fp8_channel", "ct_int4_g128", "modelopt_nvfp4"),
    ),
    # Its hidden size, 576, is no multiple of 128.
    "smollm2": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ("ct_nvfp4", "ct_fp8_tensor", "ct_int4_g32"),
    ),
}


def iter_linear_modules(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Granite's stacks become one module for each projection, as llm-compressor saves them."""
    block, _, stack = name.removesuffix(".weight").rpartition(".")
    if stack in ("input_linear", "output_linear"):
        projections = ("gate", "up") if stack == "input_linear" else ("down",)
        for expert, matrix in enumerate(tensor):
            for projection, part in zip(projections, matrix.chunk(len(projections)), strict=True):
                yield f"{block}.experts.{expert}.{projection}_proj", part
    elif name.endswith("_proj.weight"):
        yield name.removesuffix(".weight"), tensor


def quantize_model(original: Path, quantizer: str, output_directory: Path) -> Path:
    tensors = {}
    with safe_open(original / "model.safetensors", "pt") as checkpoint:
        for name in checkpoint.keys():  # noqa: SIM118
            tensor = checkpoint.get_tensor(name)
            modules = list(iter_linear_modules(name, tensor))
            if not modules:
                tensors[name] = tensor
                continue
            calibration = Calibration(tensor.abs().max())
            for module, weight in modules:
                quantized = QUANTIZERS[quantizer](weight, calibration)
                tensors |= {f"{module}.{role}": t for role, t in quantized.tensors.items()}
    config = json.loads((original / "config.json").read_bytes())
    return save_checkpoint(
        output_directory, tensors, **config, quantization_config=quantized.config
    )


def measure_audits(source: Path, original: Path, directory: Path) -> Iterator[tuple[object, ...]]:
    with LoopbackHub({"org/quantized": source, "org/original": original}) as hub:
        sides = {"local": (source, original), "sampled": ("org/quantized", "org/original")}
        for mode, (quantized, reference) in sides.items():
            project = Project(directory / mode, hub.env, source=quantized, reference=reference)
            project.run("audit", check=False)
            rows = project.read_table("audit.tsv")
            counts = Counter(row["status"] for row in rows)
            compared = [row for row in rows if row["cosine"]]
            yield (
                mode,
                *(counts[status] for status in ("pass", "unverified", "warn", "fail")),
                min(float(row["cosine"]) for row in compared),
                max(float(row["worst_row_excess"]) for row in compared),
                ", ".join(sorted({row["code"] for row in rows} - {""})),
            )


def benchmark_model(name: str) -> None:
    repository, quantizers = MODELS[name]
    original = Path(snapshot_download(repository, allow_patterns=["config.json", "*.safetensors"]))
    rows = []
    for quantizer in quantizers:
        with create_scratch_directory() as directory:
            source = quantize_model(original, quantizer, directory / "source")
            rows += [(quantizer, *row) for row in measure_audits(source, original, directory)]
    statuses = ("pass", "unverified", "warn", "fail")
    print_table(repository, ("format", "", *statuses, "cosine", "row excess", "codes"), rows)


if __name__ == "__main__":
    run_cases(__doc__, {name: partial(benchmark_model, name) for name in MODELS})
