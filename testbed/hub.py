"""A Hugging Face Hub on loopback, for tests and benchmarks.

    with LoopbackHub({"org/model": directory}, latency=0.04, link_rate=125e6) as hub:
        hub.fault = faults.first(2, faults.reset, origin="cdn")
        subprocess.run(command, env=os.environ | hub.env)
        print(hub.log.where(repo="org/model").bytes_served)

A repository's name may start with `datasets/` or `buckets/`.

It has three origins: the Hub, the CDN that its signed URLs point to, and a plain file server.
"""

import json
import math
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from testbed.faults import Rule
from testbed.messages import Origin, Request, RequestLog, Response, build_file_response
from testbed.repos import Repo, build_model_info, build_tree, identify_by_stat, is_lfs_file
from testbed.server import HOST, Network, Server, create_self_signed_context

_REPO = r"(?P<repo>(?:datasets/)?[^/]+/[^/]+)"
_BUCKET = r"(?P<repo>buckets/[^/]+/[^/]+)"
_FILE = r"(?P<revision>[^/]+)/(?P<file>.+)"
_ROUTES = {
    "hub": [
        rf"/api/resolve-cache/models/{_REPO}/{_FILE}",
        rf"/api/{_BUCKET}/tree(/(?P<prefix>.*))?",
        rf"/api/(models/)?{_REPO}(/(revision|tree)/(?P<revision>[^/]+)(/(?P<prefix>.*))?)?/?",
        rf"/{_BUCKET}/resolve/(?P<file>.+)",
        rf"/{_REPO}/resolve/{_FILE}",
    ],
    "cdn": [rf"/{_BUCKET}/{_FILE}", rf"/{_REPO}/{_FILE}"],
    "static": [rf"/{_REPO}/(?P<file>.+)"],
}


class _Signature(NamedTuple):
    path: str
    range: str | None
    expires: float


@dataclass
class LoopbackHub(Network):
    """Every setting but `directories` and `tls` can be changed while it runs.

    `latency` is charged once a request, and once more on a new connection.
    """

    directories: Mapping[str, Path] = field(default_factory=dict)
    _: KW_ONLY
    fault: Rule | None = None  # called for one request at a time
    signature_lifetime: float = 3600.0
    redirect_small_files: bool = False  # by a relative 307, whose query must be kept
    token: str = "hf_loopbackSecretToken"  # opens the gated and the private repositories
    gated: Collection[str] = ()
    private: Collection[str] = ()
    quota: int | None = None  # resolves in each window
    quota_window: float = 300.0
    page_size: int = 1000  # entries in each page of a listing
    commit_hash: str = "sha1"  # with sha256, commit ids have 64 digits
    tls: bool = False

    def __enter__(self) -> Self:
        self._lock = threading.RLock()
        self._repos: dict[str, Repo] = {}
        self._signatures: dict[str, _Signature] = {}
        self._urls: dict[Origin, str] = {}
        self.reset()
        with ExitStack() as stack:
            self._temporary_directory = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="hub-"))
            )
            self.certificate = self._temporary_directory / "certificate.pem"
            context = create_self_signed_context(self.certificate) if self.tls else None
            for repo, directory in self.directories.items():
                self.publish(repo, directory)
            for origin in ("hub", "cdn", "static"):
                server = Server(origin, self._handle_request, self, context)
                stack.callback(server.stop)
                self._urls[origin] = server.url
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @property
    def endpoint(self) -> str:
        return self._urls["hub"]

    @property
    def env(self) -> dict[str, str]:
        """Variables that point a client here, and keep the user's own token and cache out of it."""
        env = {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(self._temporary_directory / "home"),
            "HF_HUB_CACHE": str(self._temporary_directory / "home" / "hub"),
            "HF_TOKEN": "",
            "HF_TOKEN_PATH": str(self._temporary_directory / "home" / "token"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "10",
            "HF_HUB_DOWNLOAD_TIMEOUT": "10",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "NO_PROXY": HOST,
            "no_proxy": HOST,
        }
        bundles = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE") if self.tls else ()
        return env | dict.fromkeys(bundles, str(self.certificate))

    @property
    def log(self) -> RequestLog:
        return RequestLog(self._log)

    def reset(self) -> None:
        """Empty the log and refill the quota."""
        self._log: list[Request] = []
        self._window_end, self._resolves = 0.0, 0

    def publish(self, repo: str, directory: Path, branch: str = "main") -> str:
        """Move `branch` to what `directory` holds now, and return the commit.

        Older commits stay served. Files over 32 MiB are not copied, so editing one alters them.
        """
        return self._repos.setdefault(repo, Repo(directory)).publish(
            directory, branch, self._temporary_directory, self.commit_hash
        )

    def commit(self, repo: str, branch: str = "main") -> str:
        return self._repos[repo].branches[branch]

    def get_directory_url(self, repo: str) -> str:
        """The repository's directory, with unpublished edits, on the plain file server."""
        return f"{self._urls['static']}/{repo}"

    def expire_signatures(self) -> None:
        self._signatures.clear()

    def _handle_request(self, request: Request) -> Response:
        url = urlsplit(request.target)
        for route in _ROUTES[request.origin]:
            if match := re.fullmatch(route, url.path):
                for name, value in match.groupdict().items():
                    setattr(request, name, unquote(value or ("main" if name == "revision" else "")))
                break
        origins = {"hub": self._serve_hub, "cdn": self._serve_cdn, "static": self._serve_static}
        with self._lock:
            self._log.append(request)
            # The rule goes first, so that it can move a branch or expire signatures.
            fault = self.fault(request) if self.fault else None
            response = origins[request.origin](request, url.path, dict(parse_qsl(url.query)))
        request.faulted = fault is not None
        return fault(request, response) if fault else response

    def _serve_hub(self, request: Request, path: str, query: dict[str, str]) -> Response:
        if self.quota is None or not request.is_resolve:
            return self._serve_repo(request, path, query)
        if request.start >= self._window_end:
            self._window_end, self._resolves = request.start + self.quota_window, 0
        self._resolves += 1
        response = (
            Response(429) if self._resolves > self.quota else self._serve_repo(request, path, query)
        )
        remaining = max(self.quota - self._resolves, 0)
        wait = math.ceil(self._window_end - request.start)
        return _merge_headers(response, {"RateLimit": f'"resolvers";r={remaining};t={wait}'})

    def _serve_repo(self, request: Request, path: str, query: dict[str, str]) -> Response:
        repo = self._repos.get(request.repo)
        is_authorized = request.authorization == f"Bearer {self.token}"
        if repo is None or (request.repo in self.private and not is_authorized):
            return _build_error(404, "RepoNotFound") if request.authorization else Response(401)
        if request.file and request.repo in self.gated and not is_authorized:
            return _build_error(403 if request.authorization else 401, "GatedRepo")
        commit = repo.branches.get(request.revision or "main", request.revision)
        if commit not in repo.commits:
            return _build_error(404, "RevisionNotFound")
        files, is_bucket = repo.commits[commit], request.repo.startswith("buckets/")
        if "/tree" in path and not request.file:
            return self._serve_tree_page(build_tree(files, request.prefix, is_bucket), path, query)
        if not request.file:
            return _build_json_response(build_model_info(request.repo, commit, files))
        headers = {"X-Repo-Commit": commit}
        if is_bucket:
            headers = {"X-Xet-Hash": files[request.file].etag if request.file in files else ""}
        return _merge_headers(self._resolve_file(request, commit, query), headers)

    def _serve_tree_page(self, entries: list, path: str, query: dict[str, str]) -> Response:
        start = int(query.get("cursor", 0))
        end = start + self.page_size
        link = f'<{self.endpoint}{path}?{urlencode(query | {"cursor": end})}>; rel="next"'
        response = _build_json_response(entries[start:end])
        return _merge_headers(response, {"Link": link if end < len(entries) else ""})

    def _resolve_file(self, request: Request, commit: str, query: dict[str, str]) -> Response:
        file = self._repos[request.repo].commits[commit].get(request.file)
        if file is None:
            return _build_error(404, "EntryNotFound")
        path = quote(f"/{request.repo}/{commit}/{request.file}")
        linked = {"X-Linked-Size": str(file.size), "X-Linked-ETag": f'"{file.etag}"'}
        if is_lfs_file(request.file):
            signature = secrets.token_hex(16)
            expires = time.monotonic() + self.signature_lifetime
            self._signatures[signature] = _Signature(path, request.range, expires)
            location = f"{self._urls['cdn']}{path}?Signature={signature}"
            return Response(302, {"Location": location, **linked}, file=file)
        if request.is_resolve and self.redirect_small_files:
            location = f"/api/resolve-cache/models{path}?etag={file.etag}"
            return Response(307, {"Location": location, **linked}, file=file)
        if not request.is_resolve and query.get("etag") != file.etag:
            return Response(400)
        return build_file_response(file, request.range)

    def _serve_cdn(self, request: Request, path: str, query: dict[str, str]) -> Response:
        signature = self._signatures.get(query.get("Signature", ""))
        if (
            signature is None
            or request.method != "GET"
            or signature.path != path
            or signature.range not in (None, request.range)
            or signature.expires < request.start
        ):
            return Response(403)
        file = self._repos[request.repo].commits[request.revision][request.file]
        return build_file_response(file, request.range)

    def _serve_static(self, request: Request, path: str, query: dict[str, str]) -> Response:
        repo, name = self._repos.get(request.repo), Path(request.file)
        escapes = name.is_absolute() or ".." in name.parts
        if repo is None or escapes or not (repo.directory / name).is_file():
            return Response(404)
        file = identify_by_stat(repo.directory / name)
        etag = f'"{file.etag}"'
        if request.headers.get("if-match", etag) != etag:
            return Response(412)
        unchanged = request.headers.get("if-range", etag) == etag
        return build_file_response(file, request.range if unchanged else None)


def _build_error(status: int, code: str) -> Response:
    return Response(status, {"X-Error-Code": code})


def _merge_headers(response: Response, headers: dict[str, str]) -> Response:
    return replace(response, headers=response.headers | headers)


def _build_json_response(value: object) -> Response:
    return Response(200, {"Content-Type": "application/json"}, json.dumps(value).encode())
