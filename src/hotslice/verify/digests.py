"""The digest that covers a set of value digests."""

import hashlib
from collections.abc import Mapping


def compute_root_digest(checksums: Mapping[str, str]) -> str:
    """The SHA-256 of the lines `<name> <digest>`, sorted by name."""
    lines = "".join(f"{name} {checksums[name]}\n" for name in sorted(checksums))
    return hashlib.sha256(lines.encode()).hexdigest()
