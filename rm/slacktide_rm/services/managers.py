"""The Managers service holds the streams of programs that manage their own jobs."""

import contextlib
from collections.abc import AsyncIterator, Callable

from slacktide._rpc.job_variables import SERVER_VARIABLE, TOKEN_VARIABLE
from slacktide._rpc.specs import stage_from_wire
from slacktide.api.v1 import managers_pb2 as pb
from slacktide.api.v1 import managers_pb2_grpc
from slacktide.errors import AccessDenied, InvalidInput, Refused, Unreachable
from slacktide.spec import StageSpec
from slacktide_jobmanager.manager import JobManager
from slacktide_jobmanager.records import JobChanges, Task
from slacktide_rm.access import callers, job_tokens
from slacktide_rm.access.guard import AccessGuard, Context
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.explain import tasks
from slacktide_rm.core.instructions import Instructions
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import lookup, replies, submission
from slacktide_rm.services.relay import RelayLines
from slacktide_rm.services.streams import Outbox

_Outbox = Outbox[pb.ManagerEvent]


class ManagersService(managers_pb2_grpc.ManagersServicer):
    def __init__(self, runtime: Runtime, guard: AccessGuard, address: Callable[[], str]) -> None:
        self._runtime = runtime
        self._guard = guard
        self._address = address
        self._outboxes: dict[int, _Outbox] = {}
        self._lines = RelayLines()

    async def Manage(
        self, request_iterator: AsyncIterator[pb.ManagerMessage], context: Context
    ) -> AsyncIterator[pb.ManagerEvent]:
        runtime, messages = self._runtime, aiter(request_iterator)
        job = await self._open(await anext(messages, pb.ManagerMessage()), context)
        with runtime.event() as cluster:
            unused = cluster.managed.attach(lookup.live_manager(runtime, job))
        greeting = [pb.ManagerEvent(opened=job), *map(self._grant, unused)]
        if earlier := self._outboxes.get(job):
            earlier.close(Refused(f"another program has attached to job {job}"))
            self._lines.hang_up(job)
        outbox = self._outboxes[job] = _Outbox()
        try:
            await runtime.durable()
            for event in greeting:
                yield event
            events = outbox.serve(self._receive(job, messages))
            async with contextlib.aclosing(events):
                async for event in events:
                    yield event
        finally:
            if self._outboxes.get(job) is outbox:
                del self._outboxes[job]
                self._lines.hang_up(job)
                with runtime.event() as cluster:
                    cluster.managed.detach(job, runtime.now() + runtime.config.node_lease_seconds)

    async def Dial(
        self, request_iterator: AsyncIterator[pb.Piece], context: Context
    ) -> AsyncIterator[pb.Piece]:
        pieces = aiter(request_iterator)
        caller = await _caller(pieces)
        if caller.job != self._guard.job_of(context):
            raise AccessDenied(f"this token is not that of job {caller.job}")
        stage = self._runtime.cluster.jobs.managers[caller.job].stages_by_name.get(caller.stage)
        task = stage.placed.get(caller.index) if stage else None
        if task is None or task.attempts != caller.attempt:
            raise InvalidInput(f"job {caller.job} has no such attempt under way")
        if caller.job not in self._outboxes:
            raise Refused(f"no program is attached to job {caller.job}")
        with self._lines.dialled(caller) as line:
            self._outboxes[caller.job].send(pb.ManagerEvent(calling=caller))
            async with contextlib.aclosing(line.task.serve(pieces, line.program)) as incoming:
                async for piece in incoming:
                    yield piece

    async def Answer(
        self, request_iterator: AsyncIterator[pb.Piece], context: Context
    ) -> AsyncIterator[pb.Piece]:
        pieces = aiter(request_iterator)
        caller = await _caller(pieces)
        record = lookup.current_record(self._runtime, caller.job)
        callers.check_owns(self._guard.caller(context), record, "answer")
        line = self._lines.answer(caller)
        async with contextlib.aclosing(line.program.serve(pieces, line.task)) as incoming:
            async for piece in incoming:
                yield piece

    def prepare(self, instructions: Instructions) -> Callable[[], None]:
        outboxes, changes, now = self._outboxes, instructions.changes.jobs, self._runtime.now()
        events = [
            (outboxes[t.job], self._grant(t)) for t in instructions.grants if t.job in outboxes
        ]
        for task in changes.tasks.values() if outboxes else ():
            if task.job in outboxes and (task.state.ended or task.command):
                events.append((outboxes[task.job], self._news(task, changes, now)))
        over = [outboxes[j.id] for j in changes.jobs.values() if j.id in outboxes and j.state.ended]

        def deliver() -> None:
            for outbox, event in events:
                outbox.send(event)
            for outbox in over:
                outbox.close()

        return deliver

    def reset(self) -> None:
        for outbox in self._outboxes.values():
            outbox.close(Unreachable("the server is restarting: attach again"))

    async def _open(self, first: pb.ManagerMessage, context: Context) -> int:
        caller = self._guard.caller(context)
        if first.HasField("open"):
            submitter = await callers.as_submitter(caller)
            first.open.spec.env[TOKEN_VARIABLE] = job_tokens.new_secret()
            first.open.spec.env[SERVER_VARIABLE] = self._address()
            return (await submission.submit(self._runtime, first.open, submitter, managed=True)).job
        if not first.HasField("attach"):
            raise InvalidInput("a manager's stream must begin with `open` or `attach`")
        callers.check_owns(caller, lookup.current_record(self._runtime, first.attach), "attach")
        return first.attach

    async def _receive(self, job: int, messages: AsyncIterator[pb.ManagerMessage]) -> None:
        runtime = self._runtime
        with runtime.watch(("ended", job)) as ended:
            async for message in messages:
                self._apply(job, message)
            # A program that has said `finish` and hung up still hears how its tasks end.
            if lookup.current_record(runtime, job).verdict:
                await ended.wait()

    def _apply(self, job: int, message: pb.ManagerMessage) -> None:
        now = self._runtime.now()
        with self._runtime.event() as cluster:
            manager = cluster.jobs.managers.get(job)
            if manager is None or manager.record.state.ended:
                return
            match message.WhichOneof("body"):
                case "ask":
                    self._ask(cluster, manager, stage_from_wire(message.ask), now)
                case "launch":
                    cluster.managed.launch(manager, message.launch.grant, message.launch.command)
                case "release":
                    cluster.managed.release(manager, message.release, now)
                case "finish":
                    cluster.managed.finish(manager, now, succeeded=message.finish.succeeded)
                case _:
                    raise InvalidInput("an open job takes `ask`, `launch`, `release` or `finish`")

    def _ask(self, cluster: Cluster, manager: JobManager, spec: StageSpec, now: float) -> None:
        cluster.managed.ask(manager, spec, now)
        # Warnings take a look at every stage, so a job of many gets them ever more rarely.
        if len(manager.stages).bit_count() == 1 and (
            outbox := self._outboxes.get(manager.record.id)
        ):
            for warning in tasks.warnings(cluster, manager, now):
                outbox.send(pb.ManagerEvent(warning=warning))

    def _news(self, task: Task, changes: JobChanges, now: float) -> pb.ManagerEvent:
        stage = changes.stages.get((task.job, task.stage))
        stage = stage or self._runtime.cluster.jobs.managers[task.job].stages[task.stage].record
        told = replies.task_to(task, stage.name, now, private=True)
        return pb.ManagerEvent(ended=told) if task.state.ended else pb.ManagerEvent(changed=told)

    def _grant(self, task: Task) -> pb.ManagerEvent:
        assert task.attempt
        stage = self._runtime.cluster.attempts.by_id[task.attempt.id].stage.spec.name
        grant = pb.Grant(id=task.attempt.id, stage=stage, index=task.index, node=task.attempt.node)
        return pb.ManagerEvent(grant=grant)


async def _caller(pieces: AsyncIterator[pb.Piece]) -> pb.Caller:
    first = await anext(pieces, pb.Piece())
    if not first.HasField("caller"):
        raise InvalidInput("a line's first piece must name its caller")
    first.caller.DiscardUnknownFields()
    return first.caller
