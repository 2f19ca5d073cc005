"""Reads a task's output: from its node, or from the tail that the journal keeps."""

from jobmanager.records import Attempt, Reason, StageRecord, Task
from rm.runtime import Runtime, wait_for
from rm.services import lookup, replies
from rm.services.agents import AgentsService
from slacktide._indices import Indices
from slacktide._units import counted, format_size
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
            number = request.attempt or task.attempts
            reply = pb.ReadLogResponse(cursor=pb.LogCursor(attempt=number))
            if request.cursor.attempt == number:
                reply.cursor.CopyFrom(request.cursor)
            reply.task.CopyFrom(replies.task_to(task, stage.name, runtime.now(), private=True))
            waited = runtime.now() - began
            patient = waited < _RECONNECT_SECONDS
            fill = _fill if number == task.attempts else _fill_earlier
            answered = await fill(reply, task, runtime, agents, patient=patient)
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
    if request.attempt > tasks[0].attempts:
        raise NotFound(f"task {request.index} has had {counted(tasks[0].attempts, 'attempt')}")
    return stages[0], tasks[0]


async def _fill_earlier(
    reply: pb.ReadLogResponse, task: Task, runtime: Runtime, agents: AgentsService, *, patient: bool
) -> bool:
    """Like `_fill`. The journal has no tail of these, so they last as long as the node's log."""
    cursor = reply.cursor
    earlier = next((each for each in task.earlier if each.number == cursor.attempt), None)
    if earlier is None:
        reply.note = f"attempt {cursor.attempt} never started, or is too old to be remembered"
    elif data := await _ask(agents, earlier.id, earlier.node, cursor):
        _take(reply, data)
        if not (cursor.stdout_offset or cursor.stderr_offset):
            reply.note = f"{earlier.node} has no output of attempt {earlier.number}"
    elif patient and _may_be_back(runtime, earlier.node):
        return False
    else:
        reply.note = f"attempt {earlier.number} can no longer be read from {earlier.node}"
    reply.complete = not (reply.stdout or reply.stderr)
    return True


async def _ask(
    agents: AgentsService, attempt: int, node: str, cursor: pb.LogCursor
) -> agents_pb2.LogData | None:
    query = agents_pb2.LogQuery(
        attempt=attempt, stdout_offset=cursor.stdout_offset, stderr_offset=cursor.stderr_offset
    )
    return await agents.read_log(node, query)


def _take(reply: pb.ReadLogResponse, data: agents_pb2.LogData) -> None:
    reply.stdout, reply.stderr = data.stdout, data.stderr
    reply.cursor.stdout_offset += len(data.stdout)
    reply.cursor.stderr_offset += len(data.stderr)


def _may_be_back(runtime: Runtime, node: str) -> bool:
    member = runtime.cluster.members.by_name.get(node)
    return bool(member and member.node)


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
        if data := await _ask(agents, attempt.id, attempt.node, cursor):
            _take(reply, data)
        elif patient and _may_be_back(runtime, attempt.node):
            return False
        elif not over:
            reply.note = f"{attempt.node} is silent, so newer output cannot be read yet"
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
