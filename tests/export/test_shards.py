import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import deserialize

from hotslice.checkpoint.shards import Segment, TensorSegments, partition_shards, write_shard
from hotslice.errors import HotsliceError
from hotslice.files import compute_sha256


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 150)))
def test_only_one_large_tensor_makes_a_shard_too_large(lengths):
    tensors = {str(n): Segment(None, 0, length) for n, length in enumerate(lengths)}
    shards = partition_shards("x", tensors, limit=100).values()
    assert [name for shard in shards for name in shard] == list(tensors)
    for shard in shards:
        sizes = [tensor.length for tensor in shard.values()]
        assert sum(sizes) <= 100 or sum(sizes) == max(sizes)


def test_segments_of_any_size_are_joined_and_hashed(tmp_path):
    generator = random.Random(0)
    data, path = generator.randbytes(6_000_000), tmp_path / "data"
    path.write_bytes(data)
    tensors, expected = {}, {}
    for name, lengths in {"b": [5_000_000, 0, 1, 2 << 20], "a": [3] * 50, "c": []}.items():
        segments = [Segment(path, generator.randrange(len(data) - n), n) for n in lengths]
        tensors[name] = TensorSegments("U8", (sum(lengths),), segments)
        expected[name] = b"".join(data[start : start + n] for _, start, n in segments)
    assert write_shard(tmp_path / "shard", tensors) == compute_sha256(tmp_path / "shard")
    assert {n: t["data"] for n, t in deserialize((tmp_path / "shard").read_bytes())} == expected


def test_a_short_file_leaves_no_shard(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(b"abc")
    with pytest.raises(HotsliceError, match="truncated"):
        write_shard(tmp_path / "shard", {"a": TensorSegments("U8", (4,), [Segment(path, 0, 4)])})
    assert list(tmp_path.iterdir()) == [path]
