"""The outbox keeps each notice from the commit that made it due until it has been sent."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.msgpack import Decoder, encode

from slacktide_jobmanager.records import JobNotice
from slacktide_rm.journal.database import Batch
from slacktide_rm.journal.reader import Reader

_decode = Decoder(JobNotice).decode


class Mailbox(NamedTuple):
    """The notices of one mailbox have the same user and addresses, so they can share a message."""

    user: str
    addresses: bytes


def adding(notices: Iterable[JobNotice]) -> Batch:
    rows = [(*_key(notice), encode(notice)) for notice in notices]
    query = "INSERT INTO outbox VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
    return [(query, rows)] if rows else []


def removing(notices: Iterable[JobNotice]) -> Batch:
    query = (
        "DELETE FROM outbox WHERE owner = ? AND addresses = ? AND at = ? AND job = ? AND state = ?"
    )
    return [(query, [_key(notice) for notice in notices])]


def mailboxes(reader: Reader) -> list[Mailbox]:
    """The one that has waited longest comes first."""
    query = "SELECT owner, addresses FROM outbox GROUP BY owner, addresses ORDER BY min(at)"
    return [Mailbox(user, bytes(to)) for user, to in reader.database.execute(query).fetchall()]


def waiting(reader: Reader, mailbox: Mailbox, most: int) -> list[JobNotice]:
    """Oldest first."""
    query = "SELECT notice FROM outbox WHERE owner = ? AND addresses = ? ORDER BY at, job LIMIT ?"
    return [_decode(row) for (row,) in reader.database.execute(query, (*mailbox, most)).fetchall()]


def surplus(reader: Reader, before: float, per_user: int) -> list[JobNotice]:
    """Those that are too old, and the oldest of each user who has too many."""
    query = (
        "SELECT notice FROM (SELECT notice, at, row_number() OVER (PARTITION BY owner "
        "ORDER BY at DESC, job DESC) AS place FROM outbox) AS ranked WHERE at < ? OR place > ?"
    )
    rows = reader.database.execute(query, (before, per_user)).fetchall()
    return [_decode(row) for (row,) in rows]


def _key(notice: JobNotice) -> tuple[str, bytes, float, int, str]:
    return notice.user, encode(notice.to), notice.at, notice.job, notice.state.value
