"""Responses that are invalid, truncated or temporarily refused."""

from itertools import pairwise

import pytest

from hotslice.checkpoint.index import INDEX_FILE
from hotslice.checkpoint.model_config import QUANT_CONFIG_FILE
from hotslice.errors import HotsliceError
from hotslice.storage import retry
from testbed import faults
from testbed.faults import always, first, status
from tests.storage.download_fixture import REPO

INVALID_RESPONSES = {
    "range requests": faults.whole_file,
    "web page": faults.html,
    "different range": faults.shifted_range,
    "no Content-Range": faults.missing_range,
    "different size": faults.wrong_total,
    "compressed": faults.gzipped,
    "ignored the byte range": faults.with_headers({"Content-Range": f"bytes 0-1/{'9' * 5000}"}),
    "answered 503": status(503),
    "broke": faults.reset,
    "416": faults.unsatisfiable,
    "429": status(429),
}


@pytest.mark.parametrize("fault", [*INVALID_RESPONSES.values(), status(408), faults.cut()])
def test_a_transient_fault_is_retried(download_fixture, fault):
    download_fixture.plan().inject_fault(first(3, fault, origin="cdn"))
    assert download_fixture.download() == download_fixture.expected
    assert len(download_fixture.cdn) == len(download_fixture.expected) + 3


@pytest.mark.parametrize("message", INVALID_RESPONSES)
def test_a_persistent_fault_fails_and_keeps_finished_work(download_fixture, message):
    download_fixture.plan().inject_fault(always(INVALID_RESPONSES[message], after=5, origin="cdn"))
    entries, download_fixture.entries = download_fixture.entries, download_fixture.entries[:6]
    with pytest.raises(HotsliceError, match=f"10 failures in a row.*{message}"):
        download_fixture.download(1)
    assert len(list(download_fixture.store.iter_keys())) == 5
    assert not download_fixture.partial_files
    download_fixture.inject_fault(None)
    download_fixture.entries = entries
    assert download_fixture.download() == download_fixture.expected
    assert len(download_fixture.cdn) == len(download_fixture.expected) - 5


def test_the_right_slice_with_status_200_is_accepted(download_fixture):
    download_fixture.plan().inject_fault(always(faults.slice_with_200))
    assert download_fixture.download() == download_fixture.expected
    assert len(download_fixture.cdn) == len(download_fixture.expected)


def test_a_server_without_ranges_fails_early_without_reading_the_file(download_fixture):
    download_fixture.publish(count=2, size=1 << 20)
    download_fixture.hub.connection_rate = 1e6
    download_fixture.plan().inject_fault(always(faults.whole_file, origin="cdn"))
    download_fixture.entries = download_fixture.entries[:1]
    with pytest.raises(HotsliceError, match=r"4 failures.*range requests"):
        download_fixture.download(1)
    assert download_fixture.cdn.bytes_served < 2 << 20


def test_ordinary_failures_do_not_count_as_misconfiguration(download_fixture):
    remaining_faults = iter([*[status(503)] * 4, faults.html])
    download_fixture.plan().inject_fault(
        lambda request: next(remaining_faults, None) if request.origin == "cdn" else None
    )
    assert download_fixture.download(1) == download_fixture.expected


def test_progress_resets_the_failure_count(download_fixture):
    truncation_count = 20
    download_fixture.plan().inject_fault(first(truncation_count, faults.cut(0.1), origin="cdn"))
    assert download_fixture.download(1) == download_fixture.expected
    starts = [
        (int(r.range[6:].split("-")[0]), r.sent)
        for r in download_fixture.cdn[: truncation_count + 1]
    ]
    assert all(start + sent == resumed for (start, sent), (resumed, _) in pairwise(starts))
    assert download_fixture.cdn.bytes_served == sum(map(len, download_fixture.expected.values()))


def test_the_backoff_grows(download_fixture, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.02)
    monkeypatch.setattr(retry, "LONGEST_WAIT", 1)
    download_fixture.plan().inject_fault(first(4, status(500), origin="cdn"))
    download_fixture.download(1)
    assert download_fixture.cdn[4].start - download_fixture.cdn[3].start >= 0.08


@pytest.mark.parametrize(
    ("file", "fault"),
    [
        (INDEX_FILE, faults.cut()),
        (INDEX_FILE, faults.html),
        (INDEX_FILE, faults.combined(faults.with_headers({"Content-Length": ""}), faults.cut(0))),
        (QUANT_CONFIG_FILE, faults.combined(status(404, body=b"Not found"), faults.cut())),
    ],
)
def test_faults_on_small_files(download_fixture, file, fault):
    (download_fixture.directory / QUANT_CONFIG_FILE).write_text("{}")
    download_fixture.hub.publish(REPO, download_fixture.directory)
    download_fixture.inject_fault(first(2, fault, file=file))
    assert download_fixture.plan().download() == download_fixture.expected
    assert download_fixture.hub.log.where(faulted=True)


@pytest.mark.parametrize("fault", [faults.rate_limited(1), status(429, {"Retry-After": "1"})])
def test_a_429_pauses_every_connection(download_fixture, fault):
    download_fixture.publish(count=40, size=1000)
    download_fixture.plan().inject_fault(first(1, fault, after=4, origin="cdn"))
    download_fixture.hub.latency = 0.02
    assert download_fixture.download(4) == download_fixture.expected
    (refusal,) = download_fixture.cdn.where(status=429)
    later = [request for request in download_fixture.hub.log if request.start > refusal.end + 1]
    # Each of the others may have had a request or two on its way.
    assert len(later) >= len(download_fixture.expected) - 16


def test_requests_resume_when_the_quota_resets(download_fixture):
    download_fixture.hub.quota, download_fixture.hub.quota_window = 5, 1
    assert download_fixture.plan().download() == download_fixture.expected
    assert 1 <= len(download_fixture.hub.log.where(status=429)) <= 3


def test_the_rate_limit_header_applies_only_when_nothing_remains(download_fixture):
    fault = status(429, {"RateLimit": '"resolvers";r=7;t=86400'})
    download_fixture.inject_fault(first(1, fault))
    assert download_fixture.plan().download() == download_fixture.expected


def test_connections_are_kept_alive(download_fixture):
    download_fixture.publish(count=40, size=1000)
    download_fixture.hub.redirect_small_files = True
    download_fixture.plan()
    assert download_fixture.hub.log.where(origin="hub").connections <= 3
    download_fixture.hub.reset()
    download_fixture.download(3)
    assert download_fixture.cdn.connections <= 3


@pytest.mark.parametrize("seed", range(2))
def test_a_fault_on_one_request_in_five_changes_no_byte(download_fixture, seed):
    download_fixture.publish(count=100, size=10_000)
    download_fixture.plan(f"{REPO}@main").download()
    clean = {path.name: path.read_bytes() for path in download_fixture.results.iterdir()}
    for key in clean:
        download_fixture.store.remove(key)
        (download_fixture.results / key).unlink()
    download_fixture.inject_fault(faults.one_in(5, seed=seed))
    assert download_fixture.plan().download(8) == download_fixture.expected
    assert {path.name: path.read_bytes() for path in download_fixture.results.iterdir()} == clean
    assert len(download_fixture.hub.log.where(faulted=True)) > 10
