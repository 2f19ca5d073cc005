"""This is the journal's format. It is written for SQLite, and `postgres.py` respells the types."""

import re

# Every blob is MessagePack of a struct in jobmanager.records, rm.core.records or slacktide.spec.
# The other columns repeat what queries need. Specs are apart: they are large and seldom change.
# A request id is a blob too, since it may hold a NUL, which PostgreSQL's text cannot.
# A task's `ended` is 0 until it ends, then 1 if it succeeded and 2 if not. An index that named its
# `state` instead would have PostgreSQL update every index at every move.
_FIRST = """
CREATE TABLE cluster (
    incarnation TEXT NOT NULL, standing TEXT NOT NULL, epoch INTEGER NOT NULL, clock REAL NOT NULL,
    next_job INTEGER NOT NULL, next_attempt INTEGER NOT NULL, next_change INTEGER NOT NULL,
    next_bundle INTEGER NOT NULL
);
CREATE TABLE authority (id INTEGER PRIMARY KEY, pem BLOB NOT NULL);
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY, owner TEXT NOT NULL, request_id BLOB, state TEXT NOT NULL,
    ended_at REAL, record BLOB NOT NULL
);
CREATE INDEX jobs_by_end ON jobs (ended_at);
CREATE INDEX jobs_by_request ON jobs (owner, request_id) WHERE request_id IS NOT NULL;
CREATE TABLE job_specs (job INTEGER PRIMARY KEY, spec BLOB NOT NULL);
CREATE TABLE pruning (job INTEGER PRIMARY KEY);
CREATE TABLE dependencies (after INTEGER, job INTEGER, PRIMARY KEY (after, job)) WITHOUT ROWID;
CREATE TABLE stage_specs (
    job INTEGER, number INTEGER, spec BLOB NOT NULL, items BLOB NOT NULL,
    PRIMARY KEY (job, number)
);
CREATE TABLE stages (
    job INTEGER, number INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, number)
) WITHOUT ROWID;
CREATE TABLE tasks (
    job INTEGER, stage INTEGER, task INTEGER, state TEXT NOT NULL, ended INTEGER NOT NULL,
    record BLOB NOT NULL, PRIMARY KEY (job, stage, task)
) WITHOUT ROWID;
CREATE INDEX tasks_under_way ON tasks (job) WHERE ended = 0;
CREATE INDEX tasks_unsuccessful ON tasks (job, stage, task) WHERE ended = 2;
CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE capacity (
    sequence INTEGER PRIMARY KEY, at REAL NOT NULL, node TEXT NOT NULL,
    millicores INTEGER, memory_bytes INTEGER NOT NULL
);
CREATE TABLE estimates (
    key BLOB PRIMARY KEY, seconds REAL NOT NULL, at REAL NOT NULL
) WITHOUT ROWID;
CREATE TABLE usage (
    width INTEGER, start INTEGER, owner TEXT, queue TEXT, core_seconds REAL NOT NULL,
    PRIMARY KEY (width, start, owner, queue)
) WITHOUT ROWID;
CREATE TABLE tokens (digest BLOB PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE bundles (
    id INTEGER PRIMARY KEY, owner TEXT NOT NULL, job INTEGER, stage INTEGER,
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
)
"""

# Records also gained fields, such as a task's other nodes, which an earlier server would ignore.
_SECOND = """
CREATE TABLE outbox (
    owner TEXT, addresses BLOB, at REAL, job INTEGER, state TEXT, notice BLOB NOT NULL,
    PRIMARY KEY (owner, addresses, at, job, state)
);
CREATE TABLE bundle_parts (
    bundle INTEGER, start INTEGER, key TEXT NOT NULL, backed_up BLOB, PRIMARY KEY (bundle, start)
);
CREATE TABLE used_cores (
    width INTEGER, start INTEGER, at REAL NOT NULL, sample BLOB NOT NULL,
    PRIMARY KEY (width, start)
);
CREATE TABLE past_use (
    owner TEXT PRIMARY KEY, core_seconds REAL NOT NULL, at REAL NOT NULL
) WITHOUT ROWID
"""

# Each makes its format out of the one before. One that has been released never changes.
_MIGRATIONS = (_FIRST, _SECOND)
VERSION = len(_MIGRATIONS)


def migration_from(version: int) -> list[str]:
    """The statements that lead to the present format. An empty database has format 0."""
    return [statement for script in _MIGRATIONS[version:] for statement in script.split(";")]


def tables(version: int = VERSION) -> list[str]:
    return re.findall(r"CREATE TABLE (\w+)", "".join(_MIGRATIONS[:version]))
