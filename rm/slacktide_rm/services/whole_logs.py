"""This module adds short logs to a page of tasks, so that reading many takes few calls."""

import asyncio
import contextlib
from collections.abc import Sequence

from slacktide.api.v1 import jobs_pb2 as pb
from slacktide_jobmanager.records import Task
from slacktide_rm.services.log_sources import Log, LogSources, latest_run

_SHORT_BYTES = 2**18
_PAGE_BYTES = 2**21
# What has not come by then is left to ReadLog, so that one node holds up no other's output.
_PATIENCE_SECONDS = 2.0


async def add_whole_logs(
    sources: LogSources,
    request: pb.ListTasksRequest,
    page: pb.ListTasksResponse,
    tasks: Sequence[Task],
) -> None:
    """`tasks` are the records of the page, which may be cut short."""
    room, elsewhere = _PAGE_BYTES, []
    for listed, (message, task) in enumerate(zip(page.tasks, tasks, strict=True), 1):
        if log := _short_log(message, task):
            room -= sum(log.sizes)
            if log.is_beyond_tails((0, 0)):
                elsewhere.append((message, log))
            else:
                _fill(message, *log.tails)
        is_last = room <= 0 or (request.stop_at_unended and not task.state.ended)
        if is_last and listed < len(tasks):
            del page.tasks[listed:]
            page.next_page_token = f"{tasks[listed].stage}:{tasks[listed].index}"
            break

    async def fetch(message: pb.Task, log: Log) -> None:
        data = await sources.read(log, (0, 0), request.streaming)
        if data and (len(data.stdout), len(data.stderr)) == log.sizes:
            _fill(message, data.stdout, data.stderr)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await asyncio.gather(*(fetch(*each) for each in elsewhere))


def _short_log(message: pb.Task, task: Task) -> Log | None:
    """None also if its reader must be told more than its bytes."""
    if task.state.ended and not (message.stdout_file or message.stderr_file):
        match latest_run(task)[1]:
            case [log] if sum(log.sizes) <= _SHORT_BYTES and not log.end_is_lost:
                return log
    return None


def _fill(message: pb.Task, stdout: bytes, stderr: bytes) -> None:
    whole = message.whole_log
    whole.stdout, whole.stderr = stdout, stderr
