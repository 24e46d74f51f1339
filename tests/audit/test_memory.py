"""Memory follows the size of a chunk, whatever a matrix's shape and layout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from testbed.checkpoints import save_checkpoint
from tests.audit.models import LAYER, build_pair, list_problems, save_model

SIZE = 1 << 13  # Each matrix has SIZE ** 2 values, which take 134 MB in BF16.
STACK = "model.layers.0.mlp.experts.down_proj"


def tile_normal(*shape):
    period = torch.randn(1 << 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    return period.repeat(torch.Size(shape).numel() // len(period)).view(shape)


def tile_words(*shape):
    return tile_normal(*shape, 2).view(torch.int32).view(shape)


def build_packed(qweight_shape):
    return {
        "proj.qweight": tile_words(*qweight_shape),
        "proj.scales": tile_normal(SIZE // 32, SIZE).abs().half(),
        "proj.qzeros": tile_words(SIZE // 32, SIZE // 8),
    }


LAYOUTS = {
    "tall": lambda: {"table": tile_normal(SIZE**2 // 32, 32)},
    "vector": lambda: {"table": tile_normal(SIZE**2)},
    "long rows": lambda: {"table": tile_normal(2, SIZE // 2, SIZE)},
    "float64": lambda: {"table": tile_normal(SIZE // 2, SIZE).double()},
    "transposed": lambda: {STACK: tile_normal(1, SIZE // 2, 2 * SIZE)},
    "gptq": lambda: build_packed((SIZE // 8, SIZE)),
    "awq": lambda: build_packed((SIZE, SIZE // 8)),
}


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_peak_memory_is_a_fraction_of_the_matrix(layout, tmp_path):
    small = save_checkpoint(tmp_path / "small", {"table": torch.eye(8)})
    large = save_checkpoint(tmp_path / "large", LAYOUTS[layout](), model_type="llama4")
    command = [sys.executable, Path(__file__).with_name("measure_memory.py"), small, large]
    status, compared_count, growth = json.loads(subprocess.check_output(command))
    (large / "model.safetensors").unlink()
    assert status == "pass"
    assert compared_count == SIZE**2 // (2 if layout == "float64" else 1)
    assert growth < 100e6


@pytest.mark.parametrize("is_remote", [False, True])
def test_sections_name_the_rows_of_the_whole(is_remote, tmp_path, audit, serve, monkeypatch):
    source, original = build_pair(moe=False)
    edits = {
        f"{LAYER}.mlp.up_proj.weight_packed": 0,
        f"{LAYER}.mlp.gate_proj.weight_scale": torch.nan,
        "model.embed_tokens.weight": 0,
    }
    for name, value in edits.items():
        source[0][name] = source[0][name].clone()
        source[0][name][200] = value
    source, original = save_model(tmp_path / "a", source), save_model(tmp_path / "b", original)
    arguments = (source, serve(original), 0.1) if is_remote else (source, original)
    expected = audit(*arguments)
    monkeypatch.setattr("hotslice.verify.sampled_weight.CHUNK_VALUE_COUNT", 5000)
    monkeypatch.setattr("hotslice.verify.sampled_weight.SECTION_ROW_COUNT", 96)
    results = audit(*arguments)
    assert list_problems(results) == list_problems(expected)
    assert len(list_problems(results)) == len(edits)
    for name, result in results.items():
        assert result.weights_scanned == expected[name].weights_scanned
        if result.status == "fail":
            assert "row 200" in result.reason
        else:
            assert result.weights_compared == expected[name].weights_compared


def test_a_folded_tensor_is_compared_in_full(tmp_path, audit):
    original = tile_normal(1 << 23)[:-7]
    edited = original.clone()
    edited[-1] += 1
    sides = (save_checkpoint(tmp_path / n, {"t": t}) for n, t in (("a", edited), ("b", original)))
    (result,) = audit(*sides).values()
    assert (result.status, result.weights_compared) == ("fail", len(original))
    assert result.reasons[0].detail.endswith(f"as a matrix with {result.columns:,} columns")
