"""Redirects, signatures, commits and refusals."""

import pytest
from huggingface_hub import constants

from hotslice.errors import HotsliceError
from testbed import faults
from testbed.faults import always, first, status
from testbed.hub import LoopbackHub
from tests.storage.download_fixture import REPO, SHARDS


def test_each_shard_is_resolved_once_by_head_without_a_range(download_fixture):
    download_fixture.plan().inject_fault(None)
    assert download_fixture.download() == download_fixture.expected
    resolves = download_fixture.hub.log.where(is_resolve=True)
    assert sorted((r.method, r.file, r.range) for r in resolves) == [
        ("HEAD", shard, None) for shard in SHARDS
    ]
    assert {(r.method, r.headers["accept-encoding"]) for r in download_fixture.cdn} == {
        ("GET", "identity")
    }


def test_a_relative_redirect_keeps_its_query(download_fixture):
    download_fixture.hub.redirect_small_files = True
    assert download_fixture.plan().download() == download_fixture.expected
    assert download_fixture.hub.log.where(status=307)


def test_a_mirror_that_never_redirects(download_fixture):
    download_fixture.inject_fault(always(faults.no_redirect, origin="hub"))
    assert download_fixture.plan().download() == download_fixture.expected
    assert not download_fixture.cdn


def test_a_mirror_that_redirects_to_another_hub_keeps_the_token(download_fixture, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", download_fixture.hub.token)
    with LoopbackHub({REPO: download_fixture.directory}) as other:
        download_fixture.inject_fault(always(faults.moved_to(other.endpoint)))
        assert download_fixture.plan().download() == download_fixture.expected
        assert other.log.where(origin="cdn")
        assert {request.authorization for request in other.log} == {None}


def test_a_plain_server(download_fixture):
    assert (
        download_fixture.plan(download_fixture.hub.get_directory_url(REPO)).download()
        == download_fixture.expected
    )


@pytest.mark.parametrize(
    "fault",
    [
        faults.redirect_loop,
        status(302, {"Location": "file:///model"}),
        status(302, {"Location": "http://[broken"}),
    ],
)
def test_invalid_redirects_fail(download_fixture, fault):
    download_fixture.inject_fault(always(fault))
    with pytest.raises(HotsliceError, match="loop or have an invalid Location"):
        download_fixture.plan()


def test_the_body_of_a_redirect_is_not_read(download_fixture):
    download_fixture.hub.redirect_small_files = True

    def pad_body(request, response):
        padded = status(response.status, response.headers, bytes(1 << 20))
        return faults.combined(padded, faults.stall(0.5))(request, response)

    download_fixture.inject_fault(
        always(pad_body, is_resolve=True, method="GET", file="config.json")
    )
    download_fixture.plan()
    assert (
        len(download_fixture.hub.log.where(is_resolve=True, method="GET", file="config.json")) == 1
    )


def test_an_expired_signature_is_renewed_once_for_all_and_spends_no_retry(
    download_fixture, monkeypatch
):
    download_fixture.plan()
    monkeypatch.setattr("hotslice.storage.retry.MAX_FAILURES", 1)
    download_fixture.hub.latency = 0.02

    def expire_signatures(request):
        if request.origin == "cdn" and len(download_fixture.cdn) == 2:
            download_fixture.hub.expire_signatures()

    download_fixture.inject_fault(expire_signatures)
    assert download_fixture.download() == download_fixture.expected
    assert download_fixture.cdn.where(status=403)
    assert download_fixture.hub.log.where(file=SHARDS[0]).resolves == 2


@pytest.mark.parametrize("code", [403, 404, 416])
def test_a_sporadic_refusal_by_the_cdn_resolves_again(download_fixture, code):
    download_fixture.plan().inject_fault(first(3, status(code), origin="cdn"))
    assert download_fixture.download(1) == download_fixture.expected
    assert download_fixture.hub.log.resolves == len(SHARDS) + 3


def test_a_signature_on_the_hubs_own_origin_is_renewed_too(download_fixture):
    def sign_on_same_origin(request):
        if request.method == "HEAD":
            return faults.with_headers({"Location": f"{request.target}?Signature=1"})
        return faults.forbidden if len(download_fixture.hub.log) == 2 else faults.no_redirect

    download_fixture.plan().inject_fault(sign_on_same_origin)
    assert download_fixture.download(1) == download_fixture.expected
    assert download_fixture.hub.log.where(status=403, origin="hub")


def test_refused_fresh_signatures_are_attributed_to_the_cdn(download_fixture):
    download_fixture.plan().inject_fault(always(faults.forbidden, origin="cdn"))
    download_fixture.entries = download_fixture.entries[:1]
    with pytest.raises(HotsliceError, match="CDN refused") as error:
        download_fixture.download(1)
    assert "token" not in str(error.value).lower()
    assert download_fixture.hub.log.resolves <= 20


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (status(402), "egress allowance"),
        (status(429, {"X-Error-Code": "EgressLimitReached"}), "egress allowance"),
        (status(404, {"X-Error-Code": "RepoNotFound"}), "no repository org/model"),
        (status(403, {"X-Error-Code": "GatedRepo"}), "is gated"),
        (status(404, {"X-Error-Code": "RevisionNotFound"}), "no revision 'main'"),
        (status(403, {"X-Error-Message": "Access to this resource is disabled."}), "disabled"),
        (status(401), "private or misspelt"),
        (status(407), "HTTPS_PROXY"),
        (faults.rate_limited(86400), "1,440 minutes"),
    ],
)
def test_a_permanent_refusal_takes_one_request(download_fixture, fault, message):
    download_fixture.inject_fault(always(fault))
    with pytest.raises(HotsliceError, match=message):
        download_fixture.plan()
    assert len(download_fixture.hub.log) == 1


def test_a_missing_shard_is_named(download_fixture):
    (download_fixture.directory / SHARDS[1]).unlink()
    download_fixture.hub.publish(REPO, download_fixture.directory)
    with pytest.raises(HotsliceError, match=f"has no file '{SHARDS[1]}'"):
        download_fixture.plan()
    assert len(download_fixture.hub.log.where(file=SHARDS[1])) == 1


def test_a_branch_that_moves_changes_nothing(download_fixture):
    expected, commit = download_fixture.expected, download_fixture.hub.commit(REPO)

    def move_branch(request):
        if len(download_fixture.hub.log) == 2:
            download_fixture.publish(seed=1)

    download_fixture.inject_fault(move_branch)
    assert download_fixture.plan().download() == expected != download_fixture.expected
    assert {request.revision for request in download_fixture.hub.log[1:]} == {commit}


def test_the_commit_may_come_on_head_only(download_fixture):
    download_fixture.inject_fault(always(faults.commit_on_head_only))
    assert download_fixture.plan().location.commit == download_fixture.hub.commit(REPO)


def test_a_hub_that_names_no_commit_needs_one_from_the_user(download_fixture):
    download_fixture.inject_fault(always(faults.no_commit))
    with pytest.raises(HotsliceError, match="Name a commit id"):
        download_fixture.plan()
    assert (
        download_fixture.plan(f"{REPO}@{download_fixture.hub.commit(REPO)}").download()
        == download_fixture.expected
    )


def test_a_login_page_is_detected(download_fixture):
    download_fixture.inject_fault(always(faults.html))
    with pytest.raises(HotsliceError, match="web page"):
        download_fixture.plan()


@pytest.mark.parametrize("kind", ["url", "directory"])
def test_a_file_that_changes_after_its_header_was_read_is_refused(download_fixture, kind):
    download_fixture.plan(
        download_fixture.hub.get_directory_url(REPO)
        if kind == "url"
        else download_fixture.directory
    )
    download_fixture.publish(seed=1)
    with pytest.raises(HotsliceError, match="has changed"):
        download_fixture.download()
    assert not list(download_fixture.store.iter_keys())


def test_offline_reuses_finished_work_or_fails(download_fixture, monkeypatch):
    download_fixture.plan().download()
    download_fixture.hub.reset()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download_fixture.download() == download_fixture.expected
    download_fixture.store.remove(download_fixture.entries[0].key)
    with pytest.raises(HotsliceError, match="HF_HUB_OFFLINE"):
        download_fixture.download()
    assert not download_fixture.hub.log
