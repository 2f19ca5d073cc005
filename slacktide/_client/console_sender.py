"""Holds what a client has to say to a console, until the console has confirmed it."""

import threading
from collections import deque
from collections.abc import Iterator

from slacktide.api.v1 import consoles_pb2 as pb

_PIECE_BYTES = 512 * 1024
# With few pieces under way, the source's pipe fills and each piece is large.
_MOST_PIECES = 6
# The console is told of output that was passed on after this many pieces or bytes. Both are well
# within the least that it sends unasked. It confirms input after as many bytes.
_CONFIRM_PIECES, _CONFIRM_BYTES = 4, 16 * 1024


class ConsoleSender:
    """Any thread may call this, and so may a signal handler."""

    def __init__(self) -> None:
        lock = threading.RLock()
        self._has_news, self._has_room = threading.Condition(lock), threading.Condition(lock)
        # All of a message but its input.
        self._state = pb.ToConsole()
        self._is_due = False
        self._stream = 0
        # Pieces of input with their offsets. An empty one is the end.
        self._unsent: deque[tuple[int, bytes]] = deque()
        self._unconfirmed: deque[tuple[int, bytes]] = deque()
        self._input_bytes = self._input_taken = self._input_limit = 0
        self._untold_pieces = self._untold_bytes = 0

    def messages(self, attach: pb.AttachRequest) -> Iterator[pb.ToConsole]:
        """Those of a new stream, which begins with all that has not been confirmed."""
        with self._has_news:
            self._unsent.extendleft(reversed(self._unconfirmed))
            self._unconfirmed.clear()
            first = pb.ToConsole(attach=attach)
            first.MergeFrom(self._state)
            return self._messages(first, self._stream)

    def end_stream(self) -> None:
        with self._has_news:
            self._stream += 1
            self._has_news.notify_all()

    def note(self, told: pb.FromConsole) -> None:
        with self._has_news:
            pieces, state = self._unconfirmed, self._state
            while pieces and pieces[0][1] and pieces[0][0] + len(pieces[0][1]) <= told.input_taken:
                pieces.popleft()
            if (taken := told.signals_taken - state.earlier_signals) > 0:
                del state.signals[:taken]
                state.earlier_signals += taken
            self._input_taken, self._input_limit = told.input_taken, told.input_limit
            if self._room:
                self._has_room.notify()

    def wait_for_room(self) -> int:
        """How much input may be added. 0 after a hang-up."""
        with self._has_room:
            self._has_room.wait_for(lambda: self._room or self._state.hang_up)
            return 0 if self._state.hang_up else self._room

    def add_input(self, data: bytes) -> None:
        with self._has_news:
            self._unsent.append((self._input_bytes, data))
            self._input_bytes += len(data)
            self._has_news.notify_all()

    def confirm(self, output_bytes: int) -> None:
        with self._has_news:
            self._state.output_taken += output_bytes
            self._untold_pieces += 1
            self._untold_bytes += output_bytes
            if self._untold_pieces >= _CONFIRM_PIECES or self._untold_bytes >= _CONFIRM_BYTES:
                self._say_so()

    def stop_reading(self, stream: int) -> None:
        with self._has_news:
            self._state.unread.append(stream)
            self._say_so()

    def signal(self, number: int) -> None:
        with self._has_news:
            self._state.signals.append(number)
            self._say_so()

    def resize(self, rows: int, columns: int) -> None:
        with self._has_news:
            self._state.rows, self._state.columns = rows, columns
            self._say_so()

    def hang_up(self) -> None:
        with self._has_news:
            self._state.hang_up = True
            self._has_room.notify()
            self._say_so()

    @property
    def _room(self) -> int:
        is_many = len(self._unsent) + len(self._unconfirmed) >= _MOST_PIECES
        if is_many and self._input_bytes - self._input_taken >= _CONFIRM_BYTES:
            return 0
        return max(min(self._input_limit - self._input_bytes, _PIECE_BYTES), 0)

    def _say_so(self) -> None:
        self._is_due = True
        self._has_news.notify_all()

    def _messages(self, message: pb.ToConsole, stream: int) -> Iterator[pb.ToConsole]:
        while True:
            yield message
            with self._has_news:
                while stream == self._stream and not (self._is_due or self._unsent):
                    self._has_news.wait()
                if stream != self._stream:
                    return
                self._is_due, self._untold_pieces, self._untold_bytes = False, 0, 0
                message = pb.ToConsole()
                message.MergeFrom(self._state)
                if self._unsent:
                    self._unconfirmed.append(self._unsent.popleft())
                    message.offset, message.data = self._unconfirmed[-1]
                    message.input_ends = not self._unconfirmed[-1][1]
