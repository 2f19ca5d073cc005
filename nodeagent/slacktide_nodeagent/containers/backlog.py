"""This module holds a container's output between the engine and a reader that may be slow.

Two seconds after a container exits, the engine drops whatever output it has not yet handed over.
So the engine must never be kept waiting. A slow reader has the container paused instead.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator

# Bytes of standard output, or of standard error.
Piece = tuple[bytes | None, bytes | None]

_RESUME_BYTES = 2 * 2**20
_PAUSE_BYTES = 8 * 2**20
# For what arrives before the engine has paused the container.
_MAX_BYTES = 128 * 2**20
# What even the shortest piece takes in memory.
_PIECE_BYTES = 128
_HARMLESS_WAIT_SECONDS = 1.0


class OutputBuffer:
    """This is a buffer of output that one thread fills, and another iterates over."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` follows each change of `is_long`."""
        self.is_long = False
        self.held_up_the_engine = False
        self._on_change = on_change
        self._pieces: deque[Piece] = deque()
        self._size = 0
        self._is_complete = False
        self._failure: Exception | None = None
        self._changed = threading.Condition()

    def fill(self, output: Iterable[Piece]) -> None:
        try:
            for piece in output:
                with self._changed:
                    self._pieces.append(piece)
                    self._grow(_size_of(piece))
                    if not self._changed.wait_for(self._has_room, _HARMLESS_WAIT_SECONDS):
                        self.held_up_the_engine = True
                        self._changed.wait_for(self._has_room)
        except Exception as error:
            self._failure = error
        with self._changed:
            self._is_complete = True
            self._changed.notify()

    def __iter__(self) -> Iterator[Piece]:
        """Raises at its end whatever cut the output short."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pieces or self._is_complete)
                if not self._pieces:
                    break
                self._grow(-_size_of(piece := self._pieces.popleft()))
            yield piece
        if self._failure:
            raise self._failure

    def _has_room(self) -> bool:
        return self._size < _MAX_BYTES

    def _grow(self, size: int) -> None:
        self._size += size
        self._changed.notify()
        is_long = self._size > (_RESUME_BYTES if self.is_long else _PAUSE_BYTES)
        if is_long != self.is_long:
            self.is_long = is_long
            self._on_change()


def _size_of(piece: Piece) -> int:
    return _PIECE_BYTES + len(piece[0] or piece[1] or b"")
