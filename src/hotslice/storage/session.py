"""A `requests` session whose sockets the watchdog monitors.

This is the only module that uses urllib3's connection internals. tests/storage/test_session.py
checks each assumption that it makes about them.
"""

import io
import ssl
import threading
from collections.abc import Callable
from functools import cache, lru_cache, partial
from http.client import HTTPResponse
from typing import Any

import requests

from hotslice.storage.credentials import suppress_url_logs
from hotslice.storage.sockets import READ_BUFFER_SIZE
from hotslice.storage.watchdog import MonitoredSocket, Watchdog


class MonitoredSession(requests.Session):
    """`create_ssl_context` is called once, before the first HTTPS request."""

    def __init__(
        self, watchdog: Watchdog, connections: int, create_ssl_context: Callable[[], ssl.SSLContext]
    ) -> None:
        super().__init__()
        # A shard's URL is requested many times, and parsing it is a third of a request's cost.
        self._get_template = lru_cache(1024)(_prepare_template)
        for scheme in ("http://", "https://"):
            self.mount(scheme, _MonitoredAdapter(watchdog, connections, create_ssl_context))

    def build_request(self, method: str, url: str, *, use_netrc: bool) -> requests.PreparedRequest:
        request = self._get_template(method, url, use_netrc).copy()
        request.prepare_cookies(self.cookies)
        return request

    def send(self, request: requests.PreparedRequest, **settings: Any) -> requests.Response:
        with suppress_url_logs():
            return super().send(request, **settings)

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Report no redirect: requests reads the body of one even if it is not followed."""


def get_connection_state(response: requests.Response) -> tuple[MonitoredSocket, HTTPResponse]:
    """The socket of a streamed response, and its body, which supports `readinto` with no copy."""
    connection = response.raw.connection
    return connection.monitored_socket, connection.body


def _prepare_template(method: str, url: str, use_netrc: bool) -> requests.PreparedRequest:
    # If gzip is accepted, a CDN may ignore the range.
    headers = {"Accept": "*/*", "Accept-Encoding": "identity", "User-Agent": "hotslice"}
    # With `auth=None`, requests would take a password from the URL.
    auth = requests.utils.get_netrc_auth(url) if use_netrc else lambda request: request
    return requests.Request(method, url, headers, auth=auth).prepare()


class _MonitoredAdapter(requests.adapters.HTTPAdapter):
    def __init__(
        self, watchdog: Watchdog, connections: int, create_ssl_context: Callable[[], ssl.SSLContext]
    ) -> None:
        super().__init__(pool_maxsize=connections)
        self._get_connection_class = cache(partial(_create_connection_class, watchdog))
        self._get_ssl_context, self._context_lock = cache(create_ssl_context), threading.Lock()

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
        pool.ConnectionCls = self._get_connection_class(type(pool).ConnectionCls)
        return pool

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Share one context: loading certificates takes each connection tens of milliseconds."""
        if url.lower().startswith("https:"):
            with self._context_lock:
                conn.conn_kw["ssl_context"] = self._get_ssl_context()
            conn.cert_reqs, conn.ca_certs, conn.ca_cert_dir = "CERT_REQUIRED", None, None


def _create_connection_class(watchdog: Watchdog, base: Any) -> type:
    """Extend the connection class of a pool: plain, TLS or SOCKS."""

    class MonitoredConnection(base):
        monitored_socket: MonitoredSocket | None = None

        def response_class(self, *args: Any, **kwargs: Any) -> HTTPResponse:
            self.body = HTTPResponse(*args, **kwargs)
            self.body.fp = io.BufferedReader(self.body.fp.detach(), READ_BUFFER_SIZE)
            return self.body

        def getresponse(self) -> Any:
            if self.monitored_socket is None or self.monitored_socket.sock is not self.sock:
                self.monitored_socket = MonitoredSocket(self.sock)
            with watchdog.monitor_headers(self.monitored_socket, self.timeout):
                return super().getresponse()

    return MonitoredConnection
