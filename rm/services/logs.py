"""Reads a task's output: from its node, or from the tail that the journal keeps."""

from jobmanager.records import Attempt, Reason, StageRecord, Task
from rm.runtime import Runtime, wait_for
from rm.services import lookup, replies
from rm.services.agents import AgentsService
from slacktide._indices import Indices
from slacktide._units import format_size
from slacktide.api.v1 import agents_pb2
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.errors import InvalidInput, NotFound
from slacktide.spec import TaskState

_MAX_WAIT_SECONDS = 30.0
_POLL_SECONDS = 0.2
# A node that is only reconnecting, as after a restart of the RM, is back within this.
_RECONNECT_SECONDS = 5.0


async def read_log(
    runtime: Runtime, agents: AgentsService, request: pb.ReadLogRequest
) -> pb.ReadLogResponse:
    began = runtime.now()
    wait = min(request.wait_seconds, _MAX_WAIT_SECONDS) if request.wait_seconds > 0 else 0.0
    stage, task = _find(runtime, request)
    with (
        runtime.watch((task.job, task.stage, task.index)) as changed,
        # A task with no attempt is part of a range, which can end with no word of its own.
        runtime.watch(task.job) as job_changed,
    ):
        while True:
            reply = pb.ReadLogResponse(cursor=pb.LogCursor(attempt=task.attempts))
            if request.cursor.attempt == task.attempts:
                reply.cursor.CopyFrom(request.cursor)
            reply.task.CopyFrom(replies.task_to(task, stage.name, runtime.now(), private=True))
            waited = runtime.now() - began
            patient = waited < _RECONNECT_SECONDS
            answered = await _fill(reply, task, runtime, agents, patient=patient)
            if answered and (reply.stdout or reply.stderr or reply.complete or waited >= wait):
                return reply
            placed = task.attempt is not None and task.state is not TaskState.PENDING
            if placed or not answered:
                await wait_for(changed, _POLL_SECONDS)
            else:
                await wait_for(job_changed, wait - waited)
            stage, task = _find(runtime, request)


def _find(runtime: Runtime, request: pb.ReadLogRequest) -> tuple[StageRecord, Task]:
    with runtime.reader.one_moment() as reader:
        stages = lookup.stages_named(reader, request.job, request.stage)
        if len(stages) != 1:
            raise InvalidInput(f"job {request.job} has {len(stages)} stages: name one")
        one = Indices.of([min(request.index, 2**62)])
        tasks = reader.tasks(stages[0], one, (), 1)
    if not tasks:
        raise NotFound(f"stage {stages[0].name} of job {request.job} has no task {request.index}")
    return stages[0], tasks[0]


async def _fill(
    reply: pb.ReadLogResponse, task: Task, runtime: Runtime, agents: AgentsService, *, patient: bool
) -> bool:
    """Add what follows the reply's cursor. False means that the node may be back in a moment."""
    attempt, cursor = task.attempt, reply.cursor
    over = task.state.ended or task.state is TaskState.PENDING
    if attempt is None or attempt.started_at is None:
        reply.complete = task.state.ended
        return True
    if not over or _missing_from_tails(attempt, cursor):
        query = agents_pb2.LogQuery(
            attempt=attempt.id,
            stdout_offset=cursor.stdout_offset,
            stderr_offset=cursor.stderr_offset,
        )
        data = await agents.read_log(attempt.node, query)
        member = runtime.cluster.members.by_name.get(attempt.node)
        if data is None and patient and member and member.node:
            return False
        if data is None and not over:
            reply.note = f"{attempt.node} is silent, so newer output cannot be read yet"
        reply.stdout, reply.stderr = (data.stdout, data.stderr) if data else (b"", b"")
        cursor.stdout_offset += len(reply.stdout)
        cursor.stderr_offset += len(reply.stderr)
    if over and not (reply.stdout or reply.stderr):
        _fill_from_tails(reply, task, attempt)
    reply.complete = task.state.ended and not _unread(attempt, cursor)
    return True


def _fill_from_tails(reply: pb.ReadLogResponse, task: Task, attempt: Attempt) -> None:
    cursor = reply.cursor
    if missing := _missing_from_tails(attempt, cursor):
        reply.note = f"the first {format_size(missing)} can no longer be read from {attempt.node}"
    elif task.state.ended and task.cause and task.cause.reason is Reason.NODE_LOST:
        reply.note = f"its output was lost with {attempt.node}"
    reply.stdout = _last(attempt.stdout_tail, attempt.stdout_bytes - cursor.stdout_offset)
    reply.stderr = _last(attempt.stderr_tail, attempt.stderr_bytes - cursor.stderr_offset)
    cursor.stdout_offset = max(cursor.stdout_offset, attempt.stdout_bytes)
    cursor.stderr_offset = max(cursor.stderr_offset, attempt.stderr_bytes)


def _missing_from_tails(attempt: Attempt, cursor: pb.LogCursor) -> int:
    stdout = attempt.stdout_bytes - len(attempt.stdout_tail) - cursor.stdout_offset
    stderr = attempt.stderr_bytes - len(attempt.stderr_tail) - cursor.stderr_offset
    return max(stdout, 0) + max(stderr, 0)


def _unread(attempt: Attempt, cursor: pb.LogCursor) -> bool:
    return (
        cursor.stdout_offset < attempt.stdout_bytes or cursor.stderr_offset < attempt.stderr_bytes
    )


def _last(tail: bytes, count: int) -> bytes:
    return tail[-count:] if count > 0 else b""
