"""The oracle is the greedy matching of the other placements, with the future's capacity known.

It is a yardstick and not a bound: it sees estimates as they do, and never the jobs to come.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence

from slacktide_scheduler.model.nodes import Mask, Node, NodeTable
from slacktide_scheduler.model.work import Request
from slacktide_scheduler.placement import Choice
from slacktide_simulator.traces import Step

# Tasks run somewhat longer than their estimates about half the time.
_MARGIN = 1.2
# Room that lasts beyond so many estimates is all the same.
_HORIZON = 3


class Oracle:
    def __init__(self, nodes: NodeTable, future_of: Callable[[str], Sequence[Step]]) -> None:
        self._nodes = nodes
        self._future_of = future_of
        self._now = 0.0
        # What tasks that wait in this pass will take from each node and give back, and when.
        self._booked: dict[Node, list[tuple[float, int]]] = {}
        self._windows: dict[Node, dict[Request, list[tuple[float, float]]]] = {}

    def begin_pass(self, now: float) -> None:
        self._now = now
        self._booked.clear()
        self._windows.clear()

    def choose(self, request: Request, room: Mask, busy: Mask | None) -> Choice:
        choice = self._choose(request, room, busy)
        self._windows.pop(choice.node, None)
        return choice

    def preview(self, request: Request, room: Mask, busy: Mask | None) -> Choice:
        return self._choose(request, room, None)

    def _choose(self, request: Request, room: Mask, busy: Mask | None) -> Choice:
        """The least safe node that is safe enough, or else the first to become so."""
        now, seconds = self._now, request.estimate * _MARGIN
        lasts = {
            node: next((end for start, end in self._room(node, request) if start == now), now) - now
            for node in self._nodes.among(room)
        }
        if safe := [node for node in lasts if lasts[node] >= seconds]:
            return Choice(min(safe, key=lasts.__getitem__))
        openings = [
            (start, node.slot)
            for node in (self._nodes.among(room | busy) if busy is not None else ())
            for start, end in self._room(node, request)
            if end - start >= seconds and start < now + request.estimate
        ]
        if not openings:
            return Choice(max(lasts, key=lasts.__getitem__))
        start, slot = min(openings)
        node, need = self._nodes.at(slot), request.shape.millicores
        self._booked.setdefault(node, []).extend([(start, -need), (start + seconds, need)])
        return Choice(node, wait=True)

    def _room(self, node: Node, request: Request) -> list[tuple[float, float]]:
        """The spans of time in which the node will have room for one more task."""
        known = self._windows.setdefault(node, {})
        if request not in known:
            until = self._now + request.estimate * _HORIZON
            changes = self._changes(node, until)
            times = sorted(changes)
            free = itertools.accumulate(map(changes.__getitem__, times))
            edges, inside = [], False
            for time, millicores in zip(times, free, strict=True):
                if inside != (millicores >= request.shape.millicores):
                    inside = not inside
                    edges.append(time)
            known[request] = list(zip(edges[::2], [*edges[1::2], math.inf], strict=False))
        return known[request]

    def _changes(self, node: Node, until: float) -> Counter[float]:
        """The millicores that are free now, and by how much that changes at each later time."""
        now, steps = self._now, self._future_of(node.name)
        first, last = (bisect.bisect_right(steps, (time, math.inf)) for time in (now, until))
        changes = Counter({now: steps[first - 1].millicores})
        for before, step in itertools.pairwise(steps[first - 1 : last]):
            changes[step.time] = step.millicores - before.millicores
        for allocation in node.allocations.values():
            if not allocation.suspended:
                changes[now] -= allocation.shape.millicores
                changes[now + allocation.time_left(now)] += allocation.shape.millicores
        for time, millicores in self._booked.get(node, ()):
            changes[time] += millicores
        return changes
