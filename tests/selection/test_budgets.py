import random
from dataclasses import replace

import pytest

from hotslice import HotsliceError
from hotslice.selection.inventory import Inventory
from hotslice.selection.selector import select_experts

SCORES = {"1": [80, 70, 60, 50, 4, 3, 2, 1], "2": [9, 0, 0, 0, 0, 0, 10, 11]}


def test_all_and_invert_exclude_mtp_and_skipped_layers(select_from_file, inventory):
    assert select_experts("all", inventory).experts == {1: list(range(8)), 2: list(range(8))}
    assert select_experts("all", inventory, skip_layers=[1]).experts == {2: list(range(8))}
    cold = select_from_file({"1": [0, 1, 2, 3, 4, 5], "3": [0]}, invert=True)
    assert cold.experts == {1: [6, 7], 2: list(range(8))}
    with pytest.raises(HotsliceError, match="selects no experts with `invert`"):
        select_experts("all", inventory, invert=True)


def test_scores_and_their_share(select_from_file):
    selection = select_from_file(SCORES, keep=1)
    assert selection.scores == {(1, 0): 80, (2, 7): 11}
    assert selection.score_share == pytest.approx(91 / 300)
    assert select_from_file(SCORES, keep=1, invert=True).score_share == pytest.approx(209 / 300)
    negative = select_from_file({"1": {"4": -0.5, "6": -2.0}}, keep=1)
    assert (negative.experts, negative.score_share) == ({1: [4]}, None)


@pytest.mark.parametrize("keep", [4, "4", "50%", "44 %"])
def test_counts_and_shares_break_ties_by_the_lower_id(select_from_file, keep):
    assert select_from_file(SCORES, keep=keep).experts == {1: [0, 1, 2, 3], 2: [0, 1, 6, 7]}


def test_bytes_go_to_the_highest_scores_and_not_to_skipped_layers(select_from_file):
    assert select_from_file(SCORES, keep="0.55kB").experts == {1: [0, 1, 2, 3], 2: [7]}
    assert select_from_file(SCORES, keep="200B", skip_layers=[1]).experts == {2: [6, 7]}


def test_layers_of_a_ranking_alternate_within_a_byte_budget(select_from_file):
    ranking = {"1": [7, 6, 5, 4, 3, 2, 1, 0], "2": [1, 0, 2, 3, 4, 5, 6, 7]}
    assert select_from_file(ranking, keep="300B").experts == {1: [6, 7], 2: [1]}


def test_uniform_takes_equally_from_each_group(select_from_file, inventory):
    grouped = replace(inventory, group_count=2)
    expected = {1: [0, 1, 4, 5], 2: [0, 1, 6, 7]}
    for keep in (4, "45%", "1100B"):
        assert (
            select_from_file(SCORES, inventory=grouped, keep=keep, uniform=True).experts == expected
        )
    with pytest.raises(HotsliceError, match="Set it to 2 or 4"):
        select_from_file(SCORES, inventory=grouped, keep=3, uniform=True)
    with pytest.raises(HotsliceError, match=r"layer 1 keeps \[2, 0\]"):
        select_from_file({"1": [0, 1], "2": [0, 4]}, inventory=grouped, uniform=True)


def test_a_uniform_byte_budget_counts_the_whole_model(select_from_file, inventory):
    whole = replace(inventory, model_bytes=lambda kept: 1000 + 100 * sum(map(len, kept.values())))
    selection = select_from_file(SCORES, inventory=whole, keep="1400B", uniform=True)
    assert selection.experts == {1: [0, 1], 2: [6, 7]}
    with pytest.raises(HotsliceError, match="1200 bytes"):
        select_from_file(SCORES, inventory=whole, keep="1199B", uniform=True)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        *[(SCORES, {"keep": keep}, "not a budget") for keep in (0, -1, 0.3, "101%", "1,5GB", True)],
        (SCORES, {"keep": 9}, "8 or less"),
        (SCORES, {"keep": "99B"}, "one expert takes"),
        ({"1": [0], "2": [0, 1]}, {"uniform": True}, "layer 1 has 1 expert and layer 2 has 2"),
        ({"1": SCORES["1"]}, {"keep": 2, "uniform": True}, "none in layer 2"),
    ],
)
def test_refusals(select_from_file, content, options, message):
    with pytest.raises(HotsliceError, match=message):
        select_from_file(content, **options)


@pytest.mark.parametrize("seed", range(20))
def test_a_byte_budget_is_respected_filled_and_independent_of_file_order(select_from_file, seed):
    rng = random.Random(seed)
    sizes = {
        layer: {expert: rng.randint(50, 150) for expert in rng.sample(range(40), 12)}
        for layer in rng.sample(range(20), 4)
    }
    rows = [f"{n},{e},{rng.randint(0, 3)}" for n in sizes for e in sizes[n]]
    budget = rng.randint(150, 3000)

    def select_pairs(**options):
        rng.shuffle(rows)
        text = "\n".join(["layer,expert,count", *rows])
        experts = select_from_file(
            text, "a.csv", Inventory(sizes), keep=f"{budget}B", **options
        ).experts
        return {(layer, expert) for layer in experts for expert in experts[layer]}

    hot, cold = select_pairs(), select_pairs(invert=True)
    assert hot == select_pairs()
    assert len(hot | cold) == len(hot) + len(cold) == 48
    remaining = budget - sum(sizes[layer][expert] for layer, expert in hot)
    assert 0 <= remaining < min(sizes[layer][expert] for layer, expert in cold)
