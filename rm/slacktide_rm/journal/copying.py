"""This module backs up, restores and moves a journal. Each copies every table."""

import contextlib
import math
from pathlib import Path

from msgspec.msgpack import decode, encode

from slacktide._formats.units import counted
from slacktide.errors import Refused, SlacktideError
from slacktide.spec import JobState
from slacktide_jobmanager.records import JobRecord
from slacktide_rm.access.tokens import Identity, Role
from slacktide_rm.config import ServerConfig
from slacktide_rm.core.restoring import Restored, after_restore
from slacktide_rm.journal import opening
from slacktide_rm.journal.database import Batch, Database, JournalAway, JournalStatus, Location
from slacktide_rm.journal.files import FileReader
from slacktide_rm.journal.part_copies import PARTS_TABLE, copy_logs_and_checkpoints, copy_parts
from slacktide_rm.journal.reader import Reader
from slacktide_rm.journal.schema import tables
from slacktide_rm.journal.sqlite import Sqlite
from slacktide_rm.journal.writer import Journal

# Ids were handed out after the backup, and people, nodes and acquirers still hold them. So each
# counter skips more than the cluster can have used since, at these rates.
_JOBS_PER_SECOND = 1_000
_OTHERS_PER_SECOND = 1_000_000
_SPARE_SECONDS = 100


def back_up(source: Location, file: Path, checkpoint_store: str | None = None) -> None:
    """A reader holds up no commit, so the server goes on."""
    with Reader(source) as reader, reader.one_moment():
        opening.check_is_live(reader.database, source)
        with Sqlite.creating(file, live=False) as copy:
            _copy(reader.database, copy, JournalStatus.BACKUP)
            lost = copy_parts(reader.database, source, copy, None, checkpoint_store)
    if lost:
        # Those of a job that was deleted meanwhile are no loss.
        with Reader(source) as reader, reader.one_moment():
            _check_none_is_lost(reader.files.jobs_with(lost), f"{file} was written")


def restore(file: Path, destination: Location, config: ServerConfig, now: float) -> Restored:
    with Reader(file) as reader:
        now = max(now, taken_at := reader.clock())
        seconds = math.ceil(now - taken_at) + _SPARE_SECONDS
        snapshot = reader.snapshot(now)
        snapshot.next_job = (snapshot.next_job // 1_000) * 1_000 + seconds * _JOBS_PER_SECOND + 1
        snapshot.next_attempt += seconds * _OTHERS_PER_SECOND
        restored = after_restore(snapshot, config.policy, config.node_lease_seconds, now)
        with reader.one_moment(), opening.creating(destination) as copy:
            _copy(reader.database, copy, JournalStatus.LIVE)
            copy.apply(_fresh_start(reader.database, seconds, restored.not_before))
            copy.apply(Journal.encode(restored.changes, now))
            lost = copy_parts(reader.database, file, copy, destination, config.checkpoint_store)
            damaged_jobs = reader.files.jobs_with(lost)
    _check_none_is_lost(damaged_jobs, f"{destination} was restored, and the server may be started")
    return restored


def move(file: Path, destination: Location, state: Path, checkpoint_store: str | None) -> None:
    """Nothing is lost, so the incarnation stays. At no moment are both journals live."""
    with contextlib.closing(Sqlite.open(file, writable=True)) as source:
        with source.reading():
            before = opening.status_of(source)
        if before not in (JournalStatus.LIVE, JournalStatus.MOVING):
            what = "is a backup" if before is JournalStatus.BACKUP else "has been moved already"
            raise Refused(f"{file} {what}, so it is out of date: restore it without --move")
        marked = False
        try:
            with opening.creating(destination) as copy:
                with source.reading():
                    _copy(source, copy, JournalStatus.LIVE)
                    copy_logs_and_checkpoints(source, file.parent, state, checkpoint_store)
                    lost = copy_parts(source, file, copy, destination, checkpoint_store)
                    damaged_jobs = FileReader(source).jobs_with(lost)
                _mark(source, JournalStatus.MOVING)
                marked = True
        except SlacktideError as error:
            if marked and not isinstance(error, JournalAway):
                _mark(source, before)
            raise
        _mark(source, JournalStatus.MOVED)
    _check_none_is_lost(damaged_jobs, f"the journal was moved to {destination}")


def _check_none_is_lost(jobs: list[int], outcome: str) -> None:
    if jobs:
        raise Refused(
            f"{outcome}, but large files of {counted(len(jobs), 'job')}, such as job {jobs[0]}, "
            "are missing or damaged: check `checkpoint_store`, or `slacktide delete` those jobs"
        )


def _copy(source: Database, copy: Database, status: JournalStatus) -> None:
    for table in tables(source.version()):
        if table != PARTS_TABLE:
            with contextlib.closing(source.rows_of(table)) as rows:
                copy.fill(table, rows)
    copy.execute("UPDATE cluster SET standing = ?", (status,))


def _mark(database: Database, status: JournalStatus) -> None:
    with database.writing():
        database.execute("UPDATE cluster SET standing = ?", (status,))


def _fresh_start(backup: Database, seconds: int, not_before: float) -> Batch:
    [(incarnation,)] = backup.execute("SELECT incarnation FROM cluster")
    # A person's invite works once, and may have been used since.
    spent = [
        (digest,)
        for digest, record in backup.execute("SELECT digest, record FROM tokens")
        if (identity := decode(record, type=Identity)).is_invite and identity.role is not Role.NODE
    ]
    # These may have been retried since, and may be retried again.
    unsuccessful = []
    for (row,) in backup.execute(
        "SELECT record FROM jobs WHERE state IN (?, ?)", (JobState.FAILED, JobState.CANCELLED)
    ):
        job = decode(row, type=JobRecord)
        job.not_before = not_before
        unsuccessful.append((encode(job), job.id))
    return [
        (
            "UPDATE cluster SET incarnation = ?1, next_change = next_change + ?2, "
            "next_bundle = next_bundle + ?2, epoch = epoch + ?3",
            [(opening.new_incarnation(incarnation), seconds * _OTHERS_PER_SECOND, seconds)],
        ),
        ("DELETE FROM tokens WHERE digest = ?", spent),
        ("UPDATE jobs SET record = ? WHERE id = ?", unsuccessful),
    ]
