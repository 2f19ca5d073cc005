"""Sends the logs that the server wants to keep to the store, one at a time.

A log's blob lists the unbroken stretches of each stream, by offset, and then holds their bytes.
"""

import asyncio
import contextlib
import io
from collections.abc import Callable, Mapping
from itertools import islice

import structlog

from slacktide._formats.blobs import StoreFailed, header, sealed_size
from slacktide._rpc.store_line import Interrupted
from slacktide.api.v1 import store_pb2 as pb
from slacktide_nodeagent.logs import Logs, Piece
from slacktide_nodeagent.membership import Membership
from slacktide_nodeagent.store import transport
from slacktide_nodeagent.store.calls import StoreCalls
from slacktide_nodeagent.threads import in_thread

log = structlog.get_logger()

# Between two logs on a busy node, so that a stream of them takes little from the tasks.
_PAUSE_SECONDS = 0.1
_LINGER_SECONDS = 2.0
_RETRY_SECONDS = 1.0
_TRIES = 5
_MAX_WAITING = 10_000


class LogUploads:
    def __init__(self, logs: Logs, membership: Membership, may_dawdle: Callable[[], bool]) -> None:
        self._logs = logs
        self._calls = StoreCalls(membership)
        self._may_dawdle = may_dawdle
        # The voucher for each attempt, oldest first.
        self._waiting: dict[int, str] = {}
        self._has_work, self._is_done = asyncio.Event(), asyncio.Event()
        self._is_done.set()
        self._trouble = ""

    @property
    def is_done(self) -> bool:
        return self._is_done.is_set()

    def take(self, vouchers: Mapping[int, str]) -> None:
        self._waiting.update(sorted(vouchers.items()))
        for oldest in list(islice(self._waiting, max(len(self._waiting) - _MAX_WAITING, 0))):
            del self._waiting[oldest]
        self._is_done.clear()
        self._has_work.set()

    async def finish(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._is_done.wait()
        except TimeoutError:
            log.warning("leaving with logs that are not in the store", logs=len(self._waiting))

    async def run(self) -> None:
        async with contextlib.aclosing(self._calls):
            while True:
                try:
                    async with asyncio.timeout(_LINGER_SECONDS):
                        await self._has_work.wait()
                except TimeoutError:
                    await self._calls.aclose()
                    await self._has_work.wait()
                while self._waiting:
                    await self._try(*next(iter(self._waiting.items())))
                    if self._waiting and self._may_dawdle():
                        await asyncio.sleep(_PAUSE_SECONDS)
                self._has_work.clear()
                self._is_done.set()

    async def _try(self, attempt: int, voucher: str) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                await self._upload(attempt, voucher)
            except (StoreFailed, OSError) as error:
                if tries_left and isinstance(error, Interrupted):
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                if self._trouble != str(error):
                    self._trouble = str(error)
                    log.warning("a log could not be stored", attempt=attempt, cause=self._trouble)
            break
        self._waiting.pop(attempt, None)

    async def _upload(self, attempt: int, voucher: str) -> None:
        streams = self._logs.pieces(attempt)
        pieces = [piece for stream in streams for piece in stream]
        listing = header(list(map(_stretches, streams)))
        size = sealed_size(len(listing) + sum(piece.end - piece.start for piece in pieces))
        request = pb.BeginPutRequest(log=voucher, bytes=size if pieces else 0)
        async with self._calls.putting(request) as route:
            if route.key:
                await in_thread(lambda: _send(route, listing, pieces))


def _stretches(pieces: list[Piece]) -> list[list[int]]:
    found: list[list[int]] = []
    for _, start, end in pieces:
        if found and found[-1][1] == start:
            found[-1][1] = end
        else:
            found.append([start, end])
    return found


def _send(route: transport.Route, listing: bytes, pieces: list[Piece]) -> None:
    with transport.writing(route, sync=False) as blob:
        blob.copy(io.BytesIO(listing).readinto, len(listing))
        for path, start, end in pieces:
            with io.FileIO(path) as file:
                if blob.copy(file.readinto, end - start) < end - start:
                    raise StoreFailed("it was cut short on the node")
