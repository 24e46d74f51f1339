"""Limits, and a seeded fuzzer. Set HOTSLICE_FUZZ_ROUNDS for a longer run."""

import json
import os
import random

import pytest

from hotslice import HotsliceError

ROUNDS = int(os.environ.get("HOTSLICE_FUZZ_ROUNDS", 600))
ALIASES = "a0: &a0 [1, 2]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 20)
)
SAMPLES = [
    ("a.json", '{"keep": {"1": [5, 2], "layer_2": [0]}, "n": {"1": 2}}'),
    ("a.json", "[[0, 0, 1, 0, 0, 1, 0, 0], [3, 0, 40, 1, 9.5, 70, 2, 2]]"),
    ("a.json", '[{"layer": 1, "expert": 2, "count": 5}, {"layer": 2, "expert": 0, "count": 1}]'),
    ("a.yaml", "scores:\n  1: &a {0: 0.5, 3: 2}\n  2: *a\n"),
    ("a.yaml", "1:\n  kept: [1, 2]\nmtp.layers.0:\n  kept:\n  - 4\n"),
    ("a.csv", "title\nlayer,expert,count,tier\n1,2,30,hot\n2,0,4,cold\n"),
    ("a.csv", "pos;layer;e0;e1\n0;1;5;2\n1;1;5;3\n0;2;1;0\n"),
    ("a.csv", 'layer,experts\n1,"5 2"\n2,7,0\n'),
    ("a.jsonl", '{"step": 0, "layer": 1, "ids": [5, 2]}\n{"step": 1, "layer": 1, "ids": [5]}'),
    ("a.json", '{"layers": [2, 1], "hot": [[[1, 2], [3, 4]], [[1, 2], [5, 6]]]}'),
    ("a.json", "[[[1, 2], [3, 4]], [[1, 2], [5, 6]], [[1, 0], [5, 7]]]"),
    ("a.tsv", "4\t2\t3\n7\t0\t1\n"),
]
FRAGMENTS = [
    *'[]{}:,;"\n\t -.#&*!01²٣',
    "1e999",
    "9" * 400,
    "null",
    "true",
    "layer",
    "drop",
    "\\ud800",
]
KEYS = [
    "1",
    "2",
    "3",
    "0",
    "layer",
    "layer_id",
    "expert",
    "keep",
    "drop",
    "count",
    "rank",
    "e0",
    "",
]
SCALARS = [0, 1, 2, 7, -1, 99, 0.5, 1e308, 10**400, True, None, "", "1", "x", "drop", "1,5"]


def mutate_sample(rng):
    name, text = rng.choice(SAMPLES)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text) + 1)
        text = text[:start] + rng.choice(["", *FRAGMENTS]) + text[start + rng.randrange(4) :]
    return name, text


def generate_tree(rng, depth=3):
    kind = rng.randrange(4) if depth else 0
    if kind == 0:
        return rng.choice(SCALARS)
    if kind == 1:
        return [
            generate_tree(rng, rng.randrange(depth)) for _ in range(rng.choice([0, 1, 2, 2, 8]))
        ]
    return {
        key: generate_tree(rng, depth - 1) for key in rng.sample(KEYS[: rng.choice([3, 13])], 2)
    }


def generate_document(rng):
    return rng.choice(["a.json", "a.yaml"]), json.dumps(
        rng.choice([generate_tree(rng), {"1": [generate_tree(rng, 0)], "n": generate_tree(rng)}])
    )


def generate_table(rng):
    header = ["layer", *rng.sample([*KEYS, "experts", "token", "e1"], rng.randint(1, 3))]
    cells = rng.choice([SCALARS, [1, 2]])
    rows = [[rng.choice([1, 2]), *rng.choices(cells, k=len(header) - 1)] for _ in range(2)]
    return "a.tsv", "\n".join("\t".join(map(str, row)) for row in [header, *rows])


@pytest.mark.parametrize("make", [mutate_sample, generate_document, generate_table])
def test_any_file_gives_a_valid_selection_or_a_message(select_from_file, inventory, make):
    rng = random.Random(0)
    accepted = 0
    for _ in range(ROUNDS):
        name, text = make(rng)
        options = {
            "keep": rng.choice([None, None, 2, "350B"]),
            "field": rng.choice([None, None, None, "keep", "count"]),
            "invert": rng.random() < 0.2,
            "uniform": rng.random() < 0.1,
        }
        try:
            selection = select_from_file(text, name, **options)
        except HotsliceError as error:
            assert len(str(error)) < 2000, text
            continue
        accepted += 1
        for layer, ids in selection.experts.items():
            assert ids and ids == sorted(set(ids) & inventory.experts[layer].keys()), text
            assert {type(expert) for expert in ids} == {int}, text
        assert selection.score_share is None or 0 <= selection.score_share <= 1, text
    assert accepted


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.json", lambda: " " * (2**24 + 1), "larger than 16 MiB"),
        ("a.json", lambda: "[" * 40 + "]" * 40, "32 deep"),
        ("a.json", lambda: "[" * 100_000, "32 deep"),
        ("a.json", lambda: "[" + "1" * 5000 + "]", "digits"),
        ("a.yaml", lambda: "[" * 40 + "]" * 40, "32 deep"),
        ("a.yaml", lambda: "[" * 100_000, "32 deep|nesting depth"),
        ("a.json", lambda: dict.fromkeys(range(100_001), 0), "100,000 keys"),
        ("a.csv", lambda: "1,2,3\n" * 1001, "far more rows than layers"),
        ("a.yaml", lambda: ALIASES, "aliases expanded"),
        ("a.yaml", lambda: "&a [*a]", "recursive"),
        ("a.csv", lambda: "layer,expert" + "\n" * 1_000_001, "1,000,000 lines"),
        ("a.csv", lambda: "layer,expert" + ",x" * 5000, "4,096 columns"),
    ],
)
def test_limits(select_from_file, name, make, message):
    with pytest.raises(HotsliceError, match=message):
        select_from_file(make(), name)
