"""The resolved config of a run, and what one command asks of it."""

import os
import time
from pathlib import Path

import msgspec

from hotslice.pipeline.results import Results
from hotslice.pipeline.schema import Config
from hotslice.storage.location import Location
from hotslice.storage.regions import Coalescing
from hotslice.storage.store import Store


class Run(msgspec.Struct, kw_only=True):
    """`config` is normalized, so that it repeats the run from any directory.

    A key that users can write in several forms also has a field here, with a single type.
    """

    config: Config
    release: str
    is_demo: bool
    source: Location
    reference: Location | None
    assignment_location: Location | None = None  # set if `assignment` names a pruned model
    replacements: dict[str, Location] = {}  # `export.replace`, in the user's order
    results_directory: str
    store_directory: str
    store_size: int
    part_size: int | None  # None for `auto`
    coalescing: Coalescing
    coverage: float
    keep: int | str | None
    field: str | None

    @property
    def results(self) -> Results:
        return Results(Path(self.results_directory))

    @property
    def store(self) -> Store:
        return Store(Path(self.store_directory))

    @property
    def fetches_reference(self) -> bool:
        return self.reference is not None and self.reference.kind != "folder"


class Invocation(msgspec.Struct, frozen=True):
    """One command. Its `token` names the records and the logs of its jobs."""

    token: str
    targets: frozenset[str]
    forced_stages: frozenset[str] = frozenset()


def create_token() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
