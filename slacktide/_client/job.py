"""Defines `Job`, a handle on one job."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from slacktide._client import logs
from slacktide._client.log_reader import Reading, TakeBack
from slacktide._formats.indices import parse_selection
from slacktide._formats.job_rules import check_priority
from slacktide._formats.signals import signal_name
from slacktide._rpc import replies
from slacktide._rpc.connection import OUTAGE_SECONDS, Connection
from slacktide._rpc.specs import TASK_STATES, sheet_to_wire
from slacktide._rpc.transfer import Transfers
from slacktide._submit import values
from slacktide._submit.options import Duration, PathLike
from slacktide.api.v1 import files_pb2, jobs_pb2
from slacktide.api.v1.files_pb2_grpc import FilesStub
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide.errors import InvalidInput, NotFound, Unreachable
from slacktide.results import (
    Collected,
    JobExplanation,
    JobForecast,
    JobStatus,
    LogChunk,
    Retried,
    TaskStatus,
)
from slacktide.spec import Sheet, TaskState

if TYPE_CHECKING:
    from subprocess import CompletedProcess

# An index, several of them, or text like "1-10,15".
Selection = int | str | Iterable[int] | None

WAIT_SECONDS = 20


class Job:
    """This is a handle from `Client.submit` or `Client.job`. `stage` and `task` pick tasks."""

    def __init__(
        self,
        connection: Connection,
        id: int,
        warnings: tuple[str, ...] = (),
        *,
        streamed: bool = False,
    ) -> None:
        # Only the handle that a submit returns is the reader that a streamed job waits for.
        self._streamed = streamed
        self._connection = connection
        self.id = id
        # From the submit or the latest update, such as that no node has ever been large enough.
        self.warnings = warnings

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def status(self) -> JobStatus:
        request = jobs_pb2.GetJobRequest(job=self.id)
        reply = self._connection.call(JobsStub, lambda jobs: jobs.GetJob, request)
        return replies.job_status(reply)

    def wait(self, timeout: Duration | None = None) -> JobStatus:
        """Return once the job has ended, however it ended, or raise TimeoutError."""
        if timeout is not None:
            return deque(self.watch(timeout), maxlen=1)[0]
        # A call costs both ends far less than a stream.
        request = jobs_pb2.GetJobRequest(job=self.id)
        while True:
            # Only a server that has answered is waited for, so get a first answer at once.
            request.wait_seconds = WAIT_SECONDS if self._connection.has_answered else 0
            job = self._connection.call(
                JobsStub, lambda jobs: jobs.GetJob, request, patience=math.inf
            )
            if job.HasField("ended_at"):
                return replies.job_status(job)

    def watch(self, timeout: Duration | None = None) -> Iterator[JobStatus]:
        """The status now and after changes, up to the job's end. Rides out a server's restart."""
        seconds = None if timeout is None else values.seconds(timeout)
        request = jobs_pb2.GetJobRequest(job=self.id)
        for job in self._connection.watch(JobsStub, lambda jobs: jobs.WatchJob, request, seconds):
            yield (status := replies.job_status(job))
            if status.ended_at is not None:
                return
        # A timeout that is shorter than one round trip still sees a job that has ended.
        if seconds is not None and seconds < 1:
            try:
                job = self._connection.call(JobsStub, lambda jobs: jobs.GetJob, request, deadline=0)
            except Unreachable:
                if not self._connection.has_answered:
                    raise
            else:
                if job.HasField("ended_at"):
                    yield replies.job_status(job)
                    return
        raise TimeoutError(f"job {self.id} has not ended after {seconds:g} s")

    def tasks(
        self,
        *,
        stage: str | None = None,
        task: Selection = None,
        state: str | Iterable[str] = (),
        check_logs: bool = False,
    ) -> Iterator[TaskStatus]:
        """In order of stage and index, fetched as they are needed.

        With `check_logs`, their nodes are asked how much of each log is missing.
        """
        states = values.several(lambda name: TASK_STATES[values.choice(TaskState, name)], state)
        request = jobs_pb2.ListTasksRequest(
            job=self.id, filter=_filter(stage, task), states=states, check_logs=check_logs
        )
        pages = self._connection.pages(JobsStub, lambda jobs: jobs.ListTasks, request)
        return (replies.task_status(listed) for page in pages for listed in page.tasks)

    def logs(
        self,
        *,
        stage: str | None = None,
        task: Selection = None,
        attempt: int | None = None,
        follow: bool = False,
    ) -> Iterator[LogChunk]:
        """The output so far, task after task. With `follow`, each is read until it has ended.

        It is that of each task's latest attempt, unless `attempt` names one, counting from 1. If a
        task starts over, the standard output that it repeats is not yielded again. After all that
        there is, IncompleteOutput is raised if some is missing, or if attempts disagreed.
        """
        return self._logs_in_order(stage, task, attempt, follow=follow)

    def collected(self, *, stage: str | None = None, task: Selection = None) -> Collected:
        """The files that ended tasks have brought back, and where `download` would put them."""
        from slacktide._client.download import summary

        transfers = Transfers(self._connection, job=self.id)
        return summary(list(transfers.bundles(_filter(stage, task))))

    def download(
        self,
        to: PathLike = ".",
        *,
        stage: str | None = None,
        task: Selection = None,
        overwrite: bool = False,
    ) -> Collected:
        """Write those files in a folder. If that would change one, raise Refused and write none."""
        from slacktide._client.download import save, summary

        transfers = Transfers(self._connection, job=self.id)
        bundles = list(transfers.bundles(_filter(stage, task)))
        save(transfers, bundles, Path(to).expanduser(), overwrite=overwrite)
        return summary(bundles)

    def why(self, *, stage: str | None = None, task: Selection = None) -> JobExplanation:
        """What holds each waiting task back, and why each placed one is where it is."""
        request = jobs_pb2.ExplainRequest(job=self.id, filter=_filter(stage, task))
        reply = self._connection.call(JobsStub, lambda jobs: jobs.Explain, request)
        return replies.read(JobExplanation, reply)

    def forecast(self) -> JobForecast:
        """When it is likely to start and to end, or why that cannot be said."""
        request = jobs_pb2.ForecastRequest(jobs=[self.id])
        reply = self._connection.call(JobsStub, lambda jobs: jobs.Forecast, request)
        if not reply.forecasts:
            raise NotFound(f"there is no job {self.id}")
        return replies.read(JobForecast, reply.forecasts[0])

    def cancel(self, *, stage: str | None = None, task: Selection = None) -> int:
        """Returns how many tasks had not ended. Those that run end once their node stops them."""
        request = jobs_pb2.CancelRequest(job=self.id, filter=_filter(stage, task))
        reply = self._connection.call(JobsStub, lambda jobs: jobs.Cancel, request)
        return reply.tasks

    def signal(self, signal: str | int, *, stage: str | None = None, task: Selection = None) -> int:
        """Send a signal, such as "USR1", to every process of the tasks that run or are suspended.

        Returns how many tasks it was sent to.
        """
        return self._signal(signal, stage, task, jobs_pb2.SignalRequest.TARGET_UNSPECIFIED)

    def exec(
        self,
        command: Sequence[PathLike],
        *,
        stage: str | None = None,
        task: int | None = None,
        node: str | None = None,
        input: bytes | None = None,
        timeout: Duration | None = None,
    ) -> "CompletedProcess[bytes]":
        """Run a command inside a running task, and return its exit code and all its output.

        After `timeout`, the command is ended and TimeoutError is raised.
        """
        from slacktide._client.task_process import TaskAddress, run_to_its_end

        address = TaskAddress(self.id, stage or "", task, node or "")
        return run_to_its_end(self._connection, address, command, input, timeout)

    def retry(
        self,
        *,
        stage: str | None = None,
        task: Selection = None,
        each_row: PathLike | Iterable[Mapping[str, object]] | Sheet | None = None,
        cores: float | str | None = None,
        memory: int | str | None = None,
        time_limit: Duration | None = None,
    ) -> Retried:
        """Rerun what did not succeed, with new limits if given, and revive what depended on it.

        `each_row` has corrected values for the rows of those tasks: the whole sheet, or some rows.
        """
        from slacktide._submit.sheets import read_sheet

        request = jobs_pb2.RetryRequest(
            job=self.id,
            stage=stage or "",
            tasks=_filter(stage, task).tasks,
            each_row=None if each_row is None else sheet_to_wire(read_sheet(each_row)),
            millicores=None if cores is None else values.millicores(cores),
            memory_bytes=None if memory is None else values.size(memory),
            time_limit_seconds=None if time_limit is None else values.seconds(time_limit),
        )
        reply = self._connection.call(JobsStub, lambda jobs: jobs.Retry, request, repeatable=False)
        return replies.read(Retried, reply)

    def update(
        self,
        *,
        name: str | None = None,
        queue: str | None = None,
        begin: str | date | timedelta | None = None,
        stage: str | None = None,
        cores: float | str | None = None,
        memory: int | str | None = None,
        time_limit: Duration | None = None,
    ) -> JobStatus:
        """Change a job that has not ended, and put the server's warnings in `warnings`.

        A new size is for the tasks that wait. A new time limit, or "none", is also for those that
        run. `stage` keeps those to one stage.
        """
        from slacktide._formats.begin import read_begin

        request = jobs_pb2.UpdateRequest(
            job=self.id,
            name=None if name is None else values.text(name),
            queue=None if queue is None else values.text(queue),
            begin_at=None if begin is None else read_begin(begin),
            stage=stage or "",
            millicores=None if cores is None else values.millicores(cores),
            memory_bytes=None if memory is None else values.size(memory),
        )
        if time_limit is not None:
            lifted = str(time_limit).strip().lower() == "none"
            request.time_limit_seconds = math.inf if lifted else values.seconds(time_limit)
        reply = self._connection.call(JobsStub, lambda jobs: jobs.Update, request)
        self.warnings = tuple(reply.warnings)
        return replies.job_status(reply.job)

    def delete(self) -> None:
        """Delete an ended job for good, with its files and environment, to free their room."""
        request = files_pb2.DeleteJobRequest(job=self.id)
        self._connection.call(FilesStub, lambda files: files.DeleteJob, request, repeatable=False)

    def hold(self) -> JobStatus:
        """Start no more tasks. Those that run go on."""
        return self._set_hold(held=True)

    def release(self) -> JobStatus:
        return self._set_hold(held=False)

    def set_priority(self, priority: int) -> JobStatus:
        check_priority(priority)
        request = jobs_pb2.SetPriorityRequest(job=self.id, priority=priority)
        reply = self._connection.call(JobsStub, lambda jobs: jobs.SetPriority, request)
        return replies.job_status(reply)

    def _signal(
        self,
        signal: str | int,
        stage: str | None,
        task: Selection,
        target: "jobs_pb2.SignalRequest.Target.ValueType",
    ) -> int:
        request = jobs_pb2.SignalRequest(
            job=self.id, filter=_filter(stage, task), signal=signal_name(signal), target=target
        )
        reply = self._connection.call(JobsStub, lambda jobs: jobs.Signal, request, repeatable=False)
        return reply.tasks

    def _requeue(self, task: Selection, *, by_itself: bool) -> int:
        request = jobs_pb2.RequeueRequest(
            job=self.id, filter=_filter(None, task), by_itself=by_itself
        )
        return self._connection.call(
            JobsStub, lambda jobs: jobs.Requeue, request, repeatable=False
        ).tasks

    def _set_hold(self, *, held: bool) -> JobStatus:
        request = jobs_pb2.SetHoldRequest(job=self.id, held=held)
        reply = self._connection.call(JobsStub, lambda jobs: jobs.SetHold, request)
        return replies.job_status(reply)

    def _logs_in_order(
        self,
        stage: str | None = None,
        task: Selection = None,
        attempt: int | None = None,
        *,
        follow: bool,
        take_back: TakeBack | None = None,
    ) -> Iterator[LogChunk]:
        if attempt is not None and not 0 < attempt < 2**32:
            raise InvalidInput(f"there is no attempt {attempt}: they count from 1")
        patience, streaming = math.inf if follow else OUTAGE_SECONDS, follow and self._streamed
        reading = Reading(self._connection, self.id, patience, attempt or 0, streaming, take_back)
        return logs.in_order(reading, _filter(stage, task), follow=follow)

    def _logs_as_written(
        self, stage: str | None, task: Selection, take_back: TakeBack | None = None
    ) -> Iterator[LogChunk]:
        reading = Reading(self._connection, self.id, math.inf, take_back=take_back)
        return logs.as_written(reading, _filter(stage, task))


def _filter(stage: str | None, task: Selection) -> jobs_pb2.TaskFilter:
    tasks = "" if task is None else values.indices(task)
    parse_selection(tasks)
    return jobs_pb2.TaskFilter(stage=stage or "", tasks=tasks)
