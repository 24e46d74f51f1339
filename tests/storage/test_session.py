"""The contract with requests, urllib3 and http.client, whose internals the session extends."""

import ssl
from contextlib import closing

import pytest

from hotslice.storage.certificates import create_ssl_context
from hotslice.storage.session import MonitoredSession, get_connection_state
from hotslice.storage.sockets import BulkTLSSocket
from hotslice.storage.watchdog import Watchdog
from tests.storage.download_fixture import REPO, SHARDS


@pytest.fixture
def send_request(tls_download_fixture):
    url = f"{tls_download_fixture.hub.get_directory_url(REPO)}/{SHARDS[0]}"
    with closing(MonitoredSession(Watchdog(), 2, create_ssl_context)) as session:
        request = session.build_request("GET", url, use_netrc=False)
        yield lambda: session.send(request, stream=True, timeout=30, proxies={})


def test_the_body_is_unread_and_the_connection_is_reused(tls_download_fixture, send_request):
    expected = (tls_download_fixture.directory / SHARDS[0]).read_bytes()
    for _ in range(2):
        response = send_request()
        assert get_connection_state(response)[1].read() == expected
        response.raw.release_conn()
    assert tls_download_fixture.hub.log.connections == 1


def test_connections_share_one_verifying_context(send_request):
    responses = [send_request(), send_request()]
    first, second = (get_connection_state(response)[0].sock for response in responses)
    assert first is not second and isinstance(first, BulkTLSSocket)
    assert first.context is second.context
    assert (first.context.verify_mode, first.context.check_hostname) == (ssl.CERT_REQUIRED, True)


def test_the_header_buffer_reads_ahead_at_most_8_kib(send_request):
    response = send_request()
    assert 0 < len(get_connection_state(response)[1].fp.peek()) <= 8192


def test_one_call_fills_a_buffer_of_many_tls_records(send_request):
    response = send_request()
    assert get_connection_state(response)[0].sock.recv_into(bytearray(100_000)) == 100_000
