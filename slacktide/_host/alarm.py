"""Defines a timer that rings at the earliest of the times that it is asked for."""

import asyncio
import math
from collections.abc import Callable

# uvloop's timers may ring this much early, and a core that is woken before its time does nothing.
_GRAIN_SECONDS = 0.001


class Alarm:
    """An alarm calls its action by the earliest time asked for.

    It is never put off: ringing for nothing is cheaper than moving it for each task.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._timer: asyncio.TimerHandle | None = None
        self._at = math.inf

    def ring_by(self, at: float, now: float) -> None:
        if at < self._at:
            self.clear()
            loop, self._at = asyncio.get_running_loop(), at
            self._timer = loop.call_later(at - now + _GRAIN_SECONDS, self._ring)

    def clear(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._at = None, math.inf

    def _ring(self) -> None:
        self._timer, self._at = None, math.inf
        self._action()
