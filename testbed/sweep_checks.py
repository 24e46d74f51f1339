"""One MoE model type, saved by transformers and then read, hashed and pruned by hotslice.

A wrong value raises AssertionError. A refusal is a result, with hotslice's message as its cause.
"""

import json
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import PreTrainedModel

from hotslice import Checkpoint, HotsliceError, WeightChecker
from hotslice.modeling import plan_check
from hotslice.modeling.shape_worker import build_report
from testbed.stages import run_target
from testbed.tiny_models import compute_logits, save_tiny_model
from testbed.tiny_oracles import find_expert_modules, get_live_experts, mask_routers

Selection = dict[int, list[int]]


@dataclass(frozen=True)
class Support:
    is_read: bool
    is_pruned: bool
    refusal: str = ""


def check_model_type(model_type: str, directory: Path, original_format: bool = True) -> Support:
    """With `original_format=False`, tensors are saved under the live model's names."""
    source = directory / "source"
    model = save_tiny_model(model_type, source, original_format=original_format)
    try:
        results = run_target("all", source=source, assignment="all", results=directory / "all")
    except HotsliceError as error:
        return Support(False, False, _describe_refusal(error, directory / "all", source))
    check_expert_values(model, (source, results.experts), results.checksums)

    layers, generator = find_expert_modules(model), random.Random(0)
    balanced = {
        layer: sorted(generator.sample(range(4), 3) + generator.sample(range(4, 8), 3))
        for layer in layers
    }
    if refusal := check_pruning(model, source, balanced, directory / "balanced"):
        return Support(True, False, refusal)
    # These break most routers' top-k and groups, so each must be refused or else be right.
    for name, ids in {"single": [5], "unbalanced": [0, 1, 2, 7]}.items():
        check_pruning(model, source, dict.fromkeys(layers, ids), directory / name)
    return Support(True, True)


def check_expert_values(
    model: PreTrainedModel, directories: Iterable[Path], checksums_path: Path
) -> None:
    expected = get_live_experts(model)
    assert expected, "transformers' model has no expert module"
    for directory in directories:
        with Checkpoint(directory) as checkpoint:
            assert checkpoint.experts.keys() == {layer for layer, _, _ in expected}
            for key, matrix in expected.items():
                assert torch.equal(checkpoint.get_expert(*key, dtype=torch.float32), matrix), key
    stored = json.loads(checksums_path.read_bytes())["checksums"]
    live = WeightChecker(model).checksum()["checksums"]
    for layer, expert, projection in expected:
        name = f"layers.{layer}.experts.{expert}.{projection}"
        assert stored[name] == live.get(name), f"WeightChecker's digest differs for {name}"


# A new worker process would import transformers again for every model.
@patch.object(plan_check, "compare_shapes", build_report)
def check_pruning(model: PreTrainedModel, source: Path, kept: Selection, results: Path) -> str:
    """The cause of the refusal, or an empty string if the pruned model is the masked one."""
    assignment = results.with_suffix(".json")
    assignment.write_text(json.dumps(kept))
    try:
        pruned = run_target("pruned", source=source, assignment=assignment, results=results).pruned
    except HotsliceError as error:
        return _describe_refusal(error, results, source)
    loaded, problems = type(model).from_pretrained(pruned, output_loading_info=True)
    assert not any(problems.values()), problems
    logits = compute_logits(loaded)
    with mask_routers(model, kept):
        torch.testing.assert_close(logits, compute_logits(model), atol=1e-5, rtol=1e-4)
    assert not torch.allclose(logits, compute_logits(model), atol=1e-5, rtol=1e-4), "no effect"
    return ""


def _describe_refusal(error: HotsliceError, results: Path, source: Path) -> str:
    assert not list(results.rglob("*.safetensors")), f"weights were fetched before: {error}"
    assert "no routed experts" not in str(error).lower(), error
    return str(error).replace(str(source), "the model")
