"""Checking the nesting depth of untrusted JSON before a recursive parser sees it."""

import re

MAX_DEPTH = 64

_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_OTHER_BYTES = bytes(set(range(256)) - set(b'[]{}"'))


def check_json_depth(content: bytes) -> None:
    """Raise ValueError if `content` is nested over `MAX_DEPTH` deep.

    RecursionError is no substitute: under `ulimit -s unlimited`, memory runs out first.
    """
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in content else content
    delimiters = unescaped.translate(_BRACES_AS_BRACKETS, _OTHER_BYTES).replace(b'""', b"")
    brackets = re.sub(rb'"[^"]*"?', b"", delimiters)
    for _ in range(MAX_DEPTH):
        if b"[]" not in brackets:
            break
        brackets = brackets.replace(b"[]", b"")  # Removes the innermost level.
    if b"[]" in brackets or brackets.count(b"[") > MAX_DEPTH:
        raise ValueError(f"it is nested over {MAX_DEPTH} deep")
