"""Bytes that the machine has are not fetched. The Hub's own client writes each cache."""

import hashlib
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download

from hotslice.checkpoint.index import read_headers, read_index
from hotslice.checkpoint.layout import build_tensor_table
from hotslice.checkpoint.store_entry import StoreEntry
from hotslice.errors import HotsliceError
from hotslice.export.small_files import select_small_files
from hotslice.storage.location import parse_location
from hotslice.storage.opening import open_source
from tests.storage.download_fixture import REPO, SHARDS, write_checkpoint


@pytest.fixture(autouse=True)
def configure_hub_client(download_fixture, monkeypatch):
    # The client builds file URLs from this template, which it filled in when it was imported.
    template = download_fixture.hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(constants, name, 10)


def fill_cache(download_fixture, **options):
    snapshot = snapshot_download(REPO, endpoint=download_fixture.hub.endpoint, **options)
    download_fixture.hub.reset()
    return Path(snapshot)


def remove_listing(snapshot, monkeypatch):
    """As `from_pretrained` leaves a cache. The move hides the client's own copy, in memory."""
    shutil.rmtree(snapshot.parents[1] / "trees")
    cache = snapshot.parents[2]
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache.rename(cache.with_name("moved"))))


def publish_readme(download_fixture):
    (download_fixture.directory / "README.md").write_text("A new model card")
    download_fixture.hub.publish(REPO, download_fixture.directory)


def test_cached_shards_are_not_fetched_or_counted(download_fixture):
    fill_cache(download_fixture)
    with download_fixture.plan().open_reader() as reader:
        assert reader.link_entries(download_fixture.links).counts.fetched_bytes == 0
    assert download_fixture.download() == download_fixture.expected
    assert download_fixture.hub.log.bytes_served == 0


@pytest.mark.parametrize("has_listing", [True, False])
@pytest.mark.parametrize("network", ["offline", "unreachable"])
def test_the_cache_needs_no_network(download_fixture, monkeypatch, dead_url, network, has_listing):
    snapshot = fill_cache(download_fixture)
    if not has_listing:
        remove_listing(snapshot, monkeypatch)
    setting = ("HF_HUB_OFFLINE", True) if network == "offline" else ("ENDPOINT", dead_url)
    monkeypatch.setattr(constants, *setting)
    assert download_fixture.plan().download() == download_fixture.expected
    assert download_fixture.location.commit == snapshot.name
    assert not download_fixture.hub.log


def test_a_partial_snapshot_gives_no_model_without_its_tokenizer(download_fixture, monkeypatch):
    (download_fixture.directory / "tokenizer_config.json").write_text("{}")
    download_fixture.hub.publish(REPO, download_fixture.directory)
    snapshot = fill_cache(download_fixture, ignore_patterns="tokenizer*")
    remove_listing(snapshot, monkeypatch)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with open_source(parse_location(REPO)) as source:
        index = read_index(source)
    with pytest.raises(HotsliceError, match="no tokenizer"):
        select_small_files(index.get_model_config(), index.listing, SHARDS)


def test_only_the_shard_that_the_cache_lacks_is_fetched(download_fixture, monkeypatch):
    fill_cache(download_fixture, ignore_patterns=SHARDS[1])
    assert download_fixture.plan().download() == download_fixture.expected
    assert {request.file for request in download_fixture.cdn} == {SHARDS[1]}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HotsliceError, match="HF_HUB_OFFLINE"):
        download_fixture.plan()


def test_a_cache_of_older_weights_is_not_used_online(download_fixture):
    fill_cache(download_fixture)
    download_fixture.publish(seed=1)
    assert download_fixture.plan().download() == download_fixture.expected


def test_a_blob_of_an_older_commit_serves_a_new_one(download_fixture):
    fill_cache(download_fixture)
    publish_readme(download_fixture)
    download_fixture.plan().hub.reset()
    assert download_fixture.download() == download_fixture.expected
    assert not download_fixture.cdn


@pytest.mark.parametrize("is_link_replaced", [False, True])
def test_a_config_that_was_edited_in_the_cache_is_fetched(download_fixture, is_link_replaced):
    config = fill_cache(download_fixture) / "config.json"
    config.chmod(0o644)
    if is_link_replaced:  # As `sed -i` does.
        config.unlink()
    config.write_text('{"model_type": "edit"}')
    with open_source(parse_location(REPO)) as source:
        assert read_index(source).config == {"model_type": "test"}


def test_an_edited_blob_that_is_named_by_its_sha256_is_fetched(download_fixture):
    (download_fixture.directory / "tokenizer.json").write_text("published")
    download_fixture.hub.publish(REPO, download_fixture.directory)
    snapshot = fill_cache(download_fixture, ignore_patterns="tokenizer.json")
    blob = snapshot.parents[1] / "blobs" / hashlib.sha256(b"published").hexdigest()
    blob.write_text("an edit")
    (snapshot / "tokenizer.json").symlink_to(blob)
    with open_source(download_fixture.plan().location) as source:
        assert source.read_file("tokenizer.json", 100) == b"published"


@pytest.mark.parametrize("replace", [Path.copy, lambda target, path: path.symlink_to(target)])
def test_a_shard_that_was_replaced_in_the_cache_is_fetched(download_fixture, tmp_path, replace):
    shard = fill_cache(download_fixture) / SHARDS[0]
    write_checkpoint(tmp_path / "fine-tuned", seed=1)
    shard.unlink()
    replace(tmp_path / "fine-tuned" / SHARDS[0], shard)
    assert download_fixture.plan().download() == download_fixture.expected
    assert {request.file for request in download_fixture.cdn} == {SHARDS[0]}


@pytest.mark.parametrize("is_offline", [False, True])
def test_refresh_bypasses_a_damaged_cache_unless_offline(download_fixture, monkeypatch, is_offline):
    shard = fill_cache(download_fixture) / SHARDS[0]
    published = download_fixture.expected["a.000"]
    shard.chmod(0o644)
    shard.write_bytes(shard.read_bytes().replace(published, published[::-1]))
    assert download_fixture.plan().download()["a.000"] == published[::-1]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    with download_fixture.open_reader() as reader:
        reader.link_entries(download_fixture.links, refresh=True)
    assert download_fixture.download()["a.000"] == (published[::-1] if is_offline else published)


def test_a_snapshot_can_be_named_as_a_directory(download_fixture):
    assert (
        download_fixture.plan(fill_cache(download_fixture)).download() == download_fixture.expected
    )


def test_a_shard_that_a_commit_left_unchanged_is_not_fetched_again(download_fixture):
    def plan_with_store():
        with open_source(parse_location(REPO)) as source:
            index = read_index(source)
            headers = read_headers(source, index, 2, download_fixture.store.root)
        files = {shard: header.get_file(shard) for shard, header in headers.items()}
        download_fixture.location, download_fixture.files = index.location, files
        tensors = build_tensor_table(index, headers)
        download_fixture.entries = [
            StoreEntry(index.location, files, {name: tensors[name]}) for name in expected
        ]
        download_fixture.hub.reset()

    expected = download_fixture.plan().download()  # These entries have the commit as their stamp.
    plan_with_store()
    unchanged = (download_fixture.directory / SHARDS[0]).read_bytes()
    contents = write_checkpoint(download_fixture.directory, seed=1)
    (download_fixture.directory / SHARDS[0]).write_bytes(unchanged)
    publish_readme(download_fixture)
    plan_with_store()
    expected |= {name: contents[name] for name in expected if name.startswith("b.")}
    assert download_fixture.download() == expected
    assert {request.file for request in download_fixture.cdn} == {SHARDS[1]}
