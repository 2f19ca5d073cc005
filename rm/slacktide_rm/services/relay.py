"""The relay joins a task's stream to its program's, and passes pieces between them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

from slacktide._formats.units import format_size
from slacktide._rpc.relay import MAX_PIECE_BYTES
from slacktide.api.v1 import managers_pb2 as pb
from slacktide.errors import InvalidInput, Refused
from slacktide_rm.services.streams import Outbox

# In each direction. Beyond it the server stops reading, and gRPC holds the sender back.
_PIECES_UNDER_WAY = 2


class _End:
    """An end holds what waits to be written to one of a line's two streams."""

    def __init__(self) -> None:
        self.outbox = Outbox[pb.Piece]()
        self.room = asyncio.Semaphore(_PIECES_UNDER_WAY)

    async def serve(self, pieces: AsyncIterator[pb.Piece], far: "_End") -> AsyncGenerator[pb.Piece]:
        try:
            async with contextlib.aclosing(self.outbox.serve(far._take(pieces))) as outgoing:
                async for piece in outgoing:
                    yield piece
                    self.room.release()
        finally:
            far.outbox.close()

    async def _take(self, pieces: AsyncIterator[pb.Piece]) -> None:
        async for piece in pieces:
            if len(piece.data) > MAX_PIECE_BYTES:
                raise InvalidInput(f"a piece may hold at most {format_size(MAX_PIECE_BYTES)}")
            piece = pb.Piece(data=piece.data, more=piece.more)
            await self.room.acquire()
            self.outbox.send(piece)


class RelayLine:
    def __init__(self, attempt: int) -> None:
        self.attempt = attempt
        self.answered = False
        self.task, self.program = _End(), _End()

    def close(self) -> None:
        self.task.outbox.close()
        self.program.outbox.close()


class RelayLines:
    def __init__(self) -> None:
        self._lines: dict[int, dict[tuple[str, int], RelayLine]] = {}

    @contextlib.contextmanager
    def dialled(self, caller: pb.Caller) -> Iterator[RelayLine]:
        lines, task = self._lines.setdefault(caller.job, {}), (caller.stage, caller.index)
        if earlier := lines.get(task):
            earlier.close()
        line = lines[task] = RelayLine(caller.attempt)
        try:
            yield line
        finally:
            if lines.get(task) is line:
                del lines[task]
                if not lines:
                    del self._lines[caller.job]

    def answer(self, caller: pb.Caller) -> RelayLine:
        line = self._lines.get(caller.job, {}).get((caller.stage, caller.index))
        if line is None or line.answered or line.attempt != caller.attempt:
            raise Refused("that task is not calling")
        line.answered = True
        return line

    def hang_up(self, job: int) -> None:
        """Its tasks dial again, and so the program's next stream hears of them all."""
        for line in self._lines.get(job, {}).values():
            line.close()
