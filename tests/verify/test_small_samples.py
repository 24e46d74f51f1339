"""Samples of a few hundred weights, which one outlier can dominate."""

import pytest
import torch

from testbed.checkpoints import save_checkpoint
from testbed.quantizers import QUANTIZERS
from testbed.stages import run_verification

EXPERTS = "model.layers.0.mlp.experts"


def draw_normal(*shape):
    return 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def list_statuses(directory, quantizer, weights, transposed, factor=1.0):
    tensors = {
        f"{EXPERTS}.{expert}.down_proj.{role}": tensor
        for expert, weight in enumerate(weights)
        for role, tensor in QUANTIZERS[quantizer]((factor * weight).bfloat16()).tensors.items()
    }
    stack = {f"{EXPERTS}.down_proj": (weights.mT if transposed else weights).bfloat16()}
    results = run_verification(
        directory / "results",
        save_checkpoint(directory / "source", tensors),
        save_checkpoint(directory / "original", stack, hidden_size=weights.shape[1]),
        verify={"coverage": 0.02, "whole_tensors": 0},
    )
    return {result.status for result in results.values()}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("quantizer", ["ct_nvfp4", "ct_mxfp4", "ct_int4_g128"])
def test_an_outlier_channel_fails_nothing(quantizer, transposed, tmp_path):
    weights = draw_normal(24, 64, 128)
    weights[:, :, 5] *= 30
    assert "fail" not in list_statuses(tmp_path, quantizer, weights, transposed)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("quantizer", ["ct_nvfp4", "ct_int4_g32"])
def test_a_scale_off_by_a_tenth_fails_the_smallest_matrices(quantizer, transposed, tmp_path):
    assert list_statuses(tmp_path, quantizer, draw_normal(24, 16, 32), transposed, 1.1) == {"fail"}
