"""Responses large enough to be read in batches, under the read lock and into shared buffers."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hotslice.storage import bodies
from hotslice.storage.opening import open_source
from hotslice.storage.source import join_chunks
from testbed import faults
from testbed.faults import always, first
from testbed.proxy import serve_proxy
from testbed.server import HOST
from tests.storage.download_fixture import SHARDS

SIZE = 6_000_000


class Shard:
    def __init__(self, download_fixture, source):
        self.download_fixture, self.source = download_fixture, source
        self.content = (download_fixture.directory / SHARDS[0]).read_bytes()
        _, self.file = source.read_start(SHARDS[0], 8)

    def verify_range(self, start=0, length=SIZE):
        chunks = self.source.stream_range(self.file, start, length)
        return join_chunks(chunks) == self.content[start : start + length]


@pytest.fixture(params=["download_fixture", "tls_download_fixture"])
def shard(request):
    download_fixture = request.getfixturevalue(request.param)
    download_fixture.publish(count=1, size=SIZE)
    with open_source(download_fixture.plan().location) as source:
        yield Shard(download_fixture, source)


@pytest.mark.parametrize("framing", [None, faults.chunked, faults.until_closed])
def test_ranges_of_any_length_and_framing_arrive_whole(shard, framing):
    shard.download_fixture.inject_fault(framing and always(framing, origin="cdn"))
    generator = random.Random(0)
    starts = [generator.randrange(SIZE // 2) for _ in range(24)]
    lengths = [int(2 ** generator.uniform(0, 21.5)) for _ in starts]
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(shard.verify_range, starts, lengths))
    assert len(shard.download_fixture.cdn) == len(starts)


def test_a_chunk_in_use_is_not_overwritten(shard):
    chunks = shard.source.stream_range(shard.file, 0, SIZE)
    chunk = next(chunks)
    assert shard.verify_range(1000, SIZE - 1000)
    assert bytes(chunk) == shard.content[: len(chunk)]


def test_a_chunk_that_is_kept_too_long_cannot_be_read(shard):
    chunks = list(shard.source.stream_range(shard.file, 0, SIZE))
    with pytest.raises(ValueError, match="released"):
        bytes(chunks[0])


@pytest.mark.parametrize("fraction", [0.005, 0.012, 0.3, 0.999])
def test_a_truncated_response_resumes_at_its_offset(shard, fraction):
    shard.download_fixture.inject_fault(first(1, faults.cut(fraction), origin="cdn"))
    assert shard.verify_range()
    assert shard.download_fixture.cdn.bytes_served == SIZE


@pytest.mark.parametrize("framing", [faults.chunked, faults.until_closed])
def test_a_truncated_response_without_content_length_is_detected(shard, framing):
    shard.download_fixture.inject_fault(
        first(1, faults.combined(framing, faults.cut()), origin="cdn")
    )
    assert shard.verify_range()
    assert len(shard.download_fixture.cdn) == 2


@pytest.mark.parametrize("fraction", [0.3, 0.999])
def test_a_stalled_connection_blocks_no_other_connection(shard, fraction):
    shard.download_fixture.inject_fault(first(1, faults.stall(fraction), origin="cdn"))
    with ThreadPoolExecutor(1) as pool:
        stalled = pool.submit(shard.verify_range)
        while shard.download_fixture.cdn.bytes_served < int(fraction * SIZE):
            time.sleep(0.01)
        time.sleep(3 * bodies.BATCH_TIMEOUT)
        assert shard.verify_range()
        assert len(shard.download_fixture.cdn) == 2
        assert not stalled.done()
        shard.source.close()


def test_a_read_lock_that_is_never_released_blocks_no_other_connection(shard, monkeypatch):
    monkeypatch.setattr(bodies, "READ_LOCK_TIMEOUT", 0.01)
    with shard.source._client._body_reader._read_lock:
        assert shard.verify_range()


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_tunnels_the_bytes(tls_download_fixture, monkeypatch, scheme):
    tls_download_fixture.publish(count=1, size=SIZE)
    with serve_proxy(tls_download_fixture.hub.certificate if scheme == "https" else None) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name)
        monkeypatch.setenv("https_proxy", f"{scheme}://{HOST}:{proxy.server_address[1]}")
        with open_source(tls_download_fixture.plan().location) as source:
            assert Shard(tls_download_fixture, source).verify_range()
    assert proxy.relayed > SIZE


def test_the_end_of_a_response_does_not_wait_for_a_batch(shard, monkeypatch):
    monkeypatch.setattr(bodies, "BATCH_TIMEOUT", 600)
    shard.download_fixture.inject_fault(None)
    shard.download_fixture.hub.connection_rate = 40e6
    timer = threading.Timer(20, shard.source.close)
    timer.start()
    lengths = (1, 5_000, 41_000, 70_000, bodies.BATCH_SIZE, bodies.BATCH_SIZE + 50_000, 2_500_000)
    assert all(shard.verify_range(0, length) for length in lengths)
    assert not timer.finished.is_set()
    timer.cancel()
    assert len(shard.download_fixture.cdn) == len(lengths)


def test_a_cookie_that_is_set_mid_run_is_sent(shard):
    shard.download_fixture.inject_fault(
        first(1, faults.with_headers({"Set-Cookie": "pass=1"}), origin="cdn")
    )
    assert shard.verify_range(0, 9) and shard.verify_range(0, 9)
    assert [request.headers.get("cookie") for request in shard.download_fixture.cdn] == [
        None,
        "pass=1",
    ]
