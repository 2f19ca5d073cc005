"""Reads the journal. Clients are answered from here, so they see only what is durable."""

import heapq
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Self

from msgspec import structs
from msgspec.msgpack import Decoder

from jobmanager.records import JobRecord, StageRecord, StoredJob, Task
from jobmanager.stage import UNSUCCESSFUL, from_runs
from rm.core.records import CapacityChange, NodeRecord, Snapshot
from rm.journal.database import connect, translated
from rm.journal.files import FileReader
from slacktide._indices import Indices
from slacktide.spec import JobSpec, JobState, StageSpec, TaskState

# How much of the nodes' past a starting RM replays.
_HISTORY_SECONDS = 3 * 86400
_HISTORY_CHANGES = 200_000
_LARGEST_ID = 2**63 - 1

_job = Decoder(JobRecord).decode
_job_spec = Decoder(JobSpec).decode
_stage = Decoder(StageRecord).decode
_stage_spec = Decoder(StageSpec).decode
_each_input = Decoder(tuple[str, ...]).decode
_task = Decoder(Task).decode
_node = Decoder(NodeRecord).decode


class Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        # The job whose stages were last searched by name, and their numbers, which never change.
        self._named: tuple[int, dict[str, int]] = 0, {}
        with translated(path, "open"):
            self._database = connect(path)
            self._database.execute("PRAGMA query_only = ON")
        self.files = FileReader(self._database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def one_moment(self) -> Iterator[Self]:
        """All that is read inside comes from the same commit."""
        with translated(self._path, "read"):
            self._database.execute("BEGIN")
            try:
                yield self
            finally:
                self._database.rollback()

    def snapshot(self, now: float) -> Snapshot:
        with self.one_moment():
            query = self._database.execute
            [(next_job, next_attempt)] = query("SELECT next_job, next_attempt FROM cluster")
            records = query("SELECT record FROM jobs WHERE ended_at IS NULL ORDER BY id").fetchall()
            jobs = {job.id: self.whole_job(job) for job in (_job(row) for (row,) in records)}
            for (row,) in query(
                "SELECT record FROM tasks INDEXED BY tasks_under_way WHERE NOT ended"
            ):
                task = _task(row)
                jobs[task.job].tasks.append(task)
            changes = query(
                "SELECT at, node, millicores, memory_bytes FROM "
                "(SELECT * FROM capacity ORDER BY sequence DESC LIMIT ?) "
                "WHERE at >= ? ORDER BY sequence",
                (_HISTORY_CHANGES, now - _HISTORY_SECONDS),
            )
            return Snapshot(
                list(jobs.values()),
                [_node(row) for (row,) in query("SELECT record FROM nodes")],
                [CapacityChange(*row) for row in changes],
                query("SELECT key, seconds FROM estimates ORDER BY at").fetchall(),
                next_job,
                next_attempt,
            )

    def tokens(self) -> dict[bytes, bytes]:
        return dict(self._database.execute("SELECT digest, record FROM tokens"))

    def job(self, job: int) -> JobRecord | None:
        if job > _LARGEST_ID:
            return None
        row = self._database.execute("SELECT record FROM jobs WHERE id = ?", (job,)).fetchone()
        return _job(row[0]) if row else None

    def submitted_as(self, user: str, request_id: str) -> int | None:
        row = self._database.execute(
            "SELECT id FROM jobs WHERE user = ? AND request_id = ?", (user, request_id)
        ).fetchone()
        return int(row[0]) if row else None

    def jobs(
        self, user: str, states: Collection[JobState], before: int | None, limit: int
    ) -> list[JobRecord]:
        """Newest first. No user, or no states, means any."""
        rows = self._database.execute(
            f"SELECT record FROM jobs WHERE id < ? AND ? IN ('', user) AND {_state_in(states)} "
            "ORDER BY id DESC LIMIT ?",
            (before or _LARGEST_ID, user, *states, limit),
        )
        return [_job(row) for (row,) in rows]

    def dependants(self, job: int) -> list[int]:
        rows = self._database.execute("SELECT job FROM dependencies WHERE after = ?", (job,))
        return [dependant for (dependant,) in rows]

    def stages(self, job: int) -> list[StageRecord]:
        rows = self._database.execute(
            "SELECT record FROM stages WHERE job = ? ORDER BY number", (job,)
        )
        return [_stage(row) for (row,) in rows]

    def stage(self, job: int, name: str) -> StageRecord | None:
        if self._named[0] != job or name not in self._named[1]:
            self._named = job, {stage.name: stage.number for stage in self.stages(job)}
        row = self._database.execute(
            "SELECT record FROM stages WHERE job = ? AND number = ?",
            (job, self._named[1].get(name)),
        ).fetchone()
        return _stage(row[0]) if row else None

    def stage_count(self, job: int) -> int:
        [(count,)] = self._database.execute(
            "SELECT count(*) FROM stages WHERE job = ?", (min(job, _LARGEST_ID),)
        )
        return int(count)

    def stage_outlines(self, job: int) -> list[StageSpec]:
        """Without `each_input`, which may be large."""
        rows = self._database.execute(
            "SELECT spec FROM stage_specs WHERE job = ? ORDER BY number", (job,)
        )
        return [_stage_spec(row) for (row,) in rows]

    def whole_job(self, record: JobRecord) -> StoredJob:
        """All but its tasks."""
        query = self._database.execute
        [(spec,)] = query("SELECT spec FROM job_specs WHERE job = ?", (record.id,))
        rows = query(
            "SELECT spec, each_input, record FROM stage_specs JOIN stages USING (job, number) "
            "WHERE job = ? ORDER BY number",
            (record.id,),
        )
        stages = [
            (replace(_stage_spec(outline), each_input=_each_input(inputs)), _stage(stage))
            for outline, inputs, stage in rows
        ]
        return StoredJob(record, _job_spec(spec), stages)

    def unsuccessful_tasks(self, job: int) -> list[Task]:
        rows = self._database.execute(
            f"SELECT record FROM tasks WHERE job = ? AND {_state_in(UNSUCCESSFUL)}",
            (job, *UNSUCCESSFUL),
        )
        return [_task(row) for (row,) in rows]

    def tasks(
        self, stage: StageRecord, among: Indices, states: Collection[TaskState], limit: int
    ) -> list[Task]:
        """In order, those that exist only as a range included. No states means any."""
        if states and stage.counts.keys().isdisjoint(states):
            return []
        sources = [self.placed_tasks(stage, among, states, limit)]
        sources += (
            _never_placed(example, indices.within(among.runs))
            for example, indices in _ranges_of(stage)
            if not states or example.state in states
        )
        return list(islice(heapq.merge(*sources, key=lambda task: task.index), limit))

    def placed_tasks(
        self, stage: StageRecord, among: Indices, states: Collection[TaskState], limit: int
    ) -> Iterator[Task]:
        """Those that have had an attempt."""
        for span in among.runs:
            rows = self._database.execute(
                "SELECT record FROM tasks WHERE job = ? AND stage = ? AND task >= ? AND task < ? "
                f"AND {_state_in(states)} ORDER BY task LIMIT ?",
                (stage.job, stage.number, span.start, span.stop, *states, limit),
            ).fetchall()
            yield from (_task(row) for (row,) in rows)
            limit -= len(rows)
            if not limit:
                return

    def capacity_changes(self, after: int, limit: int) -> list[tuple[int, CapacityChange]]:
        rows = self._database.execute(
            "SELECT * FROM capacity WHERE sequence > ? ORDER BY sequence LIMIT ?",
            (min(after, _LARGEST_ID), limit),
        )
        return [(sequence, CapacityChange(*change)) for sequence, *change in rows]


def _state_in(states: Collection[str]) -> str:
    return f"state IN ({', '.join('?' * len(states))})" if states else "1"


def _ranges_of(stage: StageRecord) -> Iterator[tuple[Task, Indices]]:
    """Each group of tasks that were never placed, with one task that stands for them."""
    state = TaskState.BLOCKED if stage.blocked else TaskState.PENDING
    yield Task(stage.job, stage.number, 0, state, []), from_runs(stage.fresh)
    for batch in stage.unstarted:
        example = Task(stage.job, stage.number, 0, batch.state, [], cause=batch.cause)
        example.ended_at = batch.at
        yield example, from_runs(batch.runs)


def _never_placed(example: Task, indices: Indices) -> Iterator[Task]:
    return (structs.replace(example, index=index) for index in indices)
