"""What the loopback Hub is asked, what it answers, and the log of both."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Literal

Origin = Literal["hub", "cdn", "static", "s3"]


@dataclass
class Request:
    """One request, filled in as it is served. Times are `time.monotonic()`."""

    origin: Origin
    method: str
    target: str  # path and query, as sent
    headers: dict[str, str]  # names in lower case
    connection: int
    start: float
    repo: str = ""
    revision: str = ""
    file: str = ""  # empty for API calls
    prefix: str = ""  # the directory that a listing is asked for
    status: int = 0
    sent: int = 0  # bytes of body handed to the socket
    faulted: bool = False
    first_byte: float | None = None
    end: float | None = None

    @property
    def range(self) -> str | None:
        return self.headers.get("range")

    @property
    def authorization(self) -> str | None:
        return self.headers.get("authorization")

    @property
    def is_resolve(self) -> bool:
        return self.origin == "hub" and "/resolve/" in self.target

    def matches(self, **fields: object) -> bool:
        return all(getattr(self, name) == value for name, value in fields.items())


class RequestLog(list[Request]):
    """Requests in order of arrival: `log.where(repo="org/model", origin="cdn").bytes_served`."""

    def where(self, **fields: object) -> "RequestLog":
        return RequestLog(request for request in self if request.matches(**fields))

    @property
    def bytes_served(self) -> int:
        return sum(request.sent for request in self)

    @property
    def resolves(self) -> int:
        return sum(request.is_resolve for request in self)

    @property
    def connections(self) -> int:
        return len({request.connection for request in self})

    @property
    def peak_concurrency(self) -> int:
        starts = [(request.start, 1) for request in self]
        ends = [(request.end, -1) for request in self if request.end]
        return max(accumulate(step for _, step in sorted(starts + ends)), default=0)

    @property
    def seconds(self) -> float:
        """From the first byte of any response to the last."""
        first = min(request.first_byte for request in self if request.first_byte)
        return max(request.end for request in self if request.end) - first


@dataclass(frozen=True)
class File:
    path: Path
    size: int
    etag: str


@dataclass(frozen=True)
class Span:
    """A body that stays on disk until it is sent."""

    path: Path
    start: int
    length: int

    def __len__(self) -> int:
        return self.length

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.length)


@dataclass(frozen=True)
class Stream:
    """A body that is relayed from another server as it is sent."""

    read: Callable[[int], bytes]
    length: int

    def __len__(self) -> int:
        return self.length


@dataclass(frozen=True)
class Response:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | Span | Stream = b""
    file: File | None = None  # what the response serves or redirects to
    fraction: float | None = 1.0  # how much of the body is sent; None withholds the headers too
    then: Literal["keep-alive", "close", "reset", "stall"] = "keep-alive"
    header_rate: float | None = None  # slows the headers of this response
    rate: float | None = None  # slows the connection, for the rest of its life


def build_file_response(file: File, byte_range: str | None) -> Response:
    """Serve one range; like the Hub's CDN, answer anything else with the whole file."""
    headers = {
        "Accept-Ranges": "bytes",
        "Content-Type": "application/octet-stream",
        "ETag": f'"{file.etag}"',
    }
    match = re.fullmatch(r"bytes=(\d+)-(\d*)|bytes=-(\d+)", byte_range or "")
    if not match:
        return Response(200, headers, Span(file.path, 0, file.size), file)
    first, last, suffix = match.groups()
    start = max(file.size - int(suffix), 0) if suffix else int(first)
    stop = min(int(last) + 1, file.size) if last else file.size
    if start >= stop:
        return Response(416, {"Content-Range": f"bytes */{file.size}"})
    headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size}"
    return Response(206, headers, Span(file.path, start, stop - start), file)
