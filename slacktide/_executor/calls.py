"""Holds a call with its future, and what is known of how long calls take."""

import functools
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from slacktide._executor.messages import BATCH_SECONDS, Work

# After this long, a worker that has not said what became of a call is taken to have started it.
_DOUBT_SECONDS = 1.0
_MAX_KINDS = 1_000

T = TypeVar("T")


class CallFuture(Future[T]):
    """This future can be *ahead*: its call is with a worker, which may start it or hand it back."""

    # The thread that will hear which, and until when that is worth waiting for.
    _ahead: tuple[int, float] | None = None
    # Somebody has tried to cancel it.
    is_unwanted = False

    def cancel(self) -> bool:
        with self._condition:
            self.is_unwanted = True
            if self._ahead and self._ahead[0] != threading.get_ident():
                patience = self._ahead[1] - time.monotonic()
                self._condition.wait_for(lambda: not self._ahead, patience)
            if self._ahead:
                self.start()
        return super().cancel()

    def send(self, *, ahead: bool) -> bool:
        """False if it has been cancelled. One that lost its worker is running already."""
        with self._condition:
            if self.running():
                return True
            if not self.is_unwanted:
                if ahead:
                    self._ahead = threading.get_ident(), time.monotonic() + _DOUBT_SECONDS
                return ahead or self.set_running_or_notify_cancel()
        # The thread that cancels it may not have come so far.
        super().cancel()
        return self.set_running_or_notify_cancel()

    def start(self) -> None:
        """Its call has started, or may have."""
        with self._condition:
            if self._ahead:
                self.set_running_or_notify_cancel()
                self.take_back()

    def take_back(self) -> None:
        with self._condition:
            self._ahead = None
            if self.is_unwanted:
                self._condition.notify_all()


@dataclass(slots=True, eq=False)
class Call:
    number: int
    future: CallFuture[Any]
    work: Work
    # Calls of one kind are expected to take about as long as each other.
    kind: Hashable
    # It was in a batch whose worker died without a word, so it travels alone.
    is_suspect: bool = False


def kind_of(function: Callable[..., object]) -> Hashable:
    while isinstance(function, functools.partial):
        function = function.func
    if code := getattr(function, "__code__", None):
        return id(code)
    return str(getattr(function, "__qualname__", None) or id(type(function)))


class CallDurations:
    """These are the seconds that a call of each kind has lately taken its worker."""

    def __init__(self) -> None:
        self._seconds: dict[Hashable, float] = {}

    def expected(self, call: Call) -> float:
        return BATCH_SECONDS if call.is_suspect else self._seconds.get(call.kind, BATCH_SECONDS)

    def note(self, call: Call, seconds: float) -> None:
        if len(self._seconds) > _MAX_KINDS:
            self._seconds.clear()
        # One slow call among quick ones is soon forgotten.
        seconds = min(seconds, 2 * BATCH_SECONDS)
        self._seconds[call.kind] = 0.75 * self._seconds.get(call.kind, seconds) + 0.25 * seconds
