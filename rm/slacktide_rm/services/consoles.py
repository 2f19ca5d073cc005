"""This service joins a client's stream to a node's. It keeps nothing that a restart could lose."""

import asyncio
import contextlib
import hmac
import secrets
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field

import grpc

from slacktide._formats.units import format_size
from slacktide._rpc.task_login import MAX_CONSOLE_MESSAGE_BYTES
from slacktide.api.v1 import consoles_pb2 as pb
from slacktide.api.v1 import consoles_pb2_grpc
from slacktide.api.v1.files_pb2 import HeldAttempt
from slacktide.errors import AccessDenied, InvalidInput, NotFound, Refused, Unreachable
from slacktide_rm.access import callers
from slacktide_rm.access.guard import AccessGuard, Context, secret_of
from slacktide_rm.access.task_tokens import TaskTokens
from slacktide_rm.core.attempts.live import LiveAttempt
from slacktide_rm.core.nodes.membership import Member
from slacktide_rm.runtime import Runtime, wait_for
from slacktide_rm.services import console_places, lookup
from slacktide_rm.services.agents import AgentsService

_ANSWER_SECONDS = 10.0
_START_SECONDS = 20.0
# What writing to a stream raises once its other end has gone.
_BROKEN = (grpc.aio.BaseError, asyncio.InvalidStateError)


@dataclass(slots=True)
class _Call:
    """This is a client's stream, and the node's once that has answered."""

    client: Context
    node: asyncio.Future[Context] = field(default_factory=asyncio.Future)
    over: asyncio.Event = field(default_factory=asyncio.Event)

    async def carry(self, passing: Coroutine[None, None, None]) -> None:
        """The end of either direction ends both."""
        task = asyncio.create_task(passing)
        task.add_done_callback(lambda _: self.over.set())
        try:
            await self.over.wait()
            if task.done():
                with contextlib.suppress(*_BROKEN):
                    task.result()
        finally:
            task.cancel()


class ConsolesService(consoles_pb2_grpc.ConsolesServicer):
    def __init__(
        self, runtime: Runtime, guard: AccessGuard, tokens: TaskTokens, agents: AgentsService
    ) -> None:
        self._runtime, self._guard, self._tokens, self._agents = runtime, guard, tokens, agents
        self._calls: dict[str, _Call] = {}

    async def Locate(self, request: pb.LocateRequest, context: Context) -> pb.ConsolePlace:
        runtime, own = self._runtime, self._check(request.job, context, "exec")
        if request.of_command:
            with runtime.watch(request.job) as changed:
                if not (attempt := console_places.attempt_of_command(runtime, request.job)):
                    await wait_for(changed, _START_SECONDS)
                    attempt = console_places.attempt_of_command(runtime, request.job)
        else:
            attempt = console_places.attempt_for_guest(runtime, request, own)
            if attempt.started_at is None:
                # Or a restart of the server could give this attempt's id to another user's task.
                await runtime.durable()
        if not attempt:
            return pb.ConsolePlace()
        place = pb.ConsolePlace(job=request.job, attempt=attempt.id, node=attempt.node)
        place.signature = self._signature(place)
        return place

    # These two write their replies themselves, which the generated types do not foresee.
    async def Attach(  # type: ignore[override]
        self, request_iterator: AsyncIterator[pb.ToConsole], context: Context
    ) -> None:
        first = await context.read() or pb.ToConsole()
        place = first.attach.place
        if not hmac.compare_digest(place.signature.encode(), self._signature(place).encode()):
            raise NotFound("this cluster does not know that task")
        self._check(place.job, context, "attach")
        _check_size(first)
        name, call = secrets.token_hex(16), _Call(context)
        self._calls[name] = call
        try:
            member = self._ring(place, name)
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    node = await call.node
            except TimeoutError:
                if member.mismatch and first.attach.HasField("start"):
                    raise Refused(f"{place.node} does not answer: {member.mismatch}") from None
                raise Unreachable(f"the node {place.node} does not answer") from None
            await call.carry(_pass_to_node(first, call, node))
        finally:
            call.over.set()
            self._calls.pop(name, None)

    async def Accept(  # type: ignore[override]
        self, request_iterator: AsyncIterator[pb.FromConsole], context: Context
    ) -> None:
        first = await context.read() or pb.FromConsole()
        # Only the node that was rung knows the name.
        if not (call := self._calls.pop(first.call, None)) or call.node.done():
            raise NotFound("nobody is calling")
        call.node.set_result(context)
        await call.carry(_pass_to_client(context, call.client))

    async def LendToken(self, request: pb.LendTokenRequest, context: Context) -> pb.LentToken:
        held = HeldAttempt(incarnation=request.incarnation, attempt=request.attempt)
        callers.held_attempt(self._guard.caller(context), held, self._runtime)
        return pb.LentToken(token=self._tokens.lend(request.attempt))

    def _check(self, job: int, context: Context, action: str) -> LiveAttempt | None:
        """Returns the caller's attempt, if the caller is a task."""
        if own := self._tokens.holder(secret_of(context.invocation_metadata())):
            if own.manager.record.id != job:
                raise AccessDenied(f"a task of job {own.manager.record.id} cannot enter job {job}")
            return own
        record = lookup.current_record(self._runtime, job)
        callers.check_owns(self._guard.caller(context), record, action)
        return None

    def _signature(self, place: pb.ConsolePlace) -> str:
        return self._tokens.signature("place", place.job, place.attempt, place.node)

    def _ring(self, place: pb.ConsolePlace, name: str) -> Member:
        cluster = self._runtime.cluster
        member = cluster.members.by_name.get(place.node)
        if not (member and member.node):
            raise Refused(f"the node {place.node} is gone")
        is_over = place.attempt not in cluster.attempts.by_id
        call = pb.ConsoleCall(call=name, attempt=place.attempt, is_over=is_over)
        if not self._agents.ring(place.node, call):
            raise Unreachable(f"the node {place.node} is away")
        return member


def _check_size(message: pb.ToConsole) -> None:
    if message.ByteSize() > MAX_CONSOLE_MESSAGE_BYTES:
        limit = format_size(MAX_CONSOLE_MESSAGE_BYTES)
        raise InvalidInput(f"a command and its variables may take at most {limit}")


async def _pass_to_node(message: pb.ToConsole, call: _Call, node: Context) -> None:
    while message:
        _check_size(message)
        try:
            await node.write(message)
        except _BROKEN:
            # The node's last words may still be on their way to the client.
            await call.over.wait()
        message = await call.client.read()


async def _pass_to_client(node: Context, client: Context) -> None:
    while message := await node.read():
        await client.write(message)
