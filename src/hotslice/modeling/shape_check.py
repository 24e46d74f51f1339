"""Comparing a planned model's names and shapes with those that transformers expects.

Quantized weights are compared as the dense matrices that they decode to, so the result depends on
no quantization library and no GPU.
"""

import os
import subprocess
import sys
from typing import Any, Literal

import msgspec

from hotslice.checkpoint.layout import Layout
from hotslice.formats.schemes import Shape
from hotslice.modeling.configs import remove_quantization
from hotslice.modeling.modules import Module

MAX_CPU_SECONDS = 30
MAX_MEMORY_BYTES = 2_000_000_000
_TIMEOUT_SECONDS = 600  # Imports from a cluster's file system can take minutes.
_WORKER_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
# Collecting garbage during torch's and transformers' imports would take a fifth of the time.
_WORKER_PROGRAM = (
    "import gc; gc.set_threshold(200_000); from hotslice.modeling.shape_worker import main; main()"
)


class DenseModel(msgspec.Struct):
    config: dict[str, Any]
    shapes: dict[str, Shape]


class Mismatch(msgspec.Struct):
    kind: Literal["build", "missing", "shape", "unused"]
    subject: str  # independent of the expert ids, which pruning changes
    description: str

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.subject


class ShapeReport(msgspec.Struct):
    introduced: list[Mismatch]  # those that the source does not have
    inherited: list[Mismatch]
    quantization_methods: list[str]  # all that transformers knows


class WorkerError(Exception):
    """The comparison did not finish. The message completes "because ..."."""


def describe_dense_model(layout: Layout, modules: list[Module]) -> DenseModel:
    """The config and the tensors of `modules`, as if they were dequantized."""
    shapes: dict[str, Shape] = {}
    for module in modules:
        stored_format, names = module.comparison.format, module.tensors
        if stored_format and module.comparison.is_quantized:
            name, shape = names.get("weight", f"{module.name}.weight"), stored_format.shape
            if not module.is_stack:
                shapes[name] = shape
            elif "blocks" in names:  # gpt-oss holds its dense experts as [experts, in, out].
                shapes[module.name] = (len(module.experts or ()), *shape[::-1])
            elif stored_format.scheme.element:
                shapes[name] = (len(module.experts or ()), *shape)
            else:
                shapes[name] = layout.tensors[name].shape
            names = {role: name for role, name in names.items() if role == "bias"}
        shapes |= {name: layout.tensors[name].shape for name in names.values()}
    return DenseModel(remove_quantization(layout.model_config.config), shapes)


def compare_shapes(planned: DenseModel, source: DenseModel) -> ShapeReport:
    """Runs shape_worker.py. Raises WorkerError."""
    limits = MAX_CPU_SECONDS, MAX_MEMORY_BYTES
    try:
        process = subprocess.run(
            [sys.executable, "-P", "-c", _WORKER_PROGRAM, *map(str, limits)],
            input=msgspec.json.encode((planned, source)),
            capture_output=True,
            env=os.environ | _WORKER_ENVIRONMENT,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise WorkerError(f"transformers took over {_TIMEOUT_SECONDS} seconds") from None
    if process.returncode < 0:
        raise WorkerError(
            f"transformers was terminated while it built the model; the limits are "
            f"{MAX_CPU_SECONDS} seconds of CPU time and {MAX_MEMORY_BYTES // 10**9} GB of memory"
        )
    if process.returncode:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise WorkerError(f"the installed transformers failed ({last_line:.300})")
    return msgspec.json.decode(process.stdout, type=ShapeReport)
