"""This module keeps a set of keys, each of which falls due at some time."""

import heapq
import math
from typing import Generic, TypeVar

K = TypeVar("K", int, str)


class Deadlines(Generic[K]):
    def __init__(self) -> None:
        self._due: dict[K, float] = {}
        # It also holds deadlines that have been cleared or moved, but never on top.
        self._heap: list[tuple[float, K]] = []
        self.earliest = math.inf

    def get(self, key: K) -> float | None:
        return self._due.get(key)

    def set(self, key: K, at: float | None) -> None:
        if at == self._due.get(key):
            return
        if at is None:
            del self._due[key]
        else:
            self._due[key] = at
            heapq.heappush(self._heap, (at, key))
        if len(self._heap) > 2 * len(self._due):
            self._heap = sorted((at, key) for key, at in self._due.items())
        while self._heap and self._due.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        self.earliest = self._heap[0][0] if self._heap else math.inf

    def pop_due(self, now: float) -> list[K]:
        due: list[K] = []
        while self._heap and self.earliest <= now:
            due.append(self._heap[0][1])
            self.set(due[-1], None)
        return due
