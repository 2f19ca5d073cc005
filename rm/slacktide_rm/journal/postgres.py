"""This is a journal in PostgreSQL, which several servers can share. No call waits for ever."""

import contextlib
import functools
import itertools
import logging
import os
import re
import socket
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import msgspec
import psycopg
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict, make_conninfo
from psycopg.pq import PGconn, Ping
from psycopg.types.numeric import Int8Dumper
from psycopg.types.string import StrDumper

from slacktide.errors import InvalidInput, Refused
from slacktide_rm.config.journal_url import JournalUrl
from slacktide_rm.journal.database import (
    Batch,
    Database,
    JournalAway,
    JournalError,
    Rows,
    check_version,
)
from slacktide_rm.journal.schema import VERSION, migration_from

PATIENCE_SECONDS = 30.0

# The URL may set these otherwise.
_DEFAULTS = {
    "connect_timeout": "2",
    "target_session_attrs": "read-write",
    "application_name": "slacktide",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
}
_SESSION = """
SET search_path = slacktide;
SET client_encoding = 'UTF8';
SET extra_float_digits = 3;
SET default_transaction_isolation = 'read committed';
SET idle_in_transaction_session_timeout = '10min';
SET tcp_keepalives_idle = 30;
SET tcp_keepalives_interval = 10;
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') <> 'remote_apply'
"""
_TYPES = {"INTEGER": "bigint", "REAL": "double precision", "BLOB": "bytea", "WITHOUT ROWID": ""}
# These are not part of a backup.
_OWN_TABLES = """
CREATE TABLE format AS SELECT 0 AS version;
CREATE TABLE lease (epoch bigint NOT NULL, ends_at timestamptz NOT NULL);
INSERT INTO lease VALUES (0, '-infinity');
CREATE TABLE servers (name text PRIMARY KEY, address text NOT NULL, seen_at timestamptz NOT NULL)
"""
_CREATION_LOCK = int.from_bytes(b"Slkt")
# The host of each URL that took the last connection.
_last_used: dict[JournalUrl, dict[str, Any]] = {}

# It would repeat, in a format of its own, the errors that are raised anyway.
logging.getLogger("psycopg").setLevel(logging.CRITICAL)


class _PatientConnection(psycopg.Connection[Any]):
    patience = PATIENCE_SECONDS

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        """Every exchange with the database passes through here."""
        try:
            return super().wait(gen, interval, timeout or self.patience)
        except psycopg.OperationalError as error:
            # A statement that is skipped after a failed one has no state either.
            if error.sqlstate is None and not isinstance(error, psycopg.errors.PipelineAborted):
                # Or the rollback that follows would wait just as long.
                self.pgconn.finish()
            raise


class Postgres(Database):
    def __init__(
        self, url: JournalUrl, *, patience: float = PATIENCE_SECONDS, on_loop: bool = False
    ) -> None:
        """A connection `on_loop` is made again by a thread, and refuses to read until then."""
        self._url, self._patience, self._on_loop = url, patience, on_loop
        self._interrupted = False
        self._unsent_begin = ""
        self._mender: threading.Thread | None = None
        self._swapping = threading.Lock()
        self._socket: socket.socket | None = None
        self._connect()

    @classmethod
    def open(cls, url: JournalUrl, **options: Any) -> "Postgres":
        database = cls(url, **options)
        try:
            with database.reading():
                if not database._has_journal():
                    raise JournalError(f"{url} holds no journal")
                check_version(database.version(), url)
        except JournalError:
            database.close()
            raise
        return database

    @classmethod
    def exists(cls, url: JournalUrl) -> bool:
        with contextlib.closing(cls(url)) as database, database.reading():
            return database._has_journal()

    @classmethod
    @contextlib.contextmanager
    def creating(cls, url: JournalUrl) -> Iterator["Postgres"]:
        """A transaction on empty tables, which nobody else sees until it ends."""
        with contextlib.closing(cls(url, patience=600)) as database, database.writing():
            database.execute("SELECT pg_advisory_xact_lock(?)", (_CREATION_LOCK,))
            if database._has_journal():
                raise Refused(
                    f"{url} holds a journal already, which is never overwritten: use another "
                    "database, or stop its servers and drop its schema `slacktide`"
                )
            if not database.execute("SELECT current_schema()").fetchone()[0]:
                database.execute("CREATE SCHEMA slacktide")
            database.execute(_OWN_TABLES)
            database.migrate()
            yield database
            # Until the planner knows their sizes, it would scan the tables that were just filled.
            if database.execute("SELECT 1 FROM jobs LIMIT 1").fetchone():
                database.execute("ANALYZE jobs, job_specs, stages, stage_specs, tasks")

    def execute(self, statement: str, values: Sequence[object] = (), /) -> Rows:
        return self._cursor().execute(_respelled(statement), values or None, binary=bool(values))

    def apply(self, batch: Batch) -> None:
        cursor = self._cursor()
        with self._connection.pipeline():
            for statement, rows in batch:
                if rows:
                    cursor.executemany(_respelled(statement), rows)

    def version(self) -> int:
        return int(self.execute("SELECT version FROM format").fetchone()[0])

    def migrate(self) -> None:
        for statement in migration_from(self.version()):
            self.execute(re.sub("|".join(_TYPES), lambda word: _TYPES[word[0]], statement))
        self.execute("UPDATE format SET version = ?1 WHERE version < ?1", (VERSION,))

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return self._transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", "read")

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return self._transaction("BEGIN", "write")

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """Each statement inside commits by itself, so it holds no lock while this process waits."""
        return self._transaction("", "write")

    def rows_of(self, table: str) -> Generator[Sequence[object]]:
        with self._translated("read"):
            yield from self._cursor().stream(f"SELECT * FROM {table}", binary=True)

    def fill(self, table: str, rows: Iterable[Sequence[object]]) -> None:
        with self._cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    def interrupt(self) -> None:
        with self._swapping, contextlib.suppress(OSError):
            self._interrupted = True
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._swapping:
            self._interrupted = True
            self._connection.close()
            if self._socket:
                self._socket.close()

    def _has_journal(self) -> bool:
        return bool(
            self.execute(
                "SELECT 1 FROM pg_tables WHERE schemaname = 'slacktide' AND tablename = 'format'"
            ).fetchone()
        )

    def _connect(self) -> None:
        with contextlib.ExitStack() as undo:
            try:
                connection = _dial(self._url)
                undo.callback(connection.close)
                connection.patience = self._patience
                self._prepare(connection)
            except psycopg.Error as error:
                raise JournalAway(self._message("reach", error)) from None
            with self._swapping:
                if self._interrupted:
                    raise JournalAway(f"is no longer using the journal {self._url}")
                if self._socket:
                    self._socket.close()
                self._socket = socket.socket(fileno=os.dup(connection.fileno()))
                self._connection = connection
            undo.pop_all()

    def _prepare(self, connection: _PatientConnection) -> None:
        # One type for each parameter, whatever its size, and enums by value.
        connection.adapters.register_dumper(int, Int8Dumper)
        connection.adapters.register_dumper(str, StrDumper)
        connection.execute(_SESSION)
        if connection.execute("SHOW fsync").fetchone() != ("on",):
            raise JournalError(
                f"{self._url} runs with fsync = off, so a power cut could lose acknowledged jobs: "
                "turn it on"
            )

    def _mend(self) -> None:
        if not self._on_loop and not self._interrupted:
            self._connect()
            return
        if not self._interrupted and not (self._mender and self._mender.is_alive()):
            self._mender = threading.Thread(target=self._try_to_connect, daemon=True)
            self._mender.start()
        raise JournalAway(f"cannot reach the journal {self._url}: the connection was lost")

    def _try_to_connect(self) -> None:
        with contextlib.suppress(JournalError):
            self._connect()

    def _cursor(self) -> psycopg.Cursor[Any]:
        """A transaction begins with its first statement, so one with none costs nothing."""
        if begin := self._unsent_begin:
            self._unsent_begin = ""
            self._connection.execute(begin)
        return self._connection.cursor()

    @contextlib.contextmanager
    def _transaction(self, begin: str, doing: str) -> Iterator[None]:
        if self._connection.closed:
            self._mend()
        connection, self._unsent_begin = self._connection, begin
        with self._translated(doing):
            try:
                yield
                connection.commit()
            except BaseException:
                with contextlib.suppress(psycopg.Error):
                    connection.rollback()
                raise
            finally:
                self._unsent_begin = ""

    @contextlib.contextmanager
    def _translated(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, msgspec.DecodeError) as error:
            # Only a database that is still there can have said that it rolled back.
            kind = JournalAway if self._connection.closed else JournalError
            raise kind(self._message(doing, error)) from None

    def _message(self, doing: str, error: Exception) -> str:
        cause = _cause(error).replace("wait timeout expired", f"no answer in {self._patience:g} s")
        return f"cannot {doing} the journal {self._url}: {cause}"


def is_away(url: JournalUrl) -> bool:
    """Whether waiting may help. A database that refuses our password is not away."""
    try:
        hosts = _hosts(url)
    except psycopg.OperationalError:
        # libpq can tell names that do not resolve from a URL that will never work.
        return _is_down(_settings(url))
    return all(_is_down(host) or _awaits_promotion(host) for host in hosts)


def _is_down(host: dict[str, Any]) -> bool:
    return PGconn.ping(make_conninfo(**host).encode()) in (Ping.NO_RESPONSE, Ping.REJECT)


def _awaits_promotion(host: dict[str, Any]) -> bool:
    try:
        psycopg.connect(make_conninfo(**host), target_session_attrs="standby").close()
    except psycopg.Error:
        return False
    return True


def _dial(url: JournalUrl) -> _PatientConnection:
    causes = []
    for host in _hosts(url):
        try:
            connection = _PatientConnection.connect(
                autocommit=True, cursor_factory=psycopg.RawCursor, **host
            )
        except psycopg.OperationalError as error:
            causes.append(_cause(error))
        else:
            _last_used[url] = host
            return connection
    raise psycopg.OperationalError("; ".join(causes))


def _hosts(url: JournalUrl) -> list[dict[str, Any]]:
    """The last used comes first, or a dead one would hold up each connection of a takeover."""
    return sorted(conninfo_attempts(_settings(url)), key=lambda host: host != _last_used.get(url))


def _cause(error: Exception) -> str:
    """The lines after the first may quote rows, which hold jobs' environments."""
    return " ".join(str(error).partition("\n")[0].split())


def _settings(url: JournalUrl) -> dict[str, Any]:
    try:
        return {**_DEFAULTS, **conninfo_to_dict(url.secret)}
    except (psycopg.Error, UnicodeError):
        # The error would quote the URL.
        raise InvalidInput(
            f"PostgreSQL does not understand the URL of {url}: check the names of its "
            "parameters, and write % as %25"
        ) from None


@functools.lru_cache(maxsize=512)
def _respelled(statement: str) -> str:
    numbers = itertools.count(1)
    statement = re.sub(r" INDEXED BY \w+", "", statement)
    return re.sub(r"\?(\d*)", lambda mark: f"${mark[1] or next(numbers)}", statement)
