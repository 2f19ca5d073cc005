"""This service keeps a stream to each agent, which carries its reports and its orders."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import grpc
import structlog

from slacktide._protocol import wire
from slacktide._protocol.messages import Report
from slacktide.api.v1 import agents_pb2 as pb
from slacktide.api.v1 import agents_pb2_grpc
from slacktide.api.v1.consoles_pb2 import ConsoleCall
from slacktide.errors import AccessDenied, InvalidInput, Refused, Unreachable
from slacktide_rm.access.guard import AccessGuard, Context
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.instructions import AddressedOrders, Instructions
from slacktide_rm.runtime import Runtime
from slacktide_rm.services.streams import Outbox

# A node that says nothing for half its lease, or at least and at most this long, is cut off.
_SILENCE_SECONDS = (3.0, 10.0)
_STALL_SECONDS = 2.0
_LOG_QUERY_SECONDS = 5.0
# Heartbeats wait this long to share a step. So does news, once the cluster is large.
_STEP_DELAY_SECONDS = 0.05
_SMALL_CLUSTER, _LARGE_CLUSTER = 100, 2_000
# The answer to a report waits this long for orders to travel with. Clients hear of a result first.
_ANSWER_DELAY_SECONDS = 0.05

log = structlog.get_logger()


@dataclass(slots=True, eq=False)
class _Session:
    """This is one agent's stream."""

    name: str
    # The core that it joined, and its number there.
    cluster: Cluster
    connection: int
    heard_at: float
    welcomed: bool = False
    outbox: Outbox[pb.ServerMessage] = field(default_factory=Outbox)
    log_queries: dict[int, asyncio.Future[pb.LogData]] = field(default_factory=dict)

    def take_log(self, data: pb.LogData) -> None:
        if (answer := self.log_queries.get(data.query)) and not answer.done():
            answer.set_result(data)


class AgentsService(agents_pb2_grpc.AgentsServicer):
    def __init__(self, runtime: Runtime, guard: AccessGuard) -> None:
        self._runtime = runtime
        self._guard = guard
        self._sessions: dict[str, _Session] = {}
        self._answers: dict[_Session, AddressedOrders] = {}
        self._answers_due: asyncio.TimerHandle | None = None
        self._query_ids = itertools.count(1)

    async def Connect(
        self, request_iterator: AsyncIterator[pb.AgentMessage], context: Context
    ) -> AsyncIterator[pb.ServerMessage]:
        try:
            session = self._join(await context.read() or pb.AgentMessage(), context)
        except Refused as refusal:
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, str(refusal))
        try:
            replies = session.outbox.serve(self._receive(session, context))
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    yield reply
        finally:
            self._end(session, "its stream ended")

    async def read_log(
        self, node: str, query: pb.LogQuery, seconds: float = _LOG_QUERY_SECONDS
    ) -> pb.LogData | None:
        """None if the node is away, or does not answer."""
        session = self._sessions.get(node)
        if session is None or not session.welcomed:
            return None
        query.query = next(self._query_ids)
        answer = session.log_queries[query.query] = asyncio.Future[pb.LogData]()
        session.outbox.send(pb.ServerMessage(log=query))
        try:
            async with asyncio.timeout(seconds):
                return await answer
        except TimeoutError:
            return None
        finally:
            del session.log_queries[query.query]

    def tell(self, node: str, query: pb.LogQuery) -> None:
        """Nothing is sent if the node is away."""
        if (session := self._sessions.get(node)) and session.welcomed:
            session.outbox.send(pb.ServerMessage(log=query))

    def ring(self, node: str, call: ConsoleCall) -> bool:
        """False if the node is away."""
        if not ((session := self._sessions.get(node)) and session.welcomed):
            return False
        session.outbox.send(pb.ServerMessage(console=call))
        return True

    async def cut_off_the_silent(self) -> None:
        least, most = _SILENCE_SECONDS
        while True:
            began = self._runtime.now()
            await asyncio.sleep(1)
            if self._runtime.now() - began > _STALL_SECONDS:
                # The silence may be this server's own, with heartbeats waiting to be read.
                await asyncio.sleep(1)
            patience = min(max(self._runtime.config.node_lease_seconds / 2, least), most)
            since = self._runtime.now() - patience
            for session in [s for s in self._sessions.values() if s.heard_at < since]:
                self._end(session, "its heartbeats stopped")

    def prepare(self, instructions: Instructions) -> Callable[[], None]:
        return lambda: self._deliver(instructions)

    def reset(self) -> None:
        for session in list(self._sessions.values()):
            self._end(session, "the server is restarting")

    def _deliver(self, instructions: Instructions) -> None:
        for name, record in instructions.changes.nodes.items():
            if record and record.lost_at is not None:
                log.info("node gone", node=name)
        for name, orders in instructions.orders.items():
            session = self._sessions.get(name)
            if session is None or session.connection != orders.connection:
                continue
            session.welcomed = True
            if earlier := self._answers.pop(session, None):
                orders.forget += earlier.forget
                orders.acknowledged = max(orders.acknowledged, earlier.acknowledged)
            if orders.can_wait:
                self._answers[session] = orders
            else:
                self._send(session, orders)
        if self._answers and not self._answers_due:
            loop = asyncio.get_running_loop()
            self._answers_due = loop.call_later(_ANSWER_DELAY_SECONDS, self._send_answers)

    def _send_answers(self) -> None:
        answers, self._answers, self._answers_due = self._answers, {}, None
        for session, orders in answers.items():
            self._send(session, orders)

    def _send(self, session: _Session, orders: AddressedOrders) -> None:
        runtime = self._runtime
        for message in wire.write_orders(orders.message(runtime.epoch, runtime.incarnation)):
            session.outbox.send(message)
        if orders.dismiss:
            del self._sessions[session.name]
            session.outbox.close()

    def _join(self, first: pb.AgentMessage, context: Context) -> _Session:
        if not first.HasField("hello"):
            raise InvalidInput("an agent's stream must begin with Hello")
        hello = wire.read_hello(first.hello, self._runtime.incarnation)
        allowed = self._guard.caller(context).name
        if allowed not in ("", hello.name):
            raise AccessDenied(f"this token is for the node {allowed}, not {hello.name}")
        now = self._runtime.now()
        with self._runtime.event() as cluster:
            session = _Session(hello.name, cluster, cluster.members.join(hello, now), now)
        if earlier := self._sessions.get(hello.name):
            self._end(earlier, "it connected again")
        self._sessions[hello.name] = session
        log.info("node joined", node=hello.name, cores=hello.capacity.millicores / 1000)
        return session

    async def _receive(self, session: _Session, context: Context) -> None:
        members, reports = session.cluster.members, wire.ReportReader()
        while (message := await context.read()) is not grpc.aio.EOF and not session.outbox.closed:
            session.heard_at = now = self._runtime.now()
            if not message.HasField("report"):
                session.take_log(message.log)
            elif members.needs_report(session.name, now) or not reports.is_repeat(message.report):
                report = reports.read(message.report)
                with self._runtime.event(within=self._patience(report)) as cluster:
                    cluster.members.report(session.name, session.connection, report, now)
                if report.leaving:
                    await self._runtime.durable()

    def _patience(self, report: Report) -> float:
        """A large cluster has news all the time, and a commit for each report would take a core."""
        if not (report.attempts or report.leaving):
            return _STEP_DELAY_SECONDS
        nodes = len(self._sessions)
        return _STEP_DELAY_SECONDS * min(nodes / _LARGE_CLUSTER, 1) if nodes > _SMALL_CLUSTER else 0

    def _end(self, session: _Session, why: str) -> None:
        session.outbox.close(Unreachable(f"the connection of {session.name} was ended: {why}"))
        if self._sessions.get(session.name) is not session:
            return
        del self._sessions[session.name]
        log.info("node disconnected", node=session.name, cause=why)
        with self._runtime.event() as cluster:
            if cluster is session.cluster:
                cluster.members.disconnect(session.name, session.connection, self._runtime.now())
