"""Reads the output of a job's tasks: task after task, or from all of them as it is written.

Both ways yield what there is, and then raise IncompleteOutput if that was not all.
"""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from itertools import chain

from slacktide._client.log_reader import LogReader, Reading, whole_chunks
from slacktide._client.read_ahead import LOOK_SECONDS, ReadAhead
from slacktide._formats.indices import MAX_INDEX, MAX_RANGES, Indices, parse_selection
from slacktide._rpc import replies
from slacktide._rpc.connection import Connection
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide.errors import IncompleteOutput, InvalidInput, NotFound
from slacktide.results import LogChunk, StageStatus
from slacktide.spec import TaskState

_POLL_SECONDS = 0.3
# The server reads every stage to answer.
_POLL_SECONDS_PER_STAGE = 0.0005
# Each costs a call in every round. Further tasks get their turn as these end.
_MAX_FOLLOWED = 100
_MAX_HELD_BYTES = 2**16
# A reply with less has caught up with its task.
_FULL_REPLY_BYTES = 2**18
_UNPLACED = {TaskState.BLOCKED, TaskState.PENDING}


class _Tally:
    """A tally of the tasks read so far: whose output was not whole, and who may run again."""

    def __init__(self, job: int) -> None:
        self._job, self._first, self._faults = job, "", 0
        # For each stage and index, the attempts of a task that ended without success.
        self.unsuccessful: defaultdict[str, dict[int, int]] = defaultdict(dict)

    def note(self, task: pb.Task, fault: str = "") -> None:
        if task.HasField("ended_at") and task.state != pb.TASK_STATE_SUCCEEDED:
            self.unsuccessful[task.stage][task.index] = task.attempts
        if fault:
            name = f"job {self._job}, task {task.stage} {task.index}"
            self._first = self._first or f"{name}, is not whole: {fault}"
            self._faults += 1

    def raise_any(self) -> None:
        if self._faults:
            others = f"; nor is that of {self._faults - 1:,} more" if self._faults > 1 else ""
            raise IncompleteOutput(f"the output of {self._first}{others}")


def in_order(reading: Reading, picked: pb.TaskFilter, *, follow: bool) -> Iterator[LogChunk]:
    """With an attempt in `reading`, tasks that have not had so many are passed over."""
    job, attempt = reading.job, reading.attempt
    request = pb.ListTasksRequest(
        job=job,
        filter=picked,
        attempted=bool(attempt) or not follow,
        whole_logs=True,
        stop_at_unended=follow,
    )
    tally = _Tally(job)
    with contextlib.ExitStack() as stack:
        ahead = None
        if reading.streaming:
            ahead = stack.enter_context(contextlib.closing(ReadAhead(reading, picked)))
        for task in reading.tasks(request):
            is_earlier = 0 < attempt < task.attempts
            is_due = attempt <= task.attempts and (follow or task.attempts)
            is_whole = _came_whole(reading, task) and not (ahead and ahead.has(task))
            if is_whole and is_due and not is_earlier:
                yield from whole_chunks(task)
                tally.note(task)
            elif is_earlier or (is_due and not _has_nothing(task)):
                reader = yield from _read(reading, task, ahead, follow=follow)
                tally.note(reader.task, reader.fault)
            elif follow:
                tally.note(task)
        if follow and not attempt:
            yield from _read_revived(reading, picked, ahead, tally)
    tally.raise_any()


def _read(
    reading: Reading, task: pb.Task, ahead: ReadAhead | None, *, follow: bool
) -> Generator[LogChunk, None, LogReader]:
    reader, fetched = ahead.take(task) if ahead else (LogReader(reading, task), ())
    rest = _rest(reader, ahead, follow=follow)
    yield from filter(None, map(reader.chunk_of, chain(fetched, rest)))
    return reader


def _read_revived(
    reading: Reading, picked: pb.TaskFilter, ahead: ReadAhead | None, tally: _Tally
) -> Iterator[LogChunk]:
    """A failed task runs again if it is retried, or if its node proves to be at fault."""
    any_revived = bool(tally.unsuccessful)
    while any_revived:
        any_revived, request = False, pb.ListTasksRequest(job=reading.job, filter=picked)
        for task in reading.tasks(request):
            ended = tally.unsuccessful[task.stage]
            if task.index in ended and (
                task.attempts > ended[task.index] or not task.HasField("ended_at")
            ):
                any_revived = True
                del ended[task.index]
                reader = yield from _read(reading, task, ahead, follow=True)
                late = f"it ran again after its turn; `slacktide logs {reading.job}` is in order"
                tally.note(reader.task, reader.fault or late)


def _rest(
    reader: LogReader, ahead: ReadAhead | None, *, follow: bool
) -> Iterator[pb.ReadLogResponse]:
    """Up to the task's end, or else up to what it has written so far."""
    files = _OutputFiles(reader)
    while not reader.fetched_all:
        yield (reply := reader.fetch(LOOK_SECONDS if follow else 0))
        size = len(reply.stdout) + len(reply.stderr)
        is_last = reply.complete or not (follow or size)
        yield from files.show(reply, is_last=is_last)
        if is_last:
            return
        if ahead and size < _FULL_REPLY_BYTES:
            ahead.look(reader)


class _OutputFiles:
    """Shows the ends of a task's own output files: when it is first seen to run, and at last."""

    def __init__(self, reader: LogReader) -> None:
        self._reader = reader
        self._named = reader.request.streaming

    def show(self, reply: pb.ReadLogResponse, *, is_last: bool) -> Iterator[pb.ReadLogResponse]:
        if _shows_files(reply.task, self._reader.request.streaming) and (
            is_last or not self._named
        ):
            self._named = True
            yield self._reader.fetch(0, file_ends=True)


def _shows_files(task: pb.Task, streaming: bool) -> bool:
    """A job's own reader asked for those files, and needs to hear of them only after a failure."""
    has_files = bool(task.stdout_file or task.stderr_file) and task.HasField("started_at")
    return has_files and not (streaming and task.state == pb.TASK_STATE_SUCCEEDED)


def _came_whole(reading: Reading, task: pb.Task) -> bool:
    return task.HasField("whole_log") and not _shows_files(task, reading.streaming)


def as_written(reading: Reading, picked: pb.TaskFilter) -> Iterator[LogChunk]:
    """Until the picked tasks have ended. No task's output lands inside a line of another's."""
    connection, job, among = reading.connection, reading.job, parse_selection(picked.tasks)
    _check_may_read(connection, job)
    tally = _Tally(job)
    # For each stage, the picked tasks that have not been followed yet.
    ahead: dict[str, Indices] = {}
    followed: dict[LogReader, _OutputFiles] = {}

    def read(reader: LogReader) -> Iterator[LogChunk]:
        yield from filter(None, map(reader.chunk_of, _whole_lines_so_far(reader, followed[reader])))
        if reader.fetched_all:
            tally.note(reader.task, reader.fault)
            del followed[reader]

    def take_up(stage: StageStatus, rest: Indices) -> Generator[LogChunk, None, list[range]]:
        """Returns the spans of the tasks that are left for a later round."""
        later: list[range] = []
        is_in_span = False
        for task in _candidates(reading, stage, rest):
            # Hundreds may wait in a convoy, and most will have ended by the next round.
            waits = (
                task.state == pb.TASK_STATE_ASSIGNED and len(rest.runs) + len(later) < MAX_RANGES
            )
            if waits:
                later.append(range(later.pop().start if is_in_span else task.index, task.index + 1))
            elif _came_whole(reading, task) or _has_nothing(task):
                yield from whole_chunks(task)
                tally.note(task)
            elif not task.attempts or len(followed) == _MAX_FOLLOWED:
                return [*later, range(task.index, MAX_INDEX + 1)]
            else:
                reader = LogReader(reading, task)
                followed[reader] = _OutputFiles(reader)
                yield from read(reader)
            is_in_span = waits
        return later

    while True:
        request = pb.GetJobRequest(job=job)
        status = replies.job_status(
            connection.call(JobsStub, lambda jobs: jobs.GetJob, request, patience=math.inf)
        )
        for stage in status.stages:
            rest = ahead.setdefault(stage.name, among)
            if not rest or picked.stage not in ("", stage.name) or set(stage.counts) <= _UNPLACED:
                continue
            ahead[stage.name] = rest.within((yield from take_up(stage, rest)))
        if picked.stage or picked.tasks:
            over = not any(rest for name, rest in ahead.items() if picked.stage in ("", name))
        else:
            # A job with a manager of its own may yet get more stages.
            over = status.ended_at is not None
        if over and not followed:
            break
        time.sleep(_POLL_SECONDS + len(status.stages) * _POLL_SECONDS_PER_STAGE)
        for reader in list(followed):
            yield from read(reader)
    yield from _read_revived(reading, picked, None, tally)
    tally.raise_any()


def _whole_lines_so_far(reader: LogReader, files: _OutputFiles) -> Iterator[pb.ReadLogResponse]:
    """An unfinished line is left out, and read again later."""
    cursor = reader.request.cursor
    while not reader.fetched_all:
        reply = reader.fetch(0)
        ended = reply.task.HasField("ended_at")
        if not (ended or reply.complete):
            stdout, stderr = _whole_lines(reply.stdout), _whole_lines(reply.stderr)
            cursor.stdout_offset -= len(reply.stdout) - len(stdout)
            cursor.stderr_offset -= len(reply.stderr) - len(stderr)
            reply.stdout, reply.stderr = stdout, stderr
        yield reply
        if reply.complete:
            yield from files.show(reply, is_last=True)
        # A large piece means that more is waiting.
        if not ended and len(reply.stdout) + len(reply.stderr) < _MAX_HELD_BYTES:
            return


def _check_may_read(connection: Connection, job: int) -> None:
    """No task may have started yet, so ask for one that no job has. Access is checked first."""
    request = pb.ReadLogRequest(job=job, index=MAX_INDEX + 1)
    with contextlib.suppress(InvalidInput, NotFound):
        connection.call(JobsStub, lambda jobs: jobs.ReadLog, request, patience=math.inf)


def _candidates(reading: Reading, stage: StageStatus, among: Indices) -> Iterator[pb.Task]:
    request = pb.ListTasksRequest(
        job=reading.job,
        filter=pb.TaskFilter(stage=stage.name, tasks=among.describe(MAX_RANGES)),
        attempted=all(state.ended for state in stage.counts),
        whole_logs=True,
    )
    return reading.tasks(request)


def _has_nothing(task: pb.Task) -> bool:
    """It has no output, and never will."""
    if task.state == pb.TASK_STATE_SUCCEEDED:
        return not (task.log_bytes or task.stdout_file or task.stderr_file)
    return not task.attempts and task.HasField("ended_at")


def _whole_lines(output: bytes) -> bytes:
    end = max(output.rfind(b"\n"), output.rfind(b"\r")) + 1
    return output[:end] if len(output) - end < _MAX_HELD_BYTES else output
