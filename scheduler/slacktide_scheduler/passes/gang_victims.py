"""This module finds the tasks whose room lets a whole gang start, or resume."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from slacktide_scheduler.decisions import Ground
from slacktide_scheduler.model.nodes import Mask, Node
from slacktide_scheduler.model.resources import CORES, Amounts
from slacktide_scheduler.model.routing import filter_queues
from slacktide_scheduler.model.work import Allocation, Gang, Request
from slacktide_scheduler.passes.victim_search import (
    Victims,
    VictimSearch,
    only_loans,
    with_fellows,
)
from slacktide_scheduler.state import SchedulerState
from slacktide_scheduler.waiting.gangs import is_short

# A gang lends its nodes only to one that is so many times shorter than what it has left to run.
_MUCH_LONGER = 4
# A task's turn on a suspended gang's nodes is over once it has lasted so many times its estimate.
_TURN_ESTIMATES = 2
# A short turn suspends at most so many members for each of its own.
_MOST_SUSPENDED_FOR_EACH = 16

_Allowed = Callable[[list[Allocation]], bool]


class GangRoom(NamedTuple):
    """These are the nodes for a gang, and those who must give way there."""

    nodes: Mask
    victims: Victims


def turn_ends_at(guest: Allocation, now: float) -> float:
    return now + _TURN_ESTIMATES * guest.request.estimate - guest.progress(now)


class GangVictimSearch:
    def __init__(self, state: SchedulerState, now: float) -> None:
        self._state = state
        self._now = now
        self._search = VictimSearch(state, now)

    def for_start(self, request: Request, ground: Ground) -> GangRoom | None:
        state, job = self._state, request.job
        usable = state.usable(request, state.nodes.fits_when_empty(request.shape), self._now)
        if np.count_nonzero(usable) < request.nodes:
            return None
        if ground is Ground.PRIORITY:
            return self._find(request, usable, lambda a: a.job.priority < job.priority, _any)
        if ground is Ground.GUARANTEE:
            return self._find(
                request,
                usable,
                lambda a: a.job.priority <= job.priority and a.job.queue is not job.queue,
                lambda victims: only_loans(job.queue, victims),
            )
        most = _MOST_SUSPENDED_FOR_EACH * request.nodes
        return self._find(
            request,
            usable,
            lambda a: self._may_lend(a, request),
            lambda victims: len(with_fellows(victims)) <= most and self._are_fair(request, victims),
            may_stop=False,
        )

    def guests_of(self, gang: Gang) -> list[Allocation]:
        """The tasks that run on its nodes, and are younger and no more urgent than it is."""
        return [
            other
            for member in gang.held
            for other in member.node.allocations.values()
            if other.id > member.id
            and not other.suspended
            and other.job.priority <= member.job.priority
        ]

    def to_take_back(self, gang: Gang, guests: list[Allocation]) -> Victims | None:
        """Those of the guests whose turn is over, if that lets the whole gang resume."""
        late = [
            guest
            for guest in guests
            if turn_ends_at(guest, self._now) <= self._now and self._search.may_be_taken(guest)
        ]
        taken: list[Allocation] = []
        for member in gang.held:
            here = [guest for guest in late if guest.node is member.node]
            found = self._search.on_node(
                member.node,
                member.shape.cores_only,
                here,
                lambda victims: self._are_fair(gang.members[0].request, [*taken, *victims]),
            )
            if found:
                taken.extend(found.suspend)
            elif self._state.nodes.free_cores(member.node) < member.shape.millicores:
                return None
        return Victims(taken, []) if taken else None

    def _may_lend(self, host: Allocation, request: Request) -> bool:
        estimate = host.request.estimate
        left = estimate - host.kept_seconds - host.progress(self._now)
        return (
            host.gang is not None
            and not host.suspended
            and host.job is not request.job
            and host.job.priority == request.job.priority
            and estimate > self._state.policy.immune_after_seconds
            and left >= _MUCH_LONGER * request.estimate
        )

    def _are_fair(self, request: Request, victims: list[Allocation]) -> bool:
        """Whether other queues keep their guarantees. Short turns cross `short` and `long`."""
        queue, policy = request.job.queue, self._state.policy
        classes = filter_queues(self._state.queues, policy) or ()
        others = [
            victim
            for victim in victims
            if victim.job.queue is not queue
            and not (
                victim.gang
                and queue in classes
                and victim.job.queue in classes
                and (is_short(request, policy) or is_short(victim.request, policy))
            )
        ]
        return only_loans(queue, others, is_owed=False)

    def _find(
        self,
        request: Request,
        usable: Mask,
        may_take: Callable[[Allocation], bool],
        allowed: _Allowed,
        *,
        may_stop: bool = True,
    ) -> GangRoom | None:
        nodes, shape = self._state.nodes, request.shape
        room = usable & nodes.fits_now(shape)
        lacking = request.nodes - int(np.count_nonzero(room))
        candidates = self._candidates(nodes.among(usable & ~room), may_take)
        if not 0 < lacking <= len(candidates):
            return None
        taken: dict[Allocation, None] = {}
        stopped: set[Allocation | Gang] = set()
        hit: set[Allocation | Gang] = set()
        for node in sorted(
            candidates, key=lambda n: self._cost(n, candidates[n], shape.kept, lacking)
        ):
            here = candidates[node]
            for among in ([each for each in here if each.gang in hit], here):
                found = self._search.on_node(
                    node, shape.on_node, among, lambda victims: allowed([*taken, *victims])
                )
                if found and (may_stop or not found.stop):
                    taken.update(dict.fromkeys((*found.stop, *found.suspend)))
                    stopped.update(victim.gang or victim for victim in found.stop)
                    hit.update(victim.gang or victim for victim in (*found.stop, *found.suspend))
                    room[node.slot] = True
                    lacking -= 1
                    break
            if not lacking:
                stop = [victim for victim in taken if (victim.gang or victim) in stopped]
                suspend = [victim for victim in taken if (victim.gang or victim) not in stopped]
                return GangRoom(room, Victims(suspend, stop))
        return None

    def _candidates(
        self, nodes: Iterable[Node], may_take: Callable[[Allocation], bool]
    ) -> dict[Node, list[Allocation]]:
        verdicts: dict[Allocation | Gang, bool] = {}
        found: dict[Node, list[Allocation]] = {}
        for node in nodes:
            for each in node.allocations.values():
                if (whole := each.gang or each) not in verdicts:
                    verdicts[whole] = may_take(each) and self._search.may_be_taken(each)
                if verdicts[whole]:
                    found.setdefault(node, []).append(each)
        return found

    def _cost(
        self, node: Node, candidates: list[Allocation], kept: Amounts, lacking: int
    ) -> tuple[bool, int, float, int]:
        """Nodes where suspending will do go first, and those of one gang side by side."""
        free = self._state.nodes.free
        needs_stop = any(free[name].item(node.slot) < x for name, x in kept if name != CORES)
        return needs_stop, *min(_harm(each, lacking) for each in candidates)


def _harm(victim: Allocation, lacking: int) -> tuple[int, float, int]:
    """Least for the lowest priority, and then for the size that is closest to what is lacking."""
    members = victim.gang.members if victim.gang else [victim]
    misfit = max(len(members) / lacking, lacking / len(members))
    return victim.job.priority, misfit, -members[0].id


def _any(_: list[Allocation]) -> bool:
    return True
