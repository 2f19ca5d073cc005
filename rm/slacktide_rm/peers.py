"""This module tells callers where all the servers are, so that they find one added later."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from slacktide._rpc.channel import SERVERS_KEY
from slacktide_rm.access.guard import Context, Handler, wrapped


class Peers(grpc.aio.ServerInterceptor):
    """This interceptor, before the guard, lists the servers in trailers and streams' headers."""

    def __init__(self, addresses: list[str]) -> None:
        self._waiting: set[asyncio.Timeout] = set()
        self.announce(addresses)

    def announce(self, addresses: list[str]) -> None:
        """Streams and long polls end with the news, and their callers dial again."""
        self.addresses = addresses
        self._metadata = ((SERVERS_KEY, ",".join(addresses)),) if len(addresses) > 1 else ()
        while self._waiting:
            self._waiting.pop().reschedule(0)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        # The guard's refusals read no request, and a stranger is told nothing.
        is_admitted = handler is not None and handler.request_deserializer is not None
        return self._telling(handler) if is_admitted else handler

    def _telling(self, handler: Any) -> "Handler[Any, Any]":
        async def reply(request: object, context: Context) -> object:
            is_long_poll = getattr(request, "wait_seconds", 0)
            async with self._until_news(context) if is_long_poll else contextlib.nullcontext():
                response = await handler.unary_unary(request, context)
            context.set_trailing_metadata(self._metadata)
            return response

        async def stream(request: object, context: Context) -> None:
            async with self._until_news(context):
                await context.send_initial_metadata(self._metadata)
                await (handler.unary_stream or handler.stream_stream)(request, context)

        return wrapped(handler, reply, stream)

    @contextlib.asynccontextmanager
    async def _until_news(self, context: Context) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as ending:
                self._waiting.add(ending)
                yield
        except TimeoutError:
            code = grpc.StatusCode.UNAVAILABLE
            await context.abort(code, "the servers have changed", self._metadata)
        finally:
            self._waiting.discard(ending)
