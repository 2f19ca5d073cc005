"""This module tracks the calls to a provider that are under way, and when to try one again."""

import math
from dataclasses import dataclass

from slacktide_acquirer.events import ProviderCall, Verb

MAX_AT_ONCE = 8
_MAX_DOUBLINGS = 5


@dataclass(slots=True)
class Backoff:
    first_seconds: float
    failures: int = 0
    until: float = -math.inf

    def fail(self, now: float) -> None:
        """Calls that fail together count as one failure."""
        if now >= self.until:
            self.until = now + self.first_seconds * 2 ** min(self.failures, _MAX_DOUBLINGS)
            self.failures += 1

    def clear(self) -> None:
        self.failures, self.until = 0, -math.inf


class Calls:
    def __init__(self) -> None:
        self.running: set[ProviderCall] = set()
        self._new: list[ProviderCall] = []

    def room_for(self, verb: Verb) -> int:
        """Each verb has its own limit, so that creates that hang do not hold up deletes."""
        return MAX_AT_ONCE - self.count(verb)

    def count(self, verb: Verb) -> int:
        return sum(call.verb == verb for call in self.running)

    def is_busy_with(self, node: str) -> bool:
        return any(call.node == node for call in self.running)

    def begin(self, call: ProviderCall) -> None:
        self.running.add(call)
        self._new.append(call)

    def take_new(self) -> list[ProviderCall]:
        new, self._new = self._new, []
        return new
