"""This passes each console's messages between the RM and the keeper, and keeps none of them."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Callable, Coroutine
from dataclasses import asdict
from typing import Any

import grpc

from slacktide._host.home import Credentials
from slacktide._rpc.channel import call_metadata, channel_options, channel_security
from slacktide.api.v1 import consoles_pb2 as pb
from slacktide.api.v1.consoles_pb2_grpc import ConsolesStub
from slacktide_nodeagent.core.node import NodeCore
from slacktide_nodeagent.keeper import console_protocol, protocol
from slacktide_nodeagent.keeper.connection import credentials_of
from slacktide_nodeagent.keeper.console_protocol import FromConsole, GuestOrder, Opening, ToConsole
from slacktide_nodeagent.keeper_link import KeeperLink
from slacktide_nodeagent.workdir import WorkDir

_TICK_SECONDS = 5.0
# A client that stays away for this long, or for two leases if that is longer, is given up.
PATIENCE_SECONDS = 300.0
_CALL_SECONDS = 10.0
_BUFFER_BYTES = 2**20
_BROKEN = (grpc.aio.AioRpcError, asyncio.InvalidStateError, OSError, EOFError)
_OLD_KEEPER = "its node's keeper is of an older release, and can start nothing inside a task"


class ConsoleRelay:
    def __init__(
        self,
        work: WorkDir,
        node: NodeCore,
        keeper: KeeperLink,
        server: Callable[[], tuple[Credentials, str] | None],
    ) -> None:
        """`server` gives the credentials and the address with which the agent is connected."""
        self.lease_seconds = 0.0
        self._work, self._node, self._keeper, self._server = work, node, keeper, server
        self._channel: grpc.aio.Channel | None = None
        self._dialled: tuple[Credentials, str] | None = None
        self._listener: asyncio.Server | None = None
        self._running: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        try:
            while True:
                await self.listen()
                await asyncio.sleep(_TICK_SECONDS)
                if self._node.connected:
                    patience = max(PATIENCE_SECONDS, 2 * self.lease_seconds)
                    self._keeper.send(protocol.CountAbsence(_TICK_SECONDS, patience))
        finally:
            for task in self._running:
                task.cancel()
            if self._listener:
                self._listener.close()
            if self._channel:
                await self._channel.close()

    async def listen(self) -> None:
        """The socket stays when the agent goes, so that a task knows to wait for the next."""
        path = self._work.task_socket
        if self._listener and path.exists():
            return
        draft = path.with_suffix(".new")
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            draft.unlink(missing_ok=True)
            with protocol.socket_address(draft) as address:
                listener.bind(address)
            draft.chmod(0o666)
            draft.replace(path)
            if self._listener:
                self._listener.close()
            self._listener = await asyncio.start_unix_server(
                lambda _, task: self._run(self._lend_token(task)),
                sock=listener,
                backlog=socket.SOMAXCONN,
            )
            stack.pop_all()

    def answer(self, call: pb.ConsoleCall) -> None:
        self._run(self._relay(call))

    @property
    def _keeper_has_no_consoles(self) -> bool:
        path = self._work.state / console_protocol.SOCKET_NAME
        return self._node.keeper_is_outdated and not path.exists()

    def _run(self, work: Coroutine[None, None, None]) -> None:
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._running.discard)

    def _stub(self) -> tuple[Any, Credentials]:
        """A channel of its own keeps bulk data from holding up heartbeats."""
        if not (server := self._server()):
            raise ConnectionError
        if server is not self._dialled or not self._channel:
            if self._channel:
                # Its streams may be sound, but their clients attach again anyway.
                self._run(self._channel.close())
            credentials, address = self._dialled = server
            security, options = channel_security(credentials), channel_options(credentials)
            self._channel = grpc.aio.secure_channel(address, security, options)
        return ConsolesStub(self._channel), server[0]

    async def _relay(self, ring: pb.ConsoleCall) -> None:
        """Whatever breaks, the client attaches again."""
        with contextlib.suppress(*_BROKEN), contextlib.ExitStack() as stack:
            stub, credentials = self._stub()
            call = stub.Accept(metadata=call_metadata(credentials))
            stack.callback(call.cancel)
            await call.write(pb.FromConsole(call=ring.call))
            if not (first := await call.read()):
                return
            if self._keeper_has_no_consoles:
                await call.write(pb.FromConsole(failure=_OLD_KEEPER))
                await call.done_writing()
                await call.code()
                return
            reader, writer = await self._open(_opening(ring, first.attach))
            stack.callback(writer.close)
            stack.callback(asyncio.create_task(_pass_to_server(reader, call)).cancel)
            await _pass_to_keeper(first, call, writer)

    async def _open(self, opening: Opening) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        with protocol.socket_address(self._work.state / console_protocol.SOCKET_NAME) as address:
            reader, writer = await asyncio.open_unix_connection(address, limit=_BUFFER_BYTES)
        peer = writer.get_extra_info("socket")
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        writer.write(console_protocol.head_of(opening))
        return reader, writer

    async def _lend_token(self, task: asyncio.StreamWriter) -> None:
        """No answer means that the task should ask again."""
        with contextlib.closing(task), contextlib.suppress(*_BROKEN):
            pid, uid = credentials_of(task.get_extra_info("socket"))
            lent = None
            # A process in another PID namespace has none here.
            if pid and not self._keeper_has_no_consoles and (key := await self._task_of(pid, uid)):
                stub, credentials = self._stub()
                request = pb.LendTokenRequest(incarnation=self._node.incarnation, attempt=int(key))
                reply = await stub.LendToken(
                    request, metadata=call_metadata(credentials), timeout=_CALL_SECONDS
                )
                lent = asdict(credentials) | {"token": reply.token}
            task.write(json.dumps({"credentials": lent}).encode())

    async def _task_of(self, pid: int, uid: int) -> str:
        reader, writer = await self._open(Opening(pid=pid, uid=uid))
        with contextlib.closing(writer):
            writer.write(console_protocol.head_of(ToConsole()))
            return (await _read_frame(reader)).detail


def _fields(message: object, kind: type[Any]) -> dict[str, Any]:
    """Those that the keeper's class of the same name has, as JSON can hold them."""
    values = {name: getattr(message, name) for name in kind.__match_args__}
    return {name: _plain(value) for name, value in values.items()}


def _plain(value: Any) -> object:
    if isinstance(value, int | str):
        return value
    return dict(value) if hasattr(value, "items") else list(value)


def _opening(ring: pb.ConsoleCall, attach: pb.AttachRequest) -> Opening:
    starts = attach.console and attach.start.command
    start = _fields(attach.start, GuestOrder) if starts else None
    return Opening(str(ring.attempt), attach.console, start, ring.is_over)


async def _read_frame(reader: asyncio.StreamReader) -> pb.FromConsole:
    lengths = console_protocol.LENGTHS
    text_bytes, data_bytes = lengths.unpack(await reader.readexactly(lengths.size))
    fields = console_protocol.known_fields(FromConsole, await reader.readexactly(text_bytes))
    return pb.FromConsole(data=await reader.readexactly(data_bytes), **fields)


async def _pass_to_server(reader: asyncio.StreamReader, call: Any) -> None:
    with contextlib.suppress(*_BROKEN):
        while True:
            await call.write(await _read_frame(reader))
    with contextlib.suppress(*_BROKEN):
        await call.done_writing()


async def _pass_to_keeper(message: pb.ToConsole, call: Any, writer: asyncio.StreamWriter) -> None:
    """It reads to the stream's end, so that the keeper's last words are passed on."""
    while message:
        if not writer.is_closing():
            data = message.data
            head = console_protocol.head_of(ToConsole(**_fields(message, ToConsole)), len(data))
            writer.writelines((head, data))
            with contextlib.suppress(OSError):
                await writer.drain()
        message = await call.read()
