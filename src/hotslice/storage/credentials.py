"""The Hub's endpoint and credentials, and keeping credentials out of messages and logs."""

import logging
import re
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import unquote_to_bytes

from hotslice.errors import HotsliceError, escape_unprintable

MAX_QUOTED_LENGTH = 500

_ENDPOINT = re.compile(r"(?P<scheme>\w+://)?(?:(?P<userinfo>.*)@)?(?P<rest>.*)", re.DOTALL)
_SECRET = re.compile(r"(?<=://)\S*@|\?\S+=\S+|\bhf_\w{16,}|\b(?:Basic|Bearer) \S{12,}")

# These loggers quote signed URLs. Other users of their libraries in this process keep their logs.
_is_suppressed = ContextVar("is_suppressed", default=False)
for _name in ("urllib3.connection", "urllib3.connectionpool", "botocore.auth"):
    logging.getLogger(_name).addFilter(lambda _: not _is_suppressed.get())


@contextmanager
def suppress_url_logs() -> Iterator[None]:
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)


def redact_secrets(text: str) -> str:
    """Make a server's or a library's message safe to print and to log."""
    redacted = _SECRET.sub("<redacted>", text[: 8 * MAX_QUOTED_LENGTH])
    return escape_unprintable(redacted)[:MAX_QUOTED_LENGTH]


def get_hub_endpoint() -> str:
    """HF_ENDPOINT without its user name and password."""
    parts = _split_endpoint()
    return f"{parts['scheme']}{parts['rest']}".rstrip("/")


def get_hub_authorization() -> str | None:
    """The Authorization header. As in `hf download`, a password in HF_ENDPOINT has priority."""
    from huggingface_hub import constants, get_token

    if userinfo := _split_endpoint()["userinfo"]:
        pair = userinfo if ":" in userinfo else f"{userinfo}:"
        return f"Basic {b64encode(unquote_to_bytes(pair)).decode()}"
    try:
        # Not cached: a token from a browser login expires, and this call renews it.
        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    except Exception as error:  # The errors of OIDC, OAuth and the token file share no base class.
        raise HotsliceError(
            f"Cannot get a Hub token: {redact_secrets(str(error)).rstrip('.')}. "
            "Correct or unset HF_OIDC_RESOURCE, or run `hf auth login`."
        ) from None
    if token and not (token.isascii() and token.isprintable()):
        raise HotsliceError("The Hub token has invalid characters. Set HF_TOKEN again.")
    return f"Bearer {token}" if token else None


def _split_endpoint() -> dict[str, str]:
    from huggingface_hub import constants

    match = _ENDPOINT.fullmatch(constants.ENDPOINT)
    assert match, "every group of the pattern is optional"
    return match.groupdict("")
