"""Which symbolic links in a checkpoint's directory may be followed.

Git and tar preserve links, so a downloaded checkpoint could point one at a token or a key.
"""

import os
import re
from pathlib import Path

OVERLAY_MARKER = ".hotslice-overlay"

_HUB_CACHE_BLOB = re.compile(
    r".*/((models|datasets|spaces)--[^/]+/blobs/[^/]+|blobs/([0-9a-f]{2}/)?[0-9a-f]{40,64})"
)


def is_trusted_path(directory: Path, name: str) -> bool:
    """Whether `directory / name` resolves to one of the checkpoint's own files.

    That is a file inside `directory`, a blob of a Hugging Face cache, or, in an overlay that
    `hotslice probe` made, the original checkpoint's file of the same name.
    """
    target = (directory / name).resolve()
    if _is_own_file(directory, name, target):
        return True
    marker = directory / OVERLAY_MARKER
    if marker.is_symlink() or not marker.is_file():
        return False
    with marker.open("rb") as file:
        original = Path(os.fsdecode(file.read(4096).replace(b"\0", b"")))
    return (
        (original / name).resolve() == target
        and any(original.glob("*.safetensors"))
        and _is_own_file(original, name, target)
    )


def _is_own_file(directory: Path, name: str, target: Path) -> bool:
    directory = directory.resolve()
    if not target.is_relative_to(directory):
        return bool(_HUB_CACHE_BLOB.fullmatch(str(target)))
    # Hidden files such as .git/config hold credentials, but git-annex keeps content in .git.
    parts = target.relative_to(directory).parts
    return (
        target == directory / name
        or parts[:3] == (".git", "annex", "objects")
        or not any(part.startswith(".") for part in parts)
    )
