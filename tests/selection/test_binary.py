import io
import os

import pytest
import torch

from hotslice import HotsliceError


def serialize_dump(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def test_sglang_counts_are_summed_over_steps_in_absolute_layers(select_from_file):
    counts = torch.zeros(3, 3, 8, dtype=torch.int32)
    counts[:, 1, 5] = 2**30  # The sum does not fit an int32.
    counts[0, 1, 2] = 2**31 - 1
    counts[2, 2, 7] = 1
    dump = {"rank": 0, "average_utilization_rate_over_window": None, "logical_count": counts}
    assert select_from_file(serialize_dump(dump), "a.pt", keep=1).scores == {
        (1, 5): 3 * 2**30,
        (2, 7): 1,
    }


def test_reap_keeps_the_highest_reap_by_default(select_from_file):
    layer = {
        "total_tokens": torch.tensor(99),
        "expert_frequency": torch.arange(8).flip(0),
        "pairwise_expert_frequency": torch.ones(8, 8, dtype=torch.int64),
        "reap": torch.arange(8.0),
    }
    dump = serialize_dump({1: layer, 2: layer})
    assert select_from_file(dump, "a.pt", keep=2).experts == {1: [6, 7], 2: [6, 7]}
    assert select_from_file(dump, "a.pt", keep=1, field="expert_frequency").experts == {
        1: [0],
        2: [0],
    }


def test_a_dump_runs_no_code(select_from_file, tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(HotsliceError, match="could run code"):
        select_from_file(serialize_dump({1: MakesDirectory()}), "a.pt", keep=1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            serialize_dump({"records": [], "last_physical_to_logical_map": torch.zeros(3, 8)}),
            "mode stat",
        ),
        (serialize_dump({1: torch.ones(8)})[:-40], "not a complete file"),
        (serialize_dump({1: torch.ones(1).expand(10**10)}), "2,000,000 values"),
        (serialize_dump({"logical_count": torch.ones(1).expand(10**10, 3, 8)}), "larger than"),
        (serialize_dump({1: torch.ones(8, device="meta")}), "ordinary array"),
    ],
    ids=["per_token", "truncated", "expanded", "steps", "meta"],
)
def test_refusals(select_from_file, content, message):
    with pytest.raises(HotsliceError, match=message):
        select_from_file(content, "a.pt", keep=1)
