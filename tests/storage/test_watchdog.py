"""Connections that stall or are slow, with the seconds scaled down."""

import time
from concurrent.futures import CancelledError
from contextlib import suppress
from types import SimpleNamespace

import pytest

from hotslice.errors import HotsliceError
from hotslice.storage import client, retry, watchdog
from hotslice.storage.opening import open_source
from hotslice.storage.source import join_chunks
from testbed import faults
from testbed.faults import always, first
from tests.storage.download_fixture import SHARDS


@pytest.fixture(autouse=True)
def short_window(monkeypatch):
    monkeypatch.setattr(watchdog, "WINDOW", 0.4)


@pytest.mark.parametrize("kind", ["download_fixture", "tls_download_fixture"])
@pytest.mark.parametrize(
    "fault", [faults.stall(), faults.stall(None), faults.trickle(100), faults.trickle_headers(50)]
)
def test_a_stalled_connection_is_replaced(request, monkeypatch, kind, fault):
    download_fixture = request.getfixturevalue(kind)
    download_fixture.plan().inject_fault(first(1, fault, origin="cdn"))
    monkeypatch.setattr(client, "TIMEOUT", 0.6)
    assert download_fixture.download() == download_fixture.expected
    assert len(download_fixture.cdn) > len(download_fixture.expected)


@pytest.mark.parametrize("fault", [faults.stall(0), faults.trickle(100)])
def test_a_server_that_only_trickles_causes_an_error(download_fixture, monkeypatch, fault):
    monkeypatch.setattr(retry, "MAX_FAILURES", 2)
    download_fixture.plan().inject_fault(always(fault, origin="cdn"))
    with pytest.raises(HotsliceError, match=r"2 failures in a row.*stalled"):
        download_fixture.download()


def test_the_last_connection_is_compared_with_the_finished_ones(download_fixture):
    download_fixture.publish(count=6, size=250_000)
    download_fixture.plan().inject_fault(first(1, faults.trickle(30_000), after=2, origin="cdn"))
    download_fixture.hub.connection_rate = 5e6
    assert download_fixture.download(3) == download_fixture.expected
    (slow,) = download_fixture.cdn.where(faulted=True)
    assert slow.sent < 250_000


def test_a_slow_connection_is_replaced_even_if_each_response_ends_within_the_window(
    download_fixture,
):
    download_fixture.publish(count=8, size=140_000)
    download_fixture.plan()
    with open_source(download_fixture.location) as source:
        _, file = source.read_start(SHARDS[0], 8)
        held = source.stream_range(file, 0, 1_000_000)
        next(held)  # Keeps its connection busy, so that the next read opens another.
        download_fixture.inject_fault(first(1, faults.trickle(600_000), origin="cdn"))
        join_chunks(source.stream_range(file, 0, 140_000))
        download_fixture.hub.connection_rate = 1e9
        join_chunks(held)
        fast = source.stream_range(file, 0, 1_000_000)
        next(fast)
        for _ in range(6):
            join_chunks(source.stream_range(file, 0, 140_000))
    assert len(download_fixture.cdn.where(connection=download_fixture.cdn[0].connection)) < 5


def test_a_link_that_is_slow_for_all_aborts_no_connection(download_fixture, monkeypatch):
    monkeypatch.setattr(watchdog, "WINDOW", 0.8)
    download_fixture.publish(count=4, size=100_000)
    download_fixture.plan().inject_fault(None)
    download_fixture.hub.link_rate = 250_000
    assert download_fixture.download(4) == download_fixture.expected
    assert len(download_fixture.cdn) == len(download_fixture.expected)


def test_write_time_does_not_lower_the_measured_rate(download_fixture):
    with open_source(download_fixture.plan().location) as source:
        _, file = source.read_start(SHARDS[0], 8)
        download_fixture.hub.reset()
        download_fixture.hub.connection_rate = 400_000
        chunks = source.stream_range(file, 0, file.size)
        content = bytes(next(chunks))
        time.sleep(2 * watchdog.WINDOW)
        assert (
            content + join_chunks(chunks) == (download_fixture.directory / SHARDS[0]).read_bytes()
        )
    assert len(download_fixture.cdn) == 1


def test_aborting_tls_never_yields_ciphertext(tls_download_fixture):
    content = (tls_download_fixture.directory / SHARDS[0]).read_bytes()
    with open_source(tls_download_fixture.plan().location) as source:
        _, file = source.read_start(SHARDS[0], 8)
        chunks = source.stream_range(file, 0, file.size)
        received = bytes(next(chunks))
        time.sleep(0.1)  # Lets more records arrive.
        source.close()
        with suppress(CancelledError):
            for chunk in chunks:
                received += chunk
    assert content.startswith(received)


def test_a_sample_taken_during_a_write_keeps_its_bytes(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.now))
    transfer = watchdog.Transfer(watchdog.MonitoredSocket(None))
    transfer.begin_read()
    clock.now += 0.125
    transfer.end_read(1000)
    clock.now += 60
    transfer.record_sample()
    assert transfer.connection.rate == 8000
