"""The journal's format, and opening a file of it."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from slacktide.errors import SlacktideError

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"Slkt")

# Every blob is MessagePack of a struct in jobmanager.records, rm.core.records or slacktide.spec.
# The other columns repeat what queries need. Specs are apart: they are large and seldom change.
_SCHEMA = f"""
BEGIN;
CREATE TABLE cluster (
    incarnation TEXT NOT NULL, epoch INTEGER NOT NULL, clock REAL NOT NULL,
    next_job INTEGER NOT NULL, next_attempt INTEGER NOT NULL
);
INSERT INTO cluster VALUES (lower(hex(randomblob(8))), 0, 0, 1, 1);
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY, user TEXT NOT NULL, request_id TEXT, state TEXT NOT NULL,
    ended_at REAL, record BLOB NOT NULL
);
CREATE INDEX jobs_by_end ON jobs (ended_at);
CREATE INDEX jobs_by_request ON jobs (user, request_id) WHERE request_id IS NOT NULL;
CREATE TABLE job_specs (job INTEGER PRIMARY KEY, spec BLOB NOT NULL);
CREATE TABLE pruning (job INTEGER PRIMARY KEY);
CREATE TABLE dependencies (after INTEGER, job INTEGER, PRIMARY KEY (after, job)) WITHOUT ROWID;
CREATE TABLE stage_specs (
    job INTEGER, number INTEGER, spec BLOB NOT NULL, each_input BLOB NOT NULL,
    PRIMARY KEY (job, number)
);
CREATE TABLE stages (
    job INTEGER, number INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, number)
) WITHOUT ROWID;
CREATE TABLE tasks (
    job INTEGER, stage INTEGER, task INTEGER, state TEXT NOT NULL, ended INTEGER NOT NULL,
    record BLOB NOT NULL, PRIMARY KEY (job, stage, task)
) WITHOUT ROWID;
CREATE INDEX tasks_under_way ON tasks (job) WHERE NOT ended;
CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE capacity (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, node TEXT NOT NULL,
    millicores INTEGER, memory_bytes INTEGER NOT NULL
);
CREATE TABLE estimates (
    key BLOB PRIMARY KEY, seconds REAL NOT NULL, at REAL NOT NULL
) WITHOUT ROWID;
CREATE TABLE tokens (digest BLOB PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE bundles (
    id INTEGER PRIMARY KEY AUTOINCREMENT, user TEXT NOT NULL, job INTEGER, stage INTEGER,
    task INTEGER, attempt INTEGER, digest BLOB NOT NULL, bytes INTEGER NOT NULL,
    received INTEGER NOT NULL, entries INTEGER NOT NULL, weight INTEGER NOT NULL,
    touched_at REAL NOT NULL
);
CREATE INDEX bundles_by_task ON bundles (job, stage, task);
CREATE INDEX bundles_by_digest ON bundles (digest);
CREATE TABLE bundle_lists (bundle INTEGER PRIMARY KEY, listing BLOB NOT NULL);
CREATE TABLE bundle_chunks (
    bundle INTEGER, start INTEGER, data BLOB NOT NULL, PRIMARY KEY (bundle, start)
);
CREATE TABLE bundle_uses (bundle INTEGER, job INTEGER, PRIMARY KEY (bundle, job)) WITHOUT ROWID;
CREATE TABLE discarded_bundles (id INTEGER PRIMARY KEY);
CREATE TABLE collected_totals (
    job INTEGER PRIMARY KEY, bytes INTEGER NOT NULL, entries INTEGER NOT NULL
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""


class JournalError(SlacktideError):
    """The journal cannot be read or written."""


@contextmanager
def translated(path: Path, doing: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, msgspec.DecodeError) as error:
        raise JournalError(f"cannot {doing} the journal {path}: {error}") from None


def connect(path: Path) -> sqlite3.Connection:
    """A connection that may be handed to another thread, but is used by one at a time."""
    return sqlite3.connect(path, isolation_level=None, check_same_thread=False)


def open_for_writing(path: Path) -> sqlite3.Connection:
    path.touch(mode=0o600)
    database = connect(path)
    try:
        with translated(path, "open"):
            is_new = _check_format(database, path)
            database.execute("PRAGMA journal_mode = WAL")
            # Anything less can lose an acknowledged commit when the power fails.
            database.execute("PRAGMA synchronous = FULL")
            if is_new:
                database.executescript(_SCHEMA)
    except JournalError:
        database.close()
        raise
    return database


def _check_format(database: sqlite3.Connection, path: Path) -> bool:
    """Returns whether the file is still empty."""
    [(tables,)] = database.execute("SELECT count(*) FROM sqlite_master")
    [(application,)] = database.execute("PRAGMA application_id")
    [(version,)] = database.execute("PRAGMA user_version")
    if tables and application != _APPLICATION_ID:
        raise JournalError(f"{path} is not a Slacktide journal: move it, or use --state-dir")
    if version > VERSION:
        raise JournalError(
            f"{path} has format {version}, from a newer release, and this one reads up to "
            f"{VERSION}: upgrade Slacktide"
        )
    return not tables
