"""A timeline is what a node will hold as its tasks end, going by their estimates."""

import math
from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass

from slacktide_scheduler.model.nodes import Node, NodeTable
from slacktide_scheduler.model.resources import CORES, Amounts, Shape
from slacktide_scheduler.model.work import Allocation, JobEntry, Request

# Run times scatter around their estimate, so a task that is due has about this part of it to go.
_SCATTER = 0.15


def seconds_left(allocation: Allocation, now: float) -> float:
    """Unlike `Allocation.time_left`, this makes no leap as the task passes its estimate."""
    progress = allocation.kept_seconds + allocation.progress(now)
    estimate = allocation.request.estimate
    if not allocation.request.estimate_known:
        return max(estimate, progress)
    left = estimate - progress if progress < estimate else progress - estimate
    least = _SCATTER * estimate
    return left if left > least else least


# In how long it ends, its millicores, its job's priority and id, and its shape. A plain tuple is
# several times cheaper to make than a named one, and a pass makes many.
_Stay = tuple[float, int, int, int, Shape]


@dataclass(slots=True)
class _Timeline:
    # Soonest end first. Tasks that have booked a place are here too.
    stays: list[_Stay]
    booked: list[_Stay]
    # The node's free millicores when `stays` was last right.
    free: int


class Timelines:
    """These are the nodes' timelines in one pass. Each is made when it is first asked for."""

    def __init__(self, nodes: NodeTable, now: float) -> None:
        self._nodes = nodes
        self._now = now
        self._by_node: dict[Node, _Timeline] = {}

    def start(self, node: Node, request: Request) -> None:
        if timeline := self._by_node.get(node):
            insort(timeline.stays, _stay_of(request.job, request.shape, request.estimate))
            timeline.free -= request.shape.millicores

    def book(self, node: Node, request: Request, wait: float) -> None:
        timeline = self._timeline(node)
        stay = _stay_of(request.job, request.shape, wait + request.estimate)
        insort(timeline.stays, stay)
        timeline.booked.append(stay)

    def wait(self, node: Node, amounts: Amounts) -> float:
        """The seconds until the node has these free, beside all that is booked there."""
        timeline, wait = self._timeline(node), 0.0
        for resource, amount in amounts:
            lacking = amount - self._nodes.free[resource].item(node.slot)
            for stay in timeline.booked:
                lacking += _held(stay, resource)
            if lacking > 0:
                for stay in timeline.stays:
                    lacking -= _held(stay, resource)
                    if lacking <= 0:
                        wait = max(wait, stay[0])
                        break
                else:
                    return math.inf
        return wait

    def company(
        self, node: Node, request: Request, times: Iterable[float]
    ) -> tuple[list[int], int]:
        """A new task's level at each of the rising times, and how many of its job are there.

        A level is its own millicores and those that would outlast it.
        """
        timeline, job = self._timeline(node), request.job
        level = node.millicores - timeline.free + request.shape.millicores
        for stay in timeline.booked:
            level += stay[1]
        seniors, siblings = [], 0
        for stay in reversed(timeline.stays):
            siblings += stay[3] == job.id
            if stay[2] >= job.priority:
                seniors.append(stay)
            else:
                level -= stay[1]
        levels = []
        for time in times:
            while seniors and seniors[-1][0] <= time:
                level -= seniors.pop()[1]
            levels.append(level)
        return levels, siblings

    def _timeline(self, node: Node) -> _Timeline:
        timeline, free = self._by_node.get(node), self._nodes.free_cores(node)
        if timeline is None or timeline.free != free:
            booked = timeline.booked if timeline else []
            running = [
                _stay_of(a.request.job, a.shape, seconds_left(a, self._now))
                for a in node.allocations.values()
                if not a.suspended
            ]
            timeline = self._by_node[node] = _Timeline(sorted(running + booked), booked, free)
        return timeline


def _stay_of(job: JobEntry, shape: Shape, ends_in: float) -> _Stay:
    return ends_in, shape.millicores, job.priority, job.id, shape


def _held(stay: _Stay, resource: str) -> int:
    _, millicores, _, _, shape = stay
    return millicores if resource == CORES else dict(shape.on_node).get(resource, 0)
