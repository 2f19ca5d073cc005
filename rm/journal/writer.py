"""The one connection that writes the journal."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec.msgpack import encode

from jobmanager.estimates import MAX_REMEMBERED
from rm.core.instructions import Changes
from rm.core.records import Snapshot
from rm.journal.database import open_for_writing, translated
from rm.journal.files import FileWriter
from rm.journal.reader import Reader

# Pruning works in steps of about this many rows, so that commits get their turn.
_PRUNED_ROWS = 5_000
_PRUNED_JOBS = 500

# Statements, each with its rows.
Batch = list[tuple[str, Sequence[tuple[object, ...]]]]


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = open_for_writing(path)
        self.files = FileWriter(self._database, path)

    def close(self) -> None:
        self._database.close()

    def begin_epoch(self) -> tuple[str, int, float]:
        """Returns the cluster's incarnation, the new epoch, and the time of the last commit."""
        self.commit([("UPDATE cluster SET epoch = epoch + 1", [()])])
        with translated(self.path, "read"):
            [(incarnation, epoch, clock)] = self._database.execute(
                "SELECT incarnation, epoch, clock FROM cluster"
            )
        return incarnation, epoch, clock

    def load(self, now: float) -> Snapshot:
        with Reader(self.path) as reader:
            return reader.snapshot(now)

    @staticmethod
    def encode(changes: Changes, now: float) -> Batch:
        """Copy the core's live objects, so that another thread can write them."""
        jobs = changes.jobs
        return [
            (
                "UPDATE cluster SET clock = ?, next_job = ?, next_attempt = ?",
                [(now, changes.next_job, changes.next_attempt)],
            ),
            (
                "REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?)",
                [
                    (job.id, job.user, job.request_id, job.state.value, job.ended_at, encode(job))
                    for job in jobs.jobs.values()
                ],
            ),
            (
                "INSERT INTO job_specs VALUES (?, ?)",
                [(job, encode(spec)) for job, spec in jobs.job_specs.items()],
            ),
            (
                "INSERT OR IGNORE INTO dependencies VALUES (?, ?)",
                [(after, job) for job, spec in jobs.job_specs.items() for after in spec.after],
            ),
            (
                "REPLACE INTO stage_specs VALUES (?, ?, ?, ?)",
                [
                    (*key, encode(replace(spec, each_input=())), encode(spec.each_input))
                    for key, spec in jobs.stage_specs.items()
                ],
            ),
            (
                "INSERT OR IGNORE INTO bundle_uses VALUES (?, ?)",
                [(spec.bundle, job) for (job, _), spec in jobs.stage_specs.items() if spec.bundle],
            ),
            (
                "REPLACE INTO stages VALUES (?, ?, ?)",
                [(*key, encode(stage)) for key, stage in jobs.stages.items()],
            ),
            (
                "REPLACE INTO tasks VALUES (?, ?, ?, ?, ?, ?)",
                [
                    (*key, task.state.value, task.state.ended, encode(task))
                    for key, task in jobs.tasks.items()
                ],
            ),
            (
                "REPLACE INTO estimates VALUES (?, ?, ?)",
                [(key, seconds, now) for key, seconds in jobs.estimates.items()],
            ),
            (
                "REPLACE INTO nodes VALUES (?, ?)",
                [(name, encode(node)) for name, node in changes.nodes.items() if node],
            ),
            (
                "DELETE FROM nodes WHERE name = ?",
                [(name,) for name, node in changes.nodes.items() if not node],
            ),
            (
                "INSERT INTO capacity VALUES (NULL, ?, ?, ?, ?)",
                [(c.at, c.node, c.millicores, c.memory_bytes) for c in changes.capacity],
            ),
        ]

    def commit(self, batch: Batch) -> None:
        """All of it is durable when this returns."""
        with translated(self.path, "write"), self._database as database:
            database.execute("BEGIN IMMEDIATE")
            for statement, rows in batch:
                if rows:
                    database.executemany(statement, rows)

    def swap_tokens(self, added: dict[bytes, bytes], removed: Sequence[bytes]) -> None:
        self.commit(
            [
                ("DELETE FROM tokens WHERE digest = ?", [(digest,) for digest in removed]),
                ("INSERT INTO tokens VALUES (?, ?)", list(added.items())),
            ]
        )

    def prune_jobs(self, before: float) -> bool:
        """Delete some of the jobs that ended `before`. Returns whether there may be more.

        A job's own row goes first, so it is never seen with a part of its tasks. A row in
        `pruning` marks it as unfinished work until the rest has gone.
        """
        with translated(self.path, "prune"), self._database as database:
            database.execute("BEGIN IMMEDIATE")
            database.execute(
                "INSERT INTO pruning SELECT id FROM jobs WHERE ended_at < ? "
                "AND NOT EXISTS (SELECT 1 FROM pruning) LIMIT ?",
                (before, _PRUNED_JOBS),
            )
            database.execute("DELETE FROM jobs WHERE id IN (SELECT job FROM pruning)")
            orphans = database.execute("SELECT job FROM pruning").fetchall()
            budget = _PRUNED_ROWS
            for (job,) in orphans:
                budget -= database.execute(
                    "DELETE FROM tasks WHERE job = ?1 AND (stage, task) IN "
                    "(SELECT stage, task FROM tasks WHERE job = ?1 LIMIT ?2)",
                    (job, budget),
                ).rowcount
                if not budget:
                    break
                database.execute("DELETE FROM dependencies WHERE after = ?", (job,))
                for table in ("stages", "stage_specs", "job_specs", "pruning"):
                    database.execute(f"DELETE FROM {table} WHERE job = ?", (job,))
        return bool(orphans)

    def prune_history(self, before: float) -> None:
        """A node's last change before then stays, since it says what the node had from then on."""
        self.commit(
            [
                (
                    "DELETE FROM capacity WHERE at < ?1 AND (millicores IS NULL OR sequence NOT IN "
                    "(SELECT max(sequence) FROM capacity WHERE at < ?1 GROUP BY node))",
                    [(before,)],
                ),
                (
                    "DELETE FROM estimates WHERE key NOT IN "
                    "(SELECT key FROM estimates ORDER BY at DESC LIMIT ?)",
                    [(MAX_REMEMBERED,)],
                ),
            ]
        )
