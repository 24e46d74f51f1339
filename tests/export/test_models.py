"""Pruned models in stock transformers, against the full model with a masked router."""

import random

import pytest
import torch

from hotslice.errors import HotsliceError
from hotslice.modeling import plan_check
from hotslice.modeling.shape_worker import build_report
from testbed.families import FAMILIES, VOCABULARY, save_tiny
from testbed.tiny_oracles import mask_routers

TOKENS = torch.arange(3, VOCABULARY).reshape(5, -1)


@pytest.fixture(autouse=True)
def check_shapes_in_process(monkeypatch):
    monkeypatch.setattr(plan_check, "compare_shapes", build_report)


def select_balanced_experts(family, seed=0):
    """Equally many of each half, so that grouped routers accept it; other ids in each layer."""
    generator = random.Random(seed)
    per_half = 3 if "grouped" in family else 2
    return {
        layer: sorted(
            generator.sample(range(4), per_half) + generator.sample(range(4, 8), per_half)
        )
        for layer in FAMILIES[family].expert_layers
    }


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"deepseek_v4"}))
def test_logits_are_those_of_the_masked_model(family, tmp_path, prune):
    full = save_tiny(family, tmp_path / "source", max_shard_size="500KB")
    kept = select_balanced_experts(family)
    results = prune(tmp_path / "source", kept, part_size=1)

    pruned, loading = type(full).from_pretrained(results.pruned, output_loading_info=True)
    assert not any(loading.values()), loading
    with torch.no_grad():
        logits, unmasked = pruned(TOKENS).logits, full(TOKENS).logits
        with mask_routers(full, kept):
            masked = full(TOKENS).logits
    torch.testing.assert_close(logits, masked, atol=1e-5, rtol=1e-5)
    assert (logits - unmasked).abs().max() > 1e-3


def test_routing_by_a_table_of_ids_is_refused(tmp_path, prune):
    save_tiny("deepseek_v4", tmp_path / "source")
    with pytest.raises(HotsliceError, match="tid2eid"):
        prune(tmp_path / "source", select_balanced_experts("deepseek_v4"))
