"""Reads the output of a job's tasks: task after task, or from all of them as it is written."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace

from slacktide import _replies
from slacktide._connection import OUTAGE_SECONDS, Connection
from slacktide._indices import MAX_INDEX, MAX_RANGES, Indices, parse_selection
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide.errors import InvalidInput, NotFound
from slacktide.results import LogChunk, StageStatus
from slacktide.spec import TaskState

_WAIT_SECONDS = 20
_POLL_SECONDS = 0.3
# The server reads every stage to answer.
_POLL_SECONDS_PER_STAGE = 0.0005
# Each costs a call in every round. Further tasks get their turn as these end.
_MAX_FOLLOWED = 100
_MAX_HELD_BYTES = 2**16
_UNPLACED = {TaskState.BLOCKED, TaskState.PENDING}


def in_order(
    connection: Connection, job: int, picked: pb.TaskFilter, *, follow: bool, attempt: int = 0
) -> Iterator[LogChunk]:
    """With an `attempt`, tasks that have not had so many are passed over."""
    request = pb.ListTasksRequest(job=job, filter=picked, attempted=bool(attempt) or not follow)
    patience = math.inf if follow else OUTAGE_SECONDS
    _check_may_read(connection, job, patience)
    for task in _listed(connection, request, patience):
        is_earlier = 0 < attempt < task.attempts
        is_due = attempt <= task.attempts and (follow or task.attempts)
        if is_earlier or (is_due and not _has_nothing(task)):
            log = _Log(connection, job, task, patience, attempt)
            yield from log.read(_WAIT_SECONDS if follow else 0)


def as_written(connection: Connection, job: int, picked: pb.TaskFilter) -> Iterator[LogChunk]:
    """Until the picked tasks have ended. No task's output lands inside a line of another's."""
    among = parse_selection(picked.tasks)
    _check_may_read(connection, job, math.inf)
    # For each stage, the picked tasks that have not been followed yet.
    ahead: dict[str, Indices] = {}
    followed: list[_Log] = []
    while True:
        request = pb.GetJobRequest(job=job)
        status = _replies.job_status(
            connection.call(JobsStub, lambda jobs: jobs.GetJob, request, patience=math.inf)
        )
        for stage in status.stages:
            rest = ahead.setdefault(stage.name, among)
            if not rest or picked.stage not in ("", stage.name) or set(stage.counts) <= _UNPLACED:
                continue
            start = MAX_INDEX + 1
            for task in _candidates(connection, job, stage, rest):
                if _has_nothing(task):
                    continue
                if not task.attempts or len(followed) == _MAX_FOLLOWED:
                    start = task.index
                    break
                yield from (log := _Log(connection, job, task, math.inf)).lines()
                followed += [] if log.complete else [log]
            ahead[stage.name] = rest.within([range(start, MAX_INDEX + 1)])
        if picked.stage or picked.tasks:
            over = not any(rest for name, rest in ahead.items() if picked.stage in ("", name))
        else:
            # A job with a manager of its own may yet get more stages.
            over = status.ended_at is not None
        if over and not followed:
            return
        time.sleep(_POLL_SECONDS + len(status.stages) * _POLL_SECONDS_PER_STAGE)
        for log in followed:
            yield from log.lines()
        followed = [log for log in followed if not log.complete]


def _check_may_read(connection: Connection, job: int, patience: float) -> None:
    """Silent tasks are never read, so ask for one that no job has. Access is checked first."""
    request = pb.ReadLogRequest(job=job, index=MAX_INDEX + 1)
    with contextlib.suppress(InvalidInput, NotFound):
        connection.call(JobsStub, lambda jobs: jobs.ReadLog, request, patience=patience)


def _candidates(
    connection: Connection, job: int, stage: StageStatus, among: Indices
) -> Iterator[pb.Task]:
    request = pb.ListTasksRequest(
        job=job,
        filter=pb.TaskFilter(stage=stage.name, tasks=among.describe(MAX_RANGES)),
        attempted=all(state.ended for state in stage.counts),
    )
    return _listed(connection, request, math.inf)


def _listed(
    connection: Connection, request: pb.ListTasksRequest, patience: float
) -> Iterator[pb.Task]:
    for page in connection.pages(JobsStub, lambda jobs: jobs.ListTasks, request, patience=patience):
        yield from page.tasks


def _has_nothing(task: pb.Task) -> bool:
    """It has no output, and never will."""
    if task.state == pb.TASK_STATE_SUCCEEDED:
        return not task.log_bytes
    return not task.attempts and task.HasField("ended_at")


class _Log:
    def __init__(
        self, connection: Connection, job: int, task: pb.Task, patience: float, attempt: int = 0
    ) -> None:
        self.complete = False
        self._connection = connection
        self._patience = patience
        self._request = pb.ReadLogRequest(
            job=job, stage=task.stage, index=task.index, attempt=attempt
        )
        self._last_note = ""
        self._task_ended = False

    def read(self, wait_seconds: float) -> Iterator[LogChunk]:
        """Up to the task's end or, with no time to wait, up to what it has written so far."""
        self._request.wait_seconds = wait_seconds
        while True:
            chunk = self._next()
            if chunk.stdout or chunk.stderr or chunk.note:
                yield chunk
            if self.complete or not (wait_seconds or chunk.stdout or chunk.stderr):
                return

    def lines(self) -> Iterator[LogChunk]:
        """What it has written so far, but for an unfinished line, which is read again later."""
        cursor = self._request.cursor
        while not self.complete:
            chunk = self._next()
            if not self._task_ended:
                stdout, stderr = _whole_lines(chunk.stdout), _whole_lines(chunk.stderr)
                cursor.stdout_offset -= len(chunk.stdout) - len(stdout)
                cursor.stderr_offset -= len(chunk.stderr) - len(stderr)
                chunk = replace(chunk, stdout=stdout, stderr=stderr)
            if chunk.stdout or chunk.stderr or chunk.note:
                yield chunk
            # A large piece means that more is waiting.
            if not self._task_ended and len(chunk.stdout + chunk.stderr) < _MAX_HELD_BYTES:
                return

    def _next(self) -> LogChunk:
        request = self._request
        reply = self._connection.call(
            JobsStub, lambda jobs: jobs.ReadLog, request, patience=self._patience
        )
        notes = [reply.note] if reply.note and reply.note != self._last_note else []
        if 0 < request.cursor.attempt < reply.cursor.attempt:
            notes.insert(0, f"the task has started again, as attempt {reply.cursor.attempt}")
        request.cursor.CopyFrom(reply.cursor)
        self.complete, self._last_note = reply.complete, reply.note
        self._task_ended = reply.task.HasField("ended_at")
        return LogChunk(
            stage=request.stage,
            index=request.index,
            attempt=reply.cursor.attempt,
            stdout=reply.stdout,
            stderr=reply.stderr,
            note="; ".join(notes) or None,
        )


def _whole_lines(output: bytes) -> bytes:
    end = max(output.rfind(b"\n"), output.rfind(b"\r")) + 1
    return output[:end] if len(output) - end < _MAX_HELD_BYTES else output
