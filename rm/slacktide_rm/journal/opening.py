"""This module opens and creates journals of either kind."""

import secrets
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from slacktide.errors import Refused
from slacktide_rm.journal.database import Database, JournalError, JournalStatus, Location
from slacktide_rm.journal.sqlite import Sqlite

if TYPE_CHECKING:
    from slacktide_rm.journal.postgres import Postgres

# The longest that the event loop waits for a database that has stopped answering.
_LOOP_PATIENCE_SECONDS = 1.0

_NOT_LIVE = {
    JournalStatus.BACKUP: "is a backup: move it elsewhere, and give it to `slacktide restore`",
    JournalStatus.MOVING: "was being moved: run that `slacktide restore --move` again",
    JournalStatus.MOVED: (
        "has been moved: give the server the --config or --state-dir of its new place"
    ),
}


def open_database(location: Location, *, writable: bool, on_loop: bool = False) -> Database:
    if isinstance(location, Path):
        return Sqlite.open(location, writable=writable)
    if on_loop:
        return _postgres().open(location, patience=_LOOP_PATIENCE_SECONDS, on_loop=True)
    return _postgres().open(location)


def creating(location: Location) -> AbstractContextManager[Database]:
    """A transaction on the empty tables of a new journal. It refuses to replace one."""
    if isinstance(location, Path):
        return Sqlite.creating(location, live=True)
    return _postgres().creating(location)


def exists(location: Location) -> bool:
    return location.exists() if isinstance(location, Path) else _postgres().exists(location)


def create_if_absent(location: Location) -> None:
    if exists(location):
        return
    try:
        with creating(location) as database:
            database.execute(
                "INSERT INTO cluster VALUES (?, ?, 0, 0, 1, 1, 1, 1)",
                (new_incarnation(secrets.token_hex(8)), JournalStatus.LIVE),
            )
    except Refused:
        # Another server may have been quicker.
        if not exists(location):
            raise


def new_incarnation(earlier: str) -> str:
    """The part before the dot names the cluster. Nodes keep their logs while that is the same."""
    return f"{earlier.partition('.')[0]}.{secrets.token_hex(8)}"


def status_of(database: Database) -> JournalStatus:
    return JournalStatus(database.execute("SELECT standing FROM cluster").fetchone()[0])


def check_is_live(database: Database, location: Location) -> None:
    if (status := status_of(database)) is not JournalStatus.LIVE:
        raise JournalError(f"{location} {_NOT_LIVE[status]}")


def _postgres() -> "type[Postgres]":
    if not find_spec("psycopg"):
        raise Refused("a journal in PostgreSQL needs psycopg: pip install 'slacktide[postgresql]'")
    from slacktide_rm.journal.postgres import Postgres

    return Postgres
