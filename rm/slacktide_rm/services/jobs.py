"""The Jobs service submits, shows and controls jobs."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import TypeVar

from slacktide._formats.indices import MAX_INDEX, Indices
from slacktide._formats.signals import signal_name
from slacktide._rpc.specs import JOB_STATES_BY_NUMBER, TASK_STATES_BY_NUMBER
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.api.v1 import jobs_pb2_grpc
from slacktide.errors import InvalidInput
from slacktide_jobmanager.items import Items
from slacktide_jobmanager.records import StageRecord, Task
from slacktide_rm.access import callers
from slacktide_rm.access.guard import AccessGuard, Context
from slacktide_rm.access.tokens import Identity
from slacktide_rm.journal import Reader
from slacktide_rm.journal.reader import ranges_of
from slacktide_rm.runtime import Runtime, wait_for
from slacktide_rm.services import (
    batches,
    cancelling,
    changes,
    logs,
    lookup,
    replies,
    submission,
    why,
)
from slacktide_rm.services.forecasts import Forecasts
from slacktide_rm.services.job_search import JobSearch
from slacktide_rm.services.log_sources import LogSources
from slacktide_rm.services.log_survey import survey_logs
from slacktide_rm.services.whole_logs import add_whole_logs, whole_log_bytes
from slacktide_scheduler.model.routing import Submitter

# A watcher hears of a job's end at once, and of other changes this often at most.
_WATCH_SECONDS = 0.1
# Each look reads every stage on the event loop, which a watcher must not keep busy.
_WATCH_SECONDS_PER_STAGE = 0.0005
_MAX_WAIT_SECONDS = 30.0
# Only a reply with a single job is larger.
_REPLY_BYTES = 2**19

N = TypeVar("N")
S = TypeVar("S")


class JobsService(jobs_pb2_grpc.JobsServicer):
    def __init__(self, runtime: Runtime, guard: AccessGuard, log_sources: LogSources) -> None:
        self._runtime = runtime
        self._guard = guard
        self._log_sources = log_sources
        self._search = JobSearch(runtime)
        self._forecasts = Forecasts(runtime)

    async def Submit(self, request: pb.SubmitRequest, context: Context) -> pb.SubmitResponse:
        submitter = await callers.as_submitter(self._guard.caller(context))
        return await submission.submit(self._runtime, request, submitter)

    async def SubmitMany(
        self, request: pb.SubmitManyRequest, context: Context
    ) -> pb.SubmitManyResponse:
        submitter = await callers.as_submitter(self._guard.caller(context))
        return await submission.submit_many(self._runtime, request, submitter)

    async def DryRun(self, request: pb.DryRunRequest, context: Context) -> pb.DryRunResponse:
        submitter = await callers.as_submitter(self._guard.caller(context))
        return await submission.dry_run(self._runtime, request, submitter)

    async def GetJob(self, request: pb.GetJobRequest, context: Context) -> pb.Job:
        runtime, seconds = self._runtime, min(request.wait_seconds, _MAX_WAIT_SECONDS)
        patient = seconds > 0
        # The core is a step ahead, so only the journal can say that an end is durable.
        if not (patient and request.job in runtime.cluster.jobs.managers):
            job = self._job(request.job, self._guard.caller(context))
            if not patient or job.HasField("ended_at"):
                return job
        with runtime.watch(("ended", request.job)) as ended:
            await wait_for(ended, seconds)
        return self._job(request.job, self._guard.caller(context))

    async def GetJobs(self, request: pb.GetJobsRequest, context: Context) -> pb.GetJobsResponse:
        batches.check_count(len(request.jobs))
        if request.wait_seconds > 0:
            await self._await_ends(request.jobs, min(request.wait_seconds, _MAX_WAIT_SECONDS))
        caller, reply, size = self._guard.caller(context), pb.GetJobsResponse(), 0
        with self._runtime.reader.one_moment() as reader:
            for job in batches.for_one_turn(request.jobs):
                message = _job(reader, job, caller)
                if (size := size + message.ByteSize()) > _REPLY_BYTES and reply.jobs:
                    break
                reply.jobs.append(message)
        return reply

    async def WatchJob(self, request: pb.GetJobRequest, context: Context) -> AsyncIterator[pb.Job]:
        runtime = self._runtime
        with runtime.watch(request.job) as changed, runtime.watch(("ended", request.job)) as ended:
            while True:
                changed.clear()
                job = self._job(request.job, self._guard.caller(context))
                yield job
                if job.HasField("ended_at"):
                    return
                await wait_for(ended, _WATCH_SECONDS + len(job.stages) * _WATCH_SECONDS_PER_STAGE)
                await changed.wait()

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        states = _states(request.states, JOB_STATES_BY_NUMBER)
        caller = self._guard.caller(context)
        page = await self._search.page(request, states, caller)
        page.caller = caller.name
        return page

    async def ListTasks(
        self, request: pb.ListTasksRequest, context: Context
    ) -> pb.ListTasksResponse:
        runtime, caller, now = self._runtime, self._guard.caller(context), self._runtime.now()
        if request.whole_logs:
            callers.check_may_read(
                caller, lookup.current_record(runtime, request.job), "read a log"
            )
        page, own = await runtime.read(lambda reader: _page_of_tasks(reader, request, caller, now))
        if request.check_logs and own:
            listed = zip(page.tasks, own, strict=True)
            await survey_logs(self._log_sources, listed, streaming=request.streaming)
        if request.whole_logs:
            listed = zip(page.tasks, own, strict=True)
            await add_whole_logs(self._log_sources, listed, streaming=request.streaming)
        return page

    async def ReadLog(self, request: pb.ReadLogRequest, context: Context) -> pb.ReadLogResponse:
        record = lookup.current_record(self._runtime, request.job)
        callers.check_may_read(self._guard.caller(context), record, "read a log")
        return await logs.read_log(self._log_sources, request, record.user)

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        return (await self.CancelMany(pb.CancelManyRequest(jobs=[request]), context)).jobs[0]

    async def CancelMany(
        self, request: pb.CancelManyRequest, context: Context
    ) -> pb.CancelManyResponse:
        states = _states(request.states, JOB_STATES_BY_NUMBER)
        submitter = await callers.as_submitter(self._guard.caller(context))
        return await cancelling.cancel_many(self._runtime, request, states, submitter)

    async def Signal(self, request: pb.SignalRequest, context: Context) -> pb.SignalResponse:
        among, signal = self._picked(request.job, request.filter), signal_name(request.signal)
        if request.target not in pb.SignalRequest.Target.values():
            raise InvalidInput(f"this server knows no target {request.target}")
        await self._controller(request.job, context, f"signal {signal}")
        tasks = 0
        if not lookup.current_record(self._runtime, request.job).state.ended:
            with self._runtime.event() as cluster:
                tasks = cluster.controls.signal(
                    cluster.jobs.managers[request.job],
                    request.filter.stage,
                    among,
                    signal,
                    command_only=request.target == request.TARGET_COMMAND,
                    other_sessions_only=request.target == request.TARGET_OTHER_SESSIONS,
                )
        await self._runtime.durable()
        return pb.SignalResponse(tasks=tasks)

    async def Requeue(self, request: pb.RequeueRequest, context: Context) -> pb.RequeueResponse:
        runtime, among = self._runtime, self._picked(request.job, request.filter)
        submitter = await self._controller(request.job, context, "requeue")
        tasks = 0
        if not lookup.current_record(runtime, request.job).state.ended:
            with runtime.event() as cluster:
                manager, stage = cluster.jobs.managers[request.job], request.filter.stage
                tasks = cluster.controls.requeue(
                    manager,
                    stage,
                    among,
                    submitter.name,
                    runtime.now(),
                    by_itself=request.by_itself,
                )
        await runtime.durable()
        return pb.RequeueResponse(tasks=tasks)

    async def Retry(self, request: pb.RetryRequest, context: Context) -> pb.RetryResponse:
        record = lookup.current_record(self._runtime, request.job)
        callers.check_owns(self._guard.caller(context), record, "retry")
        submitter = await callers.as_submitter(self._guard.caller(context))
        return await changes.retry(self._runtime, request, submitter)

    async def Update(self, request: pb.UpdateRequest, context: Context) -> pb.UpdateResponse:
        record = lookup.current_record(self._runtime, request.job)
        callers.check_owns(self._guard.caller(context), record, "update")
        submitter = await callers.as_submitter(self._guard.caller(context))
        warnings = await changes.update(self._runtime, request, submitter)
        job = self._job(request.job, self._guard.caller(context))
        return pb.UpdateResponse(job=job, warnings=warnings)

    async def SetHold(self, request: pb.SetHoldRequest, context: Context) -> pb.Job:
        await self.SetHoldMany(
            pb.SetHoldManyRequest(jobs=[request.job], held=request.held), context
        )
        return self._job(request.job, self._guard.caller(context))

    async def SetHoldMany(
        self, request: pb.SetHoldManyRequest, context: Context
    ) -> pb.SetHoldManyResponse:
        batches.check_count(len(request.jobs))
        submitter = await callers.as_submitter(self._guard.caller(context))
        runtime, reply = self._runtime, pb.SetHoldManyResponse()
        with batches.until_refused(reply.jobs):
            for job in batches.for_one_turn(request.jobs):
                self._check_controls(submitter, job, "hold" if request.held else "release")
                with runtime.event() as cluster:
                    manager = lookup.live_manager(runtime, job)
                    cluster.jobs.set_held(manager, request.held, runtime.now())
                reply.jobs.append(job)
        await runtime.durable()
        return reply

    async def SetPriority(self, request: pb.SetPriorityRequest, context: Context) -> pb.Job:
        submitter = await self._controller(request.job, context, f"priority {request.priority}")
        with self._runtime.event() as cluster:
            manager = lookup.live_manager(self._runtime, request.job)
            cluster.jobs.set_priority(manager, request.priority, submitter)
        await self._runtime.durable()
        return self._job(request.job, self._guard.caller(context))

    async def Explain(self, request: pb.ExplainRequest, context: Context) -> pb.ExplainResponse:
        among = self._picked(request.job, request.filter)
        return await why.explain_job(self._runtime, request, among, self._guard.caller(context))

    async def Forecast(self, request: pb.ForecastRequest, context: Context) -> pb.ForecastResponse:
        return await self._forecasts.answer(request.jobs)

    def _picked(self, job: int, picked: pb.TaskFilter) -> Indices:
        with self._runtime.reader.one_moment() as reader:
            return lookup.picked_tasks(reader, job, picked.stage, picked.tasks)

    def _job(self, job: int, caller: Identity) -> pb.Job:
        with self._runtime.reader.one_moment() as reader:
            return _job(reader, job, caller)

    async def _await_ends(self, jobs: Sequence[int], seconds: float) -> None:
        runtime, deadline = self._runtime, self._runtime.now() + seconds
        if (newest := max(jobs)) >= runtime.cluster.jobs.next_id:
            lookup.current_record(runtime, newest)
        # The last is likely to end last, and then there is only one wait.
        for job in reversed(jobs):
            if job in runtime.cluster.jobs.managers and (left := deadline - runtime.now()) > 0:
                with runtime.watch(("ended", job)) as ended:
                    await wait_for(ended, left)
        # The core is a step ahead of the journal, which the answer comes from.
        if any(map(runtime.cluster.jobs.just_ended, jobs)):
            await runtime.durable()

    async def _controller(self, job: int, context: Context, action: str) -> Submitter:
        submitter = await callers.as_submitter(self._guard.caller(context))
        self._check_controls(submitter, job, action)
        return submitter

    def _check_controls(self, submitter: Submitter, job: int, action: str) -> None:
        queues = self._runtime.cluster.scheduler.queues
        callers.check_controls(submitter, lookup.current_record(self._runtime, job), queues, action)


def _job(reader: Reader, job: int, caller: Identity) -> pb.Job:
    record = lookup.stored_record(reader, job)
    specs, stages = reader.stage_outlines(job), reader.stages(job)
    return replies.job_with_stages_to(record, specs, stages, private=callers.owns(caller, record))


def _page_of_tasks(
    reader: Reader, request: pb.ListTasksRequest, caller: Identity, now: float
) -> tuple[pb.ListTasksResponse, list[Task]]:
    """Also returns the page's records, if the caller may read their logs."""
    private = callers.owns(caller, lookup.stored_record(reader, request.job))
    states = _states(request.states, TASK_STATES_BY_NUMBER)
    among = lookup.picked_tasks(reader, request.job, request.filter.stage, request.filter.tasks)
    first_stage, first_index = lookup.page_numbers(request.page_token, 2)
    size = lookup.page_size(request.page_size)
    page, own, text_bytes, stops = pb.ListTasksResponse(), list[Task](), 0, False
    for stage in lookup.stages_named(reader, request.job, request.filter.stage):
        if stage.number < first_stage:
            continue
        start = first_index if stage.number == first_stage else 0
        rest = among.within([range(start, MAX_INDEX + 1)])
        limit = size + 1 - len(page.tasks)
        if request.attempted:
            tasks = list(reader.placed_tasks(stage, rest, states, limit))
        else:
            tasks = reader.tasks(stage, rest, states, limit, whole_ranges=not request.ranges)
        ranges = _ranges_by_start(stage, rest) if request.ranges else {}
        outline = reader.stage_outline(stage) if private and tasks else None
        has_rows = outline and (outline.after_each or outline.array is None)
        items = reader.items(stage.job, stage.number) if has_rows else Items()
        for task in tasks:
            if stops or len(page.tasks) == size or text_bytes > _REPLY_BYTES:
                page.next_page_token = f"{stage.number}:{task.index}"
                return page, own
            message = replies.task_to(task, stage.name, now, private=private)
            if task.index in ranges:
                message.indices = Indices([ranges[task.index]]).describe()
            if outline:
                own.append(task)
                if sheet := items.sheet:
                    message.columns[:], message.cells[:] = sheet.columns, sheet.rows[task.index - 1]
                replies.add_output_files(message, task, lookup.for_its_row(reader, outline, task))
                text_bytes += message.ByteSize()
                if request.whole_logs:
                    text_bytes += whole_log_bytes(message)
            page.tasks.append(message)
            stops = request.stop_at_unended and not task.state.ended
    return page, own


def _ranges_by_start(stage: StageRecord, among: Indices) -> dict[int, range]:
    return {run.start: run for _, each in ranges_of(stage) for run in each.within(among.runs).runs}


def _states(numbers: Iterable[N], known: Mapping[N, S]) -> set[S]:
    if unknown := set(numbers) - known.keys():
        raise InvalidInput(f"this server knows no state {unknown.pop()}")
    return {known[number] for number in numbers}
