"""This is the sending half of a two-way stream."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from typing import Generic, TypeVar

from slacktide.errors import Unreachable

MAX_UNSENT = 100_000

M = TypeVar("M")


class Outbox(Generic[M]):
    """An outbox is a queue that one coroutine writes out, as concurrent writes kill a stream."""

    def __init__(self) -> None:
        self.closed = False
        self._queue: asyncio.Queue[M | BaseException | None] = asyncio.Queue()

    def send(self, message: M) -> None:
        if self._queue.qsize() >= MAX_UNSENT:
            self.close(Unreachable(f"more than {MAX_UNSENT:,} messages were left unread"))
        if not self.closed:
            self._queue.put_nowait(message)

    def close(self, error: BaseException | None = None) -> None:
        if not self.closed:
            self.closed = True
            self._queue.put_nowait(error)

    async def serve(self, receiving: Coroutine[None, None, None]) -> AsyncGenerator[M]:
        """Yield what is sent while `receiving` runs. Its end, or its error, ends the stream."""
        receiver = asyncio.create_task(receiving)
        receiver.add_done_callback(lambda t: self.close(None if t.cancelled() else t.exception()))
        try:
            while (item := await self._queue.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                yield item
        finally:
            self.closed = True
            receiver.cancel()
