"""Scores and losses against the whole model in transformers.

Set ALL_MODEL_TYPES=1 to check every MoE model type instead of one of each kind.
"""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from hotslice.calibrate.candidates import Candidate, SelectionRequest
from hotslice.calibrate.datasets import Dataset
from hotslice.errors import HotsliceError
from hotslice.modeling.int16_matrix import Int16Matrix
from hotslice.modeling.openmp import find_parallel_region
from testbed.quantizers import DEV_QUANTIZERS
from testbed.tiny_models import build_tiny_model, list_moe_model_types, save_tiny_model
from tests.calibrate.harness import (
    CALIBRATION_SEQUENCES,
    DATASET,
    SMALL_CPU,
    compute_expected_loss,
    compute_expected_scores,
    generate_sequences,
    run_calibration,
    select_best,
    tabulate_scores,
)

REPRESENTATIVE_TYPES = [
    "deepseek_v3",  # router groups and a selection bias
    "ernie4_5_moe",  # a transposed router
    "gemma4_text",  # a scale for each expert, and soft-capped logits
    "glm_moe_dsa",  # layers pass their attention indices on
    "gpt_oss",  # biases, interleaving and transposed stacks
    "granitemoe",  # scaled embeddings and logits
    "llama4_text",  # no experts interface
    "nemotron_h",  # Mamba layers, and experts with no gate
    "qwen2_moe",  # a softmax over all experts, and a shared expert before the routed ones
    "qwen3_vl_moe",  # a vision tower
    "zaya",  # a router output that skips the experts
]
LOOP_SETTINGS = {
    "loop_layer_index_start": 2,
    "loop_layer_index_end": 4,
    "n_layers_per_attn_res_block": 2,
}
ALL_TYPES = os.environ.get("ALL_MODEL_TYPES") and list_moe_model_types()


@pytest.mark.parametrize("model_type", ALL_TYPES or REPRESENTATIVE_TYPES)
def test_scores_and_loss_match_the_whole_model(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr(SelectionRequest, "candidates", [Candidate("4", "reap")])
    model = save_tiny_model(model_type, tmp_path / "model")
    dataset = Dataset(DATASET.calibration, {"legal": DATASET.held_out["legal"][:1]})
    try:
        result = run_calibration(
            tmp_path / "model", tmp_path, dataset=dataset, selection={"keep": 4, "uniform": True}
        )
    except HotsliceError as error:
        assert model_type not in REPRESENTATIVE_TYPES
        assert model_type in str(error).replace(str(tmp_path), "") or "experts" in str(error)
        pytest.skip(str(error))

    expected = compute_expected_scores(model)
    torch.testing.assert_close(tabulate_scores(result.scores), expected, rtol=1e-3, atol=0)
    if model_type == "deepseek_v4":  # Its hash layers have no router for the oracle to mask.
        return
    config = model.config.get_text_config()
    group_count = getattr(config, "n_group", None) or getattr(config, "num_expert_group", None)
    kept = select_best(result.scores, "reap", 4, group_count or 1)
    _, perplexity, kl, _ = compute_expected_loss(model, kept, dataset.held_out["legal"])
    assert result.summary.losses["reap"].kl == pytest.approx(kl, rel=0.01, abs=1e-7)
    assert result.summary.losses["reap"].perplexity_after == pytest.approx(perplexity, rel=1e-4)


@pytest.mark.skipif(not find_parallel_region(), reason="torch has no OpenMP runtime")
@pytest.mark.parametrize("model_type", ["gpt_oss", "hunyuan_v1_moe"])
def test_int16_products_match_the_whole_model_and_skip_routers(model_type, tmp_path, monkeypatch):
    output_widths, multiply_rows = set(), Int16Matrix.multiply_rows

    def record_width(matrix, inputs):
        outputs = multiply_rows(matrix, inputs)
        output_widths.add(outputs.shape[1])
        return outputs

    monkeypatch.setattr(Int16Matrix, "multiply_rows", record_width)
    model = save_tiny_model(model_type, tmp_path / "model")
    sequences = generate_sequences([48] * 48, 3)
    compute = SMALL_CPU._replace(batch_tokens=1024, tile_rows=2048, allows_int16=True)
    dataset = Dataset({"code": sequences}, {})
    scores = run_calibration(tmp_path / "model", tmp_path, dataset=dataset, compute=compute).scores
    expected = compute_expected_scores(model, sequences=sequences)
    torch.testing.assert_close(tabulate_scores(scores), expected, rtol=0.01, atol=0)
    assert model.config.hidden_size in output_widths
    assert len(scores[0]) not in output_widths


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("jetmoe", {}, "experts interface"),
        ("inkling2_loop_text", LOOP_SETTINGS, "each layer once"),
    ],
)
def test_unsupported_family_is_refused_by_name(model_type, settings, reason, tmp_path):
    save_tiny_model(model_type, tmp_path / "model", **settings)
    with pytest.raises(HotsliceError, match=f"'{model_type}'.*{reason}"):
        run_calibration(tmp_path / "model", tmp_path)


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_remote_code_is_never_run(tmp_path):
    source, marker = tmp_path / "model", tmp_path / "imported"
    save_tiny_model("mixtral", source)
    (source / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_config(source, auto_map=auto_map)
    assert len(run_calibration(source, tmp_path).scores) > 1
    edit_config(source, model_type="custom", architectures=["Model"])
    with pytest.raises(HotsliceError, match=r"'custom'.*never runs a checkpoint's code"):
        run_calibration(source, tmp_path)
    assert not marker.exists()


@pytest.mark.parametrize("quantizer", ["ct_nvfp4", "ct_int4_g32", "ct_fp8_channel"])
def test_quantized_source_scores_as_its_dequantized_copy(quantizer, tmp_path):
    for name in ("quantized", "dense"):
        save_tiny_model("qwen3_moe", tmp_path / name, moe_intermediate_size=64)
    dense = {k: v.clone() for k, v in load_file(tmp_path / "dense/model.safetensors").items()}
    tensors = dict(dense)
    for name in [name for name in dense if name.endswith("_proj.weight")]:
        quantized = DEV_QUANTIZERS[quantizer](tensors.pop(name).bfloat16())
        tensors |= {name.removesuffix("weight") + r: t for r, t in quantized.tensors.items()}
        dense[name] = quantized.dequantized
    save_file(dense, tmp_path / "dense/model.safetensors")
    save_file(tensors, tmp_path / "quantized/model.safetensors")
    edit_config(tmp_path / "quantized", quantization_config=quantized.config)

    actual, expected = (
        tabulate_scores(run_calibration(tmp_path / name, tmp_path / f"{name}-run").scores)
        for name in ("quantized", "dense")
    )
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)


def test_router_bias_keeps_its_precision_in_bfloat16(tmp_path):
    model = build_tiny_model("minimax_m2")
    for name, tensor in model.state_dict().items():
        if name.endswith("gate.weight"):
            tensor.zero_()
        elif name.endswith("correction_bias"):  # BF16 rounds each of these to 7.
            tensor.copy_(7 + torch.tensor([0, 0, 0, 2, 0, 3, 0, 1]) / 1000)
    model.save_pretrained(tmp_path / "model")
    compute = SMALL_CPU._replace(dtype=torch.bfloat16)
    scores = run_calibration(tmp_path / "model", tmp_path, compute=compute).scores
    assert {e for layer in scores.values() for e, s in layer.items() if s.token_count} == {3, 5}


def save_model_with_mtp(directory):
    """Return the model, and its MTP model as transformers loads it. The MTP layer is layer 2."""
    tensors = {}
    for layer_count in (3, 2):
        save_tiny_model("glm4_moe", directory, num_hidden_layers=layer_count, num_mtp_layers=1)
        tensors |= {k: v.clone() for k, v in load_file(directory / "model.safetensors").items()}
    width, generator = len(tensors["model.norm.weight"]), torch.Generator().manual_seed(0)
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"model.layers.2.{name}.weight"] = torch.rand(width, generator=generator) + 0.5
    tensors["model.layers.2.eh_proj.weight"] = torch.randn(width, 2 * width, generator=generator)
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    model = type(build_tiny_model("glm4_moe")).from_pretrained(directory)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    return model, MtpModel.from_pretrained(model)


def test_mtp_layer_is_scored_as_transformers_runs_it(tmp_path):
    model, mtp_model = save_model_with_mtp(tmp_path / "model")

    @torch.no_grad()
    def run_mtp(_, ids):
        input_ids, positions = torch.tensor([ids]), torch.arange(1, len(ids))[None]
        hidden_states = model(input_ids, output_hidden_states=True).hidden_states[-1]
        mtp_model(input_ids[:, 1:], hidden_states[:, :-1], None, positions, None)

    result = run_calibration(tmp_path / "model", tmp_path, selection={"keep": 4})
    expected = compute_expected_scores(mtp_model, run_mtp, CALIBRATION_SEQUENCES)
    assert sorted(result.scores) == [1, 2]
    torch.testing.assert_close(tabulate_scores(result.scores)[1:], expected, rtol=1e-3, atol=0)


def test_summary_names_an_mtp_layer_that_cannot_run(tmp_path):
    save_tiny_model("glm4_moe", tmp_path / "model", num_hidden_layers=3)
    edit_config(tmp_path / "model", num_hidden_layers=2)
    result = run_calibration(tmp_path / "model", tmp_path)
    assert sorted(result.scores) == [1]
    assert "MTP layer 2 is left out" in result.summary.format_sentences()[-1]
