"""A checkpoint behind a URL. The Hub and S3 extend this range client."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import requests

from hotslice.errors import HotsliceError
from hotslice.storage.bodies import StalledError
from hotslice.storage.client import Client
from hotslice.storage.location import Location
from hotslice.storage.responses import (
    NotFoundError,
    StaleSignatureError,
    check_common_status,
    check_content,
    check_range,
    create_signature_error,
    parse_size_header,
)
from hotslice.storage.retry import RetryCounter, TransientError
from hotslice.storage.source import (
    REFRESH_REMEDY,
    AccessDeniedError,
    Chunks,
    MissingFileError,
    RemoteFile,
    Source,
    join_chunks,
)

# The largest file that is read whole, and so needs no support for ranges.
MAX_SMALL_FILE_SIZE = 100_000_000

# Starts the stamp of a file whose server sends neither ETag nor Last-Modified.
_UNSTAMPED = "unstamped-"


class ResolvedFile(NamedTuple):
    """The URL that serves a file's bytes, and the response to HEAD that gave it."""

    url: str
    size: int | None = None
    head: requests.Response | None = None

    def get_header(self, name: str) -> str | None:
        return None if self.head is None else self.head.headers.get(name)


class WebSource(Source):
    def __init__(
        self, location: Location, connections: int, ca_bundles: Sequence[str] = ()
    ) -> None:
        super().__init__(location)
        self._client = Client(location, connections, self._check_status, ca_bundles)
        self._resolved: dict[str, ResolvedFile] = {}
        self._resolve_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def read_file(self, name: str, max_size: int) -> bytes | None:
        def read(failure_count: int) -> bytes:
            with self._client.get(self._get_request_url(name), {}, failure_count) as response:
                self._check_file_response(response, name)
                if (content := self._client.read_body(response, max_size)) is None:
                    raise self._create_size_error(name, max_size)
                return content

        try:
            return self._retry_file(name, read)
        except MissingFileError:
            return None

    def stat_file(self, name: str) -> RemoteFile:
        return self._retry_file(name, partial(self._read_start, name, 1, False))[1]

    def read_start(self, name: str, length: int) -> tuple[bytes, RemoteFile]:
        return self._retry_file(name, partial(self._read_start, name, length, True))

    def stream_range(self, file: RemoteFile, start: int, length: int) -> Chunks:
        retries = RetryCounter(self.location.get_url(file.name), self._client.backoff)
        position, end = start, start + length
        is_small = length == file.size <= MAX_SMALL_FILE_SIZE and ".safetensors" not in file.name
        read = self._read_whole_file if is_small else self._read_range
        while position < end:
            initial_position = position
            try:
                for chunk in read(file, position, end, retries.failure_count):
                    position += len(chunk)
                    yield chunk
            except TransientError as error:
                if position > initial_position and not isinstance(error, StalledError):
                    retries.record_progress()
                retries.record_failure(error)

    def close(self) -> None:
        self._client.close()

    def _check_status(self, response: requests.Response) -> None:
        """Raise unless `response` is a success or a redirect, or may mean a missing file."""
        check_common_status(response)
        status = response.status_code
        if "?" in response.url and status in (400, 401, 403, 410):
            raise create_signature_error(status)
        if status >= 400 and status not in (403, 404):
            raise HotsliceError(
                f"The server answered {status} for {self.location}. Check the URL; "
                "if it needs a password, put that in ~/.netrc."
            )

    def _get_request_url(self, name: str) -> str:
        return self.location.get_url(name)

    def _get_stamp(self, response: requests.Response, resolved: ResolvedFile) -> str | None:
        return response.headers.get("ETag") or response.headers.get("Last-Modified")

    def _resolve_file(self, name: str, failure_count: int) -> ResolvedFile:
        """Send HEAD with no range, so that a signed URL is valid for every range."""
        url = self.location.get_url(name)
        for response, target in self._client.follow_redirects("HEAD", url, {}, failure_count):
            if target and is_final_redirect(response, target):
                return ResolvedFile(target, parse_size_header(response, "X-Linked-Size"), response)
        self._check_file_response(response, name)
        return ResolvedFile(response.url, parse_size_header(response, "Content-Length"), response)

    def _check_file_response(self, response: requests.Response, name: str) -> None:
        if response.status_code >= 400:
            self._client.discard_body(response)
            is_explicit = response.headers.get("X-Error-Code") == "EntryNotFound"
            raise NotFoundError(response.status_code, is_explicit=is_explicit)
        check_content(response, name)

    def _retry_file[T](self, name: str, attempt: Callable[[int], T]) -> T:
        """Retry a request for a file that may not exist. One bare 404 does not prove that."""
        retries = RetryCounter(self.location.get_url(name), self._client.backoff)
        was_not_found = False
        while True:
            try:
                return attempt(retries.failure_count)
            except NotFoundError as error:
                if name in self.expected_names:
                    retries.record_failure(error)
                elif error.status == 403 and was_not_found:
                    raise AccessDeniedError(
                        f"Access to {self.location.get_url(name)} is denied (403), or there is no "
                        "such file. Check the address, and the password in ~/.netrc or the AWS "
                        "credentials."
                    ) from None
                elif error.is_explicit or was_not_found:
                    raise self._create_missing_error(name) from None
                was_not_found = True
            except TransientError as error:
                retries.record_failure(error)

    def _get_resolved_file(self, name: str, failure_count: int) -> ResolvedFile:
        with self._resolve_locks[name]:
            if name not in self._resolved:
                self._resolved[name] = self._resolve_file(name, failure_count)
            return self._resolved[name]

    def _invalidate_url(self, name: str, resolved: ResolvedFile) -> None:
        """Keep a URL that another thread has renewed, so that all threads share one resolve."""
        with self._resolve_locks[name]:
            if self._resolved.get(name) is resolved:
                del self._resolved[name]

    def _request_file(
        self, name: str, byte_range: range | None, failure_count: int, *, is_renewed: bool = False
    ) -> tuple[requests.Response, ResolvedFile]:
        resolved = self._get_resolved_file(name, failure_count)
        headers = {"Range": f"bytes={byte_range[0]}-{byte_range[-1]}"} if byte_range else {}
        try:
            response = self._client.get(resolved.url, headers, failure_count)
        except StaleSignatureError:
            self._invalidate_url(name, resolved)
            if is_renewed:
                raise
            # Signatures expire in any long run, so the first refusal is not counted as a failure.
            return self._request_file(name, byte_range, failure_count, is_renewed=True)
        try:
            self._check_file_response(response, name)
        except TransientError:
            # Some servers report an expired signature as a plain 403.
            self._invalidate_url(name, resolved)
            response.close()
            raise
        return response, resolved

    def _read_start(
        self, name: str, length: int, requires_range: bool, failure_count: int
    ) -> tuple[bytes, RemoteFile]:
        if self._get_resolved_file(name, failure_count).size == 0:
            return b"", RemoteFile(name, 0, "")
        response, resolved = self._request_file(name, range(length), failure_count)
        with response:
            stamp = self._get_stamp(response, resolved) or _UNSTAMPED + os.urandom(8).hex()
            if not requires_range and "Content-Range" not in response.headers:
                size = resolved.size or sum(map(len, self._client.iter_body(response)))
                return b"", RemoteFile(name, size, stamp)
            size = check_range(response, 0, length)
            if resolved.size not in (None, size):
                self._invalidate_url(name, resolved)
                raise TransientError("the server gave two sizes for the file (Content-Range)")
            content = join_chunks(self._iter_exact_body(response, min(length, size)))
            return content, RemoteFile(name, size, stamp)

    def _read_range(self, file: RemoteFile, start: int, end: int, failure_count: int) -> Chunks:
        response, resolved = self._request_file(file.name, range(start, end), failure_count)
        with response:
            size = check_range(response, start, end)
            self._check_version(file, self._get_stamp(response, resolved), size)
            yield from self._iter_exact_body(response, end - start)

    def _read_whole_file(self, file: RemoteFile, _: int, size: int, failure_count: int) -> Chunks:
        response, resolved = self._request_file(file.name, None, failure_count)
        with response:
            content = self._client.read_body(response, size) or b""
            self._check_version(file, self._get_stamp(response, resolved), len(content))
        yield memoryview(content)

    def _iter_exact_body(self, response: requests.Response, length: int) -> Iterator[memoryview]:
        for chunk in self._client.iter_body(response):
            length -= len(chunk)
            if length < 0:
                raise HotsliceError(
                    f"The server of {self.location} sent more bytes than it announced, "
                    "so none of them can be trusted. Use another server or proxy."
                )
            self._client.backoff.has_succeeded = True
            yield chunk
        if length:
            raise TransientError("the response was truncated")

    def _check_version(self, file: RemoteFile, stamp: str | None, size: int) -> None:
        # A commit is immutable, and its files may keep the stamp of an earlier commit.
        is_mutable = not (self.location.commit or file.stamp.startswith(_UNSTAMPED))
        if is_mutable and stamp and stamp != file.stamp:
            raise self._create_changed_error(file.name)
        if size != file.size:
            raise TransientError(
                "the server gave a different size for the file",
                f"If the file has changed: {REFRESH_REMEDY}",
            )


def is_final_redirect(response: requests.Response, target: str | None) -> bool:
    """Whether HEAD must stop at this redirect, because a signed URL may be valid only for GET."""
    has_metadata = "X-Linked-Size" in response.headers or "X-Linked-ETag" in response.headers
    return has_metadata or "?" in (target or "")
