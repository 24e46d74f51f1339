"""The same data gives the same selection in every format."""

import io
import json
import os
import random
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from hotslice import HotsliceError
from hotslice.selection.selector import select_experts

HOT = {1: [2, 5], 2: [0, 7]}
COUNTS = np.array([[3, 0, 40, 1, 9, 70, 2, 2], [50, 1, 1, 0, 4, 12, 7, 90]])
EXPECTED_SCORES = {(1, 2): 40, (1, 5): 70, (2, 0): 50, (2, 7): 90}
RECORDS = [{"layer": n + 1, "expert": e, "count": int(c)} for (n, e), c in np.ndenumerate(COUNTS)]
STEPS = np.stack([COUNTS // 3, COUNTS // 2, COUNTS - COUNTS // 3 - COUNTS // 2])


def serialize(writer, *args, **kwargs):
    buffer = io.BytesIO()
    writer(buffer, *args, **kwargs)
    return buffer.getvalue()


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


STEP_ROWS = [
    {"step": step, "layer": index + 1, "counts": row}
    for step, rows in enumerate(STEPS.tolist())
    for index, row in enumerate(rows)
]
COUNT_FILES = {
    "long.parquet": pd.DataFrame(RECORDS).to_parquet(),
    "indexed.parquet": pd.DataFrame(RECORDS).set_index(["layer", "expert"]).to_parquet(),
    "wide.parquet": pd.DataFrame(COUNTS, pd.RangeIndex(1, 3, name="layer")).to_parquet(),
    "steps.parquet": pd.DataFrame(STEP_ROWS).to_parquet(),
    "matrix.npy": serialize(np.save, COUNTS.astype(">f4")),
    "steps.npy": serialize(np.save, STEPS),
    "unnamed.npz": serialize(np.savez, COUNTS),
    "labeled.npz": serialize(np.savez_compressed, layers=[2, 1], counts=COUNTS[::-1]),
    "long.jsonl": format_json_lines(RECORDS),
    "steps.jsonl": format_json_lines(STEP_ROWS),
    "matrices.jsonl": format_json_lines(
        {"step": step, "counts": rows} for step, rows in enumerate(STEPS.tolist())
    ),
    "steps.json": {"logical_count": STEPS.tolist()},
    "steps.csv": pd.DataFrame(
        {"step": row["step"], "layer": row["layer"], **dict(enumerate(row["counts"]))}
        for row in STEP_ROWS
    ).to_csv(index=False),
}


@pytest.mark.parametrize("name", COUNT_FILES)
def test_counts(select_from_file, name):
    assert select_from_file(COUNT_FILES[name], name, keep=2).scores == EXPECTED_SCORES


@pytest.mark.parametrize("seed", range(3))
def test_routing_traces_are_counted(select_from_file, seed):
    rng = random.Random(seed)
    routes = [(layer, rng.sample(range(8), 2)) for _ in range(20) for layer in (1, 2)]
    counts = Counter((layer, expert) for layer, ids in routes for expert in ids)
    files = {
        "lists.csv": "layer_id,expert_ids\n" + "".join(f"{n},{a} {b}\n" for n, (a, b) in routes),
        "columns.csv": "layer,e0,e1\n" + "".join(f"{n},{a},{b}\n" for n, (a, b) in routes),
        "pairs.csv": "layer,expert\n" + "".join(f"{n},{e}\n" for n, ids in routes for e in ids),
        "a.jsonl": format_json_lines({"layer": n, "topk_ids": ids} for n, ids in routes),
        "a.npy": serialize(np.save, np.reshape([ids for _, ids in routes], (20, 2, 2))),
    }
    for name, content in files.items():
        assert Counter(select_from_file(content, name, keep="100%").scores) == counts, name


@pytest.mark.parametrize("field", ["token_count", "gate_sum", "reap", "energy"])
def test_each_calibration_score_is_a_field(select_from_file, field):
    frame = pd.DataFrame(RECORDS)
    counts = frame.pop("count")
    for name, scale in {"token_count": 1, "gate_sum": 0.125, "reap": 1e-7, "energy": 3e20}.items():
        frame[name] = (counts if name == field else 100 - counts) * scale
    text = frame.to_csv(sep="\t", index=False)
    assert select_from_file(text, "scores.tsv", keep=2, field=field).experts == HOT


def test_a_mapping_is_validated_like_a_file(inventory):
    assert select_experts({1: (5, 2), np.int64(2): np.array([7, 0])}, inventory).experts == HOT
    assert select_experts({1: {2, 5}, 2: range(0, 8, 7)}, inventory).experts == HOT
    with pytest.raises(HotsliceError, match="The assignment: layer 1 has no expert 8"):
        select_experts({1: [8]}, inventory)


def test_a_numpy_pickle_is_not_loaded(select_from_file, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    for name, writer in {"a.npy": np.save, "a.npz": np.savez}.items():
        with pytest.raises(HotsliceError, match="pickled objects"):
            select_from_file(serialize(writer, np.array([DirectoryCreator()])), name, keep=1)
    assert not (tmp_path / "created").exists()


INVALID_FILES = {
    "truncated.parquet": (COUNT_FILES["long.parquet"][:-9], "not a complete Parquet file"),
    "null.parquet": (
        pd.DataFrame([*RECORDS[:-1], {"layer": 2, "expert": 7}]).to_parquet(),
        "record 16.*not a number",
    ),
    "truncated.npy": (COUNT_FILES["matrix.npy"][:-9], "corrupt"),
    "nan.npy": (serialize(np.save, COUNTS * np.nan), "finite"),
    "square.npy": (serialize(np.save, STEPS[:2]), "either of its first two axes"),
    "huge.npy": (serialize(np.save, np.empty((10**10, 0))), "2,000,000 values"),
    "truncated.jsonl": (COUNT_FILES["long.jsonl"][:-9], "line 16, column"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_files_are_refused(select_from_file, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(HotsliceError, match=message):
        select_from_file(content, name, keep=2)
