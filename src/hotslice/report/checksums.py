"""checksums.json, which holds a digest of the values of each projection."""

from collections.abc import Iterable

from hotslice.verify.digests import compute_root_digest
from hotslice.verify.result import VerificationResult

FORMAT_VERSION = 1


def build_value_checksums(findings: Iterable[VerificationResult]) -> dict:
    checksums = {f.name: f.digest for f in findings if f.digest}
    return {
        "format_version": FORMAT_VERSION,
        "algorithm": "xxh3-128",
        "root": compute_root_digest(checksums),
        "checksums": checksums,
    }
