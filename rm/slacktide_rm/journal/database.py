"""This is what the journal asks of a database, in the SQL that both kinds understand."""

import enum
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from slacktide.errors import SlacktideError
from slacktide_rm.config.journal_url import JournalUrl
from slacktide_rm.journal.schema import VERSION

Location = Path | JournalUrl
# Statements, each with its rows.
Batch = list[tuple[str, Sequence[tuple[object, ...]]]]

# A larger number is no row's key, and neither database would take it.
LARGEST_INTEGER = 2**63 - 1
_FEW_ROWS = 12
_FEW_BYTES = 64 * 2**10


class JournalError(SlacktideError):
    """The journal cannot be read or written. A write that raised this has changed nothing."""


class JournalAway(JournalError):
    """The database is out of reach, or another server leads. A write may have been committed."""


class JournalStatus(enum.StrEnum):
    """This says whether a journal is live. A server runs on no other, since it is out of date."""

    LIVE = "live"
    BACKUP = "backup"
    MOVING = "moving"
    MOVED = "moved"


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Database(Protocol):
    """A database is one connection, which threads may hand on but not use at once."""

    def execute(self, statement: str, values: Sequence[object] = (), /) -> Rows:
        """Values go in place of `?`, or of `?1` and so on."""
        ...

    def apply(self, batch: Batch) -> None: ...

    def version(self) -> int:
        """Its format."""
        ...

    def migrate(self) -> None:
        """Bring it to the present format, within a transaction of `writing`."""
        ...

    def reading(self) -> AbstractContextManager[None]:
        """All that is read inside comes from the same commit."""
        ...

    def writing(self) -> AbstractContextManager[None]:
        """A transaction, which is durable when the block ends."""
        ...

    def rows_of(self, table: str) -> Generator[Sequence[object]]:
        """All of them, but only a few in memory at a time."""
        ...

    def fill(self, table: str, rows: Iterable[Sequence[object]]) -> None: ...

    def free_bytes(self) -> float:
        """Infinite if the database does not tell."""
        return math.inf

    def capacity_bytes(self) -> float:
        """The size that it could grow to."""
        return math.inf

    def tidy(self) -> None:
        """Upkeep that is due every few seconds, unless the database sees to it."""
        return

    def interrupt(self) -> None:
        """From any thread: stop waiting for the network, now and from now on."""
        return

    def close(self) -> None: ...


def is_small(batch: Batch) -> bool:
    """About what the start or end of one job writes."""
    if sum([len(rows) for _, rows in batch]) > _FEW_ROWS:
        return False
    blobs = [value for _, rows in batch for row in rows for value in row if type(value) is bytes]
    return sum(map(len, blobs)) <= _FEW_BYTES


def check_version(version: int, location: Location) -> None:
    if version > VERSION:
        raise JournalError(
            f"{location} has format {version}, from a newer release, and this one reads up to "
            f"{VERSION}: upgrade Slacktide"
        )
