"""The uplink keeps one stream open to the RM, for as long as the agent runs."""

import asyncio
import contextlib
import itertools
import random
from typing import Protocol

import grpc
import structlog

from slacktide._host.home import Credentials, remember_servers
from slacktide._rpc.channel import call_metadata, channel_options, channel_security, servers_in
from slacktide.api.v1 import agents_pb2 as pb
from slacktide.api.v1 import agents_pb2_grpc
from slacktide.errors import AccessDenied, Refused
from slacktide_nodeagent.membership import Membership
from slacktide_nodeagent.own_address import own_address

log = structlog.get_logger()

_WELCOME_SECONDS = 30
_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 1.0
# To size its window, gRPC would answer orders with pings, which wake both ends again.
_FIXED_WINDOW: list[tuple[str, int | str]] = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2**20),
]
# The server ends a stream without an error only once it has committed the node's removal.
_DISMISSED = "the server closed the stream"
_DENIALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
_REFUSALS = (grpc.StatusCode.ALREADY_EXISTS, grpc.StatusCode.INVALID_ARGUMENT)


class Speaker(Protocol):
    """This is the side of the agent that the RM talks to."""

    @property
    def may_connect(self) -> bool: ...
    def hello(self) -> pb.AgentMessage: ...
    def hear(self, message: pb.ServerMessage) -> None: ...
    def next_message(self) -> pb.AgentMessage | None: ...
    def stream_closed(self, *, dismissed: bool) -> None: ...


class Uplink:
    def __init__(self, speaker: Speaker, membership: Membership) -> None:
        # The credentials and the address of the stream that was last welcomed, while it lasts.
        self.server: tuple[Credentials, str] | None = None
        self._speaker = speaker
        self._membership = membership
        self._something_to_say = asyncio.Event()
        self._stream: asyncio.Task[str] | None = None
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self.own_address = ""
        self._last_trouble: dict[str, str] = {}

    def wake(self) -> None:
        self._something_to_say.set()

    def hang_up(self) -> None:
        if self._stream:
            self._stream.cancel()

    async def run(self) -> None:
        """Ends only by raising, when the RM refuses this node or is too old for it."""
        for turn in itertools.count():
            credentials = await self._membership.credentials()
            if self._speaker.may_connect:
                await self._connect(
                    credentials, credentials.addresses[turn % len(credentials.addresses)]
                )
            # A random wait, so that a restarted RM is not met by every agent at once.
            await asyncio.sleep(self._retry_seconds * random.uniform(0.5, 1))
            self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)

    async def _connect(self, credentials: Credentials, address: str) -> None:
        self._stream = stream = asyncio.create_task(self._converse(credentials, address))
        trouble = None
        try:
            await asyncio.wait([stream])
            trouble = None if stream.cancelled() else stream.result()
        finally:
            stream.cancel()
            self.server = None
            self._speaker.stream_closed(dismissed=trouble == _DISMISSED)
        if trouble and self._speaker.may_connect and trouble != self._last_trouble.get(address):
            self._last_trouble[address] = trouble
            log.warning("no connection to the server; will keep trying", at=address, cause=trouble)

    async def _converse(self, credentials: Credentials, address: str) -> str:
        """Returns why the stream ended."""
        self.own_address = await own_address(address)
        security, options = channel_security(credentials), channel_options(credentials)
        async with grpc.aio.secure_channel(address, security, options + _FIXED_WINDOW) as channel:
            call = agents_pb2_grpc.AgentsStub(channel).Connect(metadata=call_metadata(credentials))
            try:
                async with asyncio.TaskGroup() as group:
                    writer = group.create_task(self._write(call))
                    failure = await self._read(call, address, credentials)
                    writer.cancel()
            finally:
                call.cancel()
        if isinstance(failure, str):
            return failure
        if isinstance(failure, Refused):
            raise failure
        if failure.code() in _DENIALS:
            raise AccessDenied(
                f"the server at {address} refused the token in {self._membership.path} "
                f"({failure.details()}): start the agent with --join and a new invite"
            )
        if failure.code() in _REFUSALS:
            raise Refused(f"the server at {address} refused this node: {failure.details()}")
        return failure.details() or failure.code().name

    async def _read(
        self,
        call: "grpc.aio.StreamStreamCall[pb.AgentMessage, pb.ServerMessage]",
        address: str,
        credentials: Credentials,
    ) -> grpc.aio.AioRpcError | Refused | str:
        token = credentials.token
        try:
            async with asyncio.timeout(_WELCOME_SECONDS):
                message = await call.read()
            if isinstance(message, pb.ServerMessage):
                self._retry_seconds = _FIRST_RETRY_SECONDS
                servers = servers_in(await call.initial_metadata())
                if servers is not None and remember_servers(self._membership.path, token, servers):
                    # How soon a channel gives up on its server depends on whether there is another.
                    return "the servers have changed"
                self._last_trouble.clear()
                self.server = credentials, address
                log.info("connected", server=address)
            while isinstance(message, pb.ServerMessage):
                self._speaker.hear(message)
                message = await call.read()
        except grpc.aio.AioRpcError as error:
            return error
        except TimeoutError:
            return "the server did not answer"
        except Refused as refusal:
            return refusal
        return _DISMISSED

    async def _write(
        self, call: "grpc.aio.StreamStreamCall[pb.AgentMessage, pb.ServerMessage]"
    ) -> None:
        # The reader learns why the stream broke.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            # Connecting can take long, and the Hello must say how things stand when it is sent.
            await call.wait_for_connection()
            await call.write(self._speaker.hello())
            while True:
                await self._something_to_say.wait()
                self._something_to_say.clear()
                while message := self._speaker.next_message():
                    await call.write(message)
