"""This is a journal in a SQLite file."""

import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec

from slacktide._host.home import sync_folder
from slacktide.errors import Refused
from slacktide_rm.journal.database import Batch, Database, JournalError, Rows, check_version
from slacktide_rm.journal.schema import VERSION, migration_from

_APPLICATION_ID = int.from_bytes(b"Slkt")
_FAILURES = (sqlite3.Error, msgspec.DecodeError)
_PAGE_BYTES = 4096
_LEAST_LOCAL_BYTES = (_PAGE_BYTES - 12) * 32 // 255 - 23
# More than a row takes beside its blobs.
_ROW_HEADER_BYTES = 64
_LOG_BYTES = 32 * 2**20
_BUSY_MILLISECONDS = 5_000
# How long commits may wait while the log is emptied.
_TIDYING_MILLISECONDS = 50
# The log keeps what has been deleted until it is emptied.
_EMPTY_LOG_EVERY_SECONDS = 10.0
# SQLite starts its log over at this size, and a small commit adds about the second to it.
_USUAL_LOG_BYTES, _COMMIT_BYTES = 1_000 * _PAGE_BYTES, 16 * _PAGE_BYTES


class Sqlite(Database):
    def __init__(self, path: Path, *, shown_as: Path | None = None) -> None:
        self._path, self._name = path, shown_as or path
        self._empty_log_at = 0.0
        # Since the log was last emptied.
        self._commits = 0
        with self._translated("open"):
            self._connection = sqlite3.connect(
                f"{path.absolute().as_uri()}?mode=rw",
                timeout=_BUSY_MILLISECONDS / 1000,
                isolation_level=None,
                check_same_thread=False,
                uri=True,
            )

    @classmethod
    def open(cls, path: Path, *, writable: bool) -> "Sqlite":
        database = cls(path)
        try:
            with database._translated("open"):
                database._check_format()
                # Anything less can lose an acknowledged commit when the power fails.
                database.execute("PRAGMA synchronous = FULL")
                # What is deleted may be a secret, so it is overwritten.
                database.execute("PRAGMA secure_delete = ON")
                database.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
                database.execute(f"PRAGMA query_only = {not writable}")
        except JournalError:
            database.close()
            raise
        return database

    @classmethod
    @contextmanager
    def creating(cls, path: Path, *, live: bool) -> Iterator["Sqlite"]:
        """A transaction on empty tables. The file appears whole, and only its owner can read it."""
        _check_is_free(path)
        with tempfile.TemporaryDirectory(prefix=".new-", dir=path.parent) as folder:
            partial = Path(folder, "journal")
            partial.touch(mode=0o600)
            with closing(cls(partial, shown_as=path)) as database:
                database.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
                database.execute("PRAGMA secure_delete = ON")
                with database.writing():
                    database.migrate()
                    database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                    yield database
                if live:
                    with database._translated("write"):
                        database.execute("PRAGMA journal_mode = WAL")
            _publish(partial, path)

    def execute(self, statement: str, values: Sequence[object] = (), /) -> Rows:
        return self._connection.execute(statement, values)

    def apply(self, batch: Batch) -> None:
        for statement, rows in batch:
            if rows:
                self._connection.executemany(statement, rows)

    def version(self) -> int:
        return int(self.execute("PRAGMA user_version").fetchone()[0])

    def migrate(self) -> None:
        for statement in migration_from(self.version()):
            self.execute(statement)
        self.execute(f"PRAGMA user_version = {VERSION}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        # Not through `_translated`, since every request comes this way.
        try:
            self._connection.execute("BEGIN")
            try:
                yield
            finally:
                self._connection.rollback()
        except _FAILURES as error:
            raise self._failure("read", error) from None

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._commits += 1
        try:
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                yield
        except _FAILURES as error:
            raise self._failure("write", error) from None

    def rows_of(self, table: str) -> Generator[Sequence[object]]:
        with self._translated("read"):
            yield from self.execute(f"SELECT * FROM {table}")

    def fill(self, table: str, rows: Iterable[Sequence[object]]) -> None:
        marks = ", ".join("?" for _ in self.execute(f"PRAGMA table_info({table})"))
        self._connection.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)

    def free_bytes(self) -> float:
        [(reusable,)] = self.execute(
            "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
        )
        return float(shutil.disk_usage(self._path).free + reusable)

    def capacity_bytes(self) -> float:
        return float(shutil.disk_usage(self._path).free + self._path.stat().st_size)

    def tidy(self) -> None:
        """SQLite starts its log over only when nobody is reading, which may be never."""
        log = _log_of(self._path)
        allowed = _LOG_BYTES if time.monotonic() < self._empty_log_at else 0
        if log.exists() and log.stat().st_size > allowed and not _is_blank(log):
            with self._translated("write"):
                self.execute(f"PRAGMA busy_timeout = {_TIDYING_MILLISECONDS}")
                try:
                    self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                    self._empty_log_at = time.monotonic() + _EMPTY_LOG_EVERY_SECONDS
                finally:
                    self.execute(f"PRAGMA busy_timeout = {_BUSY_MILLISECONDS}")
            self._make_room(log)

    def close(self) -> None:
        self._connection.close()

    def _make_room(self, log: Path) -> None:
        """A commit that makes the log longer must also wait for the file system's own records.

        So an empty log gets zeros, which SQLite ignores, for about as many commits as it just had.
        """
        room = min(self._commits * _COMMIT_BYTES, _USUAL_LOG_BYTES)
        # The transaction keeps other writers out. SQLite locks other files, but not the log.
        with self.writing(), suppress(OSError), log.open("ab") as file:
            if not file.tell():
                file.write(bytes(room))
                file.flush()
                os.fdatasync(file.fileno())
        self._commits = 0

    def _check_format(self) -> None:
        [(application,)] = self.execute("PRAGMA application_id")
        if application != _APPLICATION_ID:
            what = "is not a Slacktide journal" if self._path.stat().st_size else "is empty"
            raise JournalError(f"{self._path} {what}: move it away, or restore a backup")
        check_version(self.version(), self._path)

    @contextmanager
    def _translated(self, doing: str) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise self._failure(doing, error) from None

    def _failure(self, doing: str, error: Exception) -> JournalError:
        return JournalError(f"cannot {doing} the journal {self._name}: {error}")


def padding_bytes(row_bytes: int) -> int:
    """How much must go in front of a row, so that none of it can outlast its deletion.

    When SQLite rebalances a table it leaves stray copies of rows, which `secure_delete` misses.
    But only a row's first bytes are in the table's pages, and the rest, in overflow pages, never
    moves. This many make that first part its smallest. See "B-tree Pages" in SQLite's file format.
    """
    least = _LEAST_LOCAL_BYTES + _ROW_HEADER_BYTES
    return least + (_LEAST_LOCAL_BYTES - row_bytes - least) % (_PAGE_BYTES - 4)


def _log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def _is_blank(log: Path) -> bool:
    """Its first commit gives it a header, which stays until it is emptied."""
    with log.open("rb") as file:
        return not any(file.read(4))


def _check_is_free(path: Path) -> None:
    # SQLite would take the log of an earlier journal for part of the new one.
    for taken in (path, _log_of(path)):
        if os.path.lexists(taken):
            raise Refused(f"{taken} exists, and is never overwritten: move it away first")


def _publish(partial: Path, path: Path) -> None:
    """Not by a hard link, which many file systems for backups lack."""
    path.touch(mode=0o600, exist_ok=False)
    partial.replace(path)
    sync_folder(path.parent)
