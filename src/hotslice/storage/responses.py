"""Classifying HTTP responses and network errors.

No message here quotes a requested URL or an exception's text: either may hold a signature.
"""

import re
from contextlib import suppress
from urllib.parse import urlsplit

import requests
import urllib3

from hotslice.errors import HotsliceError
from hotslice.storage.retry import TransientError
from hotslice.storage.source import REFRESH_REMEDY

NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)

_PROXY_REMEDY = "Check for a proxy or a login page between you and the server."
_PROXY_VARIABLES_REMEDY = "Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY."
_INTEGER = r"(\d{1,19})"


class StaleSignatureError(TransientError):
    """A refusal that a newly signed URL may not meet."""


class UnreachableError(TransientError):
    pass


class NotFoundError(TransientError):
    """A 404, or the 403 that an object store gives for a missing file.

    `is_explicit` is true if the server's error code says that the file does not exist.
    """

    def __init__(self, status: int, *, is_explicit: bool = False) -> None:
        super().__init__(
            f"the server answered {status} for a file that it has listed or served",
            f"Check your permissions, or try again later. If it was deleted: {REFRESH_REMEDY}",
            suggests_misconfiguration=status == 403,
        )
        self.status, self.is_explicit = status, is_explicit


def check_common_status(response: requests.Response, server_message: str = "") -> None:
    """Raise for a status that has the same meaning at every kind of location."""
    status = response.status_code
    if status == 429:
        raise TransientError(
            f"the server is limiting requests (429){server_message}",
            "Wait a few minutes. On the Hub, set HF_TOKEN for a larger quota.",
            pause=_parse_pause(response) or 0,
        )
    if status == 408 or status >= 500:
        cause = f"the server answered {status}{server_message}"
        raise TransientError(cause, pause=_parse_pause(response))
    if status == 407:
        raise HotsliceError(f"The proxy requires a password (407). {_PROXY_VARIABLES_REMEDY}")
    if status == 416:
        raise StaleSignatureError(
            "the server refused a valid range (416)", f"If the file has changed: {REFRESH_REMEDY}"
        )
    if 300 <= status < 400 and not response.is_redirect:
        raise HotsliceError(
            f"{get_host(response.url)} answered {status} with no Location header, as S3 does for "
            "a wrong region. Use the host of the bucket's region, or an s3:// location."
        )


def create_signature_error(status: int) -> StaleSignatureError:
    return StaleSignatureError(
        f"the CDN refused a freshly signed URL ({status})",
        "Check that no proxy or firewall blocks the CDN, or try again later.",
        suggests_misconfiguration=True,
    )


def parse_size_header(response: requests.Response, header: str) -> int | None:
    match = re.fullmatch(_INTEGER, response.headers.get(header, ""))
    return int(match[0]) if match else None


def check_content(response: requests.Response, name: str) -> None:
    """Require the bytes of the file `name`, not an encoding of them or a login page."""
    if response.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise TransientError("the server compressed the file against our request", _PROXY_REMEDY)
    is_html = response.headers.get("Content-Type", "").startswith("text/html")
    if is_html and not name.endswith((".html", ".htm")):
        raise TransientError(
            "the server sent a web page, not the file",
            _PROXY_REMEDY,
            suggests_misconfiguration=True,
        )


def check_range(response: requests.Response, start: int, end: int) -> int:
    """Require the bytes from `start` to `end`, or to the end of the file, and return its size."""
    content_range = response.headers.get("Content-Range", "")
    match = re.fullmatch(f"bytes {_INTEGER}-{_INTEGER}/{_INTEGER}", content_range)
    if not match:
        raise TransientError(
            "the server ignored the byte range (no Content-Range in its response)",
            "hotslice needs a server that supports range requests; use another, or a directory.",
            suggests_misconfiguration=True,
        )
    first, last, size = map(int, match.groups())
    length = min(end, size) - start
    content_length = response.headers.get("Content-Length", str(length))
    if (first, last + 1 - first, content_length) != (start, length, str(length)):
        raise TransientError("the server sent a different range (Content-Range)", _PROXY_REMEDY)
    return size


def get_host(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or "the server"
    return "the server"


def classify_network_error(error: Exception, host: str) -> Exception:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        reason = re.search(r"certificate verify failed: ([\w -]+\w)", str(error))
        return HotsliceError(
            f"The certificate of {host} is not trusted ({reason[1] if reason else 'invalid'}). "
            "If your network inspects TLS, add its authority's certificate to the system's trust "
            "store, or to the file that SSL_CERT_FILE or REQUESTS_CA_BUNDLE names."
        )
    if isinstance(error, requests.exceptions.ProxyError):
        return UnreachableError(
            "the proxy cannot be reached", _PROXY_VARIABLES_REMEDY, suggests_misconfiguration=True
        )
    # InvalidHeader is caused by the response; every other ValueError is caused by the address.
    if isinstance(error, ValueError) and not isinstance(error, requests.exceptions.InvalidHeader):
        return HotsliceError(
            f"The address of {host} or of its proxy cannot be used ({type(error).__name__}). "
            "Check HF_ENDPOINT, HTTPS_PROXY and HTTP_PROXY; a SOCKS proxy needs PySocks."
        )
    if "Too many open files" in str(error):
        return HotsliceError(
            f"Cannot connect to {host}: too many open files. "
            "Raise the limit with `ulimit -n`, or lower `connections`."
        )
    if isinstance(error, requests.ConnectTimeout):
        return UnreachableError(f"the connection to {host} timed out")
    if "NewConnectionError" in str(error) or "NameResolutionError" in str(error):
        remedy = "Check the network, the address, and HF_ENDPOINT or AWS_ENDPOINT_URL."
        return UnreachableError(f"{host} cannot be reached", remedy, suggests_misconfiguration=True)
    if isinstance(error, TimeoutError | requests.Timeout | urllib3.exceptions.TimeoutError):
        return TransientError(f"the connection to {host} stalled")
    return TransientError(f"the connection to {host} broke ({type(error).__name__})")


def _parse_pause(response: requests.Response) -> float | None:
    # RateLimit accompanies other responses too; it applies only when no request remains.
    for policy in response.headers.get("RateLimit", "").split(","):
        fields = dict(re.findall(r"\b([rt])\s*=\s*(\d+)", policy))
        if fields.get("r") == "0" and "t" in fields:
            return float(fields["t"])
    if "Retry-After" in response.headers:
        with suppress(urllib3.exceptions.InvalidHeader):
            return urllib3.Retry().parse_retry_after(response.headers["Retry-After"])
    return None
