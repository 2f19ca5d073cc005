"""This module works out how many more nodes of a given kind the waiting tasks could use."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from slacktide_scheduler.model.queues import Queue, QueueTree
from slacktide_scheduler.model.resources import CORES, MEMORY, Shape, UsedAmounts
from slacktide_scheduler.model.work import Request
from slacktide_scheduler.state import SchedulerState

_BOUNDLESS = 1e30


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
    allowed: Counter[Shape] = Counter()
    stuck: Counter[Shape] = Counter()
    at_maximum: set[tuple[Queue, str, Shape]] = set()
    for request in _usable(state, per_node):
        job, shape = request.job, request.shape
        if (job.queue, job.user, shape) in at_maximum:
            continue
        count = maxima.take(request)
        allowed[shape] += count
        if count == request.count:
            continue
        at_maximum.add((job.queue, job.user, shape))
        if maxima.would_allow_if_larger(request):
            found.held_by_fraction = True
            if not count and job.queue.could_never_allow(maxima.charged(shape).amounts):
                stuck[shape] = 1
    for shape, count in allowed.items():
        allowed[shape] = max(count - _free_places(state, shape), stuck[shape])
    found.tasks = allowed.total()
    nodes = sum(count / per_node(shape) for shape, count in allowed.items())
    found.nodes = max(math.ceil(round(nodes, 9)), min(found.tasks, 1))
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


def _free_places(state: SchedulerState, shape: Shape) -> int:
    slots = (state.nodes.fits_now(shape) & state.reservations.unreserved()).nonzero()[0]
    if shape.exclusive or not len(slots):
        return len(slots)
    return int(state.nodes.places(slots, shape).sum())


class _Maxima:
    """This follows what is left under each maximum, as waiting tasks are counted in."""

    def __init__(self, state: SchedulerState) -> None:
        self._taken: defaultdict[tuple[Queue, str | None], UsedAmounts] = defaultdict(UsedAmounts)
        self.charged = functools.cache(state.nodes.least_charged)
        self._boundless = QueueTree(state.policy.queues)
        self._boundless.entitle(dict.fromkeys(state.nodes.capacity, _BOUNDLESS))

    def take(self, request: Request) -> int:
        job = request.job
        if not job.queue.is_capped:
            return request.count
        count = self._room(request, in_boundless_cluster=False)
        for scope in (*((queue, None) for queue in job.queue.lineage), (job.queue, job.user)):
            self._taken[scope].add(self.charged(request.shape).amounts, count)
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
            for resource, amount in self.charged(request.shape).amounts:
                if amount and resource in caps:
                    left = caps[resource] - used[resource] - taken[resource]
                    room = min(room, max(math.floor(round(left / amount, 9)), least))
        return room
