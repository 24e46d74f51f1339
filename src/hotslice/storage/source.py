"""What every kind of location offers: a listing, small files, and byte ranges of large files."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Sequence
from pathlib import Path
from typing import Self

import msgspec

from hotslice.errors import HotsliceError
from hotslice.sizes import format_size
from hotslice.storage.location import Location, is_safe_file_name

REFRESH_REMEDY = "Rerun with `--forcerun index`, or in Python open it with `refresh=True`."
MAX_LISTED_FILES = 200_000

# Each memoryview is valid until the next iteration.
Chunks = Generator[memoryview, None, None]


def join_chunks(chunks: Iterable[memoryview]) -> bytes:
    return b"".join(map(bytes, chunks))


class RemoteFile(msgspec.Struct, frozen=True):
    """One version of one file. `stamp` is a commit, an ETag, or a local file's times and inode."""

    name: str
    size: int
    stamp: str


class Listing(msgspec.Struct):
    """The files of a location, and those of its direct subdirectories.

    `skipped` gives the reason for each name that cannot be read. A directory's name ends in `/`.
    An incomplete listing, such as that of a partial download, may lack any file.
    """

    files: dict[str, RemoteFile] = {}
    skipped: dict[str, str] = {}
    is_complete: bool = True

    def add_file(self, file: RemoteFile) -> None:
        parts = file.name.split("/")
        if len(parts) > 2:
            self.add_unread_directory("/".join(parts[:2]))
        elif is_safe_file_name(file.name):
            self.files[file.name] = file
        else:
            self.skipped[escape_file_name(file.name)] = "its name is not valid on every system"

    def add_unread_directory(self, name: str) -> None:
        self.skipped[f"{escape_file_name(name)}/"] = "no loader reads this directory"


def escape_file_name(name: str) -> str:
    """Spell out the bytes of a file name that are not UTF-8, so that it can be stored as JSON."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


class MissingFileError(HotsliceError):
    pass


class AccessDeniedError(MissingFileError):
    """Object stores give the same 403 for a missing file as for a forbidden one."""


class Source(ABC):
    """An open location. Its methods may be called from many threads at once."""

    def __init__(self, location: Location) -> None:
        self.location = location
        # A server that denies having one of these files is wrong, so the request is retried.
        self.expected_names: set[str] = set()

    def pin_revision(self, candidate_names: Sequence[str]) -> Location:
        """Replace a branch by its present commit, which any of `candidate_names` may reveal."""
        return self.location

    def list_files(self) -> Listing | None:
        """None if the location offers no listing. A listing that fails raises HotsliceError."""
        return None

    @abstractmethod
    def read_file(self, name: str, max_size: int) -> bytes | None:
        """A whole file of at most `max_size` bytes, or None if there is no such file."""

    @abstractmethod
    def stat_file(self, name: str) -> RemoteFile:
        """The present version of a file. Raises MissingFileError."""

    @abstractmethod
    def read_start(self, name: str, length: int) -> tuple[bytes, RemoteFile]:
        """Up to `length` first bytes of a file, and the version that they came from."""

    @abstractmethod
    def stream_range(self, file: RemoteFile, start: int, length: int) -> Chunks:
        """Exactly that range of exactly that version, in order."""

    def find_local_path(self, file: RemoteFile) -> Path | None:
        """A local copy of a remote file, from which `stream` reads. This makes no request."""
        return None

    def bypass_local_copies(self, names: Collection[str]) -> None:  # noqa: B027
        """Read these files from the server from now on, if it can be reached."""

    def get_content_digest(self, name: str) -> str | None:
        """The SHA-256 that the server gave for a file whose start has been read, if any."""
        return None

    def close(self) -> None:  # noqa: B027
        """Close the connections, and make every read in progress fail."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_missing_error(self, name: str) -> MissingFileError:
        return MissingFileError(
            f"{self.location} has no file {name!r}. If it is an incomplete copy, complete it."
        )

    def _create_changed_error(self, name: str) -> HotsliceError:
        return HotsliceError(
            f"{self.location.get_url(name)} has changed since it was first read. {REFRESH_REMEDY}"
        )

    def _create_size_error(self, name: str, max_size: int) -> HotsliceError:
        return HotsliceError(
            f"{self.location.get_url(name)} is over the limit of {format_size(max_size)} for such "
            "a file. Check that the location is a model checkpoint."
        )

    def _check_file_count(self, file_count: int) -> None:
        if file_count > MAX_LISTED_FILES:
            raise HotsliceError(
                f"{self.location} has over {MAX_LISTED_FILES:,} files, which is the limit. "
                "Name the subdirectory that holds the checkpoint."
            )
