"""Every form of location: parsing it, listing it and reading it."""

import shutil

import msgspec
import pytest
from huggingface_hub import hf_hub_url

from hotslice.checkpoint.index import Index, read_index
from hotslice.errors import HotsliceError
from hotslice.storage.location import Location, parse_location
from hotslice.storage.opening import open_source
from testbed import faults
from tests.storage.download_fixture import REPO, SHARDS, write_checkpoint


@pytest.mark.parametrize(
    ("text", "kind", "address", "revision"),
    [
        ("org/model@v1", "hub", "org/model", "v1"),
        ("org/model-GGUF.gguf", "hub", "org/model-GGUF.gguf", "main"),
        ("hf://org/model", "hub", "org/model", "main"),
        ("hf://models/org/model@refs/pr/3/fp8", "hub", "org/model/fp8", "refs/pr/3"),
        ("hf://org/model@a%2Fb/x/y/", "hub", "org/model/x/y", "a/b"),
        ("hf://datasets/org/data@v1", "hub", "datasets/org/data", "v1"),
        ("hf://buckets/org/runs/step-9", "hub", "buckets/org/runs/step-9", None),
        ("https://hf.co/org/model", "hub", "org/model", "main"),
        ("hf.co/org/model", "hub", "org/model", "main"),
        ("https://huggingface.co/org/model/tree/v1/a%20b", "hub", "org/model/a b", "v1"),
        ("https://huggingface.co/datasets/org/data/resolve/v1", "hub", "datasets/org/data", "v1"),
        (
            "https://huggingface.co.example/org/m",
            "url",
            "https://huggingface.co.example/org/m",
            None,
        ),
        ("S3://bucket/a b/", "s3", "s3://bucket/a b", None),
    ],
)
def test_locations_are_parsed_and_print_as_they_parse(text, kind, address, revision):
    location = parse_location(text)
    assert location == Location(kind, address, revision) == parse_location(str(location))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x.gguf", "GGUF"),
        ("hf://org/model/x.gguf", "GGUF"),
        ("https://hf.co/org/model/blob/main/model.safetensors", "is a file"),
        ("hf://org", "hf://org/model"),
        ("hf://org/model/../other", "outside its directory|hf://org/model"),
        ("s3://", "no valid host"),
        ("s3://key:secret@bucket/model", "password"),
        ("s3://key:sec/ret@bucket/model", "no valid host"),
        ("hf://me:secret@org/model", "password"),
        ("gs://me:secret@bucket/model", "gs:// is not a supported"),
    ],
)
def test_invalid_locations_are_refused(text, message):
    with pytest.raises(HotsliceError, match=message) as error:
        parse_location(text)
    assert "secret" not in str(error.value)


def test_file_urls_equal_those_of_the_hubs_client():
    expected = hf_hub_url("org/data", "a b", subfolder="x", repo_type="dataset", revision="a/b")
    assert parse_location("hf://datasets/org/data@a%2Fb/x").get_url("a b") == expected


@pytest.mark.parametrize("repo", [REPO, "datasets/org/data", "buckets/org/runs"])
def test_a_private_subdirectory_is_read(download_fixture, monkeypatch, tmp_path, repo):
    hub, root = download_fixture.hub, tmp_path / "repository"
    shutil.copytree(download_fixture.directory, root / "fp8")
    write_checkpoint(root / "fp8-old", seed=1)
    hub.publish(repo, root)
    hub.private, hub.page_size = {repo}, 3
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert download_fixture.plan(f"hf://{repo}/fp8").download() == download_fixture.expected
    assert download_fixture.location.commit == (None if "buckets" in repo else hub.commit(repo))
    # Its files have the same names, sizes and commit, and must not share store entries.
    assert download_fixture.plan(f"hf://{repo}/fp8-old").download() != download_fixture.expected


def test_a_file_that_is_replaced_in_a_bucket_is_refused(download_fixture):
    download_fixture.hub.publish("buckets/org/runs", download_fixture.directory)
    download_fixture.plan("hf://buckets/org/runs")
    write_checkpoint(download_fixture.directory, seed=1)
    download_fixture.hub.publish("buckets/org/runs", download_fixture.directory)
    with pytest.raises(HotsliceError, match="has changed"):
        download_fixture.download()


def test_a_commit_id_may_have_64_digits(download_fixture):
    download_fixture.hub.commit_hash = "sha256"
    download_fixture.publish()
    assert download_fixture.plan().download() == download_fixture.expected
    assert len(download_fixture.location.commit) == 64


@pytest.mark.parametrize(
    "rule",
    [
        None,
        faults.first(3, faults.status(503), file=""),
        faults.first(1, faults.status(404), file=""),
        faults.first(2, faults.status(404), after=1, file=""),
    ],
)
def test_the_listing_is_complete(download_fixture, rule):
    download_fixture.hub.page_size = 1
    download_fixture.inject_fault(rule)
    with open_source(parse_location(REPO)) as source:
        files = read_index(source).listing.files
    expected = {path.name: path.stat().st_size for path in download_fixture.directory.iterdir()}
    assert {name: file.size for name, file in files.items()} == expected


def test_a_listing_that_keeps_failing_is_an_error(download_fixture):
    download_fixture.inject_fault(faults.always(faults.status(500), file=""))
    with pytest.raises(HotsliceError, match="listing of org/model"):
        download_fixture.plan()


def test_a_mirror_with_no_api_is_read(download_fixture):
    download_fixture.inject_fault(faults.always(faults.status(404), file=""))
    assert download_fixture.plan().download() == download_fixture.expected


@pytest.mark.parametrize(
    ("fault", "message"),
    [(faults.forbidden, r"denied \(403\)"), (faults.status(301, body=b"<Error/>"), "wrong region")],
)
def test_a_plain_servers_refusal_is_named(download_fixture, fault, message):
    download_fixture.inject_fault(faults.always(fault))
    with pytest.raises(HotsliceError, match=message):
        download_fixture.plan(download_fixture.hub.get_directory_url(REPO))


def test_the_hubs_message_and_warnings_are_shown(download_fixture, caplog):
    warning = faults.with_headers({"X-HF-Warning": "quota; 90% of your quota is used"})
    download_fixture.inject_fault(faults.always(warning))
    download_fixture.plan()
    assert caplog.text.count("90% of your quota is used") == 1
    message = "Please enable access to public gated repositories in your token settings"
    download_fixture.inject_fault(faults.always(faults.status(403, {"X-Error-Message": message})))
    with pytest.raises(HotsliceError, match=message) as error:
        download_fixture.plan()
    assert "misspelt" not in str(error.value)


def test_an_index_of_the_first_release_is_read(download_fixture):
    commit = download_fixture.hub.commit(REPO)
    text = (
        f'{{"location":{{"kind":"hub","address":"org/model","revision":"{commit}"}},"config":{{}},'
        f'"hf_quant_config":{{}},"commit":"{commit}","weight_map":{{"a.000":"{SHARDS[0]}"}}}}'
    )
    index = msgspec.json.decode(text, type=Index)
    assert index.location == download_fixture.plan().location
    assert {file.stamp for file in download_fixture.files.values()} == {commit}
