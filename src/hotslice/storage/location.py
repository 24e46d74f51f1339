"""Where a checkpoint is stored, and which of its file names are safe to use."""

import re
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote, urlsplit

import msgspec

from hotslice.errors import HotsliceError
from hotslice.storage.credentials import get_hub_endpoint, redact_secrets

MAX_FILE_NAME = 255

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>\S+))?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_HUB_TYPE_PREFIXES = ("datasets", "spaces", "kernels", "buckets")


class HubPath(NamedTuple):
    type_prefix: str  # `models`, `datasets`, `buckets` and so on
    repo_id: str
    subdirectory: str  # empty, or ends in `/`

    @property
    def repo_path(self) -> str:
        return self.repo_id if self.type_prefix == "models" else "/".join(self[:2])


class Location(msgspec.Struct, frozen=True):
    """A Hub `address` is `[type/]org/name[/subdirectory]`. A Hub bucket has no `revision`."""

    kind: Literal["hub", "url", "s3", "folder"]
    address: str
    revision: str | None = None

    def __str__(self) -> str:
        """A form that `parse_location` accepts."""
        if self.kind != "hub":
            return self.address
        path, suffix = self.hub_path, f"@{self.revision}" if self.revision else ""
        if self.address == path.repo_id:
            return self.address + suffix
        return f"hf://{path.repo_path}{suffix.replace('/', '%2F')}/{path.subdirectory}"[:-1]

    @property
    def commit(self) -> str | None:
        """The revision, if it is a commit id and so cannot move."""
        return self.revision if _COMMIT.fullmatch(self.revision or "") else None

    @property
    def hub_path(self) -> HubPath:
        parts = self.address.split("/")
        has_type = len(parts) > 2 and parts[0] in _HUB_TYPE_PREFIXES
        type_prefix = parts.pop(0) if has_type else "models"
        return HubPath(type_prefix, "/".join(parts[:2]), "".join(f"{p}/" for p in parts[2:]))

    def get_url(self, name: str) -> str:
        """The permanent URL of one of its files, which holds no credential."""
        check_file_name(name)
        if self.kind == "folder":
            return Path(self.address, name).as_uri()
        if self.kind != "hub":
            return f"{self.address}/{quote(name) if self.kind == 'url' else name}"
        path = self.hub_path
        base_url, name = f"{get_hub_endpoint()}/{path.repo_path}/resolve", path.subdirectory + name
        if path.type_prefix == "buckets":
            return f"{base_url}/{quote(name, safe='')}"
        return f"{base_url}/{quote(self.revision or 'main', safe='')}/{quote(name)}"


def parse_location(text: str | Path) -> Location:
    """Parse a directory, a Hub id, or an hf://, s3:// or http(s):// URL of a directory."""
    scheme = re.match(r"([a-zA-Z]\w*)://", str(text))
    location = _parse_url(str(text), scheme[1].lower()) if scheme else _parse_path_or_id(text)
    has_file_name = location.kind in ("url", "s3") or (
        location.kind == "hub" and location.hub_path.subdirectory
    )
    if has_file_name and location.address.endswith((".gguf", ".safetensors", ".json")):
        raise _create_file_error(str(location))
    return location


def _parse_path_or_id(text: str | Path) -> Location:
    path = Path(text).expanduser()
    if path.is_dir():
        return Location("folder", str(path.resolve()))
    if path.exists() or (path.suffix == ".gguf" and len(path.parts) != 2):
        raise _create_file_error(str(text))
    if isinstance(text, str) and text.lower().startswith(("hf.co/", "huggingface.co/")):
        return _parse_url(f"https://{text}", "https")
    if isinstance(text, str) and (match := _HUB_ID.fullmatch(text)):
        return Location("hub", match["repo"], match["revision"] or "main")
    raise HotsliceError(
        f"There is no directory {path.absolute()}. Name an existing directory, a Hub id such as "
        "org/model or org/model@revision, or an hf://, s3:// or http(s):// URL."
    )


def _create_file_error(text: str) -> HotsliceError:
    if text.endswith(".gguf"):
        return HotsliceError(
            f"{text} is a GGUF file, and hotslice reads only safetensors. "
            "Name the safetensors checkpoint that it was converted from."
        )
    return HotsliceError(f"{text} is a file. Name the checkpoint's directory instead.")


def _parse_url(text: str, scheme: str) -> Location:
    url = text.rstrip("/")
    if scheme not in ("http", "https", "hf", "s3"):
        raise HotsliceError(
            f"{scheme}:// is not a supported location. Use hf://, s3://, http(s):// or a directory."
        )
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        has_host = False
    if not has_host:
        raise HotsliceError(f"The URL has no valid host and port. Write {scheme}://host/directory.")
    # The URL is written into the manifest and the report, which people publish.
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise HotsliceError(
            f"The URL on {parts.hostname} has a password or a query, which would appear in the "
            "report. Give the directory's plain URL, and put a password in ~/.netrc, HF_TOKEN or "
            "the AWS credentials."
        )
    if scheme == "s3":
        return Location("s3", f"s3://{parts.netloc}{parts.path}")
    return _parse_hub_url(url, scheme, parts.netloc.lower()) or Location("url", url)


def _parse_hub_url(url: str, scheme: str, host: str) -> Location | None:
    from huggingface_hub import constants

    endpoint = get_hub_endpoint()
    if not (scheme == "hf" or host in constants.HF_URL_HOSTS or url.startswith(f"{endpoint}/")):
        return None
    from huggingface_hub.errors import HfUriError
    from huggingface_hub.utils import parse_hf_uri

    try:
        uri = parse_hf_uri(scheme + url[len(scheme) :], endpoint)
    except HfUriError as error:
        if scheme != "hf" and host not in constants.HF_URL_HOSTS:
            return None  # A mirror may also serve plain directories.
        raise HotsliceError(
            f"{redact_secrets(str(error)).rstrip('.')}. Write hf://org/model[@revision][/directory]."
        ) from None
    address = uri.id if uri.type == "model" else f"{uri.type}s/{uri.id}"
    if uri.path_in_repo:
        address += f"/{check_file_name(uri.path_in_repo)}"
    return Location("hub", address, None if uri.type == "bucket" else uri.revision or "main")


def is_safe_file_name(name: str) -> bool:
    """Whether `name` is valid, and stays inside its directory, on every operating system."""
    return not (
        len(name) > MAX_FILE_NAME
        or {"", ".", ".."} & set(name.split("/"))
        or re.search(r"[\\:\x00-\x1f\ud800-\udfff]", name)
    )


def check_file_name(name: str) -> str:
    """Refuse an unsafe file name that a checkpoint has chosen."""
    if len(name) > MAX_FILE_NAME:
        problem = f"a file in over {MAX_FILE_NAME} characters ({name!r:.60}...)"
    elif not is_safe_file_name(name):
        problem = f"the file {name!r}, which lies outside its directory"
    else:
        return name
    raise HotsliceError(
        f"The checkpoint names {problem}. Do not trust this checkpoint; use another copy."
    )
