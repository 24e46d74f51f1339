"""Atomic writes, digests, and the encodings of result files."""

import csv
import hashlib
import io
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from hotslice.errors import HotsliceError, escape_unprintable

TEMPORARY_SUFFIX = ".partial"
_TEMPORARY_NAME = re.compile(r"\..*\.[0-9a-f]{12}\.partial")
_CHECKSUM_LINE = re.compile(r"([0-9a-f]{64}) [ *](.+)")


def make_temporary_path(path: Path) -> Path:
    """A name beside `path` that no other writer, on any machine, will use."""
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}{TEMPORARY_SUFFIX}")


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = make_temporary_path(path)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replace_atomically(path) as temporary:
        temporary.write_bytes(content)


def encode_json(value: Any, *, indent: bool = False) -> bytes:
    content = msgspec.json.encode(value)
    return msgspec.json.format(content) + b"\n" if indent else content


def write_json(path: Path, value: Any, *, indent: bool = False) -> None:
    write_bytes(path, encode_json(value, indent=indent))


def read_json(path: Path, kind: Any = Any) -> Any:
    return msgspec.json.decode(path.read_bytes(), type=kind)


def remove_temporary_files(directory: Path) -> None:
    """Delete what killed writers have left under `directory`."""
    for path in directory.rglob(f".*{TEMPORARY_SUFFIX}"):
        if _TEMPORARY_NAME.fullmatch(path.name):
            path.unlink(missing_ok=True)


def link_or_copy(source: Path, destination: Path) -> None:
    with replace_atomically(destination) as temporary:
        try:
            temporary.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, temporary)


def count_hashing_threads() -> int:
    """Hashing releases the GIL, and 16 threads outrun any disk."""
    return min(os.process_cpu_count() or 1, 16)


def compute_sha256(path: Path) -> str:
    # hashlib.file_digest reads 256 KiB at a time, so threads would contend for the GIL.
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(2 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def encode_sha256sums(digests: Mapping[str, str]) -> bytes:
    return "".join(f"{digests[name]}  {name}\n" for name in sorted(digests)).encode()


def read_sha256sums(path: Path) -> dict[str, str]:
    text = path.read_text("utf-8", "replace")
    matches = [_CHECKSUM_LINE.fullmatch(line) for line in text.splitlines()]
    if not matches or not all(matches):
        raise HotsliceError(f"{path} is damaged. Delete it, and run the workflow again.")
    return {match[2]: match[1] for match in matches if match}


def encode_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Tab-separated values with a header."""
    text = io.StringIO()
    table = csv.writer(text, dialect="excel-tab", lineterminator="\n")
    table.writerow(columns)
    table.writerows([_escape_cell(c) if type(c) is str else c for c in row] for row in rows)
    return text.getvalue().encode()


def _escape_cell(cell: str) -> str:
    # A spreadsheet would run a cell that starts like a formula.
    return escape_unprintable(f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell)
