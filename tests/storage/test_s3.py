"""s3:// locations, against SeaweedFS."""

import logging
import os
import time
import traceback

import psutil
import pytest

from hotslice.checkpoint.index import read_index
from hotslice.errors import HotsliceError
from hotslice.storage.location import parse_location
from hotslice.storage.opening import open_source
from testbed import faults
from testbed.checkpoints import list_expert_tensors, read_raw, write_glm_pair
from testbed.project import Project
from testbed.s3 import ACCESS_KEY, BUCKET, EXECUTABLE, SECRET_KEY, serve_s3
from tests.storage.download_fixture import SHARDS, write_checkpoint

pytestmark = pytest.mark.skipif(not EXECUTABLE, reason="needs `weed`, from SeaweedFS")

ASSIGNMENT = {"1": [0, 2, 4, 6], "2": [1, 3, 5, 7]}


@pytest.fixture(scope="module")
def server():
    with serve_s3() as s3:
        yield s3


@pytest.fixture
def s3(server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    server.fault = None
    server.log.clear()
    return server


@pytest.fixture
def location(s3, download_fixture, tmp_path):
    return s3.upload_directory(download_fixture.directory, f"{tmp_path.name}/a é+b")


def test_the_server_listens_on_loopback_alone(server):
    (process,) = (child for child in psutil.Process().children() if child.name() == "weed")
    assert {connection.laddr.ip for connection in process.net_connections()} == {"127.0.0.1"}


def test_ranges_are_read_by_get_alone(s3, location, download_fixture):
    assert download_fixture.plan(location).download() == download_fixture.expected
    assert {(request.method, request.authorization) for request in s3.log} == {("GET", None)}


def test_an_expired_signature_is_renewed(s3, location, download_fixture, monkeypatch):
    download_fixture.plan(location)
    monkeypatch.setattr("hotslice.storage.s3.SIGNATURE_LIFETIME", 2)
    s3.log.clear()
    s3.fault = lambda _: time.sleep(2.1) if len(s3.log) == 3 else None
    assert download_fixture.download(1) == download_fixture.expected
    assert s3.log[2].status == 403


def test_the_listing_follows_continuation_tokens(s3, location, monkeypatch):
    with open_source(parse_location(location)) as source:
        expected = source.list_files()
        assert expected.files[SHARDS[0]] == source.read_start(SHARDS[0], 8)[1]
        sign_url = source._sign_url
        monkeypatch.setattr(source, "_sign_url", lambda *a, **k: sign_url(*a, **k, MaxKeys=1))
        s3.log.clear()
        assert source.list_files() == expected
    assert len(s3.log) >= len(expected.files) == 4


def test_credentials_that_cannot_list_still_read(s3, location, download_fixture):
    s3.fault = faults.always(faults.status(403), file=BUCKET)
    assert download_fixture.plan(location).download() == download_fixture.expected


def test_a_profile_supplies_the_credentials(s3, location, download_fixture, monkeypatch, tmp_path):
    keys = f"[team]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n"
    (tmp_path / "credentials").write_text(keys)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert download_fixture.plan(location).download() == download_fixture.expected


def test_the_region_that_the_server_names_is_used(s3, location, download_fixture):
    redirect = faults.status(301, {"x-amz-bucket-region": "eu-west-1"})
    s3.fault = lambda request: None if "eu-west-1" in request.target else redirect
    assert download_fixture.plan(location).download() == download_fixture.expected


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("AWS_SECRET_ACCESS_KEY", "wrongSecret", "SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID", "wrongKey", "InvalidAccessKeyId"),
        ("AWS_ACCESS_KEY_ID", "", r"denied \(403\)"),
        ("AWS_PROFILE", "absent", "absent.*AWS_PROFILE"),
    ],
)
def test_wrong_credentials_are_named_and_not_quoted(
    s3, location, monkeypatch, caplog, variable, value, message
):
    monkeypatch.setenv(variable, value)
    caplog.set_level(logging.DEBUG)
    with pytest.raises(HotsliceError, match=message) as error:
        read_index(open_source(parse_location(location)))
    text = caplog.text + "".join(traceback.format_exception(error.value))
    signatures = {request.target.partition("X-Amz-Signature=")[2] for request in s3.log} - {""}
    assert not [secret for secret in (SECRET_KEY, ACCESS_KEY, *signatures) if secret in text]


def test_a_missing_bucket_is_named(s3, download_fixture):
    with pytest.raises(HotsliceError, match="no bucket 'absent'"):
        download_fixture.plan("s3://absent/model")


def test_a_replaced_object_is_refused(s3, location, download_fixture, tmp_path):
    download_fixture.plan(location)
    write_checkpoint(download_fixture.directory, seed=1)
    s3.upload_directory(download_fixture.directory, location.split("/", 3)[3])
    with pytest.raises(HotsliceError, match="has changed"):
        download_fixture.download()


def test_the_workflow_prunes_through_a_replaced_object_and_expired_signatures(s3, tmp_path):
    old, new = (write_glm_pair(tmp_path / str(seed), seed=seed).source for seed in (0, 1))
    (new / "tokenizer.json").write_text("{}")
    project = Project(
        tmp_path / "project", source=s3.upload_directory(old, "run"), assignment=ASSIGNMENT
    )
    project.run("plan")
    s3.log.clear()
    s3.fault = lambda _: s3.upload_directory(new, "run") and None if len(s3.log) == 2 else None
    result = project.run("pruned", check=False)
    assert result.status and "has changed" in result.output
    assert not (project.results / "pruned" / "config.json").exists()

    def expire_signatures(request):
        if request.range and len(s3.log.where(file=request.file)) == 4:
            s3.expire_signatures()

    s3.log.clear()
    s3.fault = expire_signatures
    project.run("pruned", "--forcerun", "index")
    assert s3.log.where(status=403)
    expected, experts = read_raw(new), read_raw(project.results / "experts")
    assert experts == {name: expected[name] for name in list_expert_tensors(new, ASSIGNMENT)}
    assert read_raw(project.results / "pruned")["lm_head.weight"] == expected["lm_head.weight"]
    assert (project.results / "pruned" / "tokenizer.json").read_text() == "{}"
    files = filter(lambda path: path.is_file(), project.directory.rglob("*"))
    assert not [path for path in files if b"X-Amz-" in path.read_bytes()]
