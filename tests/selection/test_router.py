import random

import pytest

from hotslice import HotsliceError
from hotslice.selection.budgets import select_by_scores
from hotslice.selection.inventory import Inventory
from hotslice.selection.router import require_routable
from hotslice.selection.selector import select_experts

GROUPED = {"group_count": 8, "topk_group": 4, "top_k": 8}
DEEPSEEK_V4 = {"model_type": "deepseek_v4", "top_k": 6}


def make_model(expert_count=256, **router):
    """Return the scores and the inventory of two layers of 1-byte experts."""
    rng = random.Random(0)
    scores = {layer: {e: rng.random() for e in range(expert_count)} for layer in (0, 1)}
    return scores, Inventory({n: dict.fromkeys(scores[n], 1) for n in scores}, **router)


@pytest.mark.parametrize(
    ("model", "keep", "expected_count"),
    [
        ({"top_k": 8}, "30%", 76),
        ({"top_k": 8}, "31.2%", 76),
        ({"top_k": 8}, "159B", 76),
        (GROUPED, "30%", 72),
        ({"expert_count": 96, "group_count": 3}, "50B", 24),
        (DEEPSEEK_V4, "320B", 128),
        (DEEPSEEK_V4, "75%", 192),
        ({"expert_count": 6}, "100%", 6),
    ],
)
def test_a_share_or_size_rounds_down_to_a_servable_count(model, keep, expected_count):
    selection = select_experts(*make_model(**model), keep=keep, uniform=True)
    assert [len(ids) for ids in selection.experts.values()] == [expected_count] * 2
    assert selection.kernel_warning is None


@pytest.mark.parametrize(
    ("model", "keep", "expected_count", "message"),
    [
        ({"top_k": 8}, 78, 78, "a multiple of 4. Keep 76 or 80"),
        ({"top_k": 8}, 8, 8, "more experts than top-k (8). Keep 12"),
        (GROUPED, 16, 16, "in `topk_group` (4) of the 8 groups. Keep 24"),
        (DEEPSEEK_V4, 160, 160, "DeepSeek-V4 router"),
        ({"top_k": 8}, "20B", 10, "a multiple of 4. Keep 12"),
    ],
)
def test_an_unservable_count_is_selected_with_a_warning(model, keep, expected_count, message):
    selection = select_experts(*make_model(**model), keep=keep, uniform=True)
    assert len(selection.experts[0]) == expected_count
    assert message in selection.kernel_warning


def test_a_share_without_uniform_rounds_to_the_nearest_expert():
    assert len(select_experts(*make_model(), keep="30%").experts[0]) == 77


@pytest.mark.parametrize("keep", [32, "30%"])
def test_layers_can_be_selected_one_at_a_time(keep):
    scores, inventory = make_model(**GROUPED)
    expected = select_experts(scores, inventory, keep=keep, uniform=True).experts
    for layer in scores:
        actual = select_by_scores({layer: scores[layer]}, keep, inventory, uniform=True)
        assert actual == {layer: expected[layer]}


@pytest.mark.parametrize(
    ("experts", "group_count", "message"),
    [
        ({0: [0, 1, 2], 1: [0, 1]}, None, "layer 1 has 2 experts and layer 0 has 3"),
        ({0: [0]}, None, "Keep at least 2"),
        ({0: [0, 1, 2, 4]}, 2, r"layer 0 keeps \[3, 1\]"),
        ({0: [0, 4]}, 2, "Keep at least 4"),
    ],
)
def test_unroutable_selections_are_refused(experts, group_count, message):
    router = {"expert_count": 8, "top_k": 2, "group_count": group_count, "topk_group": None}
    require_routable({0: [0, 1, 4, 5]}, **router)
    with pytest.raises(HotsliceError, match=message):
        require_routable(experts, **router)
