"""Named bytes under a limit, dropped by last use. SQLite makes that safe from kills, full disks and other processes."""

import contextlib
import hashlib
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

logger = logging.getLogger("hf_stepquant")

FILE, VERSION = "prefixes.sqlite3", 1
_APPLICATION = 0x53515046  # "SQPF"
_AT_ONCE = 500  # names in one query
_OVERHEAD = 256  # bytes that an item's rows and indices take
_SCHEMA = (
    "PRAGMA auto_vacuum = FULL",
    "BEGIN IMMEDIATE",
    # The contents lie apart, so that noting a use does not rewrite them.
    "CREATE TABLE IF NOT EXISTS items (name BLOB PRIMARY KEY, used INTEGER, nbytes INTEGER)",
    "CREATE TABLE IF NOT EXISTS contents (name BLOB PRIMARY KEY, sha256 BLOB, bytes BLOB)",
    "CREATE INDEX IF NOT EXISTS by_use ON items (used)",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {VERSION}",
    "COMMIT",
)


class Shelf:
    """A failure of the disk is a warning, and then a miss."""

    def __init__(self, folder: str | os.PathLike[str] | None, max_bytes: int) -> None:
        self._path, self._max_bytes = None if folder is None else Path(folder, FILE), max_bytes
        self._lock, self._process = threading.Lock(), 0
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._transaction():
            pass

    def _open(self) -> None:
        self._db = sqlite3.connect(self._path or ":memory:", 60, isolation_level=None, check_same_thread=False)
        application, version = (
            self._db.execute(f"PRAGMA {x}").fetchone()[0] for x in ("application_id", "user_version")
        )
        if application not in (0, _APPLICATION) or version > VERSION:
            raise ValueError(f"{self._path} is no prefix store, or one of a newer format. Upgrade hf_stepquant.")
        for statement in _SCHEMA if not version else ():
            self._db.execute(statement)
        self._process = os.getpid()  # A forked child must not use its parent's connection.

    def _report(self, error: sqlite3.Error) -> None:
        is_damaged = type(error) is sqlite3.DatabaseError
        logger.warning("The prefix store %s: %s.", "is damaged, and starts anew" if is_damaged else "failed", error)
        if is_damaged and self._path is not None:
            self._db.close()
            self._path.unlink(missing_ok=True)
            self._process = 0

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection | None]:
        """Gives None if the database cannot be had."""
        with self._lock:
            try:
                if self._process != os.getpid():
                    self._open()
                self._db.execute("BEGIN IMMEDIATE")
            except sqlite3.Error as error:
                self._report(error)
                yield None
                return
            try:
                with self._db:
                    yield self._db
            except sqlite3.Error as error:
                self._report(error)

    def present(self, names: Sequence[bytes]) -> set[bytes]:
        found: set[bytes] = set()
        with self._transaction() as db:
            for first in range(0, len(names) if db else 0, _AT_ONCE):
                some = names[first : first + _AT_ONCE]
                query = f"SELECT name FROM items WHERE name IN ({','.join('?' * len(some))})"
                found.update(name for (name,) in self._db.execute(query, some))
        return found

    def get(self, names: Sequence[bytes]) -> list[bytes] | None:
        """All of them, or None. Earlier names are then kept longer than later ones."""
        with self._transaction() as db:
            found = []
            for name in names if db else ():
                row = self._db.execute("SELECT sha256, bytes FROM contents WHERE name = ?", (name,)).fetchone()
                if row is not None and (
                    not isinstance(row[1], bytes) or hashlib.sha256(name + row[1]).digest() != row[0]
                ):
                    logger.warning("An entry of the prefix store is damaged. Its tokens will be read again.")
                    row = None
                if row is None:
                    self._drop(name)
                    return None
                found.append(row[1])
            if db:
                self._touch(names)
                return found
        return None

    def put(self, items: Mapping[bytes, Callable[[], bytes]]) -> None:
        """Add those that are missing, all or none. Earlier names are kept longer than later ones."""
        with self._transaction() as db:
            if db is None:
                return
            total = 0
            for name, make in items.items():
                if (row := db.execute("SELECT nbytes FROM items WHERE name = ?", (name,)).fetchone()) is None:
                    content = make()
                    row = (len(content) + len(content) // 64 + _OVERHEAD,)  # SQLite's pages have headers too.
                    digest = hashlib.sha256(name + content).digest()
                    db.execute("INSERT OR REPLACE INTO contents VALUES (?, ?, ?)", (name, digest, content))
                    db.execute("INSERT INTO items VALUES (?, 0, ?)", (name, *row))
                if (total := total + row[0]) > self._max_bytes:  # It cannot fit, so nothing should make way for it.
                    db.rollback()
                    return
            self._touch(list(items))
            while self._nbytes() > self._max_bytes:
                if (oldest := db.execute("SELECT name FROM items ORDER BY used LIMIT 1").fetchone()) is None:
                    break
                self._drop(*oldest)

    def _touch(self, names: Sequence[bytes]) -> None:
        newest = self._db.execute("SELECT max(used) FROM items").fetchone()[0] or 0
        now = max(time.time_ns(), newest + len(names))
        self._db.executemany("UPDATE items SET used = ? WHERE name = ?", ((now - n, x) for n, x in enumerate(names)))

    def _drop(self, name: bytes) -> None:
        for table in ("items", "contents"):
            self._db.execute(f"DELETE FROM {table} WHERE name = ?", (name,))

    def _nbytes(self) -> int:
        pages, free, size = (
            self._db.execute(f"PRAGMA {x}").fetchone()[0] for x in ("page_count", "freelist_count", "page_size")
        )
        return (pages - free) * size

    @property
    def nbytes(self) -> int:
        with self._transaction() as db:
            return self._nbytes() if db else 0
        return 0
