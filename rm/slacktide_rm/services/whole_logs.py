"""This module adds short logs to a page of tasks, so that reading many takes few calls."""

import asyncio
import contextlib
from collections.abc import Iterable

from slacktide.api.v1 import jobs_pb2 as pb
from slacktide_jobmanager.records import Task
from slacktide_rm.services.log_sources import Log, LogSources, latest_run

_SHORT_BYTES = 2**18
# What has not come by then is left to ReadLog, so that one node holds up no other's output.
_PATIENCE_SECONDS = 2.0


def whole_log_bytes(message: pb.Task) -> int:
    """The most that its log will add to the page."""
    return message.log_bytes if message.log_bytes <= _SHORT_BYTES else 0


async def add_whole_logs(
    sources: LogSources, tasks: Iterable[tuple[pb.Task, Task]], *, streaming: bool
) -> None:
    """Fills in the messages of the tasks whose logs are short, and can be had in full."""

    async def fetch(message: pb.Task, log: Log) -> None:
        data = await sources.read(log, (0, 0), streaming)
        if data and (len(data.stdout), len(data.stderr)) == log.sizes:
            _fill(message, data.stdout, data.stderr)

    fetches = []
    for message, task in tasks:
        if log := _short_log(task):
            if log.is_beyond_tails((0, 0)):
                fetches.append(fetch(message, log))
            else:
                _fill(message, *log.tails)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await asyncio.gather(*fetches)


def _short_log(task: Task) -> Log | None:
    if task.state.ended:
        match latest_run(task)[1]:
            case [log] if sum(log.sizes) <= _SHORT_BYTES and not log.end_is_lost:
                return log
    return None


def _fill(message: pb.Task, stdout: bytes, stderr: bytes) -> None:
    whole = message.whole_log
    whole.stdout, whole.stderr = stdout, stderr
