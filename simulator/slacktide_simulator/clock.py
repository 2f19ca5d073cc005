"""This module keeps virtual time, and what is due to happen in it."""

import enum
import heapq
import itertools
import math
from collections.abc import Callable


class Turn(enum.IntEnum):
    """A turn orders events at one instant. A task that ends as its node shrinks has finished."""

    ENDING = enum.auto()
    CAPACITY = enum.auto()
    ARRIVAL = enum.auto()


class VirtualClock:
    def __init__(self, now: float) -> None:
        self.now = now
        self._due: list[tuple[float, Turn, int, Callable[[], object]]] = []
        self._sequence = itertools.count()

    @property
    def next_at(self) -> float:
        return self._due[0][0] if self._due else math.inf

    def at(self, time: float, turn: Turn, action: Callable[[], object]) -> None:
        heapq.heappush(self._due, (time, turn, next(self._sequence), action))

    def run_due(self) -> None:
        while self._due and self._due[0][0] <= self.now:
            heapq.heappop(self._due)[-1]()
