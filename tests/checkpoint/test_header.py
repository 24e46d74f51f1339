import json
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize

from hotslice.checkpoint.header import build_header, parse_header, read_header
from hotslice.errors import HotsliceError
from hotslice.formats.dtypes import DTYPE_BITS
from hotslice.storage.location import parse_location
from hotslice.storage.opening import open_source

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)


def build_entry(start, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": shape or [end - start], "data_offsets": [start, end]}


def build_shard(header, size):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(size)


def read_shard_header(directory, content):
    (directory / "x.safetensors").unlink(missing_ok=True)
    (directory / "x.safetensors").write_bytes(content)
    return read_header(open_source(parse_location(directory)), "x.safetensors")


VALID_SHARD = build_shard(
    {"a": build_entry(0, 4), "b": build_entry(4, 12, "F32", [1, 2]), "c": build_entry(12, 12)}, 12
)
DUPLICATE_NAME = b'{"a": %b, "a": %b}' % tuple(
    json.dumps(build_entry(n, n + 4)).encode() for n in (0, 4)
)
INVALID_SHARDS = {
    "empty": (b"", "truncated"),
    "cut in the header": (VALID_SHARD[:40], "ends inside its header"),
    "cut in the data": (VALID_SHARD[:-1], "truncated, with 11 of 12"),
    "trailing bytes": (VALID_SHARD + b"x", "1 bytes after"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    "web page": (b"<!DOCTYPE html>", "not a safetensors file"),
    "oversized": ((100_000_001).to_bytes(8, "little"), "the limit is 100,000,000"),
    "at the limit": ((100_000_000).to_bytes(8, "little"), "ends inside its header"),
    "overlap": (build_shard({"a": build_entry(0, 4), "b": build_entry(3, 8)}, 8), "'b' overlaps"),
    "gap": (build_shard({"a": build_entry(1, 4)}, 4), "'a' follows a gap"),
    "long name": (build_shard({"a" * 100_000: build_entry(1, 4)}, 4), "follows a gap"),
    "past the end": (build_shard({"a": build_entry(0, 1 << 50)}, 4), "truncated"),
    "wrong shape": (build_shard({"a": build_entry(0, 4, "F16", [4])}, 4), "contradicts its shape"),
    "half a byte": (build_shard({"a": build_entry(0, 2, "F4", [3])}, 2), "contradicts its shape"),
    "backwards": (
        build_shard({"a": build_entry(0, 4), "b": build_entry(4, 2, "X", [1])}, 2),
        "contradicts",
    ),
    "negative": (build_shard({"a": build_entry(0, 4, shape=[-2, -2])}, 4), "not valid"),
    "fraction": (build_shard({"a": build_entry(0, 4, shape=[4.0])}, 4), "not valid"),
    "many axes": (build_shard({"a": build_entry(0, 1, shape=[1] * 17)}, 1), "not valid"),
    "dtype not text": (build_shard({"a": build_entry(0, 4, 8)}, 4), "not valid"),
    "name twice": (build_shard(DUPLICATE_NAME, 8), "'a' follows a gap"),
    "not an object": (build_shard([], 0), "not valid"),
    "not UTF-8": (build_shard(b'{"\xff": 1}', 0), "not valid"),
    "deep": (build_shard(b'{"a":' + b"[" * 100_000, 0), "not valid"),
}


@pytest.mark.parametrize("case", INVALID_SHARDS)
def test_a_bad_shard_gets_one_short_message(tmp_path, case):
    content, message = INVALID_SHARDS[case]
    with pytest.raises(HotsliceError, match=f"x.safetensors.*{message}") as error:
        read_shard_header(tmp_path, content)
    assert len(str(error.value)) < 600


def test_an_unknown_dtype_is_carried_as_bytes(tmp_path):
    assert (
        read_shard_header(tmp_path, build_shard({"a": build_entry(0, 3, "F3", [8])}, 3))
        .header["a"]
        .dtype
        == "F3"
    )


@st.composite
def tensor_lists(draw):
    names = draw(st.sets(st.text(max_size=5), max_size=6))
    tensors = []
    for name in sorted(names):
        dtype = draw(st.sampled_from(sorted(DTYPE_BITS)))
        shape = tuple(draw(st.lists(st.integers(0, 4), max_size=3)))
        if DTYPE_BITS[dtype] < 8:
            shape = (*shape, 4)
        tensors.append((name, dtype, shape, math.prod(shape) * DTYPE_BITS[dtype] // 8))
    return tensors


@seeded
@given(tensor_lists())
def test_safetensors_and_hotslice_read_what_build_header_writes(tensors):
    prefix, starts = build_header(tensors)
    assert build_header(reversed(tensors))[0] == prefix
    size = sum(length for *_, length in tensors)
    content = prefix + random.Random(0).randbytes(size)
    expected, actual = dict(deserialize(content)), parse_header(prefix[8:], size)
    assert set(expected) == set(actual) == set(starts)
    for name, dtype, shape, length in tensors:
        assert (expected[name]["dtype"], tuple(expected[name]["shape"])) == (dtype, shape)
        assert (actual[name].dtype, actual[name].shape) == (dtype, shape)
        assert expected[name]["data"] == content[starts[name] :][:length]
        assert starts[name] % max(DTYPE_BITS[dtype] // 8, 1) == 0


def mutate_bytes(content, generator):
    content = bytearray(content)
    digits = [index for index, byte in enumerate(content) if chr(byte).isdigit()]
    for _ in range(generator.randint(1, 2)):
        if generator.random() < 0.4:
            content[generator.choice(digits)] = generator.choice(b"0123456789")
        else:
            content[generator.randrange(len(content))] = generator.choice(b' \0\xff"\\{}[],:-.eab1')
    return bytes(content)


def test_corrupt_files_are_accepted_exactly_if_safetensors_accepts_them(tmp_path):
    generator, accepted = random.Random(0), 0
    for _ in range(1500):
        content = mutate_bytes(VALID_SHARD, generator)
        try:
            expected = {name: (t["dtype"], tuple(t["shape"])) for name, t in deserialize(content)}
        except SafetensorError:
            expected = None
        try:
            actual = {
                name: (t.dtype, t.shape)
                for name, t in read_shard_header(tmp_path, content).header.items()
            }
        except HotsliceError:
            actual = None
        if not actual or all(dtype in DTYPE_BITS for dtype, _ in actual.values()):
            assert actual == expected, content
            accepted += bool(actual)
    assert accepted > 50
