"""Faults to inject into the loopback Hub, and rules that select the requests to apply them to.

A fault turns the right response into a wrong one. A rule picks a fault, or None, for each request:

    hub.fault = first(2, cut(0.5), origin="cdn")
    hub.fault = always(status(402), is_resolve=True)
    hub.fault = lambda request: reset if request.file == "config.json" else None

Keywords are matched against the `Request`. All that is built here can be pickled.
"""

import gzip
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from testbed.messages import Request, Response, Span, build_file_response

Fault = Callable[[Request, Response], Response]
Rule = Callable[[Request], Fault | None]


def _replace_fields(request: Request, response: Response, **changes: Any) -> Response:
    return replace(response, **changes)


def status(code: int, headers: dict[str, str] | None = None, body: bytes = b"") -> Fault:
    return partial(_replace_fields, status=code, headers=headers or {}, body=body)


def rate_limited(seconds: int) -> Fault:
    return status(429, {"RateLimit": f'"resolvers";r=0;t={seconds}'})


def cut(fraction: float = 0.5) -> Fault:
    """Close the connection after this fraction of the promised body."""
    return partial(_replace_fields, fraction=fraction, then="close")


def stall(fraction: float | None = 0.5) -> Fault:
    """Stop sending after this fraction of the body; with None, before the headers."""
    return partial(_replace_fields, fraction=fraction, then="stall")


def trickle(rate: float) -> Fault:
    """Hold this connection to `rate` bytes a second until the client replaces it."""
    return partial(_replace_fields, rate=rate)


def trickle_headers(rate: float) -> Fault:
    """Send 4 kB of headers at `rate` bytes a second."""
    return partial(_replace_fields, header_rate=rate)


def _merge_headers(headers: dict[str, str], request: Request, response: Response) -> Response:
    return replace(response, headers=response.headers | headers)


def with_headers(headers: dict[str, str]) -> Fault:
    """Add or replace headers. An empty one is left out."""
    return partial(_merge_headers, headers)


def _apply_faults(faults: Sequence[Fault], request: Request, response: Response) -> Response:
    for fault in faults:
        response = fault(request, response)
    return response


def combined(*faults: Fault) -> Fault:
    return partial(_apply_faults, faults)


reset: Fault = partial(_replace_fields, fraction=None, then="reset")
html: Fault = status(200, {"Content-Type": "text/html"}, b"<html>Sign in to this network</html>")
forbidden: Fault = status(403)
unsatisfiable: Fault = status(416)
missing_range: Fault = with_headers({"Content-Range": ""})
no_commit: Fault = with_headers({"X-Repo-Commit": ""})


def commit_on_head_only(request: Request, response: Response) -> Response:
    return response if request.method == "HEAD" else no_commit(request, response)


def slice_with_200(request: Request, response: Response) -> Response:
    return replace(response, status=200) if response.status == 206 else response


def whole_file(request: Request, response: Response) -> Response:
    return (
        build_file_response(response.file, None)
        if response.status == 206 and response.file
        else response
    )


def shifted_range(request: Request, response: Response) -> Response:
    """Serve the range one byte off, and say so in `Content-Range`."""
    if not (response.status == 206 and response.file and isinstance(response.body, Span)):
        return response
    start = response.body.start + (-1 if response.body.start else 1)
    return build_file_response(response.file, f"bytes={start}-{start + response.body.length - 1}")


def wrong_total(request: Request, response: Response) -> Response:
    """Serve zeros from what claims to be a longer file."""
    if response.status != 206:
        return response
    span, total = response.headers["Content-Range"].split("/")
    headers = response.headers | {"Content-Range": f"{span}/{int(total) + 1}"}
    return replace(response, headers=headers, body=bytes(len(response.body)))


def gzipped(request: Request, response: Response) -> Response:
    if not isinstance(response.body, Span):
        return response
    body = gzip.compress(response.body.read(), compresslevel=1)
    return replace(response, headers=response.headers | {"Content-Encoding": "gzip"}, body=body)


def chunked(request: Request, response: Response) -> Response:
    """Send the body in chunks, and do not say how long it is."""
    if not isinstance(response.body, Span):
        return response
    content, size = response.body.read(), 10_000
    chunks = [content[start : start + size] for start in range(0, len(content), size)]
    body = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in (*chunks, b""))
    headers = response.headers | {"Content-Length": "", "Transfer-Encoding": "chunked"}
    return replace(response, headers=headers, body=body)


def until_closed(request: Request, response: Response) -> Response:
    """End the body by closing the connection, and do not say how long it is."""
    return replace(response, headers=response.headers | {"Content-Length": ""}, then="close")


def no_redirect(request: Request, response: Response) -> Response:
    """Serve the file where it was asked for, as some mirrors do."""
    if "Location" not in response.headers or not response.file:
        return response
    served = build_file_response(response.file, request.range)
    commit = {"X-Repo-Commit": response.headers["X-Repo-Commit"]}
    return replace(served, headers=served.headers | commit)


def redirect_loop(request: Request, response: Response) -> Response:
    return Response(302, {"Location": request.target})


def _redirect_request(endpoint: str, request: Request, response: Response) -> Response:
    return Response(308, {"Location": endpoint + request.target})


def moved_to(endpoint: str) -> Fault:
    """Send the client to another Hub, with no metadata."""
    return partial(_redirect_request, endpoint)


# A client can get past each of these by asking again, with no timeout to wait for.
RECOVERABLE = (
    *map(status, (408, 500, 502, 503)),
    reset,
    cut(),
    html,
    whole_file,
    slice_with_200,
    shifted_range,
    missing_range,
    wrong_total,
    gzipped,
    unsatisfiable,
    forbidden,
)
# On a resolve or a small file the rest would be a refusal, or could not be detected.
RECOVERABLE_ON_HUB = (*map(status, (408, 500, 502, 503)), reset, cut())


@dataclass
class _CountingRule:
    fault: Fault
    remaining_count: float
    skip_count: int
    fields: dict[str, object]

    def __call__(self, request: Request) -> Fault | None:
        if self.remaining_count <= 0 or not request.matches(**self.fields):
            return None
        if self.skip_count:
            self.skip_count -= 1
            return None
        self.remaining_count -= 1
        return self.fault


def first(count: int, fault: Fault, *, after: int = 0, **fields: object) -> Rule:
    """Fault `count` matching requests, once `after` of them have been served correctly."""
    return _CountingRule(fault, count, after, fields)


def always(fault: Fault, *, after: int = 0, **fields: object) -> Rule:
    return _CountingRule(fault, float("inf"), after, fields)


def _sample_fault(
    generator: random.Random,
    interval: int,
    faults: Sequence[Fault] | None,
    fields: dict[str, object],
    request: Request,
) -> Fault | None:
    if not request.matches(**fields) or generator.randrange(interval):
        return None
    ranged = request.origin == "cdn" and request.range
    return generator.choice(faults or (RECOVERABLE if ranged else RECOVERABLE_ON_HUB))


def one_in(
    interval: int = 5, *, seed: int = 0, faults: Sequence[Fault] | None = None, **fields: object
) -> Rule:
    """Give one matching request in `interval` a random fault: by default, a recoverable one."""
    return partial(_sample_fault, random.Random(seed), interval, faults, fields)
