"""The store and its LRU index."""

import hashlib
import os
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import xxhash

from hotslice.storage.digests import compute_digests
from hotslice.storage.lru_index import LruIndex
from hotslice.storage.store import Store

SIZE = 100


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def make_content(key, size=SIZE):
    return key.encode().ljust(size, b".")


DIGEST = (
    hashlib.sha256(make_content("a")).hexdigest(),
    xxhash.xxh3_128_hexdigest(make_content("a")),
)


def write_partial_file(store, key, size=SIZE):
    path = store.make_partial_path(key)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(make_content(key, size))
    return path


def add_cached(store, entry_count, *keys, size=SIZE):
    for key in keys:
        path = write_partial_file(store, key, size)
        LruIndex(store, entry_count * SIZE).add_entry(key, path, compute_digests(path))


def add_linked(store, key, link):
    path = write_partial_file(store, key)
    store.add_entry(key, path, compute_digests(path, sha256=True), link)


def test_an_entry_is_read_only_and_shared_with_its_link(store, tmp_path):
    add_linked(store, "a", tmp_path / "one")
    assert store.link_entry("a", tmp_path / "two") == DIGEST
    assert store.get_path("a").stat().st_nlink == 3
    assert not store.get_path("a").stat().st_mode & 0o222


def test_a_use_keeps_the_modification_time(store):
    add_cached(store, 1, "a")
    os.utime(store.get_path("a"), (1, 1))
    store.record_use("a")
    assert store.get_path("a").stat().st_atime > store.get_path("a").stat().st_mtime == 1


def test_the_least_recently_used_is_evicted_first(store):
    add_cached(store, 3, "a", "b", "c")
    store.record_use("a")
    add_cached(store, 3, "d")
    assert set(store.iter_keys()) == {"a", "c", "d"}
    add_cached(store, 3, "e")
    assert set(store.iter_keys()) == {"a", "d", "e"}


def test_linked_entries_are_neither_counted_nor_evicted(store, tmp_path):
    add_cached(store, 2, "a", "b")
    (tmp_path / "late").hardlink_to(store.get_path("a"))
    add_linked(store, "c", tmp_path / "link")
    add_cached(store, 2, "d", "e")
    assert set(store.iter_keys()) == {"a", "c", "d", "e"}
    LruIndex(store, 0).enforce_limit()
    assert set(store.iter_keys()) == {"a", "c"}
    (tmp_path / "link").unlink()
    LruIndex(store, 0).enforce_limit()
    assert {path.name for path in store.root.glob("entries/*/*")} == {"a.safetensors", "a.digests"}


def test_an_entry_over_the_limit_evicts_nothing(store):
    add_cached(store, 2, "a")
    add_cached(store, 2, "b", size=3 * SIZE)
    assert set(store.iter_keys()) == {"a"}
    assert not list(store.root.glob("drafts/*"))


def run_sql(statement):
    def damage(path):
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute(statement)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(b"junk" * 2000),
        lambda path: os.truncate(path, 5000),
        run_sql("DROP TABLE entries"),
        run_sql("DELETE FROM total"),
    ],
)
def test_a_damaged_lru_index_is_rebuilt(store, damage):
    add_cached(store, 2, "a", "b")
    damage(store.root / "ledger.sqlite")
    add_cached(store, 2, "c")
    assert set(store.iter_keys()) == {"b", "c"}


def test_enforcing_the_limit_corrects_a_wrong_total(store):
    add_cached(store, 2, "a", "b")
    run_sql("UPDATE total SET size = 1e9")(store.root / "ledger.sqlite")
    LruIndex(store, 2 * SIZE).enforce_limit()
    assert set(store.iter_keys()) == {"a", "b"}


def test_writers_in_threads_and_processes_keep_the_limit(store):
    script = (
        "import sys, pathlib; from tests.storage.test_store import Store, add_cached\n"
        "add_cached(Store(pathlib.Path(sys.argv[1])), 5, *map(str, range(100)))"
    )
    add_cached(store, 5, "0")
    command = [sys.executable, "-c", script, store.root.parent]
    with (
        subprocess.Popen(command, cwd=Path(__file__).parents[2]) as other,
        ThreadPoolExecutor(3) as pool,
    ):
        list(pool.map(lambda _: add_cached(store, 5, *map(str, range(100))), range(3)))
    assert other.returncode == 0
    kept = set(store.iter_keys())
    assert 4 <= len(kept) <= 5
    assert all(store.get_path(key).read_bytes() == make_content(key) for key in kept)


def test_only_abandoned_partial_files_are_removed(store):
    live = write_partial_file(store, "a")
    os.utime(live, (1, 1))
    with subprocess.Popen(["true"]) as finished:
        pass
    names = {
        "dead": live.name.replace(f"@{os.getpid()}", f"@{finished.pid}"),
        "recent": ".b.elsewhere@1.00.partial",
        "old": ".c.elsewhere@1.00.partial",
    }
    for name in names.values():
        live.with_name(name).touch()
    os.utime(live.with_name(names["old"]), (1, 1))
    store.remove_abandoned_files()
    assert {path.name for path in live.parent.iterdir()} == {live.name, names["recent"]}


def test_a_store_on_another_file_system_is_copied_from(tmp_path):
    other = Path("/dev/shm")
    if not other.is_dir() or other.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir=other) as directory:
        store = Store(Path(directory))
        add_linked(store, "a", tmp_path / "one")
        assert store.link_entry("a", tmp_path / "two") == DIGEST
        LruIndex(store, 0).enforce_limit()
        assert not list(store.iter_keys())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [make_content("a")] * 2
