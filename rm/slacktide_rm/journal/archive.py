"""This module counts what the jobs that have ended hold, and deletes them."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from heapq import nlargest

from slacktide_jobmanager.records import JobChanges, JobRecord
from slacktide_rm.core import storage
from slacktide_rm.journal.database import Batch, Database
from slacktide_rm.journal.holdings import Holdings
from slacktide_rm.journal.reader import decode_job, whole_job

# It works in steps of about this many rows, so that commits get their turn.
_PRUNED_ROWS = 5_000
_JOBS_PER_STEP = 500


class Archive:
    """The archive is the jobs that have ended. Its caller keeps retries away from each step."""

    def __init__(
        self,
        database: Database,
        transaction: Callable[[], AbstractContextManager[None]],
        holdings: Holdings,
        encode: Callable[[JobChanges], Batch],
    ) -> None:
        self._database = database
        self._transaction = transaction
        self._holdings = holdings
        self._encode = encode
        # The jobs that had ended by this time have been counted up to this id. Others always are.
        self._opened_at, self._counted_to = -1.0, 0

    def count(self, opened_at: float) -> bool:
        """Charge some of the jobs that had ended by then. Returns whether there may be more.

        Those that an earlier release stored also lose here what they no longer need.
        """
        self._opened_at, changes, sizes = opened_at, JobChanges(), Counter[str]()
        with self._transaction():
            rows = self._database.execute(
                "SELECT id, record FROM jobs WHERE id > ? ORDER BY id LIMIT ?",
                (self._counted_to, _JOBS_PER_STEP),
            ).fetchall()
            for record in filter(self._is_uncounted, (decode_job(row) for _, row in rows)):
                if not record.stored_bytes:
                    storage.count_afresh(job := whole_job(self._database, record))
                    storage.put_to_rest(job, changes)
                    changes.jobs[record.id] = record
                sizes[record.user] += record.stored_bytes
            self._database.apply(self._encode(changes))
        self._holdings.add(sizes)
        self._counted_to = rows[-1][0] if rows else self._counted_to
        return len(rows) == _JOBS_PER_STEP

    def delete(self, record: JobRecord) -> None:
        """It is out of sight at once. `prune` and the sweep of files take the rest."""
        with self._transaction():
            # Its files need not wait out the hour, unless a later submit has asked for them.
            self._database.execute(
                "UPDATE bundles SET touched_at = 0 WHERE touched_at <= ? "
                "AND id IN (SELECT bundle FROM bundle_uses WHERE job = ?)",
                (record.submitted_at, record.id),
            )
            freed = self._hide([record])
        self._holdings.add(freed)

    def prune(self, before: float) -> bool:
        """Delete some of the jobs that ended `before`. Returns whether there may be more."""
        query = self._database.execute
        with self._transaction():
            old = query(
                "SELECT record FROM jobs WHERE ended_at < ? "
                "AND NOT EXISTS (SELECT 1 FROM pruning) LIMIT ?",
                (before, _JOBS_PER_STEP),
            ).fetchall()
            freed = self._hide([decode_job(row) for (row,) in old])
            orphans = query("SELECT job FROM pruning ORDER BY job").fetchall()
            budget = _PRUNED_ROWS
            for (job,) in orphans:
                budget -= query(
                    "DELETE FROM tasks WHERE job = ?1 AND (stage, task) IN "
                    "(SELECT stage, task FROM tasks WHERE job = ?1 LIMIT ?2)",
                    (job, budget),
                ).rowcount
                if not budget:
                    break
                query("DELETE FROM dependencies WHERE after = ?", (job,))
                for table in ("stages", "stage_specs", "job_specs", "pruning"):
                    query(f"DELETE FROM {table} WHERE job = ?", (job,))
        self._holdings.add(freed)
        return bool(orphans)

    def _hide(self, records: Sequence[JobRecord]) -> Counter[str]:
        """A job's own row goes first, so it is never seen with a part of its tasks.

        A row in `pruning` marks it as unfinished work until the rest has gone.
        """
        ids, freed = [(record.id,) for record in records], Counter[str]()
        self._database.apply(
            [("INSERT INTO pruning VALUES (?)", ids), ("DELETE FROM jobs WHERE id = ?", ids)]
        )
        for record in records:
            if not self._is_uncounted(record):
                freed[record.user] -= record.stored_bytes
        return freed

    def _is_uncounted(self, record: JobRecord) -> bool:
        had_ended = record.ended_at is not None and record.ended_at <= self._opened_at
        return had_ended and record.id > self._counted_to


def largest_jobs(database: Database, user: str, limit: int) -> list[tuple[int, JobRecord]]:
    """Each with its size, in which files that several jobs were sent count for each."""
    files = Counter[int]()
    for source in ("job FROM bundles", "u.job FROM bundles JOIN bundle_uses u ON bundle = id"):
        query = f"SELECT sum(weight), {source} WHERE owner = ? GROUP BY 2"
        for size, job in database.execute(query, (user,)):
            files[job] += int(size)
    rows = database.execute("SELECT record FROM jobs WHERE owner = ?", (user,))
    sized = ((r.stored_bytes + files[r.id], r) for r in (decode_job(row) for (row,) in rows))
    return nlargest(limit, sized, key=lambda pair: pair[0])
