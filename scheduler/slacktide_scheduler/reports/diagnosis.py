"""This module names what keeps a ready task from starting, by the filters that a pass applies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from slacktide_scheduler.decisions import Ground
from slacktide_scheduler.granted.node_reservations import Reservation
from slacktide_scheduler.model.nodes import Mask
from slacktide_scheduler.model.queues import Limit
from slacktide_scheduler.model.resources import Shape
from slacktide_scheduler.model.work import (
    HIGHEST_PRIORITY,
    NORMAL_PRIORITY,
    STARVED_RANK,
    Allocation,
    BetterNodeWait,
    InputWait,
    JobEntry,
    Request,
)
from slacktide_scheduler.passes.gang_victims import GangVictimSearch
from slacktide_scheduler.passes.victim_search import VictimSearch
from slacktide_scheduler.settings import Policy
from slacktide_scheduler.state import SchedulerState
from slacktide_scheduler.waiting.order import MUCH_LIGHTER


@dataclass(slots=True)
class Held:
    """The job is on hold."""


@dataclass(slots=True)
class NoNodes:
    """The cluster has no nodes."""


@dataclass(slots=True)
class NoSuchLabel:
    name: str
    value: str


@dataclass(slots=True)
class NoSuchNode:
    """Its `only_nodes` and `exclude_nodes` leave no node that has its labels."""

    only: list[str]
    excluded: list[str]


@dataclass(slots=True)
class TooLarge:
    """No node has had enough, at its `peak` or else as it is now."""

    resource: str
    wanted: int
    most: int
    peak: bool


@dataclass(slots=True)
class NodesClosed:
    """Every node that could hold it is silent or draining."""

    names: list[str]


@dataclass(slots=True)
class NodesEnding:
    """The nodes that could take it will end too soon. The one that lasts longest is first."""

    names: list[str]
    seconds_left: float
    # Whether enough other nodes could hold it, once they have room.
    has_others: bool


@dataclass(slots=True)
class NotAdmitted:
    ahead: int


@dataclass(slots=True)
class Declined:
    """The nodes with room have declined it."""

    names: list[str]


@dataclass(slots=True)
class NoRoom:
    resource: str
    wanted: int
    most_free: int
    nodes: int
    jobs_ahead: int
    reservation: Reservation | None


@dataclass(slots=True)
class TooFewNodes:
    """A gang spans more nodes than could hold a member: at their `peak`, or else as they are."""

    wanted: int
    most: int
    peak: bool
    # One that could, and those that could were they not silent or draining.
    example: str
    closed: list[str]


@dataclass(slots=True)
class NoRoomForGang:
    """Too few nodes have room for a member of the gang."""

    wanted: int
    ready: int
    # Who is gathering the nodes that it could use, which those are, and when they should be ready.
    gatherer: Request | None = None
    gathered: Sequence[str] = ()
    ready_at: float = 0.0


@dataclass(slots=True)
class Starting:
    """Nothing holds it, and the next pass starts it."""


Obstacle = (
    Held
    | NoNodes
    | NoSuchLabel
    | NoSuchNode
    | TooLarge
    | NodesClosed
    | NodesEnding
    | NotAdmitted
    | Limit
    | Declined
    | NoRoom
    | TooFewNodes
    | NoRoomForGang
    | Reservation
    | InputWait
    | BetterNodeWait
    | Starting
)


def diagnose(state: SchedulerState, request: Request, now: float) -> Obstacle:
    job, shape, nodes = request.job, request.shape, state.nodes
    if job.held:
        return Held()
    if impossible := _never_fits(state, shape) or _never_enough(state, request):
        return impossible
    if not job.admitted:
        ahead = state.backlog.admitted_before(job)
        places = job.queue.max_active_jobs - job.queue.active_jobs
        return Starting() if ahead is None or ahead < places else NotAdmitted(ahead)
    large_enough = nodes.fits_when_empty(shape)
    if not large_enough.any():
        once = nodes.could_ever_fit(shape)
        if not (once & nodes.open).any():
            return NodesClosed([node.name for node in nodes.among(once)])
        return TooLarge(*nodes.scarcest(nodes.capacity, shape, once & nodes.open), peak=False)
    if (count := int(large_enough.sum())) < request.nodes:
        closed = [node.name for node in nodes.among(nodes.could_ever_fit(shape) & ~nodes.open)]
        return TooFewNodes(request.nodes, count, False, nodes.among(large_enough)[0].name, closed)
    if limits := state.limits(request):
        return limits[0]
    if ending := _ending(state, request, large_enough, now):
        return ending
    large_enough = state.ends.lasting(request, large_enough)
    if request.nodes > 1:
        return _diagnose_gang(state, request, large_enough, now)
    large_enough = state.affordable(request, large_enough)
    fits = nodes.fits_now(shape) & large_enough
    if not fits.any():
        ahead = state.backlog.lines.count_before(job)
        scarcest = nodes.scarcest(nodes.free, shape, large_enough)
        reservation = state.reservations.by_holder.get(request)
        return NoRoom(*scarcest, int(large_enough.sum()), ahead, reservation)
    willing = state.willing(request, fits)
    room = state.usable(request, fits, now)
    if willing.any() and not room.any():
        return next(_barring(state, request, willing, now))
    if reservation := _untried_gap(state, request, room):
        return reservation
    if state.kept_places and room.any():
        room, kept = _beside_kept_places(state, shape, room, now)
        if kept and not room.any():
            return kept
    match = state.match(request, room, now) if room.any() else None
    if match is None:
        return Declined([node.name for node in nodes.among(fits)])
    if isinstance(match, InputWait):
        return match
    wait = request.better_node_wait
    return wait if wait and now < wait.since + request.estimate else Starting()


def _ending(
    state: SchedulerState, request: Request, large_enough: Mask, now: float
) -> NodesEnding | None:
    ends = state.ends.by_node
    if not ends:
        return None
    lasting = state.ends.lasting(request, large_enough)
    has_others = bool(lasting.sum() >= request.nodes)
    wanted = large_enough & state.nodes.fits_now(request.shape) if has_others else large_enough
    if not (wanted & lasting).sum() < request.nodes <= wanted.sum():
        return None
    barred = sorted(state.nodes.among(wanted & ~lasting), key=lambda node: -ends[node])
    return NodesEnding([node.name for node in barred], max(ends[barred[0]] - now, 0), has_others)


def _diagnose_gang(
    state: SchedulerState, request: Request, large_enough: Mask, now: float
) -> Obstacle:
    nodes, wanted = state.nodes, request.nodes
    willing = state.willing(request, large_enough)
    if willing.sum() < wanted:
        affordable = state.affordable(request, large_enough)
        if affordable.sum() < wanted:
            return state.limits_on_largest(request, large_enough)[0]
        return Declined([node.name for node in nodes.among(affordable & ~willing)])
    fits = nodes.fits_now(request.shape) & willing
    if (ready := int(fits.sum())) < wanted:
        gatherings = state.gatherings.by_holder
        own = [gatherings[request]] if request in gatherings else gatherings.values()
        for holder, slots, _, until in own:
            if isinstance(holder, Request) and willing[slots].any():
                names = sorted(node.name for node in nodes.at_each(slots))
                return NoRoomForGang(wanted, ready, holder, names, until)
        return NoRoomForGang(wanted, ready)
    room = state.usable(request, fits, now)
    if room.sum() < wanted:
        return next(_barring(state, request, fits, now))
    room, kept = _beside_kept_places(state, request.shape, room, now)
    return (
        kept if kept and room.sum() < wanted else _untried_gap(state, request, room) or Starting()
    )


def _untried_gap(state: SchedulerState, request: Request, room: Mask) -> Reservation | None:
    """On a large cluster, few jobs get to try the gaps on reserved nodes."""
    if not state.nodes.shortcuts.skips_sizes or (room & state.reservations.unreserved()).any():
        return None
    others = (r for r in state.reservations.by_holder.values() if r.holder is not request)
    return next((r for r in others if room[r.node.slot]), None)


def _never_enough(state: SchedulerState, request: Request) -> TooFewNodes | None:
    if request.nodes == 1:
        return None
    able = state.nodes.could_ever_fit(request.shape).nonzero()[0]
    if len(able) >= request.nodes:
        return None
    return TooFewNodes(request.nodes, len(able), True, state.nodes.at(able[0]).name, [])


def _barring(
    state: SchedulerState, request: Request, among: Mask, now: float
) -> Iterator[Reservation]:
    """All that is kept against it. One node stands for each gathering."""
    for (holder, _, amounts, until), slots in state.gatherings.barring(request, among, now):
        yield Reservation(state.nodes.at(slots[0]), holder, amounts, until)
    yield from state.reservations.barring(request, among, now)


def _beside_kept_places(
    state: SchedulerState, shape: Shape, room: Mask, now: float
) -> tuple[Mask, Reservation | None]:
    """The room that is left once the tasks that are moving have theirs, and one of those places."""
    places = [(node, task) for node, task in state.kept_places if room[node.slot]]
    for node, task in places:
        state.nodes.take(node, task.shape)
    left = room & state.nodes.fits_now(shape)
    for node, task in places:
        state.nodes.take(node, task.shape, -1)
    kept = (Reservation(node, task, task.shape.on_node, now) for node, task in places)
    return left, next(kept, None)


def _never_fits(
    state: SchedulerState, shape: Shape
) -> NoNodes | NoSuchLabel | NoSuchNode | TooLarge | None:
    nodes = state.nodes
    if state.backlog.feasibility.has_example_node(shape) or nodes.could_ever_fit(shape).any():
        return None
    if not nodes.by_name:
        return NoNodes()
    for count, label in enumerate(shape.labels, 1):
        if not nodes.could_ever_fit(Shape.of(0, 0, {}, dict(shape.labels[:count]))).any():
            return NoSuchLabel(*label)
    allowed = nodes.could_ever_fit(shape._replace(millicores=0, amounts=()))
    if not allowed.any():
        return NoSuchNode(sorted(shape.only_nodes), sorted(shape.exclude_nodes))
    return TooLarge(*nodes.scarcest(nodes.peak, shape, allowed), peak=True)


def priority_to_preempt(state: SchedulerState, request: Request, now: float) -> int | None:
    """The lowest priority above its own at which one of its tasks would take another's place."""
    if not state.policy.order.preempts_by_priority:
        return None
    usable = state.usable(request, state.nodes.fits_when_empty(request.shape), now)
    search = VictimSearch(state, now)
    for priority in range(max(request.job.priority + 1, NORMAL_PRIORITY), HIGHEST_PRIORITY + 1):
        raised = replace(request, job=replace(request.job, priority=priority))
        # At its own priority its running tasks would be among the victims.
        if request.nodes == 1:
            found = search.by_priority(raised, usable, ())
        else:
            room = GangVictimSearch(state, now).for_start(raised, Ground.PRIORITY)
            found = room.victims if room else None
        if found and all(victim.job is not request.job for victim in (*found.suspend, *found.stop)):
            return priority
    return None


def priority_to_lead(job: JobEntry, policy: Policy) -> int | None:
    """The lowest priority at which it would outrank all that wait in its queue."""
    if not policy.order.ranks_jobs:
        return None
    others = (other for other in job.queue.jobs.values() if other.requests and other is not job)
    rank = max((other.rank for other in others if not other.held), default=0) + 1
    priority = job.priority + rank - job.rank
    return priority if job.priority < priority <= HIGHEST_PRIORITY and rank < STARVED_RANK else None


def lighter_users(job: JobEntry, shares: Mapping[str, float]) -> int:
    """How many users who wait in its queue have used much less than its own."""
    mine = shares.get(job.user, 0.0)
    return sum(shares.get(user, 0.0) * MUCH_LIGHTER < mine for user in job.queue.waiting)


def resume_limit(allocation: Allocation) -> Limit | None:
    job = allocation.job
    return next(job.queue.limits(job.user, allocation.cores_to_resume), None)


def lasting_obstacle(state: SchedulerState, request: Request) -> Obstacle | None:
    """What would keep its tasks from starting even if the cluster and its queue were empty."""
    if impossible := _never_fits(state, request.shape) or _never_enough(state, request):
        return impossible
    amounts = state.nodes.least_charged(request.shape).times(request.nodes).amounts
    for limit in request.job.queue.limits(request.job.user, amounts):
        if limit.user is None and dict(amounts)[limit.resource] > limit.allowed:
            return limit
    return None
