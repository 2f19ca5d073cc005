"""The keeper's end of a connection that leads to a console's client. It never blocks."""

import socket
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from slacktide_nodeagent.keeper.console_protocol import (
    LENGTHS,
    FromConsole,
    Opening,
    ToConsole,
    head_of,
    known_fields,
)
from slacktide_nodeagent.keeper.poller import Poller

_READ_BYTES = 256 * 1024
_BUFFER_BYTES = 2**20

Message = TypeVar("Message", Opening, ToConsole)


class ConsoleLine:
    def __init__(self, peer: socket.socket, poller: Poller) -> None:
        peer.setblocking(False)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self.is_closed = False
        self.on_ready: Callable[[], None] = lambda: None
        self._peer, self._poller = peer, poller
        self._received = bytearray()
        self._unsent: deque[memoryview] = deque()
        self._watch()

    @property
    def is_clear(self) -> bool:
        return not (self._unsent or self.is_closed)

    def exchange(self) -> None:
        """Writes and reads what it can. Frames that came before a close can still be taken."""
        self._flush()
        if not self.is_closed:
            try:
                data = self._peer.recv(_READ_BYTES)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            self._received += data
            if not data:
                self.close()

    def take(self, kind: type[Message]) -> tuple[Message, bytearray] | None:
        received = self._received
        if len(received) < LENGTHS.size:
            return None
        text_bytes, data_bytes = LENGTHS.unpack_from(received)
        middle = LENGTHS.size + text_bytes
        if len(received) < (end := middle + data_bytes):
            return None
        frame = kind(**known_fields(kind, received[LENGTHS.size : middle])), received[middle:end]
        del received[:end]
        return frame

    def send(self, message: FromConsole, data: bytes = b"") -> None:
        self._unsent += map(memoryview, filter(None, (head_of(message, len(data)), data)))
        self._flush()

    def close_with(self, answer: FromConsole) -> None:
        """It is the line's only frame, so the socket has room for it."""
        self.send(answer)
        self.close()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._poller.ignore(self._peer.fileno())
            self._peer.close()

    def _flush(self) -> None:
        if self.is_closed or not self._unsent:
            return
        try:
            sent = self._peer.sendmsg(self._unsent)
        except BlockingIOError:
            sent = 0
        except OSError:
            # The read that follows notices it, after any last words.
            sent = sum(map(len, self._unsent))
        while self._unsent and sent >= len(self._unsent[0]):
            sent -= len(self._unsent.popleft())
        if sent:
            self._unsent[0] = self._unsent[0][sent:]
        self._watch()

    def _watch(self) -> None:
        descriptor = self._peer.fileno()
        self._poller.want(descriptor, lambda: self.on_ready(), read=True, write=bool(self._unsent))
