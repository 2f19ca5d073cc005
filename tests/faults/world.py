"""Virtual time, the one source of chance, and the things that take time to arrive."""

import heapq
import itertools
import random
from collections import deque

from google.protobuf import text_format
from google.protobuf.message import Message


class World:
    def __init__(self, seed, trace=None):
        self.random = random.Random(seed)
        self.now = 0.0
        # Called with a machine, or None for the RM, at moments when a fault would hurt most.
        # Those of a move name its step.
        self.tempt = lambda machine, step="": None
        self._trace = trace
        self._events = []
        self._order = itertools.count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run_next(self):
        self.now, _, action, arguments = heapq.heappop(self._events)
        action(*arguments)

    def chance(self, share):
        return self.random.random() < share

    def pick(self, *choices):
        return self.random.choice(choices)

    def up_to(self, seconds):
        return self.random.random() * seconds

    def note(self, who, *words):
        if self._trace is not None:
            self._trace(f"{self.now:8.3f} {who:<10} {' '.join(map(_in_words, words))}")


class Life:
    """One run of a process or machine. Its timers wait while it is stopped, and die with it."""

    def __init__(self, world, host=None):
        self.alive = True
        self._world, self._host = world, host
        self._stopped_until = 0.0

    @property
    def stopped(self):
        return self.wakes_at > self._world.now

    @property
    def wakes_at(self):
        return max(self._stopped_until, self._host.wakes_at if self._host else 0.0)

    def stop_for(self, seconds):
        self._stopped_until = max(self._stopped_until, self._world.now + seconds)

    def after(self, seconds, action, *arguments):
        self._world.after(seconds, self._fire, action, arguments)

    def _fire(self, action, arguments):
        if self.alive and self.stopped:
            late = self.wakes_at - self._world.now + self._world.up_to(0.01)
            self.after(late, action, *arguments)
        elif self.alive:
            action(*arguments)


class Pipe:
    """One direction of a connection: in order, however late. None is its end."""

    def __init__(self, reader, receive, delay, blocked=lambda: False):
        self._reader, self._receive, self._delay, self._blocked = reader, receive, delay, blocked
        self._under_way = deque()
        self._ended = False

    def send(self, message):
        if not self._ended:
            self._ended = message is None
            self._enqueue(message)

    def cut(self, keep=0):
        """Lose all but the first few of the messages under way, and end."""
        kept = list(self._under_way)[:keep]
        idle = not self._under_way
        if not (idle and self._ended):
            self._under_way = deque([*(m for m in kept if m is not None), None])
            self._ended = True
            if idle:
                self._reader.after(self._delay(), self._arrive)

    def _enqueue(self, message):
        self._under_way.append(message)
        if len(self._under_way) == 1:
            self._reader.after(self._delay(), self._arrive)

    def _arrive(self):
        if self._blocked():
            self._reader.after(0.5 + self._delay(), self._arrive)
            return
        message = self._under_way.popleft()
        if self._under_way:
            self._reader.after(self._delay(), self._arrive)
        self._receive(message)


def _in_words(thing):
    if not isinstance(thing, Message):
        return str(thing)
    return text_format.MessageToString(thing, as_one_line=True, use_short_repeated_primitives=True)
