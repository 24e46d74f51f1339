"""Faults planted in an NVFP4 checkpoint of a thousand projections, with a remote reference."""

import numpy as np
import pytest

from testbed.checkpoints import edit_tensor, locate_tensor, swap_experts, write_glm_pair
from testbed.hub import LoopbackHub
from testbed.stages import run_verification

HIDDEN, INNER = 256, 128
ALL = ("gate_proj", "up_proj", "down_proj")


def format_tensor_name(expert, projection, role):
    return f"model.layers.1.mlp.experts.{expert}.{projection}.{role}"


def change_rows(source, expert, role, rows, values):
    def edit(data):
        matrix = data.reshape(INNER, -1)
        matrix[rows] = values(matrix[rows])
        return matrix

    edit_tensor(source, format_tensor_name(expert, "up_proj", role), edit)


def plant_faults(source):
    """Returns the expected start of the reason for each damaged projection."""
    edit_tensor(
        source, format_tensor_name(0, "down_proj", "weight_scale_2"), lambda s: s * 1.1, np.float32
    )
    edit_tensor(
        source, format_tensor_name(1, "down_proj", "weight_scale_2"), lambda s: s * 0.9, np.float32
    )
    swap_experts(source, 1, 2, 3)
    for role in ("weight", "weight_scale"):
        locations = [
            locate_tensor(source, format_tensor_name(4, projection, role)) for projection in ALL[:2]
        ]
        contents = [np.fromfile(shard, np.uint8, size, offset=at) for shard, at, size in locations]
        for projection, content in zip(ALL, contents[::-1], strict=False):
            edit_tensor(
                source, format_tensor_name(4, projection, role), lambda _, content=content: content
            )
    change_rows(source, 5, "weight", slice(None), lambda codes: codes << 4 | codes >> 4)
    change_rows(source, 6, "weight_scale", slice(None), lambda scales: np.roll(scales, 1, axis=0))
    change_rows(source, 7, "weight_scale", (77, 3), lambda _: 0x7F)
    change_rows(source, 8, "weight", [40, 99], np.zeros_like)
    change_rows(source, 9, "weight_scale", [17], np.zeros_like)
    edit_tensor(
        source, format_tensor_name(10, "down_proj", "weight_scale_2"), np.negative, np.float32
    )
    edit_tensor(
        source, format_tensor_name(11, "down_proj", "weight_scale_2"), np.zeros_like, np.float32
    )
    edit_tensor(
        source, format_tensor_name(12, "down_proj", "weight_scale_2"), lambda s: s * 1e4, np.float32
    )
    change_rows(source, 13, "weight", slice(None), np.zeros_like)
    return {
        (0, "down_proj"): "scale off: by a factor of 1.",
        (1, "down_proj"): "scale off: by a factor of 0.",
        **{(expert, projection): "another tensor" for expert in (2, 3) for projection in ALL},
        (4, "gate_proj"): "gate and up swapped",
        (4, "up_proj"): "gate and up swapped",
        (5, "up_proj"): "another tensor",
        (6, "up_proj"): ("error too large", "cosine too low"),
        (7, "up_proj"): "NaN or infinite scales or values: row 77",
        (8, "up_proj"): "rows blanked: rows 40, 99",
        (9, "up_proj"): "rows blanked: row 17",
        (10, "down_proj"): "bad global scale",
        (11, "down_proj"): "bad global scale",
        (12, "down_proj"): "scale off",
        (13, "up_proj"): "rows blanked",
    }


def assert_only(results, expected):
    problems = {key[1:]: f for key, f in results.items() if f.status != "pass"}
    assert problems.keys() == expected.keys()
    for key, result in problems.items():
        assert (result.layer, result.status) == (1, "fail")
        assert result.reason.startswith(expected[key]), (key, result.reason)


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    pair = write_glm_pair(
        tmp_path_factory.mktemp("glm"), layers=3, experts=112, hidden=HIDDEN, inner=INNER
    )
    return pair, plant_faults(pair.source)


def test_default_settings_fail_the_damaged_tensors_and_no_other(damaged, tmp_path):
    pair, expected = damaged
    with LoopbackHub({"org/original": pair.reference}) as hub:
        results = run_verification(tmp_path, pair.source, hub.get_directory_url("org/original"))
    assert len(results) == 1008
    assert_only(results, expected)
    compared = sum(result.weights_compared for result in results.values())
    assert 0.02 < compared / (1008 * HIDDEN * INNER) < 0.04


def test_without_a_reference_nothing_passes_and_detectable_faults_fail(damaged, tmp_path):
    results = run_verification(tmp_path, damaged[0].source, None)
    statuses = {key[1]: f.status for key, f in results.items() if f.status != "unverified"}
    assert statuses == {9: "warn"} | dict.fromkeys((7, 8, 10, 11, 13), "fail")


def test_full_coverage_finds_one_row_of_noise(tmp_path, serve):
    pair = write_glm_pair(tmp_path, hidden=HIDDEN, inner=INNER)
    noise = np.random.default_rng(0).integers(0, 256, HIDDEN // 2, np.uint8)
    change_rows(pair.source, 5, "weight", 60, lambda _: noise)
    results = run_verification(
        tmp_path / "r", pair.source, serve(pair.reference), verify={"coverage": 1}
    )
    assert_only(results, {(5, "up_proj"): "rows damaged: row 60"})


def test_a_zeroed_sector_within_a_row_is_compared(tmp_path, serve):
    pair = write_glm_pair(tmp_path, layers=1, experts=4, hidden=6144, inner=INNER)
    change_rows(pair.source, 2, "weight", (50, slice(700, 1212)), np.zeros_like)
    results = run_verification(
        tmp_path / "r", pair.source, serve(pair.reference), verify={"whole_tensors": 0}
    )
    assert_only(results, {(2, "up_proj"): "rows blanked: row 50"})
