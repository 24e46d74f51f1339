import json
import re
import subprocess
import sys

import pytest
import torch
import transformers

from tests.formats.quantized_model import measure_load_error

CT = "compressed-tensors"


def parse_rows(text):
    """(method, format, origin) -> (result, detail)"""
    found = re.findall(
        r"^(\S+) +(\S+) +(declared|renamed|derived) +(works|fails) +(.*)", text, re.M
    )
    return {row[:3]: row[3:] for row in found}


def list_working_pairs(text):
    return [key[:2] for key, (result, _) in parse_rows(text).items() if result == "works"]


def snapshot_directory(directory):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.iterdir()}


def rename_format(settings, storage):
    groups = {k: g | {"format": storage} for k, g in settings["config_groups"].items()}
    return settings | {"format": storage, "config_groups": groups}


@pytest.mark.parametrize(
    ("quantizer", "family", "storage"),
    [
        ("ct_int4_g32", "qwen3_moe", "pack-quantized"),
        ("ct_fp8_channel", "glm4_moe", "float-quantized"),
        ("ct_int8_channel", "no_experts", "int-quantized"),
        ("ct_nvfp4", "no_experts", "nvfp4-pack-quantized"),
    ],
)
def test_finds_the_pair_that_loads_the_right_weights(
    create_model, hotslice, tmp_path, quantizer, family, storage
):
    model = create_model(family, lambda _: quantizer)
    # NVFP4 has every name and shape that this format asks for, so only its values can tell.
    directory = model.declare(rename_format(model.configs[quantizer], "mxfp4-pack-quantized"))
    before = snapshot_directory(directory)
    status, text = hotslice("probe", directory, "--out", tmp_path / "out")
    assert status == 0, text
    assert parse_rows(text)[CT, "mxfp4-pack-quantized", "declared"][0] == "fails"
    assert parse_rows(text)[CT, storage, "renamed"][0] == "works"
    assert f"transformers {transformers.__version__}" in text
    assert "not compared" not in text
    assert snapshot_directory(directory) == before
    overlays = list((tmp_path / "out").iterdir())
    assert len(overlays) == len(list_working_pairs(text))
    for overlay in overlays:
        assert (overlay / "model.safetensors").is_symlink()
        settings = json.loads((overlay / "config.json").read_text())["quantization_config"]
        assert settings["quantization_status"] == "compressed"
        assert measure_load_error(overlay, model) < 0.01


def test_derives_mixed_groups_for_a_config_with_the_wrong_method(create_model, hotslice, tmp_path):
    model = create_model(
        "nemotron_h", lambda n: "ct_int4_g32" if ".experts." in n else "ct_fp8_tensor"
    )
    status, text = hotslice("probe", model.declare({"quant_method": "modelopt"}), "--out", tmp_path)
    assert (status, list_working_pairs(text)) == (0, [(CT, "mixed-precision")]), text
    assert measure_load_error(tmp_path / f"{CT}_mixed-precision", model) < 0.01


def test_reports_that_nothing_loads_modelopt_nvfp4(nemotron, hotslice, tmp_path):
    status, text = hotslice("probe", nemotron.directory, "--out", tmp_path / "out")
    assert (status, list_working_pairs(text)) == (1, []), text
    assert "No pair works" in text
    assert "would ignore the scales" in parse_rows(text)["modelopt", "-", "declared"][1]
    assert re.match(
        "would drop.*weight_scale_2", parse_rows(text)[CT, "mixed-precision", "derived"][1]
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("quantizer", ["ct_nvfp4", "ct_mxfp4", "ct_mxfp8", "ct_int4_channel", None])
def test_verdict_on_fused_experts_is_what_a_real_load_gives(
    create_model, hotslice, tmp_path, quantizer
):
    model = create_model(
        "qwen3_moe", lambda name: quantizer or ("ct_nvfp4" if "attn" in name else None)
    )
    directory = model.declare(model.configs[quantizer or "ct_nvfp4"])
    _, text = hotslice("probe", directory, "--out", tmp_path / "out")
    try:
        loads_correctly = measure_load_error(directory, model) < 0.01
    except RuntimeError:
        loads_correctly = False
    result, detail = next(iter(parse_rows(text).values()))
    assert (result == "works") == loads_correctly, text
    assert loads_correctly or quantizer not in ("ct_mxfp4", "ct_int4_channel")
    assert "not compared" not in detail
    assert loads_correctly or "experts" in detail


def test_a_multiplier_under_the_divisors_name_does_not_work(create_model, hotslice, tmp_path):
    model = create_model("no_experts", lambda _: "ct_nvfp4")
    model.edit(lambda tensors: [t.reciprocal_() for n, t in tensors.items() if "t_global" in n])
    status, text = hotslice("probe", model.declare(model.configs["ct_nvfp4"]), "--out", tmp_path)
    assert status == 1
    assert "looks like ModelOpt's multiplier" in text


def test_block_fp8_works_unless_edge_blocks_would_be_misread(create_model, hotslice, tmp_path):
    model = create_model("qwen3_moe")
    if torch.cuda.is_available():
        pytest.skip("with a GPU, transformers keeps FP8 quantized")
    status, text = hotslice("probe", model.quantize_block_fp8(32), "--out", tmp_path / "even")
    assert (status, list_working_pairs(text)) == (0, [("fp8", "-")]), text
    assert measure_load_error(tmp_path / "even" / "declared_fp8", model) < 0.01
    status, text = hotslice("probe", model.quantize_block_fp8(64), "--out", tmp_path / "edge")
    assert "would misread" in parse_rows(text)["fp8", "-", "declared"][1]
    assert status == 1
    assert measure_load_error(model.directory, model) > 0.1


def test_stacked_mxfp4(create_model, hotslice, tmp_path):
    model = create_model("gpt_oss")
    model.quantize_stacked_mxfp4()
    status, text = hotslice("probe", model.declare({"quant_method": "awq"}), "--out", tmp_path)
    assert (status, list_working_pairs(text)) == (0, [("mxfp4", "-")]), text
    assert "values are right" in text


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "deepseek_v4", "qwen3_vl_moe"])
def test_a_dense_checkpoint_works_unchanged(create_model, hotslice, tmp_path, family):
    status, text = hotslice("probe", create_model(family).directory, "--out", tmp_path / "out")
    assert (status, list_working_pairs(text)) == (0, [("-", "-")]), text


def test_a_missing_expert_does_not_work(create_model, hotslice, tmp_path):
    model = create_model("qwen3_moe")
    model.edit(lambda tensors: [tensors.pop(n) for n in list(tensors) if "1.mlp.experts.7" in n])
    status, text = hotslice("probe", model.directory, "--out", tmp_path / "out")
    assert status == 1
    assert "expects 8 experts" in text


def test_replaces_only_its_own_overlays(create_model, hotslice, tmp_path):
    directory, out = create_model("mixtral").directory, tmp_path / "out"
    assert [hotslice("probe", directory, "--out", out)[0] for _ in range(2)] == [0, 0]
    notes = out / "declared_unquantized" / "notes.txt"
    notes.write_text("mine")
    status, text = hotslice("probe", directory, "--out", out)
    assert (status, notes.read_text()) == (1, "mine")
    assert "already exists" in text
    status, text = hotslice("probe", directory, "--out", directory / "out")
    assert (status, (directory / "out").exists()) == (1, False)
    assert "inside the checkpoint" in text


def test_a_config_cannot_control_the_overlay_or_the_terminal(create_model, hotslice, tmp_path):
    directory = create_model("mixtral").declare({"quant_method": "../\x1b[2J", "format": ["x"]})
    status, text = hotslice("probe", directory, "--out", tmp_path / "out")
    assert status == 0
    assert "\x1b" not in text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["unquantized"]


def test_runs_remote_code_only_with_the_flag(create_model, hotslice, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    model, marker = create_model("mixtral"), tmp_path / "ran"
    (model.directory / "own.py").write_text(
        f"open({str(marker)!r}, 'w').close()\n"
        "from transformers import MixtralConfig\n"
        "class Own(MixtralConfig):\n    model_type = 'own'\n"
    )
    directory = model.declare(None, model_type="own", auto_map={"AutoConfig": "own.Own"})
    status, text = hotslice("probe", directory, "--out", tmp_path / "out")
    assert (status, marker.exists()) == (1, False)
    assert "--trust-remote-code" in text
    hotslice("probe", directory, "--out", tmp_path / "out", "--trust-remote-code")
    assert marker.exists()


def test_one_message_without_transformers(tmp_path):
    code = "import sys; sys.modules['transformers'] = None; from hotslice.cli import main; main()"
    command = [sys.executable, "-c", code, "probe", tmp_path, "--out", tmp_path.parent / "out"]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert "pip install 'hotslice[transformers]'" in line
