"""The calls of store.proto, made to whichever server leads."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from slacktide._formats.blobs import BlobLost, StoreFailed
from slacktide._host.home import split_address
from slacktide._rpc.channel import call_metadata, channel_options, channel_security
from slacktide._rpc.store_line import Interrupted
from slacktide.api.v1 import store_pb2 as pb
from slacktide.api.v1.store_pb2_grpc import StoreStub
from slacktide_nodeagent.membership import Membership
from slacktide_nodeagent.store.transport import Route

# How long a server that is away is waited for.
PATIENCE_SECONDS = 30.0
RETRY_SECONDS = 0.25
_CALL_SECONDS = 30.0
_DROP_SECONDS = 1.0
_AWAY = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED)


class StoreCalls:
    """It keeps a connection from its first call until `aclose`."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._channel: grpc.aio.Channel | None = None
        self._host = ""
        self._metadata: tuple[tuple[str, str], ...] = ()
        self._turn = 0

    async def aclose(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            await channel.close()

    async def begin_get(self, request: pb.BeginGetRequest) -> Route:
        return self._route(await self._call(lambda stub: stub.BeginGet, request))

    @contextlib.asynccontextmanager
    async def putting(self, request: pb.BeginPutRequest) -> AsyncIterator[Route]:
        """A route with no key means that nothing is to be written."""
        route = self._route(await self._call(lambda stub: stub.BeginPut, request))
        if not route.key:
            yield route
            return
        end = pb.EndPutRequest(ticket=route.ticket)
        try:
            yield route
        except BaseException:
            # This only frees its room sooner.
            with contextlib.suppress(StoreFailed, TimeoutError):
                async with asyncio.timeout(_DROP_SECONDS):
                    await self._call(lambda stub: stub.EndPut, end)
            raise
        end.whole = True
        await self._call(lambda stub: stub.EndPut, end)

    def _route(self, access: pb.BlobAccess) -> Route:
        secret, host = access.secret.hex(), self._host
        return Route(
            access.key, access.bytes, secret, access.folder, host, access.port, access.ticket
        )

    async def _call(self, method: Callable[[Any], Any], request: object) -> Any:
        give_up_at = time.monotonic() + PATIENCE_SECONDS
        while True:
            call = method(StoreStub(self._channel or await self._connect()))
            try:
                return await call(request, metadata=self._metadata, timeout=_CALL_SECONDS)
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.NOT_FOUND:
                    raise BlobLost(error.details()) from None
                if error.code() not in _AWAY:
                    raise StoreFailed(error.details()) from None
            self._turn += 1
            await self.aclose()
            if time.monotonic() > give_up_at:
                raise Interrupted("the server did not answer")
            await asyncio.sleep(RETRY_SECONDS)

    async def _connect(self) -> grpc.aio.Channel:
        credentials = await self._membership.credentials()
        address = credentials.addresses[self._turn % len(credentials.addresses)]
        self._host, self._metadata = split_address(address)[0], call_metadata(credentials)
        security, options = channel_security(credentials), channel_options(credentials)
        self._channel = grpc.aio.secure_channel(address, security, options)
        return self._channel
