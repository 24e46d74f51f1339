"""Keeping a store under its size limit without listing it.

`ledger.sqlite` is an index of the entries' sizes and access times. A lost or damaged one
is rebuilt from the files, so the store stays correct where SQLite's locks do nothing.
"""

import logging
import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hotslice.storage.digests import FileDigests
from hotslice.storage.store import Store

log = logging.getLogger(__name__)

_SCHEMA = (
    "CREATE TABLE entries (key TEXT PRIMARY KEY, size INTEGER, used INTEGER) WITHOUT ROWID",
    "CREATE INDEX by_age ON entries (used)",
    "CREATE TABLE total AS SELECT 0 AS size",
    "CREATE TRIGGER added AFTER INSERT ON entries"
    " BEGIN UPDATE total SET size = size + new.size; END",
    "CREATE TRIGGER removed AFTER DELETE ON entries"
    " BEGIN UPDATE total SET size = size - old.size; END",
)

# SQLite makes a second writer poll, which a lock spares the threads of one process.
_write_lock = threading.Lock()
# A child forked in the middle of a transaction would wait for it for ever.
os.register_at_fork(
    before=_write_lock.acquire,
    after_in_parent=_write_lock.release,
    after_in_child=_write_lock.release,
)


class LruIndex:
    def __init__(self, store: Store, max_size: int) -> None:
        self._store = store
        self._max_size = max_size
        self._path = store.root / "ledger.sqlite"

    def add_entry(self, key: str, partial_file: Path, digests: FileDigests) -> None:
        """Evict entries until `partial_file` fits, and add it. One over the limit is deleted."""
        size = partial_file.stat().st_size

        def operation(database: sqlite3.Connection) -> None:
            if partial_file.exists():
                self._evict(database, self._max_size - size)
                self._store.add_entry(key, partial_file, digests)
            self._record(database, key)

        if size <= self._max_size:
            self._update(operation)
        partial_file.unlink(missing_ok=True)

    def enforce_limit(self) -> None:
        """Rebuild the index, since any entry may have been linked or unlinked, and evict."""

        def operation(database: sqlite3.Connection) -> None:
            self._record_all(database)
            self._evict(database, self._max_size)

        self._update(operation)

    def _update(self, operation: Callable[[sqlite3.Connection], None]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with _write_lock:
            for _ in range(2):
                try:
                    return self._transact(operation)
                except sqlite3.DatabaseError as error:
                    log.warning("rebuilding the store's LRU index: %s", error)
                    self._path.unlink(missing_ok=True)

    def _transact(self, operation: Callable[[sqlite3.Connection], None]) -> None:
        database = sqlite3.connect(self._path, timeout=60, isolation_level=None)
        try:
            database.execute("PRAGMA synchronous = OFF")
            database.execute("BEGIN IMMEDIATE")
            if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                for statement in _SCHEMA:
                    database.execute(statement)
                self._record_all(database)
            operation(database)
            database.execute("COMMIT")
        finally:
            database.close()

    def _record_all(self, database: sqlite3.Connection) -> None:
        database.execute("DELETE FROM entries")
        database.execute("UPDATE total SET size = 0")
        for key in self._store.iter_keys():
            self._record(database, key)

    def _record(self, database: sqlite3.Connection, key: str) -> int | None:
        """Update an entry's row. Returns its access time, if it counts towards the limit."""
        database.execute("DELETE FROM entries WHERE key = ?", (key,))
        with suppress(FileNotFoundError):
            stat = self._store.get_path(key).stat()
            if stat.st_nlink == 1:
                row = (key, stat.st_size, stat.st_atime_ns)
                database.execute("INSERT INTO entries VALUES (?, ?, ?)", row)
                return stat.st_atime_ns
        return None

    def _evict(self, database: sqlite3.Connection, max_total: int) -> None:
        while _fetch_row(database, "SELECT size FROM total")[0] > max_total:
            key, used = _fetch_row(database, "SELECT key, used FROM entries ORDER BY used LIMIT 1")
            # Readers only set the access time, so the oldest row may be out of date.
            if self._record(database, key) == used:
                self._store.remove_if_unused(key)
                database.execute("DELETE FROM entries WHERE key = ?", (key,))


def _fetch_row(database: sqlite3.Connection, query: str) -> Any:
    # Without working locks, writers can leave valid tables that contradict each other.
    if row := database.execute(query).fetchone():
        return row
    raise sqlite3.DatabaseError("its total disagrees with its entries")
