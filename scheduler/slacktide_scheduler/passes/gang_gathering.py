"""This phase decides which gangs gather nodes, and which nodes."""

import math

import numpy as np

from slacktide_scheduler.forecast.shrink_rates import Floats
from slacktide_scheduler.granted.node_reservations import seconds_until_room
from slacktide_scheduler.model.nodes import Column, Mask, Node, has_any
from slacktide_scheduler.model.resources import CORES, Amounts
from slacktide_scheduler.model.work import Allocation, Gang, Request
from slacktide_scheduler.passes.context import PassContext
from slacktide_scheduler.waiting.gangs import overdue_at
from slacktide_scheduler.waiting.gatherings import Gathering

# So many gangs are asked in a pass, and so many busy nodes weighed beyond those that one needs.
_GANGS_ASKED = 32
_SPARE_NODES_WEIGHED = 128


def seconds_to_go(allocation: Allocation, now: float) -> float:
    """This makes no leap at the estimate, so a task that is a little late moves no deadline far."""
    return abs(allocation.request.estimate - allocation.kept_seconds - allocation.progress(now))


def wait_for_room(context: PassContext, node: Node, amounts: Amounts) -> float:
    now = context.now
    return seconds_until_room(context.state.nodes, node, amounts, lambda a: seconds_to_go(a, now))


def gather(context: PassContext) -> None:
    """Bring all gatherings up to date. Suspended gangs come first, and the rest by their claims."""
    state, now = context.state, context.now
    before = state.gatherings.by_holder
    kept: dict[Request | Gang, Gathering] = {
        holder: gathering
        for holder, gathering in before.items()
        if isinstance(holder, Gang) and holder.is_ending and not gathering.holder.is_waiting
    }
    state.gatherings.by_holder = kept
    for gang in state.allocations.suspended.gangs:
        if gathering := _to_resume(context, gang, before.get(gang)):
            kept[gang] = gathering
    taken, asked = state.nodes.mask_of(()), 0
    for request in state.backlog.gangs.firsts(now):
        if (at := overdue_at(request, state.policy)) > now:
            context.wake(at)
        if asked >= _GANGS_ASKED or state.limits(request):
            continue
        suitable = state.willing(request, state.nodes.fits_when_empty(request.shape))
        if np.count_nonzero(suitable) < request.nodes:
            continue
        asked += 1
        # Two that want the same nodes gather one after the other, or both would keep them idle.
        if not has_any(suitable & taken):
            kept[request] = gathering = _to_start(context, request, suitable, before.get(request))
            taken[gathering.slots] = True
            _displace_reservations(context, gathering)
            if not has_any(state.nodes.open & ~taken):
                asked = _GANGS_ASKED


def _to_resume(context: PassContext, gang: Gang, before: Gathering | None) -> Gathering | None:
    state, now, members = context.state, context.now, gang.held
    if gang.is_ending or not all(map(state.nodes.could_resume, members)):
        return None
    first = members[0]
    if any(first.job.queue.limits(first.job.user, first.cores_to_resume)):
        return None
    amounts, holder = first.shape.cores_only, gang.longest_suspended(now)
    until = now + max(wait_for_room(context, member.node, amounts) for member in members)
    if before and state.reservations.is_overdue(holder, now):
        until = min(until, before.backfill_until)
    return Gathering(holder, np.array([member.node.slot for member in members]), amounts, until)


def _to_start(
    context: PassContext, request: Request, suitable: Mask, before: Gathering | None
) -> Gathering:
    state, now, wanted = context.state, context.now, request.nodes
    had = state.nodes.mask_of(())
    if before:
        had[before.slots] = True
    # From now on the deadline never moves back, so false estimates can put the start off only once.
    latest = math.inf
    if before and now >= overdue_at(request, state.policy):
        latest = before.backfill_until
    slots, waits = _waits(context, request, suitable, had)
    if now >= latest:
        # It gives up a node only for one that is ready, and so comes ever closer.
        picked = np.lexsort((waits, ~had[slots], waits > 0))[:wanted]
        return Gathering(request, slots[picked], request.shape.on_node, latest)
    wait = float(np.partition(waits, wanted - 1)[wanted - 1])
    # Of those that are ready in time it takes the last, and so leaves idle nodes to others.
    picked = np.lexsort((~had[slots], -waits, waits > wait))[:wanted]
    return Gathering(request, slots[picked], request.shape.on_node, min(now + wait, latest))


def _waits(
    context: PassContext, request: Request, suitable: Mask, had: Mask
) -> tuple[Column, Floats]:
    """Enough of the suitable nodes, and in how long each should have room for a member."""
    state, now, nodes = context.state, context.now, context.state.nodes
    waits = np.zeros(len(nodes))
    # A suspended gang holds no cores, and yet will use them first.
    for holder, slots, _, until in state.gatherings.by_holder.values():
        if isinstance(holder, Allocation):
            both = holder.shape.millicores + request.shape.millicores
            crowded = slots[nodes.capacity[CORES][slots] < both]
            waits[crowded] = max(until - now, 0) + seconds_to_go(holder, now) + 1
    fits = suitable & nodes.fits_now(request.shape)
    ready = fits & (waits == 0)
    lacking = request.nodes - np.count_nonzero(ready)
    if lacking <= 0:
        slots = ready.nonzero()[0]
        return slots, waits[slots]
    busy = (suitable & ~fits).nonzero()[0]
    busy = busy[np.lexsort((-nodes.free[CORES][busy], ~had[busy]))]
    busy = busy[: request.nodes + _SPARE_NODES_WEIGHED]
    amounts = request.shape.on_node
    # A node that has no room is never taken to be ready, even if its task is due this moment.
    until_room = [max(wait_for_room(context, node, amounts), 1e-3) for node in nodes.at_each(busy)]
    waits[busy] = np.maximum(waits[busy], until_room)
    slots = np.concatenate((fits.nonzero()[0], busy))
    return slots, waits[slots]


def _displace_reservations(context: PassContext, gathering: Gathering) -> None:
    """A task that gives way to the gang must not keep one of its nodes against it."""
    state = context.state
    for request, reservation in list(state.reservations.starts.items()):
        if reservation.node.slot in gathering.slots and state.gatherings.yields(
            request, gathering.holder, context.now
        ):
            context.drop_reservation(request)
