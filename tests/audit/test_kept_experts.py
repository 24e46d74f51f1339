"""Pruned models, whose experts have new ids."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotslice.errors import HotsliceError
from hotslice.verify.kept_experts import match_rows, recover_kept_experts
from tests.audit.models import (
    LAYER,
    build_original,
    build_pair,
    list_problems,
    prune_model,
    save_model,
)

KEPT = [6, 1, 4, 3]
ROUTER = f"{LAYER}.mlp.gate.weight"


@pytest.fixture
def models():
    source, original = build_pair(moe=True)
    return prune_model(source, KEPT), original


def test_a_pruned_model_passes_under_the_recovered_mapping(models, tmp_path, audit, serve):
    sides = [serve(save_model(tmp_path / str(i), model)) for i, model in enumerate(models)]
    results = audit(*sides, coverage=0.02)
    assert {result.status for result in results.values()} == {"pass"}
    assert sum(".experts." in name for name in results) == 2 * len(KEPT) * 3


def test_the_kept_ids_are_recovered_in_order(models, tmp_path, open_checkpoint):
    pruned, original = (
        open_checkpoint(save_model(tmp_path / str(i), model)) for i, model in enumerate(models)
    )
    assert recover_kept_experts(*pruned, *original) == {0: KEPT, 1: KEPT}
    assert recover_kept_experts(*original, *original) == {}
    other = open_checkpoint(save_model(tmp_path / "other", build_original(moe=True, seed=1)))
    with pytest.raises(HotsliceError, match=r"layer 0 .* router rows 0, 1, 2, 3 cannot be matched"):
        recover_kept_experts(*pruned, *other)


def test_a_damaged_router_row_fails_the_router_alone(models, tmp_path, audit):
    models[0][0][ROUTER][2] = 0
    results = audit(*(save_model(tmp_path / str(i), model) for i, model in enumerate(models)))
    assert list_problems(results) == {ROUTER: ("fail", "router_unmatched")}
    assert results["layers.1.experts.2.up_proj"].status == "unverified"


def test_a_given_mapping_exposes_a_wrongly_cut_router(models, tmp_path, audit):
    (tensors, _), original = models
    bias = f"{LAYER}.mlp.gate.e_score_correction_bias"
    tensors[ROUTER], tensors[bias] = tensors[ROUTER].flip(0), original[0][bias]
    sides = [save_model(tmp_path / str(i), model) for i, model in enumerate(models)]
    results = audit(*sides, expert_mapping={0: KEPT, 1: KEPT}, routed=False)
    assert list_problems(results) == {
        ROUTER: ("fail", "unrelated"),
        bias: ("fail", "shape_differs"),
    }
    assert not any(".experts." in name for name in results)


@settings(max_examples=50)
@given(st.permutations(range(24)), st.integers(1, 23), st.floats(0, 10))
def test_rounded_rows_match_even_if_all_rows_are_correlated(order, count, common):
    generator = np.random.default_rng(0)
    candidates = generator.normal(size=(24, 256)) + common * generator.normal(size=256)
    rows = candidates[order[:count]] * generator.normal(1, 0.03, (count, 256))
    assert match_rows(rows, candidates) == order[:count]


def test_a_row_with_two_equal_candidates_is_not_guessed():
    candidates = np.random.default_rng(0).normal(size=(4, 64))
    candidates[3] = candidates[0]
    assert match_rows(candidates[:2], candidates) == [None, 1]
