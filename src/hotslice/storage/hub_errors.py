"""What the Hub's error responses mean."""

from typing import Literal

import requests

from hotslice.errors import HotsliceError
from hotslice.storage.credentials import redact_secrets
from hotslice.storage.location import Location
from hotslice.storage.responses import check_common_status, create_signature_error

_LOG_IN = "set HF_TOKEN or run `hf auth login`"
# The cause and the remedy of each X-Error-Code.
_ERRORS = {
    "RepoNotFound": (
        "The Hub has no repository {repo} that you may read, and there is no such directory",
        f"Check the name; if it is private, {_LOG_IN}.",
    ),
    "GatedRepo": ("{repo} is gated", f"Accept its terms on its Hub page, then {_LOG_IN}."),
    "RevisionNotFound": (
        "{repo} has no revision {revision!r}",
        "Check the name after the @; if a pinned commit is gone, rerun with `--forcerun index`.",
    ),
    "EgressLimitReached": (
        "The server refuses to send more of {repo} ({status}): "
        "the egress allowance of your plan is spent",
        "Raise it or wait for the next period; finished work is kept.",
    ),
}


def check_hub_status(
    response: requests.Response, location: Location, route: Literal["resolve", "signed", "api"]
) -> None:
    """Raise unless `response` is a success or a redirect, or means a missing file or API route."""
    status, code = response.status_code, response.headers.get("X-Error-Code", "")
    message = redact_secrets(response.headers.get("X-Error-Message", ""))
    quoted_message = f' (the Hub says: "{message}")' if message else ""
    repo = location.hub_path.repo_path
    if status >= 400 and (error := _ERRORS.get("EgressLimitReached" if status == 402 else code)):
        cause = error[0].format(repo=repo, revision=location.revision, status=status)
        raise HotsliceError(f"{cause}{quoted_message}. {error[1]}")
    if message == "Access to this resource is disabled.":
        raise HotsliceError(f"The Hub has disabled {repo}. Use another copy of it.")
    if route == "api" and status in (400, 401, 403, 404, 405, 501):
        return  # Many mirrors serve files and no API.
    check_common_status(response, quoted_message)
    # The Hub signs URLs only for files that exist, so a 404 from the CDN is a refusal.
    if route == "signed" and (status in (400, 401, 403, 410) or (status == 404 and not code)):
        raise create_signature_error(status)
    if status in (401, 403):
        cause = quoted_message or ": it is private or misspelt, or the token is not valid for it"
        raise HotsliceError(
            f"The Hub refused access to {repo} with status {status}{cause}. "
            f"Check the name and the token's permissions; to log in, {_LOG_IN}."
        )
    if status >= 400 and status != 404:
        raise HotsliceError(
            f"The Hub answered {status} for {location}{quoted_message}. Check HF_ENDPOINT."
        )
