"""Single HTTP requests: persistent connections, redirects, and which origin gets credentials."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import urljoin, urlsplit

import requests
from huggingface_hub import constants

from hotslice.errors import HotsliceError
from hotslice.storage.bodies import BodyReader
from hotslice.storage.certificates import create_ssl_context
from hotslice.storage.credentials import get_hub_authorization, get_hub_endpoint, redact_secrets
from hotslice.storage.location import Location
from hotslice.storage.responses import NETWORK_ERRORS, classify_network_error, get_host
from hotslice.storage.retry import SharedBackoff, TransientError
from hotslice.storage.session import MonitoredSession
from hotslice.storage.watchdog import Watchdog

log = logging.getLogger(__name__)

MAX_REDIRECTS = 10
TIMEOUT = 10.0
MAX_DISCARDED_SIZE = 1 << 16

Headers = dict[str, str]


class Client:
    """`check_status` sees every response, and raises for one that reports an error."""

    def __init__(
        self,
        location: Location,
        connections: int,
        check_status: Callable[[requests.Response], None],
        ca_bundles: Sequence[str] = (),
    ) -> None:
        self.backoff = SharedBackoff()
        self._location, self._check_status = location, check_status
        self._origin = _get_origin(
            get_hub_endpoint() if location.kind == "hub" else location.address
        )
        self._watchdog = Watchdog()
        self._body_reader = BodyReader(self._watchdog, connections)
        self._session = MonitoredSession(
            self._watchdog, connections, partial(create_ssl_context, ca_bundles)
        )
        self._proxies: dict[tuple[str, str], dict[str, str]] = {}
        self._warning_topics: set[str] = set()

    def follow_redirects(
        self, method: str, url: str, headers: Headers, failure_count: int
    ) -> Iterator[tuple[requests.Response, str | None]]:
        """Yield each response in a chain of redirects, with the URL that it points to, if any."""
        for _ in range(MAX_REDIRECTS):
            response = self._send_request(method, url, headers, failure_count)
            if method == "HEAD" or response.is_redirect:
                self.discard_body(response)
            if not response.is_redirect:
                yield response, None
                return
            try:
                url = urljoin(url, response.headers["Location"])
            except ValueError:
                break
            if urlsplit(url).scheme not in ("http", "https"):
                break
            yield response, url
        raise HotsliceError(
            f"The redirects for {self._location} form a loop or have an invalid Location. "
            "Check the address, HF_ENDPOINT and any proxy."
        )

    def get(self, url: str, headers: Headers, failure_count: int) -> requests.Response:
        *_, (response, _) = self.follow_redirects("GET", url, headers, failure_count)
        return response

    def iter_body(self, response: requests.Response) -> Iterator[memoryview]:
        return self._body_reader.iter_chunks(response)

    def read_body(self, response: requests.Response, max_size: int) -> bytes | None:
        """The whole body, or None if it is longer than `max_size`."""
        if (response.raw.length_remaining or 0) > max_size:
            return None
        content = bytearray()
        for chunk in self.iter_body(response):
            content += chunk
            if len(content) > max_size:
                return None
        # Truncated headers look like an empty body.
        if not content and "Content-Length" not in response.headers:
            raise TransientError("the response was truncated")
        return bytes(content)

    def discard_body(self, response: requests.Response) -> None:
        """Close `response`. A short body is read first, so that its connection can be reused."""
        with response, suppress(TransientError):
            length = response.raw.length_remaining
            if response.raw.connection and length is not None and length <= MAX_DISCARDED_SIZE:
                deque(self.iter_body(response), maxlen=0)

    def is_same_origin(self, url: str) -> bool:
        return _get_origin(url) == self._origin

    def close(self) -> None:
        self.backoff.cancelled.set()
        self._watchdog.stop()
        self._session.close()

    def _send_request(
        self, method: str, url: str, headers: Headers, failure_count: int
    ) -> requests.Response:
        if constants.HF_HUB_OFFLINE and self._location.kind == "hub":
            raise HotsliceError(
                f"HF_HUB_OFFLINE is set, and part of {self._location} is neither in the store nor "
                "in the Hugging Face cache. Unset it, or name a local directory."
            )
        self.backoff.wait()
        # A mirror may need minutes to start on a file that it has not cached.
        max_timeout = max(TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT, constants.HF_HUB_ETAG_TIMEOUT)
        try:
            response = self._session.send(
                self._build_request(method, url, headers),
                timeout=(TIMEOUT, min(TIMEOUT * 2**failure_count, max_timeout)),
                proxies=self._get_proxies(url),
                stream=True,
            )
        except NETWORK_ERRORS as error:
            raise classify_network_error(error, get_host(url)) from None
        self._log_warnings(response)
        try:
            self._check_status(response)
        except Exception as error:
            # Pause here, so that no other thread sends a request while the error propagates.
            try:
                if isinstance(error, TransientError) and error.pause is not None:
                    self.backoff.pause(error.pause, str(error))
            finally:
                response.close()
            raise
        return response

    def _build_request(self, method: str, url: str, headers: Headers) -> requests.PreparedRequest:
        """Only the location's own origin gets a credential: the Hub's, or one from ~/.netrc."""
        kind = self._location.kind
        use_netrc = kind == "url" and self.is_same_origin(url)
        request = self._session.build_request(method, url, use_netrc=use_netrc)
        request.headers.update(headers)
        is_hub = kind == "hub" and self.is_same_origin(request.url or "")
        if is_hub and (authorization := get_hub_authorization()):
            request.headers["Authorization"] = authorization
        return request

    def _get_proxies(self, url: str) -> dict[str, str]:
        """Cached, because reading the environment costs as much as a request."""
        origin = _get_origin(url)
        if origin not in self._proxies:
            self._proxies[origin] = requests.utils.get_environ_proxies(url)
        return self._proxies[origin]

    def _log_warnings(self, response: requests.Response) -> None:
        """Log the first `X-HF-Warning: topic; message` of each topic."""
        for warning in response.raw.headers.getlist("X-HF-Warning"):
            topic, _, message = warning.partition(";")
            if topic not in self._warning_topics:
                self._warning_topics.add(topic)
                log.warning("The Hub warns: %s", redact_secrets((message or topic).strip()))


def _get_origin(url: str) -> tuple[str, str]:
    scheme, _, rest = url.lower().partition("://")
    authority = rest.partition("/")[0]
    return scheme, authority.removesuffix(":443" if scheme == "https" else ":80")
