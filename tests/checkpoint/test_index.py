import json
import math
import random

import numpy as np
import pytest
from safetensors.numpy import save_file

from hotslice.checkpoint.index import INDEX_FILE, SINGLE_SHARD, read_headers, read_index
from hotslice.checkpoint.layout import build_tensor_table
from hotslice.checkpoint.model_config import CONFIG_FILE, serialize_config
from hotslice.errors import HotsliceError
from hotslice.storage.location import parse_location
from hotslice.storage.opening import open_source
from tests.checkpoint.test_header import build_entry, build_shard, mutate_bytes
from tests.storage.download_fixture import REPO, SHARDS
from tests.storage.download_fixture import download_fixture as download_fixture


@pytest.fixture(params=["hub", "url", "directory"])
def read_checkpoint(request, download_fixture):
    def read_checkpoint():
        download_fixture.hub.publish(REPO, download_fixture.directory)
        locations = {
            "hub": REPO,
            "url": download_fixture.hub.get_directory_url(REPO),
            "directory": download_fixture.directory,
        }
        return read_metadata(locations[request.param])

    return read_checkpoint


def read_metadata(location):
    with open_source(parse_location(location)) as source:
        index = read_index(source)
        return index, read_headers(source, index, 4)


def write_index(directory, weight_map):
    (directory / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))


def test_without_an_index_the_single_shard_is_used(download_fixture, read_checkpoint):
    content = (download_fixture.directory / SHARDS[0]).read_bytes()
    for name in (INDEX_FILE, *SHARDS):
        (download_fixture.directory / name).unlink()
    with pytest.raises(HotsliceError, match="has neither"):
        read_checkpoint()
    (download_fixture.directory / SINGLE_SHARD).write_bytes(content)
    assert read_checkpoint()[0].weight_map == {
        f"a.{number:03}": SINGLE_SHARD for number in range(12)
    }


def test_an_index_of_60_mb_is_read_whole(download_fixture):
    rows = (b'"%0100d.weight": "a.safetensors"' % number for number in range(497_000))
    (download_fixture.directory / INDEX_FILE).write_bytes(b'{"weight_map": {%b}}' % b",".join(rows))
    assert (download_fixture.directory / INDEX_FILE).stat().st_size > 60e6
    download_fixture.hub.publish(REPO, download_fixture.directory)
    with open_source(parse_location(REPO)) as source:
        assert len(read_index(source).weight_map) == 497_000


def test_a_tensor_that_its_shard_lacks_is_an_error(download_fixture, read_checkpoint):
    write_index(download_fixture.directory, {"b.000": SHARDS[0]})
    with pytest.raises(HotsliceError, match=r"'b.000' in 'a.safetensors', which does not hold"):
        read_checkpoint()


def test_a_stale_duplicate_is_ignored(download_fixture, read_checkpoint):
    save_file({"a.000": np.zeros(3), "new": np.zeros(1)}, download_fixture.directory / SHARDS[1])
    write_index(download_fixture.directory, {"a.000": SHARDS[0], "new": SHARDS[1]})
    assert build_tensor_table(*read_checkpoint())["a.000"].shard == SHARDS[0]


@pytest.mark.parametrize(
    "name", ["../a", "/tmp/a", "x/../../a", "..\\a", "C:a", "http://host/a", "", "a\0", "a" * 256]
)
def test_an_unsafe_shard_name_is_never_requested(download_fixture, name):
    write_index(download_fixture.directory, {"a.000": SHARDS[0], "x": name})
    download_fixture.hub.publish(REPO, download_fixture.directory)
    with pytest.raises(HotsliceError, match="Do not trust"):
        read_metadata(REPO)
    assert {request.file for request in download_fixture.hub.log} == {"", CONFIG_FILE, INDEX_FILE}


def test_odd_shard_names_are_quoted(download_fixture, read_checkpoint):
    name = "sub/%2e%2e #é?.safetensors"
    (download_fixture.directory / "sub").mkdir()
    (download_fixture.directory / SHARDS[0]).rename(download_fixture.directory / name)
    write_index(download_fixture.directory, {"a.000": name})
    assert list(read_checkpoint()[1]) == [name]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        (b"abc", "truncated"),
        (build_shard({"a.000": build_entry(0, 9)}, 4), "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    ],
)
def test_a_bad_shard_is_named(download_fixture, read_checkpoint, content, message):
    (download_fixture.directory / SHARDS[0]).write_bytes(content)
    with pytest.raises(HotsliceError, match=f"{SHARDS[0]}.*{message}"):
        read_checkpoint()


def test_headers_of_lengths_around_a_read(download_fixture):
    lengths = [size + offset for size in (4096, 20480, 100_000) for offset in (-9, -8, -1, 0, 1)]
    for length in lengths:
        text = json.dumps({str(length): build_entry(0, 1)}).encode().ljust(length)
        (download_fixture.directory / f"{length}.safetensors").write_bytes(build_shard(text, 1))
    write_index(
        download_fixture.directory, {str(length): f"{length}.safetensors" for length in lengths}
    )
    download_fixture.hub.publish(REPO, download_fixture.directory)
    assert sorted(header.header_len for header in read_metadata(REPO)[1].values()) == lengths


@pytest.mark.parametrize(
    ("limit", "value"),
    [("index_files.MAX_INDEX", 99), ("index.MAX_CONFIG", 9), ("index.MAX_SHARDS", 1)],
)
def test_limits(read_checkpoint, monkeypatch, limit, value):
    monkeypatch.setattr(f"hotslice.checkpoint.{limit}", value)
    with pytest.raises(HotsliceError, match="limit"):
        read_checkpoint()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (INDEX_FILE, b"", "not valid"),
        (INDEX_FILE, b"{}", "weight_map"),
        (INDEX_FILE, b'{"weight_map": {"a": 1}}', "not valid"),
        (INDEX_FILE, b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (INDEX_FILE, b'{"metadata":' + b"[" * 100_000, "not valid"),
        (CONFIG_FILE, b"[]", "not valid"),
        (CONFIG_FILE, b'{"a": "\\ud800"}', "not valid"),
        (CONFIG_FILE, b'{"a":' + b"[" * 64 + b"]" * 64 + b"}", "nested over 64"),
        (CONFIG_FILE, b"[" * 100_000, "not valid"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_json_is_named(tmp_path, name, content, message):
    write_index(tmp_path, {})
    (tmp_path / name).write_bytes(content)
    with pytest.raises(HotsliceError, match=f"{name}.*{message}"):
        read_metadata(tmp_path)


def test_a_name_listed_twice_means_what_it_does_to_transformers(tmp_path):
    text = '{"weight_map": {"x": "first", "x": "last"}}'
    (tmp_path / INDEX_FILE).write_text(text)
    index = read_index(open_source(parse_location(tmp_path)))
    assert index.weight_map == json.loads(text)["weight_map"]


def test_a_config_keeps_its_infinities(tmp_path):
    write_index(tmp_path, {})
    (tmp_path / CONFIG_FILE).write_text('{"limit": [0, Infinity]}', encoding="utf-8-sig")
    assert json.loads(serialize_config(read_metadata(tmp_path)[0].config)) == {
        "limit": [0, math.inf]
    }


def test_damaged_json_is_read_right_or_refused(tmp_path):
    (tmp_path / "s1").write_bytes(build_shard({"a1": build_entry(0, 1)}, 1))
    files = {
        INDEX_FILE: b'{"metadata": {"total_size": 1}, "weight_map": {"a1": "s1"}}',
        CONFIG_FILE: b'{"text_config": {"num_experts": 64, "eps": 1e-10, "ids": [1, 2]}}',
    }
    generator, accepted = random.Random(0), 0
    for _ in range(200):
        corrupted_name = generator.choice(list(files))
        written = files | {corrupted_name: mutate_bytes(files[corrupted_name], generator)}
        for name, content in written.items():
            (tmp_path / name).write_bytes(content)
        try:
            index, _ = read_metadata(tmp_path)
        except HotsliceError:
            continue
        accepted += 1
        assert index.weight_map == {"a1": "s1"}
        assert json.loads(serialize_config(index.config)) == json.loads(written[CONFIG_FILE])
    assert 20 < accepted < 180
