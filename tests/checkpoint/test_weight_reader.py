"""`WeightReader` against the loopback Hub. Expected bytes are read from the published shards."""

import hashlib
import random
import shutil
import time

import pytest
import xxhash
from safetensors import deserialize

from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.checkpoint.store_entry import RangeEntry, StoreEntry
from hotslice.checkpoint.store_scan import index_existing_entries
from hotslice.checkpoint.weight import TensorInfo
from hotslice.checkpoint.weight_reader import EntryDigest, TransferCounts
from tests.storage.download_fixture import SHARDS, download_fixture  # noqa: F401

SIZE = 600_000


@pytest.fixture
def fixture(download_fixture):  # noqa: F811
    download_fixture.publish(count=4, size=SIZE)
    download_fixture.plan().hub.reset()
    return download_fixture


@pytest.fixture
def reader(fixture):
    with fixture.open_reader() as reader:
        yield reader


def select(fixture, *names):
    return {name: fixture.tensors[name] for name in names}


def make_entry(fixture, *names):
    return StoreEntry(fixture.location, fixture.files, select(fixture, *names))


def read_bytes(reader, tensors, **options):
    result = reader.request_tensors(tensors, **options).result(30)
    return {name: tensor.data.tobytes() for name, tensor in result.items()}


def read_published(fixture, tensors):
    shards = {shard: (fixture.directory / shard).read_bytes() for shard in SHARDS}
    return {n: shards[t.shard][t.start : t.start + t.length] for n, t in tensors.items()}


def read_linked(path):
    return {name: bytes(tensor["data"]) for name, tensor in deserialize(path.read_bytes())}


def flip_bit(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.chmod(0o644)
    path.write_bytes(content)


def count_served_bytes(fixture):
    return fixture.hub.log.bytes_served


def test_a_linked_entry_serves_its_tensors_and_their_rows(fixture, reader, tmp_path):
    reader.link_entries({tmp_path / "link": make_entry(fixture, "a.000", "b.001")})
    tensors = select(fixture, "b.001") | {
        "band": fixture.tensors["a.000"].slice_rows(300_000, 300_100)
    }
    assert read_bytes(reader, tensors) == read_published(fixture, tensors)
    assert count_served_bytes(fixture) == 2 * SIZE
    assert len(list(fixture.store.iter_keys())) == 1
    counts = reader.get_counts()
    assert counts == TransferCounts(3 * SIZE + 100, SIZE + 100, 2 * SIZE, len(fixture.cdn))


def test_an_entry_is_assembled_from_stored_ranges(fixture, reader, tmp_path):
    read_bytes(
        reader, select(fixture, "a.000") | {"band": fixture.tensors["a.001"].slice_rows(7, 1007)}
    )
    entry, path = make_entry(fixture, "a.000", "a.001"), tmp_path / "link"
    assert reader.count_stored_bytes(entry) == SIZE + 1000
    digests, counts = reader.link_entries({path: entry})
    assert read_linked(path) == read_published(fixture, entry.tensors)
    content = path.read_bytes()
    assert digests[path] == (
        hashlib.sha256(content).hexdigest(),
        xxhash.xxh3_128_hexdigest(content),
    )
    assert (counts.reused_bytes, counts.fetched_bytes) == (SIZE + 1000, SIZE - 1000)
    assert count_served_bytes(fixture) == 2 * SIZE


def test_a_requested_entry_gets_its_sha256_when_it_is_linked(fixture, reader, tmp_path):
    entry, path = make_entry(fixture, "a.000"), tmp_path / "link"
    read_bytes(reader, entry.tensors)
    digests, counts = reader.link_entries({path: entry})
    assert digests[path].sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert counts == TransferCounts(SIZE, SIZE, 0, 0)
    assert path.samefile(fixture.store.get_path(entry.key))


def test_a_right_link_keeps_its_change_time(fixture, reader, tmp_path):
    entry = make_entry(fixture, "a.000")
    links = {tmp_path / "one": entry, tmp_path / "two": entry}
    digests = reader.link_entries(links).digests
    change_time = (tmp_path / "one").stat().st_ctime_ns
    time.sleep(0.02)
    assert reader.link_entries(links).digests == digests
    assert reader.link_entries(links, known=digests).digests == digests
    read_bytes(reader, entry.tensors)
    assert {path.stat().st_ctime_ns for path in links} == {change_time}
    assert count_served_bytes(fixture) == SIZE


@pytest.mark.parametrize("has_xxh3", [True, False])
def test_a_known_file_needs_no_store_unless_it_is_damaged(fixture, reader, tmp_path, has_xxh3):
    path = tmp_path / "link"
    links = {path: make_entry(fixture, "a.000")}
    digests = reader.link_entries(links).digests
    known = digests if has_xxh3 else {path: EntryDigest(digests[path].sha256, "")}
    shutil.rmtree(fixture.store.root)
    assert reader.link_entries(links, known=known) == (digests, TransferCounts(SIZE, SIZE))
    flip_bit(path, -1)
    assert reader.link_entries(links, known=known).digests == digests
    assert read_linked(path) == {"a.000": fixture.contents["a.000"]}


@pytest.mark.parametrize("suffix", [".safetensors", ".digests"])
def test_a_damaged_entry_is_replaced_by_rename(fixture, reader, tmp_path, suffix):
    entry = make_entry(fixture, "a.000", "a.001")
    reader.link_entries({tmp_path / "link": entry})
    flip_bit(fixture.store.get_path(entry.key, suffix), -1)
    assert read_bytes(reader, entry.tensors) == read_published(fixture, entry.tensors)
    assert not fixture.store.get_path(entry.key).samefile(tmp_path / "link")
    assert read_linked(fixture.store.get_path(entry.key)) == read_published(fixture, entry.tensors)


def test_refresh_removes_every_stored_copy_of_a_corrupt_reply(fixture, reader, tmp_path):
    # A corrupt reply has valid digests, because they are computed on arrival.
    shard, tensor = fixture.directory / SHARDS[0], fixture.tensors["a.000"]
    entry, band = make_entry(fixture, "a.000", "a.001"), {"band": tensor.slice_rows(0, 10)}
    reader.link_entries({tmp_path / "link": entry})
    path = fixture.store.get_path(entry.key)
    flip_bit(path, entry.offsets["a.000"])
    fixture.store.get_path(entry.key, ".digests").unlink()
    (tmp_path / "link").unlink()
    corrupt = read_bytes(reader, band)
    reader.link_entries({tmp_path / "copy": make_entry(fixture, "a.000")})
    expected = {"band": shard.read_bytes()[tensor.start :][:10]}
    assert corrupt != expected
    counts = reader.link_entries({tmp_path / "link": entry}, refresh=True).counts
    assert (counts.reused_bytes, counts.fetched_bytes) == (0, 2 * SIZE)
    assert list(fixture.store.iter_keys()) == [entry.key]
    assert read_bytes(reader, band) == expected


def test_release_removes_only_unlinked_entries_of_this_reader(fixture, reader, tmp_path):
    with fixture.open_reader() as other:
        read_bytes(other, select(fixture, "a.000"))
        for names in (["a.000"], ["a.001"], ["a.002", "a.003"]):
            read_bytes(reader, select(fixture, *names))
        other.link_entries({tmp_path / "link": make_entry(fixture, "a.001")})
    assert reader.release(select(fixture, "a.000", "a.001", "a.002").values()) == 0
    assert reader.release([fixture.tensors["a.003"]]) > 2 * SIZE
    expected = {make_entry(fixture, name).key for name in ("a.000", "a.001")}
    assert set(fixture.store.iter_keys()) == expected


@pytest.mark.parametrize(("keep", "entry_count"), [(True, 10), (False, 0)])
def test_many_bands_share_entries_and_requests(fixture, reader, keep, entry_count):
    sets = [{"x": fixture.tensors["a.000"].slice_rows(100 * n, 100 * n + 100)} for n in range(1000)]
    consumed = []
    results = reader.iter_tensors((consumed.append(s) or s for s in sets), ahead=40_000, keep=keep)
    for index, result in enumerate(results):
        assert result["x"].data.tobytes() == fixture.contents["a.000"][100 * index :][:100]
        assert len(consumed) <= index + 400
    assert index == 999
    assert len(fixture.cdn) == 10
    assert len(list(fixture.store.iter_keys())) == entry_count


def test_a_lost_index_is_rebuilt_from_the_entries(fixture, reader, tmp_path):
    half = {"b.000": fixture.tensors["b.000"].slice_rows(SIZE // 2, SIZE)}
    raw_entry = RangeEntry(fixture.location, fixture.files[SHARDS[1]], 50, 50)
    reader.link_entries(
        {tmp_path / "a": make_entry(fixture, "a.000", "a.001"), tmp_path / "b": raw_entry}
    )
    read_bytes(reader, half)
    shutil.rmtree(fixture.store.root / "ranges")
    entry = make_entry(fixture, "a.001", "b.000")
    assert reader.count_stored_bytes(entry) == 0
    index_existing_entries(
        fixture.store, CheckpointMetadata(*read_index_and_headers(fixture.location))
    )
    assert reader.count_stored_bytes(entry) == SIZE + SIZE // 2


@pytest.mark.parametrize("has_sha256", [True, False])
def test_entries_of_version_0_1_are_reused(fixture, reader, tmp_path, has_sha256):
    intact, damaged = make_entry(fixture, "a.000", "a.001"), make_entry(fixture, "a.002")
    for entry in (intact, damaged):
        read_bytes(reader, entry.tensors)
        path = fixture.store.get_path(entry.key)
        path.with_suffix(".digests").unlink()
        if has_sha256:
            path.with_suffix(".sha256").write_text(hashlib.sha256(path.read_bytes()).hexdigest())
    if has_sha256:
        flip_bit(path, -1)
    else:
        content = path.read_bytes()
        path.unlink()
        path.write_bytes(content[:-1])
    fixture.hub.reset()
    assert read_bytes(reader, select(fixture, "a.001")) == {"a.001": fixture.contents["a.001"]}
    reader.link_entries({tmp_path / "intact": intact, tmp_path / "damaged": damaged})
    assert read_linked(tmp_path / "damaged") == {"a.002": fixture.contents["a.002"]}
    assert count_served_bytes(fixture) == SIZE


def draw_tensors(generator, fixture):
    def draw_range():
        shard, length = generator.choice(SHARDS), generator.choice([0, 1, 5000, 300_000, 700_000])
        start = generator.randrange(fixture.files[shard].size - length)
        return TensorInfo("U8", (length,), shard, start, length)

    return {str(index): draw_range() for index in range(generator.randint(1, 3))}


@pytest.mark.parametrize("with_damage", [False, True])
def test_random_reads_give_the_published_bytes(fixture, reader, tmp_path, with_damage):
    generator, requested = random.Random(7), set()
    for step in range(60):
        tensors = draw_tensors(generator, fixture)
        if generator.random() < 0.5:
            actual = read_bytes(reader, tensors)
        else:
            path = tmp_path / str(step)
            reader.link_entries({path: StoreEntry(fixture.location, fixture.files, tensors)})
            actual = read_linked(path)
        assert actual == read_published(fixture, tensors)
        requested |= {(t.shard, t.start, t.start + t.length) for t in tensors.values()}
        if with_damage:
            paths = sorted(path for path in fixture.store.root.rglob("*.*") if path.stat().st_size)
            for path in generator.sample(paths, min(2, len(paths))):
                flip_bit(path, generator.randrange(path.stat().st_size))
    if not with_damage:
        masks = {shard: bytearray(fixture.files[shard].size) for shard in SHARDS}
        for shard, start, end in requested:
            masks[shard][start:end] = b"\1" * (end - start)
        assert count_served_bytes(fixture) == sum(mask.count(1) for mask in masks.values())


def test_cleaning_frees_what_nothing_links_to(fixture, reader, tmp_path):
    reader.link_entries({tmp_path / "link": make_entry(fixture, "a.000", "a.001")})
    unused = make_entry(fixture, "b.000")
    read_bytes(reader, unused.tensors)
    size = fixture.store.get_path(unused.key).stat().st_size
    assert fixture.store.remove_unused_entries() == (1, size)
    assert len(list(fixture.store.root.glob("ranges/*"))) == 1
    assert reader.count_stored_bytes(make_entry(fixture, "a.001", "b.000")) == SIZE


def test_the_hugging_face_cache_is_read_in_place(fixture, reader, tmp_path):
    snapshot = tmp_path / "hub-cache/models--org--model/snapshots" / fixture.location.commit
    shutil.copytree(fixture.directory, snapshot)
    assert read_bytes(reader, select(fixture, "a.001")) == {"a.001": fixture.contents["a.001"]}
    assert not list(fixture.store.iter_keys())
    counts = reader.link_entries({tmp_path / "link": make_entry(fixture, "b.002")}).counts
    assert read_linked(tmp_path / "link") == {"b.002": fixture.contents["b.002"]}
    assert counts == TransferCounts(SIZE, SIZE, 0, 0)
    assert count_served_bytes(fixture) == 0
