"""Infinities and values at a dtype's limit, which pass only where the reference has them."""

import pytest
import torch

from testbed.checkpoints import save_checkpoint

MASK = "model.layers.0.self_attn.causal_mask"
EXPERT = "model.layers.0.mlp.experts.0.up_proj"
LOWEST = torch.finfo(torch.bfloat16).min


def build_mask(value, dtype=torch.bfloat16):
    """Only a few rows hold `value`, so that a sample misses them."""
    mask = torch.randn(512, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    mask[[3, 300, 511], 5:] = value
    return mask


@pytest.fixture(params=["local", "remote reference", "remote"])
def audit_tensors(request, tmp_path, audit, serve):
    def run_audit(tensors, originals):
        source = save_checkpoint(tmp_path / "source", tensors)
        reference = save_checkpoint(tmp_path / "reference", originals)
        coverage = 0.02 if request.param == "remote reference" else 1
        source = serve(source) if request.param == "remote" else source
        reference = reference if request.param == "local" else serve(reference)
        (result,) = audit(source, reference, coverage=coverage).values()
        return result.status, result.code

    return run_audit


@pytest.mark.parametrize(
    "mask",
    [
        build_mask(-torch.inf),
        build_mask(torch.inf, torch.float16),
        build_mask(-torch.inf, torch.float64),
        build_mask(LOWEST),
        torch.full((64,), -torch.inf),
        torch.full((1, 1, 32, 32), -torch.inf).triu(1),
    ],
)
def test_a_copy_of_the_reference_passes(mask, audit_tensors):
    assert audit_tensors({MASK: mask}, {MASK: mask}) == ("pass", "")


@pytest.mark.parametrize("value", [-torch.inf, -1e30])
def test_a_rounding_of_the_reference_passes(value, audit_tensors):
    original = build_mask(value, torch.float32)
    assert audit_tensors({MASK: original.bfloat16()}, {MASK: original}) == ("pass", "")


@pytest.mark.parametrize(
    ("index", "value", "code"),
    [
        ((300, 0), -torch.inf, "not_finite"),
        ((100, 0), -torch.inf, "not_finite"),
        ((300, 9), torch.inf, "not_finite"),
        ((300, 9), LOWEST, "not_finite"),
        ((300, 9), torch.nan, "not_finite"),
        ((300, 9), 0, "values_differ"),
        ((300, 0), 9, "rows_damaged"),
    ],
)
def test_any_other_value_fails(index, value, code, audit_tensors):
    edited = build_mask(-torch.inf)
    edited[index] = value
    assert audit_tensors({MASK: edited}, {MASK: build_mask(-torch.inf)}) == ("fail", code)


@pytest.mark.parametrize("value", [-torch.inf, LOWEST])
def test_a_mask_that_was_cleared_fails(value, audit_tensors):
    original = torch.full((64, 64), value).triu(1)
    assert audit_tensors({MASK: torch.zeros(64, 64)}, {MASK: original}) == ("fail", "values_differ")


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_nan_in_the_reference_excuses_nothing(value, audit_tensors):
    tensors, originals = {MASK: build_mask(value)}, {MASK: build_mask(torch.nan)}
    assert audit_tensors(tensors, originals) == ("fail", "not_finite")


@pytest.mark.parametrize(("role", "code"), [("bias", "bias_not_finite"), ("novel", "not_finite")])
@pytest.mark.parametrize(("value", "original"), [("-inf", "-inf"), ("-inf", "1"), ("nan", "nan")])
def test_the_same_holds_for_a_bias_and_an_unknown_format(
    role, code, value, original, tmp_path, audit
):
    def save(name, text):
        tensors = {"weight": torch.eye(8), role: torch.tensor([float(text), *range(7)])}
        return save_checkpoint(tmp_path / name, {f"{EXPERT}.{r}": t for r, t in tensors.items()})

    (result,) = audit(save("source", value), save("reference", original)).values()
    is_equal = value == original == "-inf"
    assert result.status == ("pass" if is_equal else "fail")
    assert is_equal or code in [reason.code.name.lower() for reason in result.reasons]


def test_without_a_reference_an_infinity_fails(tmp_path, audit):
    (result,) = audit(save_checkpoint(tmp_path / "source", {MASK: build_mask(-torch.inf)})).values()
    assert (result.status, result.code) == ("fail", "not_finite")
