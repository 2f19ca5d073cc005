"""A server on a shared journal stands by, leads while it has the lease, and stands by again."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc
import structlog

from slacktide._rpc.channel import NO_DATABASE, NOT_LEADING_KEY, STANDING_BY
from slacktide_rm.access.guard import Context
from slacktide_rm.journal import JournalError
from slacktide_rm.journal.lease import SECONDS, LeaderLease

_TRY_EVERY_SECONDS = 0.25
_RENEW_EVERY_SECONDS = 0.5
_PAUSE_AFTER_FAILURE_SECONDS = 1.0
# A leader whose event loop has not turned for this many renewals is hung.
_HUNG_RENEWALS = 120

T = TypeVar("T")
log = structlog.get_logger()


class Standby(grpc.aio.ServerInterceptor):
    """The standby competes for the lease. Meanwhile it refuses calls, and sends callers on."""

    def __init__(self, lease: LeaderLease, stop: asyncio.Event) -> None:
        self._lease = lease
        self._stop = stop
        self._thread = ThreadPoolExecutor(1, "lease")
        self._trouble = ""

    async def intercept_service(self, continuation: object, handler_call_details: object) -> Any:
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def take_turns(self, lead: Callable[[int], Awaitable[None]]) -> None:
        """`lead` gets the epoch, and is cancelled when the lease is lost."""
        try:
            while epoch := await self._win():
                await self._term(lead(epoch))
        finally:
            with contextlib.suppress(JournalError):
                await self._call(self._lease.resign)
            self._thread.shutdown()

    async def _win(self) -> int | None:
        """None if the server is told to stop first."""
        said = None
        while not self._stop.is_set():
            try:
                epoch, self._trouble = await self._call(self._lease.take), ""
            except JournalError as error:
                epoch, self._trouble = None, str(error)
            if epoch:
                return epoch
            if said != self._trouble:
                said = self._trouble
                log.info("standing by", cause=said or "another server leads")
            await asyncio.sleep(_TRY_EVERY_SECONDS)
        return None

    async def _term(self, leading: Awaitable[None]) -> None:
        over, loop = threading.Event(), asyncio.get_running_loop()
        keeping = self._call(lambda: self._keep(over, loop))
        term = asyncio.ensure_future(leading)
        both: list[asyncio.Future[Any]] = [term, keeping]
        try:
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
            if term.done():
                term.result()
            else:
                log.warning("no longer leading", cause=keeping.result())
                term.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await term
        except JournalError as error:
            log.error("no longer leading", cause=str(error))
            self._trouble = str(error)
            over.set()
            # The fault may be this server's own, so let another go first.
            with contextlib.suppress(JournalError):
                await self._call(self._lease.resign)
            await asyncio.sleep(_PAUSE_AFTER_FAILURE_SECONDS)
        finally:
            over.set()

    def _keep(self, over: threading.Event, loop: asyncio.AbstractEventLoop) -> str:
        """Returns why it was lost. A thread renews it, so that a busy event loop does not."""
        turned, unanswered, renewed_at = threading.Event(), 0, time.monotonic()
        while not over.wait(_RENEW_EVERY_SECONDS):
            unanswered = 0 if turned.is_set() else unanswered + 1
            if unanswered > _HUNG_RENEWALS:
                log.error("the server is hung, and exits so that another can take over")
                os._exit(1)
            turned.clear()
            loop.call_soon_threadsafe(turned.set)
            began = time.monotonic()
            try:
                if not self._lease.renew():
                    return "another server has taken over"
                renewed_at = began
            except JournalError as error:
                if time.monotonic() > renewed_at + SECONDS:
                    self._trouble = str(error)
                    return str(error)
        return ""

    def _call(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def _refuse(self, _requests: object, context: Context) -> None:
        """No token has been checked, so the cause stays in the log."""
        state = NO_DATABASE if self._trouble else STANDING_BY
        await context.abort(
            grpc.StatusCode.UNAVAILABLE, f"this server {state}", ((NOT_LEADING_KEY, state),)
        )
