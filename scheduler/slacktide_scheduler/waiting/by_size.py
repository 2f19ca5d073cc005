"""This module finds each user's first job in a queue, among the sizes that may still fit."""

from bisect import bisect_left, insort
from operator import attrgetter
from typing import NamedTuple

from slacktide_scheduler.model.work import JobEntry
from slacktide_scheduler.waiting.order import Line, LineKey, Place

# A job with more demands than this does not have them compared one by one.
MAX_DEMANDS = 16
_MAX_REMEMBERED_FIRSTS = 32
_MEMORY_OF = attrgetter("shape.memory_bytes")


class TaskSize(NamedTuple):
    millicores: int
    memory_bytes: int

    def covers(self, other: "TaskSize") -> bool:
        return self.millicores >= other.millicores and self.memory_bytes >= other.memory_bytes


def size_of(job: JobEntry) -> TaskSize:
    """The least that its tasks need. Memory is rounded down, to keep sizes few."""
    if len(job.demands) > MAX_DEMANDS:
        return TaskSize(min(job.widths), 0)
    if not job.demands:
        return TaskSize(0, 0)
    memory = min(map(_MEMORY_OF, job.demands))
    # A named tuple's own constructor takes three times as long.
    return tuple.__new__(TaskSize, (min(job.widths), 1 << memory.bit_length() >> 1))


def _covers_any(size: TaskSize, others: tuple[TaskSize, ...]) -> bool:
    """`TaskSize.covers` is spelled out, since a call for each would make this a fifth slower."""
    millicores, memory = size
    for least_millicores, least_memory in others:
        if millicores >= least_millicores and memory >= least_memory:
            return True
    return False


class _UserLines:
    """These are one user's jobs in one queue, in a line for each size."""

    def __init__(self) -> None:
        # The front of each line, in order.
        self.fronts: Line = []
        self._lines: dict[TaskSize, Line] = {}
        self.sizes: dict[JobEntry, TaskSize] = {}
        # The answers of `first`, until a front changes. Pass after pass asks the same.
        self._firsts: dict[tuple[TaskSize, ...], Place | None] = {}

    def add(self, size: TaskSize, place: Place) -> None:
        line = self._lines.setdefault(size, [])
        insort(line, place)
        if line[0] is place:
            if len(line) > 1:
                self._drop_front(line[1])
            self._add_front(size, place)

    def remove(self, size: TaskSize, key: LineKey) -> None:
        line = self._lines[size]
        position = bisect_left(line, (key,))
        place = line.pop(position)
        if position:
            return
        self._drop_front(place)
        if line:
            self._add_front(size, line[0])
        else:
            del self._lines[size]

    def first(self, too_large: tuple[TaskSize, ...]) -> Place | None:
        try:
            return self._firsts[too_large]
        except KeyError:
            if len(self._firsts) >= _MAX_REMEMBERED_FIRSTS:
                self._firsts.clear()
        first = self._firsts[too_large] = self._find_first(too_large)
        return first

    def _find_first(self, too_large: tuple[TaskSize, ...]) -> Place | None:
        for place in self.fronts:
            if not _covers_any(self.sizes[place[1]], too_large):
                return place
        return None

    def _add_front(self, size: TaskSize, place: Place) -> None:
        insort(self.fronts, place)
        self.sizes[place[1]] = size
        self._firsts.clear()

    def _drop_front(self, place: Place) -> None:
        del self.fronts[bisect_left(self.fronts, place[:1])], self.sizes[place[1]]
        self._firsts.clear()


class LinesBySize:
    """These are the lines of one queue, by user and by the size of their tasks."""

    def __init__(self) -> None:
        self.by_user: dict[str, _UserLines] = {}
        # The last answer of `firsts`, and what has changed since.
        self._too_large: tuple[TaskSize, ...] = ()
        self._firsts: Line = []
        self._stale: set[str] = set()

    def add(self, user: str, size: TaskSize, place: Place) -> None:
        if user not in self.by_user:
            self.by_user[user] = _UserLines()
        self.by_user[user].add(size, place)
        self._stale.add(user)

    def remove(self, user: str, size: TaskSize, key: LineKey) -> None:
        lines = self.by_user[user]
        lines.remove(size, key)
        if not lines.fronts:
            del self.by_user[user]
        self._stale.add(user)

    def firsts(self, too_large: tuple[TaskSize, ...]) -> Line:
        """Each user's first job that is not too large, in order."""
        stale, by_user = self._stale, self.by_user
        if too_large != self._too_large:
            self._sift(too_large)
        if stale:
            self._firsts = [first for first in self._firsts if first[1].user not in stale]
            for user in stale:
                if user in by_user and (first := by_user[user].first(too_large)):
                    self._firsts.append(first)
            self._firsts.sort()
            stale.clear()
        return self._firsts

    def _sift(self, too_large: tuple[TaskSize, ...]) -> None:
        stale, by_user = self._stale, self.by_user
        if all(_covers_any(size, too_large) for size in self._too_large):
            # Less fits than before, so a first job that still does is still first.
            for _, job in self._firsts:
                if job.user not in stale and _covers_any(by_user[job.user].sizes[job], too_large):
                    stale.add(job.user)
        else:
            stale.update(by_user)
        self._too_large = too_large
