"""This module works out how many more nodes of a given kind the waiting tasks could use."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from slacktide_scheduler.model.nodes import Column, Mask
from slacktide_scheduler.model.queues import Queue, QueueTree
from slacktide_scheduler.model.resources import CORES, MEMORY, Amounts, Shape, UsedAmounts
from slacktide_scheduler.model.work import Request
from slacktide_scheduler.state import SchedulerState

_BOUNDLESS = 1e30

# What a task takes of a node, and of how many.
_Size = tuple[Shape, int]


@dataclass(frozen=True, slots=True)
class NodeKind:
    """This is a kind of node that could be added to the cluster."""

    # Cores or memory that are left out are unknown, and taken to suffice.
    amounts: Mapping[str, int]
    labels: Mapping[str, str]

    def holds(self, shape: Shape) -> float:
        """How many tasks of this shape fit on one such node."""
        if any(self.labels.get(name) != value for name, value in shape.labels):
            return 0
        known = [
            self.amounts.get(resource, 0) // amount
            for resource, amount in shape.amounts
            if amount and (resource in self.amounts or resource not in (CORES, MEMORY))
        ]
        return min([*known, 1] if shape.exclusive else known, default=math.inf)


@dataclass(slots=True)
class Shortfall:
    """A shortfall counts the waiting tasks that more nodes would start, and those nodes."""

    tasks: int = 0
    nodes: int = 0
    # Tasks wait under a maximum that is a part of the cluster, and so would fall with it.
    held_by_fraction: bool = False


def shortfall(state: SchedulerState, kinds: Sequence[NodeKind], now: float) -> Shortfall:
    """With no `kinds`, any task may fit, and one node is enough to find out."""
    state.settle(now)
    found, maxima = Shortfall(), _Maxima(state)

    @functools.cache
    def per_node(shape: Shape) -> float:
        # A new node has a new name.
        if shape.only_nodes:
            return 0
        return max((kind.holds(shape) for kind in kinds), default=math.inf)

    # Those that only lack room, and those that a larger cluster would let past a maximum.
    allowed: Counter[_Size] = Counter()
    stuck: Counter[_Size] = Counter()
    at_maximum: set[tuple[Queue, str, _Size]] = set()
    # Room on a node is of no use to tasks that would outlast it.
    lasting: dict[_Size, Mask] = {}
    for request in _usable(state, per_node):
        job, size = request.job, (request.shape, request.nodes)
        lasting[size] = state.ends.lasting(request, lasting.get(size, state.nodes.open))
        if (job.queue, job.user, size) in at_maximum:
            continue
        count = maxima.take(request)
        allowed[size] += count
        if count == request.count:
            continue
        at_maximum.add((job.queue, job.user, size))
        if maxima.would_allow_if_larger(request):
            found.held_by_fraction = True
            if not count and job.queue.could_never_allow(maxima.charged(request)):
                stuck[size] = 1
    nodes, distinct = 0.0, 0
    for (shape, span), count in allowed.items():
        places = _free_places(state, shape, span, count, lasting[shape, span])
        members = max(count * span - int(places.sum()), stuck[shape, span])
        found.tasks += math.ceil(members / span)
        nodes += members / min(per_node(shape), math.inf if span == 1 else max(count, 1))
        # However large new nodes are, each holds only one member of a gang.
        if members and span > 1:
            distinct = max(distinct, span - len(places))
    found.nodes = max(math.ceil(round(nodes, 9)), min(found.tasks, 1), distinct)
    return found


def _usable(state: SchedulerState, per_node: Callable[[Shape], float]) -> Iterator[Request]:
    """The ready requests that fit, of jobs that are active or would be on such a node."""
    promised: Counter[Queue] = Counter()
    for job in (*state.backlog.waiting, *state.backlog.parked):
        # What some nodes have declined, for want of its directory say, new ones would too.
        requests = [r for r in job.requests if per_node(r.shape) and not r.refusals.get(None)]
        queue = job.queue
        if requests and not job.admitted:
            promised[queue] += 1
            if queue.active_jobs + promised[queue] > queue.max_active_jobs:
                continue
        yield from requests


def _free_places(state: SchedulerState, shape: Shape, span: int, tasks: int, among: Mask) -> Column:
    """How many of these tasks each node with room could serve."""
    free = state.nodes.fits_now(shape) & state.reservations.unreserved() & among
    for holder, slots, _, _ in state.gatherings.by_holder.values():
        if not (isinstance(holder, Request) and (holder.shape, holder.nodes) == (shape, span)):
            free[slots] = False
    slots = free.nonzero()[0]
    if shape.exclusive or not len(slots):
        return np.ones_like(slots)
    return np.minimum(state.nodes.places(slots, shape), tasks)


class _Maxima:
    """This follows what is left under each maximum, as waiting tasks are counted in."""

    def __init__(self, state: SchedulerState) -> None:
        self._taken: defaultdict[tuple[Queue, str | None], UsedAmounts] = defaultdict(UsedAmounts)
        self._least_charged = functools.cache(state.nodes.least_charged)
        self._boundless = QueueTree(state.policy.queues)
        self._boundless.entitle(dict.fromkeys(state.nodes.capacity, _BOUNDLESS))

    def charged(self, request: Request) -> Amounts:
        return self._least_charged(request.shape).times(request.nodes).amounts

    def take(self, request: Request) -> int:
        job = request.job
        if not job.queue.is_capped:
            return request.count
        count = self._room(request, in_boundless_cluster=False)
        for scope in (*((queue, None) for queue in job.queue.lineage), (job.queue, job.user)):
            self._taken[scope].add(self.charged(request), count)
        return count

    def would_allow_if_larger(self, request: Request) -> bool:
        return self._room(request, in_boundless_cluster=True) > 0

    def _room(self, request: Request, *, in_boundless_cluster: bool) -> int:
        job, room = request.job, request.count
        for queue, user in (*((q, None) for q in job.queue.lineage[:-1]), (job.queue, job.user)):
            entitled = self._boundless.by_name[queue.name] if in_boundless_cluster else queue
            caps = entitled.user_caps if user else entitled.caps
            used = queue.used_by_user.get(user, UsedAmounts()) if user else queue.used
            taken = self._taken[queue, user]
            # A user's first task may always start.
            least = int(bool(user) and not used[CORES] + taken[CORES])
            for resource, amount in self.charged(request):
                if amount and resource in caps:
                    left = caps[resource] - used[resource] - taken[resource]
                    room = min(room, max(math.floor(round(left / amount, 9)), least))
        return room
