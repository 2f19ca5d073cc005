"""Writing takes about as long as reading and sealing, so a second thread does it meanwhile."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

# Waking the other thread for each piece costs a third as much as sealing it.
_PIECES_PER_BATCH = 4
_BATCHES_UNDER_WAY = 2

T = TypeVar("T")


@contextlib.contextmanager
def write_behind(write: Callable[[T], object]) -> Iterator[Callable[[T], None]]:
    """Pieces must not change once they are handed over. An error shows at a later one, or last."""
    batches = queue.Queue[list[T] | None](_BATCHES_UNDER_WAY)
    batch: list[T] = []
    errors: list[Exception] = []

    def work() -> None:
        while (pieces := batches.get()) is not None:
            try:
                if not errors:
                    for piece in pieces:
                        write(piece)
            except Exception as error:
                errors.append(error)

    def hand_over(piece: T) -> None:
        if errors:
            raise errors[0]
        batch.append(piece)
        if len(batch) == _PIECES_PER_BATCH:
            batches.put(batch.copy())
            batch.clear()

    (working := threading.Thread(target=work, daemon=True)).start()
    try:
        yield hand_over
        batches.put(batch)
    finally:
        batches.put(None)
        working.join()
    if errors:
        raise errors[0]
