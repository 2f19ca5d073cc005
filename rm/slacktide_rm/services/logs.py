"""Reads a task's output: from its node, or from the tail that the journal keeps."""

import asyncio
from typing import NamedTuple

from slacktide._formats.indices import Indices
from slacktide._formats.output_files import earlier_suffix
from slacktide._formats.units import counted, format_size
from slacktide.api.v1 import agents_pb2
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.errors import InvalidInput, NotFound
from slacktide.spec import StageSpec, TaskState
from slacktide_jobmanager.records import Reason, Task
from slacktide_rm.runtime import Runtime, wait_for
from slacktide_rm.services import lookup, replies
from slacktide_rm.services.agents import AgentsService

_MAX_WAIT_SECONDS = 30.0
_POLL_SECONDS = 0.2
# A node that is only reconnecting, as after a restart of the RM, is back within this.
_RECONNECT_SECONDS = 5.0


class Log(NamedTuple):
    """This is what the journal knows of one attempt's output. Pairs are stdout and stderr."""

    attempt: int
    node: str
    # It gets no more output. Only then are the sizes and tails known, and not if the node was lost.
    over: bool
    sizes: tuple[int, int]
    tails: tuple[bytes, bytes] = (b"", b"")
    end_is_lost: bool = False

    def is_beyond_tails(self, offsets: tuple[int, int]) -> bool:
        streams = zip(self.sizes, self.tails, offsets, strict=True)
        return any(offset < size - len(tail) for size, tail, offset in streams)


def latest_log(task: Task) -> Log | None:
    attempt = task.attempt
    lost = task.state.ended and task.cause is not None and task.cause.reason is Reason.NODE_LOST
    if attempt is None or (attempt.started_at is None and not lost):
        return None
    return Log(
        attempt.id,
        attempt.node,
        task.state.ended or task.state is TaskState.PENDING,
        (attempt.stdout_bytes, attempt.stderr_bytes),
        (attempt.stdout_tail, attempt.stderr_tail),
        end_is_lost=lost,
    )


def may_be_back(runtime: Runtime, node: str) -> bool:
    member = runtime.cluster.members.by_name.get(node)
    return bool(member and member.node)


async def read_log(
    runtime: Runtime, agents: AgentsService, request: pb.ReadLogRequest, user: str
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
            reply = await _look(runtime, agents, request, stage, task)
            waited = runtime.now() - began
            if reply.stdout or reply.stderr or reply.complete:
                break
            if waited >= (max(wait, _RECONNECT_SECONDS) if reply.node_is_silent else wait):
                break
            placed = task.attempt is not None and task.state is not TaskState.PENDING
            if placed or reply.node_is_silent:
                await wait_for(changed, _POLL_SECONDS)
            else:
                await wait_for(job_changed, wait - waited)
            stage, task = _find(runtime, request)
    log = _log_of(task, reply.cursor.attempt)
    if log and reply.node_is_silent and log.over and not (wait or request.streaming):
        # This reader does not wait for the node, so it gets what there is.
        reply.node_is_silent = False
        _take_tails(reply, log, task, request)
    if log and request.file_ends:
        await _add_file_ends(reply, agents, stage, task, log.node, user)
    return reply


def _find(runtime: Runtime, request: pb.ReadLogRequest) -> tuple[StageSpec, Task]:
    with runtime.reader.one_moment() as reader:
        stages = lookup.stages_named(reader, request.job, request.stage)
        if len(stages) != 1:
            raise InvalidInput(f"job {request.job} has {len(stages)} stages: name one")
        one = Indices.of([min(request.index, 2**62)])
        tasks, stage = reader.tasks(stages[0], one, (), 1), reader.stage_outline(stages[0])
    if not tasks:
        raise NotFound(f"stage {stage.name} of job {request.job} has no task {request.index}")
    if request.attempt > tasks[0].attempts:
        raise NotFound(f"task {request.index} has had {counted(tasks[0].attempts, 'attempt')}")
    return stage, tasks[0]


def _log_of(task: Task, number: int) -> Log | None:
    if number == task.attempts:
        return latest_log(task)
    # The journal has no tails of these, so they last as long as the node's log.
    found = (each for each in task.earlier if each.number == number)
    return next((Log(e.id, e.node, True, (e.stdout_bytes, e.stderr_bytes)) for e in found), None)


async def _look(
    runtime: Runtime,
    agents: AgentsService,
    request: pb.ReadLogRequest,
    stage: StageSpec,
    task: Task,
) -> pb.ReadLogResponse:
    """A reply with whatever follows the request's cursor right now."""
    number = request.attempt or task.attempts
    reply = pb.ReadLogResponse(cursor=pb.LogCursor(attempt=number))
    if request.cursor.attempt == number:
        reply.cursor.CopyFrom(request.cursor)
    reply.task.CopyFrom(replies.task_to(task, stage.name, runtime.now(), private=True))
    replies.add_output_files(reply.task, task, stage)
    cursor, is_earlier = reply.cursor, number < task.attempts
    if (log := _log_of(task, number)) is None:
        reply.complete, reply.lost = is_earlier or task.state.ended, is_earlier
        if is_earlier:
            reply.note = f"attempt {number} never started, or is too old to be remembered"
        return reply
    offsets = cursor.stdout_offset, cursor.stderr_offset
    if not log.over or is_earlier or log.end_is_lost or log.is_beyond_tails(offsets):
        query = agents_pb2.LogQuery(
            attempt=log.attempt,
            stdout_offset=offsets[0],
            stderr_offset=offsets[1],
            streaming=request.streaming,
        )
        data = await agents.read_log(log.node, query)
        if data is None and (not log.over or may_be_back(runtime, log.node)):
            reply.node_is_silent = True
            reply.note = f"{log.node} is silent, so newer output cannot be read yet"
            return reply
        if data and (data.stdout or data.stderr):
            _take(reply, log, (data.stdout_skipped, data.stderr_skipped), data.stdout, data.stderr)
            return reply
        if data is None and is_earlier and not any(log.sizes):
            # Its node may have been lost with it, and then nobody knows how much it wrote.
            log = log._replace(end_is_lost=True)
    if log.over:
        _take_tails(reply, log, task, request)
    return reply


def _take(
    reply: pb.ReadLogResponse, log: Log, skipped: tuple[int, int], stdout: bytes, stderr: bytes
) -> None:
    reply.stdout, reply.stderr = stdout, stderr
    reply.cursor.stdout_offset += skipped[0] + len(stdout)
    reply.cursor.stderr_offset += skipped[1] + len(stderr)
    if any(skipped):
        streams = zip(skipped, ("standard output", "standard error"), strict=True)
        missing = " and ".join(f"{format_size(size)} of {name}" for size, name in streams if size)
        reply.lost, reply.note = True, f"{missing} can no longer be read from {log.node}"


def _take_tails(
    reply: pb.ReadLogResponse, log: Log, task: Task, request: pb.ReadLogRequest
) -> None:
    offsets = reply.cursor.stdout_offset, reply.cursor.stderr_offset
    unread = [max(size - offset, 0) for size, offset in zip(log.sizes, offsets, strict=True)]
    out, err = (tail[max(len(tail) - n, 0) :] for tail, n in zip(log.tails, unread, strict=True))
    reply.note = ""
    _take(reply, log, (unread[0] - len(out), unread[1] - len(err)), out, err)
    if log.end_is_lost:
        reply.lost, reply.note = True, f"its output was lost with {log.node}"
    reply.complete = task.state.ended or 0 < request.attempt < task.attempts


async def _add_file_ends(
    reply: pb.ReadLogResponse,
    agents: AgentsService,
    stage: StageSpec,
    task: Task,
    node: str,
    user: str,
) -> None:
    number = reply.cursor.attempt
    paths = replies.output_files(task, stage, number, node)
    queries = []
    for path in dict.fromkeys(filter(None, paths)):
        file = reply.files.add(path=path, node=node, stdout=path == paths[0])
        file.stderr = path == paths[1]
        # Its name may have been needed by the next attempt.
        names = [path + earlier_suffix(number)] * (number < task.attempts) + [path]
        queries.append(_read_end(file, names, agents, user))
    await asyncio.gather(*queries)


async def _read_end(
    file: pb.OutputFile, names: list[str], agents: AgentsService, user: str
) -> None:
    for name in names:
        data = await agents.read_log(file.node, agents_pb2.LogQuery(file=name, user=user))
        if data is None:
            file.path, file.trouble = name, f"{file.node} is away"
            return
        file.path, file.end, file.trouble = name, data.stdout, data.trouble
        if not data.trouble:
            return
