"""Writing takes about as long as reading and sealing, so a second thread does it meanwhile."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

_PIECES_UNDER_WAY = 8

T = TypeVar("T")


@contextlib.contextmanager
def write_behind(write: Callable[[T], object]) -> Iterator[Callable[[T], None]]:
    """Pieces must not change once they are handed over. An error shows at a later one, or last."""
    pieces = queue.Queue[T | None](_PIECES_UNDER_WAY)
    errors: list[Exception] = []

    def work() -> None:
        while (piece := pieces.get()) is not None:
            try:
                if not errors:
                    write(piece)
            except Exception as error:
                errors.append(error)

    def hand_over(piece: T) -> None:
        if errors:
            raise errors[0]
        pieces.put(piece)

    (working := threading.Thread(target=work, daemon=True)).start()
    try:
        yield hand_over
    finally:
        pieces.put(None)
        working.join()
    if errors:
        raise errors[0]
