"""This module reads a task's output. The attempts of a run read as one log."""

import asyncio
from itertools import zip_longest

from slacktide._formats.indices import Indices
from slacktide._formats.output_files import earlier_suffix
from slacktide._formats.units import counted, format_size
from slacktide.api.v1 import agents_pb2
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.errors import InvalidInput, NotFound
from slacktide.spec import StageSpec, TaskState
from slacktide_jobmanager.records import Task
from slacktide_rm.runtime import Runtime, wait_for
from slacktide_rm.services import lookup, replies
from slacktide_rm.services.agents import AgentsService
from slacktide_rm.services.log_sources import Log, LogSources, latest_run, log_of

_MAX_WAIT_SECONDS = 30.0
_POLL_SECONDS = 0.2
# A reply with less goes on into the next attempt, so that a line that a move cut in two is whole.
_ENOUGH_BYTES = 2**18
# A node that is only reconnecting, as after a restart of the RM, is back within this.
_RECONNECT_SECONDS = 5.0
# The read that follows a survey waits for a slow node too.
_SURVEY_SECONDS = 2.0


async def read_log(
    sources: LogSources, request: pb.ReadLogRequest, user: str
) -> pb.ReadLogResponse:
    runtime = sources.runtime
    began = runtime.now()
    wait = min(request.wait_seconds, _MAX_WAIT_SECONDS) if request.wait_seconds > 0 else 0.0
    stage, task = _find(runtime, request)
    with (
        runtime.watch((task.job, task.stage, task.index)) as changed,
        # A task with no attempt is part of a range, which can end with no word of its own.
        runtime.watch(task.job) as job_changed,
    ):
        while True:
            reply = await next_reply(sources, request, stage, task)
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
    if reply.node_is_silent and not (wait or request.streaming):
        # This reader does not wait for the node, so it gets what there is.
        reply = await next_reply(sources, request, stage, task, give_up=True)
    number = request.attempt or task.attempts
    if request.file_ends and (log := log_of(task, number)):
        await _add_file_ends(reply, sources.agents, stage, task, number, log.node, user)
    return reply


def _find(runtime: Runtime, request: pb.ReadLogRequest) -> tuple[StageSpec, Task]:
    with runtime.reader.one_moment() as reader:
        stages = lookup.stages_named(reader, request.job, request.stage)
        if len(stages) != 1:
            raise InvalidInput(f"job {request.job} has {len(stages)} stages: name one")
        one = Indices.of([min(request.index, 2**62)])
        tasks, stage = reader.tasks(stages[0], one, (), 1), reader.stage_outline(stages[0])
        stage = lookup.for_its_row(reader, stage, tasks[0]) if tasks else stage
    if not tasks:
        raise NotFound(f"stage {stage.name} of job {request.job} has no task {request.index}")
    if request.attempt > tasks[0].attempts:
        raise NotFound(f"task {request.index} has had {counted(tasks[0].attempts, 'attempt')}")
    return stage, tasks[0]


async def next_reply(
    sources: LogSources,
    request: pb.ReadLogRequest,
    stage: StageSpec,
    task: Task,
    *,
    give_up: bool = False,
) -> pb.ReadLogResponse:
    """A reply with whatever follows the request's cursor right now."""
    is_earlier = 0 < request.attempt < task.attempts
    if request.attempt:
        number, logs = request.attempt, list(filter(None, [log_of(task, request.attempt)]))
    else:
        number, logs = latest_run(task)
    reply = pb.ReadLogResponse(cursor=pb.LogCursor(attempt=number))
    if request.cursor.attempt == number:
        reply.cursor.CopyFrom(request.cursor)
    reply.task.CopyFrom(replies.task_to(task, stage.name, sources.runtime.now(), private=True))
    replies.add_output_files(reply.task, task, stage)
    if is_earlier and not logs:
        reply.lost = True
        reply.note = f"attempt {number} never started, or is too old to be remembered"
    cursor = reply.cursor
    if request.last_bytes and logs:
        ends = await _ends(sources.agents, logs[-1], ask_node=not give_up)
        cursor.stdout_offset = max(cursor.stdout_offset, ends[0] - request.last_bytes)
        cursor.stderr_offset = max(cursor.stderr_offset, ends[1] - request.last_bytes)
    for log, following in zip_longest(logs, logs[1:]):
        if following and _has_reached(cursor, following):
            continue
        if not await _read_on(sources, reply, log, request.streaming, is_earlier, give_up):
            return reply
        if following:
            cursor.stdout_offset = max(cursor.stdout_offset, following.starts[0])
            cursor.stderr_offset = max(cursor.stderr_offset, following.starts[1])
            if len(reply.stdout) + len(reply.stderr) >= _ENOUGH_BYTES:
                return reply
    reply.complete = task.state.ended or is_earlier
    return reply


async def _ends(agents: AgentsService, log: Log, *, ask_node: bool) -> tuple[int, int]:
    """The offsets that it has reached in the output of its run, as far as anybody knows."""
    out, err = log.sizes
    if ask_node and not (log.over and any(log.sizes)):
        query = agents_pb2.LogQuery(survey=[log.attempt])
        if (data := await agents.read_log(log.node, query, _SURVEY_SECONDS)) and data.surveys:
            out, err = data.surveys[0].end
    return log.starts[0] + out, log.starts[1] + err


async def _read_on(
    sources: LogSources,
    reply: pb.ReadLogResponse,
    log: Log,
    streaming: bool,
    is_earlier: bool,
    give_up: bool,
) -> bool:
    """Adds to the reply from one attempt's log. Returns whether that has been read to its end."""
    offsets = _offsets_in(log, reply.cursor)
    if not log.over or is_earlier or log.end_is_lost or log.is_beyond_tails(offsets):
        data = None if give_up else await sources.read(log, offsets, streaming)
        if data is None and (not log.over or (sources.may_come(log) and not give_up)):
            if not (reply.stdout or reply.stderr):
                reply.node_is_silent = True
                reply.note = f"{log.node} is silent, so newer output cannot be read yet"
            return False
        if data and (data.stdout or data.stderr):
            _take(reply, log, (data.stdout_skipped, data.stderr_skipped), data.stdout, data.stderr)
            pairs = zip(_offsets_in(log, reply.cursor), log.sizes, strict=True)
            return any(log.sizes) and all(offset >= size for offset, size in pairs)
        if data is None and is_earlier and not any(log.sizes):
            # Release 0.1.0 recorded neither an earlier attempt's sizes nor that it was lost.
            log = log._replace(end_is_lost=True)
    if log.over:
        _take_tails(reply, log, offsets)
    return log.over


def _has_reached(cursor: pb.LogCursor, log: Log) -> bool:
    return cursor.stdout_offset >= log.starts[0] and cursor.stderr_offset >= log.starts[1]


def _offsets_in(log: Log, cursor: pb.LogCursor) -> tuple[int, int]:
    return cursor.stdout_offset - log.starts[0], cursor.stderr_offset - log.starts[1]


def _take(
    reply: pb.ReadLogResponse, log: Log, skipped: tuple[int, int], stdout: bytes, stderr: bytes
) -> None:
    cursor = reply.cursor
    reply.stdout += stdout
    reply.stderr += stderr
    cursor.stdout_offset += skipped[0] + len(stdout)
    cursor.stderr_offset += skipped[1] + len(stderr)
    if any(skipped):
        streams = zip(skipped, ("standard output", "standard error"), strict=True)
        missing = " and ".join(f"{format_size(size)} of {name}" for size, name in streams if size)
        _note_loss(reply, f"{missing} can no longer be read from {log.node}")


def _take_tails(reply: pb.ReadLogResponse, log: Log, offsets: tuple[int, int]) -> None:
    unread = [max(size - offset, 0) for size, offset in zip(log.sizes, offsets, strict=True)]
    out, err = (tail[max(len(tail) - n, 0) :] for tail, n in zip(log.tails, unread, strict=True))
    _take(reply, log, (unread[0] - len(out), unread[1] - len(err)), out, err)
    if log.end_is_lost:
        _note_loss(reply, f"its output was lost with {log.node}")


def _note_loss(reply: pb.ReadLogResponse, note: str) -> None:
    reply.lost, reply.note = True, "; ".join(filter(None, [reply.note, note]))


async def _add_file_ends(
    reply: pb.ReadLogResponse,
    agents: AgentsService,
    stage: StageSpec,
    task: Task,
    number: int,
    node: str,
    user: str,
) -> None:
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
