"""Things that fall due at a time."""

import math
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Deadlines(Generic[K]):
    def __init__(self) -> None:
        self._due: dict[K, float] = {}
        # Never later than the first deadline. It is earlier after that one has been cleared.
        self.earliest = math.inf

    def get(self, key: K) -> float | None:
        return self._due.get(key)

    def set(self, key: K, at: float | None) -> None:
        if at is None:
            self._due.pop(key, None)
        else:
            self._due[key] = at
            self.earliest = min(self.earliest, at)

    def pop_due(self, now: float) -> list[K]:
        if now < self.earliest:
            return []
        due = [key for key, at in self._due.items() if at <= now]
        for key in due:
            del self._due[key]
        self.earliest = min(self._due.values(), default=math.inf)
        return due
