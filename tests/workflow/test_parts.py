"""How a run is cut into jobs, and how they share a machine."""

import re
from types import SimpleNamespace

import pytest

from hotslice.pipeline.parts import split_layers

GB = 10**9


@pytest.mark.parametrize(
    ("layers", "each", "part_size", "expected"),
    [
        (6, 0.1, None, [6]),
        (24, 0.1, None, [10, 10, 4]),
        (4, 2.1, None, [1] * 4),
        (48, 1, None, [3] * 16),
        (76, 5.4, None, [2] * 38),
        (4, 2.1, 8 * GB, [4]),
    ],
)
def test_only_a_small_checkpoint_is_one_part(layers, each, part_size, expected):
    layout = SimpleNamespace(layers=range(layers), get_expert_sizes=lambda _: {0: round(each * GB)})
    assert [len(part) for part in split_layers(layout, part_size).values()] == expected


@pytest.mark.parametrize(
    ("options", "claimed", "used"),
    [
        ("--cores 4", 0, 4),
        ("--cores 64", 0, 16),
        ("--cores 4 --max-threads 3", 0, 3),
        ("--cores 4 --set-threads verify=3", 3, 3),
    ],
)
def test_verifying_leaves_snakemake_free_to_start_downloads(project, options, claimed, used):
    project.run("plan")
    jobs = project.run("--dry-run", "--printshellcmds", *options.split()).output
    job = re.search(r"^rule verify:.*?threads: (\d+).*?--threads (\d+)", jobs, re.M | re.S)
    assert (int(job[1]), int(job[2])) == (claimed, used)
