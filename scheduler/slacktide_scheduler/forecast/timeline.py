"""A timeline is what a node will hold as its tasks end, going by their estimates."""

import math
from bisect import insort
from collections.abc import Sequence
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
    left, least = abs(estimate - progress), _SCATTER * estimate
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
            for stay in timeline.stays:
                if lacking <= 0:
                    break
                lacking -= _held(stay, resource)
                wait = max(wait, stay[0])
            if lacking > 0:
                return math.inf
        return wait

    def levels(self, node: Node, request: Request, times: Sequence[float]) -> list[int]:
        """At each of the rising times, a new task's millicores and those that would outlast it."""
        timeline, priority = self._timeline(node), request.job.priority
        level = self._nodes.capacity[CORES].item(node.slot) - timeline.free
        level += request.shape.millicores + sum(_held(stay, CORES) for stay in timeline.booked)
        seniors = [stay for stay in timeline.stays if stay[2] >= priority]
        if len(seniors) < len(timeline.stays):
            level -= sum(stay[1] for stay in timeline.stays if stay[2] < priority)
        levels, ended = [], 0
        for time in times:
            while ended < len(seniors) and seniors[ended][0] <= time:
                level -= seniors[ended][1]
                ended += 1
            levels.append(level)
        return levels

    def count_tasks(self, node: Node, job: JobEntry) -> int:
        return [owner for _, _, _, owner, _ in self._timeline(node).stays].count(job.id)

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
