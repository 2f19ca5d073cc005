"""This module makes a page of a listing of jobs, with their only stages and tasks if asked.

A listing may have 100,000 jobs. So the stages of many come in one query, and only the few fields
that are shown get decoded.
"""

from collections.abc import Iterator, Sequence

import msgspec

from slacktide.api.v1 import jobs_pb2 as pb
from slacktide_jobmanager.manager import ALL_TASKS
from slacktide_jobmanager.records import JobRecord, Runs, StageRecord, Task
from slacktide_jobmanager.stage import from_runs
from slacktide_rm.access import callers
from slacktide_rm.access.tokens import Identity
from slacktide_rm.journal import Reader
from slacktide_rm.journal.reader import decode_stage, decode_task, ranges_of
from slacktide_rm.services import replies

# A command may be long, so not all of a page's are in memory at once.
_JOBS_PER_QUERY = 200
_PAGE_BYTES = 2**19
_WORDS, _WORD_CHARACTERS = 4, 4_096
_MOST_RANGES = 100
_BLOCKED, _PENDING = pb.TASK_STATE_BLOCKED, pb.TASK_STATE_PENDING


class _Spec(msgspec.Struct, gc=False):
    """These are the fields of a `StageSpec` that a listing shows."""

    command: tuple[str, ...]
    name: str
    millicores: int
    memory_bytes: int | None
    resources: dict[str, int]
    time_limit_seconds: float | None
    cwd: str | None
    # The journal of 0.1.0 lacks it.
    nodes: int = 1


class _Unplaced(msgspec.Struct, gc=False):
    """These are the fields of a `StageRecord` that say which tasks wait for their first place."""

    fresh: Runs
    blocked: bool = False


_decode_spec = msgspec.msgpack.Decoder(_Spec).decode
_decode_unplaced = msgspec.msgpack.Decoder(_Unplaced).decode
# A stage's spec and record, and that of its task if it has only one and that was placed.
_Stored = tuple[bytes, bytes, bytes | None]


def page_of(
    reader: Reader,
    records: Sequence[JobRecord],
    request: pb.ListJobsRequest,
    caller: Identity | None,
    now: float,
) -> pb.ListJobsResponse:
    """It has a `next_page_token` if the last of the records did not fit."""
    page = pb.ListJobsResponse()
    if not (request.sole_tasks or request.sole_stages):
        for record in records:
            replies.job_to(record, page.jobs.add)
        return page
    with_tasks, with_stages, size = request.sole_tasks, request.sole_stages, 0
    by_user = {record.user: record for record in records}
    owned = {user: bool(caller and callers.owns(caller, job)) for user, job in by_user.items()}
    for record, stored in _with_sole_stages(reader, records):
        if size > _PAGE_BYTES:
            page.next_page_token = str(page.jobs[-1].id)
            break
        job, tasks = replies.job_to(record, page.jobs.add), sum(record.counts.values())
        if stored is None:
            if with_tasks and tasks == 1:
                _find_sole_task(reader, job, now)
            continue
        spec, unplaced, placed = _decode_spec(stored[0]), _decode_unplaced(stored[1]), stored[2]
        if with_stages:
            stage = _add_stage(job, spec, private=owned[record.user])
            if tasks > 1 and len(unplaced.fresh) <= _MOST_RANGES:
                waiting = from_runs(unplaced.fresh)
                stage.waiting_tasks = waiting.describe(_MOST_RANGES) * (len(waiting) == tasks)
            size += stage.ByteSize()
        if not with_tasks or tasks != 1:
            continue
        if unplaced.fresh:
            task = job.sole_task
            task.stage, task.index = spec.name, unplaced.fresh[0][0]
            task.state = _BLOCKED if unplaced.blocked else _PENDING
        else:
            found = decode_task(placed) if placed else _never_placed(decode_stage(stored[1]))
            job.sole_task.CopyFrom(replies.task_to(found, spec.name, now, private=False))
            size += job.sole_task.ByteSize()
    return page


def _with_sole_stages(
    reader: Reader, records: Sequence[JobRecord]
) -> Iterator[tuple[JobRecord, _Stored | None]]:
    for first in range(0, len(records), _JOBS_PER_QUERY):
        some = records[first : first + _JOBS_PER_QUERY]
        started = [r.id for r in some if r.started_at is not None and sum(r.counts.values()) == 1]
        tasks = dict(reader.of_jobs("SELECT job, record FROM tasks WHERE job", started))
        stages: dict[int, _Stored | None] = {}
        for job, spec, stage in reader.of_jobs(
            "SELECT job, spec, record FROM stage_specs JOIN stages USING (job, number) "
            "WHERE number < 2 AND job",
            [record.id for record in some],
        ):
            stages[job] = None if job in stages else (spec, stage, tasks.get(job))
        yield from [(record, stages.get(record.id)) for record in some]


def _add_stage(job: pb.Job, spec: _Spec, *, private: bool) -> pb.Stage:
    words = spec.command[:_WORDS] if private else ()
    if sum(map(len, words)) > _WORD_CHARACTERS:
        words = tuple(word[:_WORD_CHARACTERS] for word in words)
    stage = job.stages.add(
        name=spec.name,
        millicores=spec.millicores,
        nodes=spec.nodes,
        command=words,
        cwd=spec.cwd if private else None,
    )
    if spec.memory_bytes is not None:
        stage.memory_bytes = spec.memory_bytes
    if spec.time_limit_seconds is not None:
        stage.time_limit_seconds = spec.time_limit_seconds
    if spec.resources:
        stage.resources.update(spec.resources)
    return stage


def _never_placed(stage: StageRecord) -> Task:
    [(task, indices)] = (each for each in ranges_of(stage) if each[1])
    task.index = indices.pop_first()
    return task


def _find_sole_task(reader: Reader, job: pb.Job, now: float) -> None:
    for stage in reader.stages(job.id):
        for task in reader.tasks(stage, ALL_TASKS, (), 1):
            job.sole_task.CopyFrom(replies.task_to(task, stage.name, now, private=False))
