"""Files that other projects publish. They are not committed, so these tests may skip."""

import json
from pathlib import Path

import pytest

from hotslice import HotsliceError
from hotslice.selection.inventory import Inventory
from hotslice.selection.selector import select_experts

FILES = Path(__file__).parents[3] / "shared" / "assignments"
pytestmark = pytest.mark.skipif(not FILES.is_dir(), reason="the published files are absent")


def make_inventory(layers, experts):
    sizes = dict.fromkeys(range(experts), 10)
    return Inventory(dict.fromkeys(layers, sizes), layer_count=max(layers) + 1)


DEEPSEEK_LITE = make_inventory(range(1, 27), 64)
DEEPSEEK_V4 = make_inventory(range(43), 256)
NEMOTRON = make_inventory(range(1, 47, 2), 128)


@pytest.mark.parametrize(
    ("name", "inventory", "layers", "total", "first"),
    [
        ("esft-intent.json", DEEPSEEK_LITE, range(1, 27), 124, {8, 26, 55, 6, 20}),
        ("nemotron-id-rows.json", NEMOTRON, range(1, 47, 2), 736, {84, 27, 58, 67, 16}),
        ("reaploop-keep.json", DEEPSEEK_V4, range(3, 43), 920, {5, 6, 12, 16, 42}),
        (
            "chuk-config.json",
            make_inventory(range(36), 128),
            range(36),
            1344,
            {125, 63, 17, 74, 40},
        ),
    ],
)
def test_selections(name, inventory, layers, total, first):
    experts = select_experts(str(FILES / name), inventory).experts
    assert list(experts) == list(layers)
    assert sum(map(len, experts.values())) == total
    assert first <= set(experts[layers[0]])


@pytest.mark.parametrize(
    ("name", "field", "inventory", "layers", "top"),
    [
        ("esft-scores.json", "token_scores", DEEPSEEK_LITE, range(1, 27), [8, 26, 55, 6, 20]),
        ("esft-scores.json", "gate_scores", DEEPSEEK_LITE, range(1, 27), [20, 8, 55, 44, 62]),
        ("gptoss-ranking.json", None, make_inventory(range(24), 32), range(24), [31, 9, 3, 11, 17]),
        ("reaploop-trace.csv", None, DEEPSEEK_V4, range(3, 43), [92, 176, 75, 119, 184]),
    ],
)
def test_scores_and_rankings(name, field, inventory, layers, top):
    for keep in (1, 5):
        experts = select_experts(str(FILES / name), inventory, keep=keep, field=field).experts
        assert list(experts) == list(layers)
        assert experts[layers[0]] == sorted(top[:keep])
    with pytest.raises(HotsliceError, match="Set `keep`"):
        select_experts(str(FILES / name), inventory, field=field)


def test_the_trace_sees_2474_experts():
    scores = select_experts(str(FILES / "reaploop-trace.csv"), DEEPSEEK_V4, keep="100%").scores
    assert sum(score > 0 for score in scores.values()) == 2474


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("esft-scores.json", "`token_scores`, `gate_scores`"),
        ("reaploop-pruned.txt", "unlabelled"),
        ("refuse-layer-bits.json", "bit width"),
        ("refuse-placement.json", "placement"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"keep": 2}, {"invert": True}])
def test_refusals(name, message, options):
    with pytest.raises(HotsliceError, match=message):
        select_experts(str(FILES / name), DEEPSEEK_V4, **options)


def test_the_drop_list_once_labelled_is_the_complement_of_the_keep_list(tmp_path):
    path = tmp_path / "reaploop-pruned.txt"
    path.write_text("layer expert\n" + (FILES / path.name).read_text())
    kept = json.loads((FILES / "reaploop-keep.json").read_text())["keep"]
    selection = select_experts(str(path), DEEPSEEK_V4, invert=True, skip_layers=[0, 1, 2])
    assert selection.experts == {int(layer): ids for layer, ids in kept.items()}
    with pytest.raises(HotsliceError, match="invert: true"):
        select_experts(str(path), DEEPSEEK_V4)
