"""Unusual weights that are correct, and correct weights that break a serving engine."""

import pytest
import torch

from testbed.checkpoints import save_checkpoint
from testbed.quantizers import DEV_QUANTIZERS, QUANTIZERS, Calibration
from testbed.stages import run_verification

BANDS_ONLY = {"whole_tensors": 0}


def format_module_name(expert, name="down_proj"):
    return f"model.layers.0.mlp.experts.{expert}.{name}"


def draw_normal(seed, shape=(128, 256)):
    return 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def build_ill_conditioned_weights():
    heavy = (
        draw_normal(0)
        / (torch.stack([draw_normal(s) / 0.02 for s in range(9, 13)]) ** 2).mean(0).sqrt()
    )
    outliers, dead, tiny, dead_columns = (draw_normal(seed) for seed in range(1, 5))
    outliers[:, 5] *= 30
    outliers[9] *= 30
    dead[3:100] = 0
    tiny[7] *= 1e-7
    tiny[20:90] *= 1e-4
    dead_columns[:, :128] = 0
    return [weight.bfloat16() for weight in (heavy, outliers, dead, tiny, dead_columns)]


def quantize_weights(quantizer, weights):
    calibration, tensors = Calibration(max(weight.abs().max() for weight in weights.values())), {}
    for name, weight in weights.items():
        quantized = QUANTIZERS[quantizer](weight.bfloat16(), calibration)
        tensors |= {f"{name}.{role}": tensor for role, tensor in quantized.tensors.items()}
    return tensors, quantized.config


def save_original(directory, weights):
    return save_checkpoint(
        directory, {f"{name}.weight": w.bfloat16() for name, w in weights.items()}
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("quantizer", [*DEV_QUANTIZERS, "modelopt_nvfp4", "modelopt_mxfp4"])
def test_heavy_tails_outliers_and_dead_rows_do_not_fail(quantizer, tmp_path, serve):
    weights = {
        format_module_name(expert): weight
        for expert, weight in enumerate(build_ill_conditioned_weights())
    }
    tensors, config = quantize_weights(quantizer, weights)
    source = save_checkpoint(tmp_path / "source", tensors, quantization_config=config)
    original = save_original(tmp_path / "original", weights)
    for number, reference in enumerate((original, serve(original))):
        for result in run_verification(
            tmp_path / str(number), source, reference, verify=BANDS_ONLY
        ).values():
            assert result.status == "pass" or result.reason.startswith("coarse"), result


def test_a_raised_min_cosine_applies_to_every_format(tmp_path):
    weights = {format_module_name(0): draw_normal(0)}
    source = save_checkpoint(tmp_path / "source", quantize_weights("ct_int4_g32", weights)[0])
    original = save_original(tmp_path / "original", weights)
    (result,) = run_verification(
        tmp_path / "r", source, original, verify={"min_cosine": 0.999}
    ).values()
    assert (result.status, result.reason[:14]) == ("fail", "cosine too low")


@pytest.mark.parametrize("coverage", [1, 0.02])
def test_awq_factors_are_fitted_only_where_declared(coverage, tmp_path, serve):
    weights = {format_module_name(expert, "up_proj"): draw_normal(expert) for expert in range(3)}
    factors = torch.exp(25 * draw_normal(7, (128, 1))) * torch.exp(25 * draw_normal(8, (1, 256)))
    folded = {name: weight * factors for name, weight in weights.items()}
    folded[format_module_name(1, "up_proj")] = draw_normal(5) * factors
    folded[format_module_name(2, "up_proj")][11] = 0
    tensors, _ = quantize_weights("ct_nvfp4", folded)
    original = serve(save_original(tmp_path / "original", weights))

    def verify_as(algorithm):
        config = {"quant_algo": algorithm, "quant_method": "modelopt"}
        source = save_checkpoint(tmp_path / algorithm, tensors, quantization_config=config)
        settings = BANDS_ONLY | {"coverage": coverage}
        return list(
            run_verification(tmp_path / f"r{algorithm}", source, original, verify=settings).values()
        )

    healthy, other_tensor, blanked = verify_as("NVFP4_AWQ")
    assert (healthy.status, healthy.reason[:17]) == ("warn", "scale not checked")
    assert (other_tensor.status, blanked.status) == ("fail", "fail")
    assert verify_as("NVFP4")[0].status == "fail"


def drop_tensors(suffix):
    return lambda tensors: {name: t for name, t in tensors.items() if not name.endswith(suffix)}


def scale_tensors(suffix, factor):
    return lambda tensors: {n: t * factor if n.endswith(suffix) else t for n, t in tensors.items()}


@pytest.mark.parametrize(
    ("edit", "config", "status", "reason"),
    [
        (dict, {}, "pass", ""),
        (scale_tensors("0.up_proj.weight_scale_2", 1.01), {}, "warn", "gate and up have different"),
        (scale_tensors("0.up_proj.input_scale", 0), {}, "warn", "bad activation scale"),
        (scale_tensors("0.up_proj.input_scale", torch.inf), {}, "warn", "bad activation scale"),
        *(
            (scale_tensors("0.up_proj.input_scale", factor), {}, "warn", "bad activation scale")
            for factor in (1e-37, 1e-27, 1e33)
        ),
        (drop_tensors("0.up_proj.input_scale"), {}, "warn", "activation scale missing"),
        (
            drop_tensors("input_scale"),
            {"quantization_config": {"quant_algo": "W4A16_NVFP4"}},
            "pass",
            "",
        ),
        (dict, {"quantization_config": {"quant_algo": "FP8"}}, "warn", "format differs"),
        (dict, {"n_routed_experts": 4}, "warn", "expert count differs"),
        (drop_tensors("0.up_proj.weight_scale_2"), {}, "fail", "tensor missing or misshapen"),
        (lambda t: {n: v for n, v in t.items() if "0.up_proj" not in n}, {}, "fail", "projection"),
        (
            lambda t: t | {f"{format_module_name(0, 'up_proj')}.codebook": draw_normal(0)},
            {},
            "warn",
            "format differs from the config: stored unknown, declared nvfp4 | unknown format",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_warnings_and_missing_tensors(edit, config, status, reason, tmp_path):
    weights = {
        format_module_name(e, name): draw_normal(e)
        for e in range(2)
        for name in ("gate_proj", "up_proj")
    }
    tensors, declared = quantize_weights("modelopt_nvfp4", weights)
    config = {"quantization_config": declared} | config
    source = save_checkpoint(tmp_path / "source", edit(tensors), **config)
    results = run_verification(
        tmp_path / "r", source, save_original(tmp_path / "original", weights)
    )
    result = results[0, 0, "up_proj"]
    assert (result.status, result.reason[: len(reason) or None]) == (status, reason)


@pytest.mark.parametrize(
    ("reference", "status", "reason"),
    [
        ({format_module_name(1): draw_normal(1)}, "unverified", "not in the reference"),
        ({format_module_name(0): draw_normal(0).T}, "fail", "shape differs from the reference"),
        ({format_module_name(0): draw_normal(0) * torch.nan}, "unverified", "reference unreadable"),
        ({format_module_name(0): draw_normal(0) * 1.02}, "fail", "scale off"),
        ({format_module_name(0): draw_normal(0)}, "pass", ""),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_dense_weights_against_mismatched_references(dtype, reference, status, reason, tmp_path):
    tensors = {
        f"{format_module_name(expert)}.weight": draw_normal(expert).to(dtype) for expert in range(2)
    }
    original = save_original(tmp_path / "original", reference)
    results = run_verification(
        tmp_path / "r", save_checkpoint(tmp_path / "source", tensors), original
    )
    result = results[0, 0, "down_proj"]
    assert (result.status, result.reason[: len(reason) or None]) == (status, reason)
