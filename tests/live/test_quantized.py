import json
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hotslice import WeightChecker
from hotslice.formats.schemes import ROLE_NAMES
from testbed.quantizers import DEV_QUANTIZERS, QUANTIZERS
from tests.live.models import (
    add_prefix,
    build_module,
    get_differences,
    hash_rounded_values,
    hash_tensor,
    make_random_tensor,
)

FORMATS = [*DEV_QUANTIZERS, *(name for name in QUANTIZERS if name.startswith("modelopt"))]
ORACLES = Path(__file__).parents[3] / "shared" / "oracles"
WEIGHT = make_random_tensor(256, 128)
EXPERTS = "model.layers.2.mlp.experts."


@cache
def quantize_matrix(name, rows=256, seed=0):
    return QUANTIZERS[name](make_random_tensor(rows, 128, seed=seed))


def build_replacement_checker(before, after):
    """Return a checker with a snapshot of `before`, whose model is now `after`."""
    models = iter([build_module(add_prefix("proj.", before))])
    current = build_module(add_prefix("proj.", after))
    checker = WeightChecker(lambda: next(models, current))
    checker.snapshot()
    return checker


@pytest.mark.parametrize("name", FORMATS)
def test_a_module_is_hashed_as_values_and_each_of_its_tensors_counts(name):
    tensors = add_prefix("proj.", quantize_matrix(name).tensors | {"bias": make_random_tensor(256)})
    model = build_module(tensors, {"quantization_config": quantize_matrix(name).config})
    ungrouped = {key for key in tensors if key.removeprefix("proj.") not in ROLE_NAMES}
    checker = WeightChecker(model)
    checksums = checker.checksum()["checksums"]
    assert checksums.keys() == {"proj.weight", *ungrouped}
    assert checksums["proj.weight"] == hash_rounded_values(quantize_matrix(name).dequantized)

    checker.snapshot()
    for omitted_name in tensors:
        checker.reset_tensors()
        model.load_state_dict({k: v for k, v in tensors.items() if k != omitted_name}, strict=False)
        (found,) = get_differences(checker, allow_quant_error=True).values()
        assert omitted_name in found.tensors
        assert checker.checksum()["checksums"] != checksums
    model.load_state_dict(tensors)
    checker.compare()


@pytest.mark.parametrize("name", FORMATS)
def test_quantization_error_is_allowed_only_on_request(name):
    for other in ({"weight": WEIGHT}, QUANTIZERS["ct_nvfp4"](WEIGHT * 1.01).tensors):
        values = {role: tensor for role, tensor in other.items() if role in ROLE_NAMES}
        quantized = {
            role: t for role, t in quantize_matrix(name).tensors.items() if role in ROLE_NAMES
        }
        for checker in (
            build_replacement_checker(values, quantized),
            build_replacement_checker(quantized, values),
        ):
            assert get_differences(checker).keys() == {"proj.weight"}
            checker.handle("compare", allow_quant_error=True)
    build_replacement_checker(
        quantized, {"weight": quantize_matrix(name).dequantized.bfloat16()}
    ).compare()
    wrong = build_replacement_checker(quantized, {"weight": WEIGHT * 2})
    assert get_differences(wrong, allow_quant_error=True).keys() == {"proj.weight"}


def build_fp8_tensors(codes, scale):
    weight = torch.tensor([codes]).to(torch.float8_e4m3fn)
    return {"weight": weight, "weight_scale": torch.tensor(scale)}


def test_equal_values_pass_however_they_are_encoded():
    checker = build_replacement_checker(
        build_fp8_tensors([2.0, -0.0], 0.5), build_fp8_tensors([4.0, 0.0], 0.25)
    )
    checker.compare()
    assert checker.checksum()["checksums"] == {
        "proj.weight": hash_tensor(torch.eye(1, 2).bfloat16())
    }


def test_the_tolerance_is_one_step_per_side_at_each_value():
    # E4M3's step is 1 from 8 up to 16, and 32 at 448; the scale halves both.
    before = build_fp8_tensors([8.0, 8.0, 448.0], 0.5)
    build_replacement_checker(before, build_fp8_tensors([10.0, 8.0, 384.0], 0.5)).compare(
        allow_quant_error=True
    )
    found = get_differences(
        build_replacement_checker(before, build_fp8_tensors([11.0, 9.0, 352.0], 0.5)),
        allow_quant_error=True,
    )
    assert found["proj.weight"][-3:] == (48, 50 / 3, 2)

    dense = {"weight": torch.tensor([[4.5, 4.501, 224.0]])}
    found = get_differences(build_replacement_checker(before, dense), allow_quant_error=True)
    assert found["proj.weight"].num_exceed == 1


@pytest.mark.parametrize("scale", [float("inf"), float("nan"), 0.0])
def test_an_invalid_scale_allows_no_error(scale):
    checker = build_replacement_checker(
        build_fp8_tensors([8.0, 2.0], 0.5), build_fp8_tensors([8.0, 2.0], scale)
    )
    assert get_differences(checker, allow_quant_error=True)["proj.weight"].num_exceed == 2


def test_noise_is_never_near_a_zero_point():
    zero_points = torch.arange(-128, 128, dtype=torch.int8).repeat(64)
    model = build_module({"zero_points": zero_points})
    WeightChecker(model).reset_tensors()
    assert (model.zero_points.int() - zero_points.int()).abs().min() > 2


def test_noise_is_never_accepted_as_a_scale():
    model = build_module(
        {f"{i}.{role}": t for i in range(200) for role, t in build_fp8_tensors([8.0], 1.0).items()}
    )
    codes = {name: t.clone() for name, t in model.state_dict().items() if name.endswith("weight")}
    checker = WeightChecker(model)
    checker.snapshot()
    checker.reset_tensors()
    model.load_state_dict(codes, strict=False)
    assert get_differences(checker, allow_quant_error=True).keys() == codes.keys()


def test_an_unknown_format_is_checked_tensor_by_tensor():
    before = {"weight": torch.ones(2, 2, dtype=torch.uint8), "weight_scale": torch.ones(2)}
    checker = build_replacement_checker(
        before, before | {"weight_scale": torch.tensor([1.0, 1.001])}
    )
    assert get_differences(checker, allow_quant_error=True).keys() == {"proj.weight_scale"}


@pytest.mark.parametrize("name", FORMATS)
def test_experts_have_one_digest_as_modules_and_as_a_serving_engine_stacks_them(name):
    experts = [{"w13": quantize_matrix(name), "w2": quantize_matrix(name, 128)}]
    experts.append({"w13": quantize_matrix(name, seed=1), "w2": quantize_matrix(name, 128, seed=1)})
    expected, modules = {}, {}
    for number, expert in enumerate(experts):
        values = *expert["w13"].dequantized.chunk(2), expert["w2"].dequantized
        for kind, matrix in zip(("gate", "up", "down"), values, strict=True):
            expected[f"layers.2.experts.{number}.{kind}_proj"] = hash_rounded_values(matrix)
        modules |= add_prefix(f"{EXPERTS}{number}.gate_up_proj.", expert["w13"].tensors)
        modules |= add_prefix(f"{EXPERTS}{number}.down_proj.", expert["w2"].tensors)
    stacks = {
        f"{EXPERTS}{stem}_{role}": torch.stack([expert[stem].tensors[role] for expert in experts])
        for stem, quantized in experts[0].items()
        for role in quantized.tensors
    }
    for tensors in (modules, stacks):
        checksums = WeightChecker(build_module(tensors)).checksum()["checksums"]
        activations = {
            key: hash_tensor(tensor) for key, tensor in tensors.items() if "input_" in key
        }
        assert checksums == expected | activations


@pytest.mark.parametrize(
    ("name", "paired"),
    [("modelopt_nvfp4", "weight_scale_2"), ("modelopt_fp8_tensor", "weight_scale")],
)
def test_fused_gate_and_up_keep_a_scale_each(name, paired):
    gate, up = quantize_matrix(name, 64), quantize_matrix(name, 64, seed=1)
    fused = {
        role: (torch.stack if role == paired else torch.cat)([tensor, up.tensors[role]])[None]
        for role, tensor in gate.tensors.items()
        if role in ROLE_NAMES
    }
    assert WeightChecker(build_module(add_prefix(f"{EXPERTS}w13_", fused))).checksum()[
        "checksums"
    ] == {
        "layers.2.experts.0.gate_proj": hash_rounded_values(gate.dequantized),
        "layers.2.experts.0.up_proj": hash_rounded_values(up.dequantized),
    }


@pytest.mark.skipif(not ORACLES.is_dir(), reason="no reference tensors")
def test_every_format_has_the_digest_of_its_quantizers_values():
    cases = sorted(ORACLES.glob("*/quantized.safetensors"))
    assert cases
    for file in cases:
        config = json.loads(file.with_name("config.json").read_text())
        (values,) = load_file(file.with_name("expected.safetensors")).values()
        matrices = (
            [m.T[half::2] for m in values for half in (0, 1)] if values.ndim == 3 else [values]
        )
        checker = WeightChecker(build_module(load_file(file), config))
        digests = [d for key, d in checker.checksum()["checksums"].items() if key.endswith("_proj")]
        assert digests == list(map(hash_rounded_values, matrices)), file.parent.name
        checker.snapshot()
        checker.reset_tensors()
        found = get_differences(checker, allow_quant_error=True)
        assert found.keys() == checker.checksum()["checksums"].keys(), file.parent.name
