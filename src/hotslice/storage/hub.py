"""Repositories and buckets on the Hugging Face Hub."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import quote, urlsplit

import msgspec
import requests

from hotslice.errors import HotsliceError
from hotslice.storage.credentials import get_hub_endpoint
from hotslice.storage.hub_errors import check_hub_status
from hotslice.storage.json_text import check_json_depth
from hotslice.storage.location import Location
from hotslice.storage.responses import check_content
from hotslice.storage.retry import TransientError, run_with_retries
from hotslice.storage.source import Listing, RemoteFile
from hotslice.storage.web import ResolvedFile, WebSource, is_final_redirect

MAX_PAGE_SIZE = 100_000_000


class TreeEntry(msgspec.Struct, rename="camel"):
    path: str
    type: str = "file"
    size: int | None = None
    xet_hash: str | None = None


class _Sibling(msgspec.Struct):
    rfilename: str
    size: int | None = None


class _RepoInfo(msgspec.Struct):
    siblings: list[_Sibling]


class HubSource(WebSource):
    """The errors and the listing API that repositories and buckets share."""

    def _check_status(self, response: requests.Response) -> None:
        url, is_hub = response.url, self._client.is_same_origin(response.url)
        if is_hub and url.startswith(f"{self._api_url}/"):
            check_hub_status(response, self.location, "api")
        else:
            # Some CDNs sign the path, not the query.
            is_signed = "?" in url or not (is_hub or "/resolve/" in url)
            check_hub_status(response, self.location, "signed" if is_signed else "resolve")

    @property
    def _api_url(self) -> str:
        path = self.location.hub_path
        return f"{get_hub_endpoint()}/api/{path.type_prefix}/{path.repo_id}"

    def _list_tree(self, url: str, query: str) -> list[TreeEntry] | None:
        """The entries of every page, or None if the server does not implement this route."""
        entries: list[TreeEntry] = []
        seen_queries: set[str] = set()
        while query not in seen_queries:
            page, next_url = self._read_api(f"{url}?{query}", list[TreeEntry], bool(seen_queries))
            if page is None:
                return None
            entries += page
            self._check_file_count(len(entries))
            if not (page and next_url):
                return entries
            seen_queries.add(query)
            # Only the query is taken, because a mirror's links may point to the Hub itself.
            query = urlsplit(next_url).query
        raise HotsliceError(
            f"The pages of the listing of {self.location} form a loop. Check HF_ENDPOINT."
        )

    def _read_api[T](
        self, url: str, result_type: type[T], is_required: bool = False
    ) -> tuple[T | None, str | None]:
        """The decoded response, and the URL of its next page."""

        def read(failure_count: int) -> tuple[T | None, str | None]:
            with self._client.get(url, {}, failure_count) as response:
                content = self._client.read_body(response, MAX_PAGE_SIZE) if response.ok else None
            try:
                check_json_depth(content or b"")
                result = msgspec.json.decode(content or b"", type=result_type)
            except (msgspec.DecodeError, ValueError):
                if is_required:
                    cause = f"a page of the listing is invalid (status {response.status_code})"
                    raise TransientError(cause) from None
                return None, None
            return result, response.links.get("next", {}).get("url")

        return run_with_retries(f"the listing of {self.location}", self._client.backoff, read)

    def _build_listing(self, entries: Sequence[TreeEntry]) -> Listing:
        listing, prefix, unknown_names = Listing(), self.location.hub_path.subdirectory, []
        for entry in entries:
            if entry.type != "file" or not entry.path.startswith(prefix):
                continue
            name = entry.path.removeprefix(prefix)
            stamp = self.location.commit or entry.xet_hash or ""
            listing.add_file(RemoteFile(name, entry.size or 0, stamp))
            if name in listing.files and (entry.size is None or not stamp):
                unknown_names.append(name)
        self.expected_names.update(listing.files)
        with ThreadPoolExecutor(8) as pool:
            listing.files |= {file.name: file for file in pool.map(self.stat_file, unknown_names)}
        return listing


class HubBucketSource(HubSource):
    """A bucket has no commits, so a file's version is its Xet hash."""

    def list_files(self) -> Listing | None:
        prefix = quote(self.location.hub_path.subdirectory, safe="")
        entries = self._list_tree(f"{self._api_url}/tree/{prefix}".rstrip("/"), "recursive=true")
        return None if entries is None else self._build_listing(entries)

    def _get_stamp(self, response: requests.Response, resolved: ResolvedFile) -> str | None:
        return resolved.get_header("X-Xet-Hash") or super()._get_stamp(response, resolved)


class HubRepoSource(HubSource):
    def pin_revision(self, candidate_names: Sequence[str]) -> Location:
        if self.location.commit:
            return self.location
        is_found = False
        for name in candidate_names:
            commit, exists = self._retry_file(name, partial(self._request_commit, name))
            pinned = msgspec.structs.replace(self.location, revision=commit)
            if pinned.commit:
                self.location = pinned
                return pinned
            is_found |= exists
        if not is_found:
            raise HotsliceError(
                f"Found no checkpoint at {self.location}, and there is no such directory. "
                "Check the name and the revision."
            )
        example = msgspec.structs.replace(self.location, revision="<commit>")
        raise HotsliceError(
            f"The server does not say which commit {self.location} is, so it could move mid-run. "
            f"Name a commit id yourself: {example}."
        )

    def list_files(self) -> Listing | None:
        commit, subdirectory = self.location.revision, self.location.hub_path.subdirectory
        url = f"{self._api_url}/tree/{commit}/{quote(subdirectory[:-1], safe='')}".rstrip("/")
        entries = self._list_tree(url, "recursive=true&expand=false")
        if not entries:  # Some mirrors implement only one of the two routes.
            info, _ = self._read_api(f"{self._api_url}/revision/{commit}?blobs=true", _RepoInfo)
            entries = [TreeEntry(s.rfilename, size=s.size) for s in info.siblings] if info else []
        return self._build_listing(entries) if entries else None

    def get_content_digest(self, name: str) -> str | None:
        if resolved := self._resolved.get(name):
            etag = resolved.get_header("X-Linked-ETag") or resolved.get_header("ETag") or ""
            return parse_sha256(etag.strip('"'))
        return None

    def _get_stamp(self, response: requests.Response, resolved: ResolvedFile) -> str | None:
        return self.location.revision

    def _request_commit(self, name: str, failure_count: int) -> tuple[str | None, bool]:
        """The commit that serves the file `name`, and whether that file exists."""
        url = self.location.get_url(name)
        for response, target in self._client.follow_redirects("HEAD", url, {}, failure_count):
            commit = response.headers.get("X-Repo-Commit")
            if commit or (
                response.status_code in (302, 303) and is_final_redirect(response, target)
            ):
                return commit, True
        if response.ok:
            check_content(response, name)
        return None, response.ok


def parse_sha256(text: str) -> str | None:
    return text if re.fullmatch(r"[0-9a-f]{64}", text) else None
