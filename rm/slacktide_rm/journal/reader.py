"""This module reads the journal. Clients are answered from it, so see only what is durable."""

import heapq
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any, Self

from msgspec import structs
from msgspec.msgpack import Decoder

from slacktide._formats.indices import Indices
from slacktide.spec import JobSpec, JobState, Sheet, StageSpec, TaskState
from slacktide_jobmanager.items import Items, items_by_stage
from slacktide_jobmanager.records import JobRecord, StageRecord, StoredJob, Task
from slacktide_jobmanager.stage import from_runs
from slacktide_rm.core.records import CapacityChange, NodeRecord, Snapshot
from slacktide_rm.journal import past_use
from slacktide_rm.journal.database import LARGEST_INTEGER, Database, Location
from slacktide_rm.journal.files import FileReader
from slacktide_rm.journal.opening import open_database

# How much of the nodes' past a starting RM replays.
_HISTORY_SECONDS = 3 * 86400
_HISTORY_CHANGES = 200_000
_WHOLE_STAGES = "spec, items, record FROM stage_specs JOIN stages USING (job, number)"
_UNSUCCESSFUL = "tasks INDEXED BY tasks_unsuccessful WHERE ended = 2"
_UNDER_WAY = "tasks INDEXED BY tasks_under_way WHERE ended = 0"
_LIVE = "jobs INDEXED BY jobs_by_end WHERE ended_at IS NULL"
_NOT_ENDED_BEFORE = "(ended_at IS NULL OR ended_at >= ?)"
# Their ids are sorted anew for each page, which beats passing over all other jobs if they are few.
_FEW_ENDED = "jobs WHERE id IN (SELECT id FROM jobs WHERE ended_at >= ?)"
_FEW_JOBS = 3_000

decode_job = Decoder(JobRecord).decode
_job_spec = Decoder(JobSpec).decode
decode_stage = Decoder(StageRecord).decode
_stage_spec = Decoder(StageSpec).decode
_items = Decoder(tuple[tuple[str, ...], Sheet | None]).decode
decode_task = Decoder(Task).decode
_node = Decoder(NodeRecord).decode


class Reader:
    def __init__(self, location: Location, *, on_loop: bool = False) -> None:
        """One that is `on_loop` gives up quickly when its database does not answer."""
        # The job whose stages were last searched by name, and their numbers, which never change.
        self._named: tuple[int, dict[str, int]] = 0, {}
        # The job whose items were last read, and its last retry. A listing asks for each page.
        self._items: tuple[tuple[int, float | None], list[Items]] = (0, None), []
        self.database = open_database(location, writable=False, on_loop=on_loop)
        self.files = FileReader(self.database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.close()

    @contextmanager
    def one_moment(self) -> Iterator[Self]:
        """All that is read inside comes from the same commit."""
        with self.database.reading():
            yield self

    def clock(self) -> float:
        """The time of the last commit."""
        with self.one_moment():
            return float(self.database.execute("SELECT clock FROM cluster").fetchone()[0])

    def snapshot(self, now: float) -> Snapshot:
        with self.one_moment():
            query = self.database.execute
            [(next_job, next_attempt)] = query("SELECT next_job, next_attempt FROM cluster")
            jobs = {
                job: StoredJob(decode_job(record), _job_spec(spec), [])
                for job, record, spec in query(
                    "SELECT id, record, spec FROM jobs JOIN job_specs ON job = id "
                    "WHERE ended_at IS NULL ORDER BY id"
                )
            }
            for job, *stage in query(
                f"SELECT job, {_WHOLE_STAGES} "
                "WHERE job IN (SELECT id FROM jobs WHERE ended_at IS NULL) ORDER BY job, number"
            ):
                jobs[job].stages.append(_whole_stage(*stage))
            for (row,) in query(f"SELECT record FROM {_UNDER_WAY}"):
                task = decode_task(row)
                jobs[task.job].tasks.append(task)
            changes = query(
                "SELECT at, node, millicores, memory_bytes FROM "
                "(SELECT * FROM capacity ORDER BY sequence DESC LIMIT ?) AS latest "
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
                past_use.load(self.database),
            )

    def tokens(self) -> dict[bytes, bytes]:
        return dict(self.database.execute("SELECT digest, record FROM tokens").fetchall())

    def job(self, job: int) -> JobRecord | None:
        if job > LARGEST_INTEGER:
            return None
        row = self.database.execute("SELECT record FROM jobs WHERE id = ?", (job,)).fetchone()
        return decode_job(row[0]) if row else None

    def job_spec(self, job: int) -> JobSpec | None:
        """Without its stages."""
        row = self.database.execute("SELECT spec FROM job_specs WHERE job = ?", (job,)).fetchone()
        return _job_spec(row[0]) if row else None

    def submitted_among(self, user: str, request_ids: Collection[str]) -> dict[str, int]:
        if not request_ids:
            return {}
        rows = self.database.execute(
            "SELECT request_id, id FROM jobs WHERE owner = ? "
            f"AND request_id IN ({', '.join('?' * len(request_ids))})",
            (user, *(request_id.encode() for request_id in request_ids)),
        )
        return {bytes(request_id).decode(): job for request_id, job in rows}

    def jobs(
        self,
        user: str,
        states: Collection[JobState],
        before: int | None,
        limit: int,
        ended_after: float = 0.0,
        ids: Collection[int] = (),
    ) -> list[JobRecord]:
        """Newest first. No user, states or ids means any. `ended_after` keeps live jobs too."""
        if "\0" in user:
            return []
        # Each way reads the jobs in order, and so no more of them than one page passes over.
        ways: list[tuple[str, tuple[float, ...]]] = [("jobs WHERE TRUE", ())]
        if ids:
            source = f"jobs WHERE {_NOT_ENDED_BEFORE} AND id IN ({', '.join('?' * len(ids))})"
            ways = [(source, (ended_after, *(min(job, LARGEST_INTEGER) for job in ids)))]
        elif states and not any(state.ended for state in states):
            ways = [(_LIVE, ())]
        elif ended_after and self._few_ended_after(ended_after):
            ways = [(_LIVE, ()), (_FEW_ENDED, (ended_after,))]
        elif ended_after:
            ways = [(f"jobs WHERE {_NOT_ENDED_BEFORE}", (ended_after,))]
        rows: list[tuple[int, bytes]] = []
        for source, values in ways:
            rows += self.database.execute(
                f"SELECT id, record FROM {source} AND id < ? AND ? IN ('', owner) "
                f"AND {_state_in(states)} ORDER BY id DESC LIMIT ?",
                (*values, before or LARGEST_INTEGER, user, *states, limit),
            )
        return [decode_job(row) for _, row in sorted(rows, reverse=True)[:limit]]

    def of_jobs(self, query: str, jobs: Sequence[int]) -> list[Any]:
        """The rows of a query that ends with the column in which the jobs' ids are looked for."""
        if not jobs:
            return []
        return self.database.execute(f"{query} IN ({', '.join('?' * len(jobs))})", jobs).fetchall()

    def dependants(self, job: int) -> list[int]:
        rows = self.database.execute("SELECT job FROM dependencies WHERE after = ?", (job,))
        return [dependant for (dependant,) in rows]

    def stages(self, job: int) -> list[StageRecord]:
        rows = self.database.execute(
            "SELECT record FROM stages WHERE job = ? ORDER BY number", (job,)
        )
        return [decode_stage(row) for (row,) in rows]

    def stage(self, job: int, name: str) -> StageRecord | None:
        if self._named[0] != job or name not in self._named[1]:
            self._named = job, {stage.name: stage.number for stage in self.stages(job)}
        row = self.database.execute(
            "SELECT record FROM stages WHERE job = ? AND number = ?",
            (job, self._named[1].get(name)),
        ).fetchone()
        return decode_stage(row[0]) if row else None

    def stage_count(self, job: int) -> int:
        [(count,)] = self.database.execute(
            "SELECT count(*) FROM stages WHERE job = ?", (min(job, LARGEST_INTEGER),)
        )
        return int(count)

    def stage_outlines(self, job: int) -> list[StageSpec]:
        """Without `each_input` and `each_row`, which may be large."""
        rows = self.database.execute(
            "SELECT spec FROM stage_specs WHERE job = ? ORDER BY number", (job,)
        )
        return [_stage_spec(row) for (row,) in rows]

    def stage_outline(self, stage: StageRecord) -> StageSpec:
        [(row,)] = self.database.execute(
            "SELECT spec FROM stage_specs WHERE job = ? AND number = ?", (stage.job, stage.number)
        )
        return _stage_spec(row)

    def items(self, job: int, stage: int) -> Items:
        """The rows and inputs of a stage's tasks."""
        record = self.job(job)
        version = job, record.retried_at if record else None
        # A retry may correct rows, and a program adds stages to its job as it goes.
        if self._items[0] != version or stage >= len(self._items[1]):
            stages = _whole_stages(self.database, job)
            self._items = version, items_by_stage(spec for spec, _ in stages)
        return self._items[1][stage]

    def whole_job(self, record: JobRecord) -> StoredJob:
        return whole_job(self.database, record)

    def tasks(
        self,
        stage: StageRecord,
        among: Indices,
        states: Collection[TaskState],
        limit: int,
        *,
        whole_ranges: bool = True,
    ) -> list[Task]:
        """In order, with those that exist only as a range, or its first. No states means any."""
        if states and stage.counts.keys().isdisjoint(states):
            return []
        sources = [self.placed_tasks(stage, among, states, limit)]
        sources += (
            self._never_placed(example, indices.within(among.runs), whole_ranges)
            for example, indices in ranges_of(stage)
            if not states or example.state in states
        )
        return list(islice(heapq.merge(*sources, key=lambda task: task.index), limit))

    def placed_tasks(
        self, stage: StageRecord, among: Indices, states: Collection[TaskState], limit: int
    ) -> Iterator[Task]:
        """Those that have had an attempt."""
        source = _tasks_including(states)
        for span in among.runs:
            rows = self.database.execute(
                f"SELECT record FROM {source} AND job = ? AND stage = ? AND task >= ? "
                f"AND task < ? AND {_state_in(states)} ORDER BY task LIMIT ?",
                (stage.job, stage.number, span.start, span.stop, *states, limit),
            ).fetchall()
            yield from (decode_task(row) for (row,) in rows)
            limit -= len(rows)
            if not limit:
                return

    def capacity_changes(self, after: int, limit: int) -> list[tuple[int, CapacityChange]]:
        rows = self.database.execute(
            "SELECT * FROM capacity WHERE sequence > ? ORDER BY sequence LIMIT ?",
            (min(after, LARGEST_INTEGER), limit),
        )
        return [(sequence, CapacityChange(*change)) for sequence, *change in rows]

    def _few_ended_after(self, moment: float) -> bool:
        query = "SELECT 1 FROM jobs WHERE ended_at >= ? LIMIT 1 OFFSET ?"
        return not self.database.execute(query, (moment, _FEW_JOBS)).fetchall()

    def _never_placed(self, example: Task, indices: Indices, whole: bool) -> Iterator[Task]:
        if not indices:
            return
        items = self.items(example.job, example.stage)
        for index in indices if whole else (run.start for run in indices.runs):
            yield structs.replace(example, index=index, item=items.name(index))


def whole_job(database: Database, record: JobRecord) -> StoredJob:
    """All but its tasks."""
    [(spec,)] = database.execute("SELECT spec FROM job_specs WHERE job = ?", (record.id,))
    return StoredJob(record, _job_spec(spec), _whole_stages(database, record.id))


def _whole_stages(database: Database, job: int) -> list[tuple[StageSpec, StageRecord]]:
    query = f"SELECT {_WHOLE_STAGES} WHERE job = ? ORDER BY number"
    return [_whole_stage(*row) for row in database.execute(query, (job,))]


def _whole_stage(outline: bytes, items: bytes, record: bytes) -> tuple[StageSpec, StageRecord]:
    spec, (each_input, each_row) = _stage_spec(outline), _items(items)
    if each_input or each_row is not None:
        spec = replace(spec, each_input=each_input, each_row=each_row)
    return spec, decode_stage(record)


def _tasks_including(states: Collection[TaskState]) -> str:
    """Where it can, an index that leaves out the successes, of which there may be millions."""
    if not states or TaskState.SUCCEEDED in states or len({s.ended for s in states}) > 1:
        return "tasks WHERE TRUE"
    return _UNSUCCESSFUL if any(state.ended for state in states) else _UNDER_WAY


def _state_in(states: Collection[str]) -> str:
    return f"state IN ({', '.join('?' * len(states))})" if states else "TRUE"


def ranges_of(stage: StageRecord) -> Iterator[tuple[Task, Indices]]:
    """Each group of tasks that were never placed, with one task that stands for them."""
    state = TaskState.BLOCKED if stage.blocked else TaskState.PENDING
    yield Task(stage.job, stage.number, 0, state, []), from_runs(stage.fresh)
    yield Task(stage.job, stage.number, 0, TaskState.BLOCKED, []), from_runs(stage.awaiting)
    for batch in stage.unstarted:
        example = Task(stage.job, stage.number, 0, batch.state, [], cause=batch.cause)
        example.ended_at = batch.at
        yield example, from_runs(batch.runs)
