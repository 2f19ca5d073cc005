"""Carries messages between a managed job's program and one of its tasks, through the server."""

import io
import queue
from collections.abc import Callable, Iterator

from slacktide._rpc.connection import Connection
from slacktide.api.v1 import managers_pb2 as pb
from slacktide.api.v1.managers_pb2_grpc import ManagersStub

MAX_PIECE_BYTES = 2**18

_Content = bytes | bytearray


class WorkerLine:
    """A line carries whole messages of any size. It opens when `dial` or `answer` is read."""

    def __init__(self, connection: Connection, caller: pb.Caller) -> None:
        self.caller = caller
        self._connection = connection
        self._outgoing = queue.SimpleQueue[_Content | Callable[[], bytes] | None]()

    def send(self, message: _Content | Callable[[], bytes]) -> None:
        """A function is called on the line's own thread, when its turn comes, for the message."""
        self._outgoing.put(message)

    def close(self) -> None:
        """Closes the line after what has been sent so far."""
        self._outgoing.put(None)

    def dial(self) -> Iterator[bytes]:
        return self._joined(self._connection.converse(ManagersStub, lambda m: m.Dial, self._cut()))

    def answer(self) -> Iterator[bytes]:
        pieces = self._connection.converse(ManagersStub, lambda m: m.Answer, self._cut())
        return self._joined(pieces)

    def _cut(self) -> Iterator[pb.Piece]:
        yield pb.Piece(caller=self.caller)
        while (item := self._outgoing.get()) is not None:
            message = item() if callable(item) else item
            for start in range(0, len(message), MAX_PIECE_BYTES):
                end = start + MAX_PIECE_BYTES
                yield pb.Piece(data=bytes(message[start:end]), more=end < len(message))
            # Or a large one would stay in memory until the next.
            del item, message

    def _joined(self, pieces: Iterator[pb.Piece]) -> Iterator[bytes]:
        received = io.BytesIO()
        try:
            for piece in pieces:
                received.write(piece.data)
                if not piece.more:
                    yield _emptied(received)
        finally:
            self.close()


def _emptied(buffer: io.BytesIO) -> bytes:
    """Its content, which is neither copied nor kept."""
    content = buffer.getvalue()
    buffer.seek(0)
    buffer.truncate()
    return content
