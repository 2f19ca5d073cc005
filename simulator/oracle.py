"""The greedy matching of the other placements, but with the future's capacity known.

It is a yardstick and not a bound: it sees estimates as they do, and never the jobs to come.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from scheduler.nodes import Mask, Node, NodeTable
from scheduler.placement import Choice
from scheduler.work import Request
from simulator.traces import Step

# Tasks run somewhat longer than their estimates about half the time.
_MARGIN = 1.2
# Safety beyond so many estimates ahead is all the same.
_HORIZON = 3


class Oracle:
    def __init__(self, nodes: NodeTable, future_of: Callable[[str], Sequence[Step]]) -> None:
        self._nodes = nodes
        self._future_of = future_of
        self._now = 0.0
        # What tasks that wait in this pass will take from each node, and give back, and when.
        self._booked: dict[Node, list[tuple[float, int]]] = {}

    def begin_pass(self, now: float) -> None:
        self._now = now
        self._booked.clear()

    def choose(self, request: Request, room: Mask, busy: Mask | None) -> Choice:
        need, seconds = request.shape.millicores, request.estimate * _MARGIN
        lasts = {
            node: self._room_lasts(node, need, seconds * _HORIZON)
            for node in self._nodes.among(room)
        }
        if safe := [node for node in lasts if lasts[node] >= seconds]:
            return Choice(min(safe, key=lasts.__getitem__))
        if busy is not None:
            best, start = None, self._now + request.estimate
            for node in self._nodes.among(room | busy):
                if (at := self._clear_from(node, need, seconds, before=start)) < start:
                    best, start = node, at
            if best:
                self._booked.setdefault(best, []).extend([(start, -need), (start + seconds, need)])
                return Choice(best, wait=True)
        return Choice(max(lasts, key=lasts.__getitem__))

    def _room_lasts(self, node: Node, need: int, at_most: float) -> float:
        for time, free in self._free(node):
            if free < need or time - self._now >= at_most:
                return min(time - self._now, at_most)
        return at_most

    def _clear_from(self, node: Node, need: int, seconds: float, *, before: float) -> float:
        """The first time from which the node has room for so long."""
        start = math.inf
        for time, free in self._free(node):
            if time >= min(start, before) + seconds:
                break
            start = min(start, time) if free >= need else math.inf
        return start

    def _free(self, node: Node) -> Iterator[tuple[float, int]]:
        """The millicores that will be free, from now on."""
        now, steps = self._now, self._future_of(node.name)
        first = bisect.bisect_right(steps, now, key=lambda step: step.time)
        free = steps[first - 1].millicores
        changes = list(self._booked.get(node, ()))
        for allocation in node.allocations.values():
            if not allocation.suspended:
                free -= allocation.shape.millicores
                changes.append((now + allocation.time_left(now), allocation.shape.millicores))
        resizes = (
            (steps[at].time, steps[at].millicores - steps[at - 1].millicores)
            for at in range(first, len(steps))
        )
        timeline = heapq.merge([(now, 0)], sorted(changes), resizes)
        for time, together in itertools.groupby(timeline, key=lambda change: change[0]):
            free += sum(amount for _, amount in together)
            yield time, free
