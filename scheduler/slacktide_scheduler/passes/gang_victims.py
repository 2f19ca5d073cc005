"""This module finds the tasks whose room lets a whole gang start, or resume."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from slacktide_scheduler.decisions import Ground
from slacktide_scheduler.model.nodes import Column, Mask, Node
from slacktide_scheduler.model.resources import CORES, Amounts
from slacktide_scheduler.model.routing import filter_queues
from slacktide_scheduler.model.work import Allocation, Gang, Request
from slacktide_scheduler.passes.victim_search import Loans, Victims, VictimSearch, with_fellows
from slacktide_scheduler.settings import Policy
from slacktide_scheduler.state import SchedulerState
from slacktide_scheduler.waiting.gangs import is_short

# A gang lends its nodes only to one that is so many times shorter than what it has left to run.
_MUCH_LONGER = 4
# A task's turn on a suspended gang's nodes is over once it has lasted so many times its estimate.
_TURN_ESTIMATES = 2
# A short turn suspends at most so many members for each of its own.
_MOST_SUSPENDED_FOR_EACH = 16
# A search gives up after so many nodes on which it could make no room.
_MOST_MISSES = 128


class GangRoom(NamedTuple):
    """These are the nodes for a gang, and those who must give way there."""

    nodes: Mask
    victims: Victims


class _Candidates(NamedTuple):
    """These are the tasks that might give way, and the millicores that they use on each node."""

    by_node: dict[Node, list[Allocation]]
    millicores: Column


def turn_ends_at(guest: Allocation, policy: Policy, now: float) -> float:
    """An estimate can be raised during the turn, so it counts only as far as it is short."""
    seconds = min(guest.request.estimate, policy.immune_after_seconds)
    return now + _TURN_ESTIMATES * seconds - guest.progress(now)


class _Taken:
    """This holds the victims so far of one search, and says whether more may be added."""

    def __init__(self, state: SchedulerState, request: Request, ground: Ground) -> None:
        self.victims: dict[Allocation, None] = {}
        self.wholes: set[Allocation | Gang] = set()
        self._request = request
        self._policy = state.policy
        self._ground = ground
        self._classes = filter_queues(state.queues, state.policy) or ()
        self._loans = Loans(request.job.queue, is_owed=ground is Ground.GUARANTEE)
        self._members = 0
        # What is too much now stays so, and a wide gang is costly to weigh again on each node.
        self._refused: set[tuple[Allocation | Gang, ...]] = set()

    def allows(self, victims: list[Allocation]) -> bool:
        new = self._new(victims)
        if not new or self._ground is Ground.PRIORITY:
            return True
        if (key := tuple(victim.gang or victim for victim in new)) in self._refused:
            return False
        most = _MOST_SUSPENDED_FOR_EACH * self._request.nodes - self._members
        is_too_wide = self._ground is Ground.SHORT_TURN and len(with_fellows(new)) > most
        if is_too_wide or not self._loans.cover(self._borrowers(new)):
            self._refused.add(key)
        return key not in self._refused

    def add(self, victims: list[Allocation]) -> None:
        new = self._new(victims)
        self._members += len(with_fellows(new))
        self._loans.take(self._borrowers(new))
        self.wholes.update(victim.gang or victim for victim in new)
        self.victims.update(dict.fromkeys(victims))

    def _new(self, victims: list[Allocation]) -> list[Allocation]:
        return [victim for victim in victims if (victim.gang or victim) not in self.wholes]

    def _borrowers(self, victims: list[Allocation]) -> list[Allocation]:
        """Those whose queues must keep their guarantees. Short turns cross `short` and `long`."""
        if self._ground is Ground.GUARANTEE:
            return victims
        request, queue = self._request, self._request.job.queue
        return [
            victim
            for victim in victims
            if victim.job.queue is not queue
            and not (
                victim.gang
                and queue in self._classes
                and victim.job.queue in self._classes
                and (is_short(request, self._policy) or is_short(victim.request, self._policy))
            )
        ]


class GangVictimSearch:
    """It remembers what it has found, so use a new one after any decision."""

    def __init__(self, state: SchedulerState, now: float) -> None:
        self._state = state
        self._now = now
        self._search = VictimSearch(state, now)
        self._candidates: dict[Hashable, _Candidates] = {}
        # For the searches that failed, how many nodes they could have freed.
        self._most_freed: dict[Hashable, int] = {}
        self._hosts: dict[int, list[Gang]] = {}

    def for_start(self, request: Request, ground: Ground) -> GangRoom | None:
        state, nodes, job, shape = self._state, self._state.nodes, request.job, request.shape
        kind: Hashable
        if ground is Ground.SHORT_TURN:
            # Nothing is stopped for it.
            suitable, kind = nodes.fits_now(shape.with_cores(0)), request
            if np.count_nonzero(suitable) < request.nodes:
                return None
        else:
            suitable, kind = nodes.open, (ground, job.priority, job.queue)
        if kind not in self._candidates:
            self._candidates[kind] = self._by_node(self._may_give_way(request, ground))
        by_node, millicores = self._candidates[kind]
        suitable = suitable & (nodes.free[CORES] + millicores >= shape.millicores)
        if not by_node or np.count_nonzero(suitable) < request.nodes:
            return None
        usable = state.usable(request, suitable & nodes.fits_when_empty(shape), self._now)
        room = usable & nodes.fits_now(shape)
        lacking, busy = request.nodes - int(np.count_nonzero(room)), usable & ~room
        search = kind, shape, busy.tobytes()
        if not 0 < lacking <= self._most_freed.get(search, np.count_nonzero(busy)):
            return None
        order = sorted(
            filter(by_node.__contains__, nodes.among(busy)),
            key=lambda node: self._cost(node, by_node[node], shape.kept, lacking),
        )
        freed, victims = self._free(request, ground, {n: by_node[n] for n in order}, lacking)
        if len(freed) < lacking:
            self._most_freed[search] = len(freed)
            return None
        return GangRoom(room | nodes.mask_of(node.slot for node in freed), victims)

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
        late: dict[Node, list[Allocation]] = {}
        for guest in filter(self._must_leave, guests):
            late.setdefault(guest.node, []).append(guest)
        taken = _Taken(self._state, gang.members[0].request, Ground.TURN_OVER)
        for member in gang.held:
            node, cores = member.node, member.shape.cores_only
            if found := self._search.on_node(node, cores, late.get(node, []), taken.allows):
                taken.add(found.suspend)
            elif self._state.nodes.free_cores(node) < member.shape.millicores:
                return None
        return Victims(list(taken.victims), []) if taken.victims else None

    def _must_leave(self, guest: Allocation) -> bool:
        """A gang is never immune to this, or it could outstay its turn, wait, and then stay."""
        if turn_ends_at(guest, self._state.policy, self._now) > self._now:
            return False
        if guest.gang:
            return guest.job.queue.settings.preemptible and not guest.gang.is_ending
        return self._search.may_be_taken(guest)

    def _may_give_way(self, request: Request, ground: Ground) -> Iterable[Allocation]:
        job, by_priority = request.job, self._state.allocations.by_priority
        if ground is Ground.SHORT_TURN:
            hosts = (gang for gang in self._hosts_of(job.priority) if self._lends(gang, request))
            return (member for gang in hosts for member in gang.members)
        if ground is Ground.PRIORITY:
            return (
                each for lower in range(1, job.priority) for each in by_priority[lower].values()
            )
        return (
            each
            for priority in range(1, job.priority + 1)
            for each in by_priority[priority].values()
            if (queue := each.job.queue) is not job.queue and queue.fill() >= 1
        )

    def _hosts_of(self, priority: int) -> list[Gang]:
        """The long gangs that run. One that may not bear a freeze, or a rerun, is left alone."""
        if priority not in self._hosts:
            everything = self._state.allocations.by_priority[priority].values()
            self._hosts[priority] = [
                gang
                for gang, one in {each.gang: each for each in everything}.items()
                if gang
                and one.request.estimate > self._state.policy.immune_after_seconds
                and not (one.request.at_most_once or one.request.restart_on_shrink)
                and gang not in self._state.allocations.suspended.gangs
            ]
        return self._hosts[priority]

    def _lends(self, gang: Gang, request: Request) -> bool:
        host = gang.members[0]
        left = host.request.estimate - host.kept_seconds - host.progress(self._now)
        return (
            host.job is not request.job
            and left >= _MUCH_LONGER * request.estimate
            and len(gang.members) <= _MOST_SUSPENDED_FOR_EACH * request.nodes
        )

    def _by_node(self, allocations: Iterable[Allocation]) -> _Candidates:
        verdicts: dict[Allocation | Gang, bool] = {}
        by_node: dict[Node, list[Allocation]] = {}
        millicores = np.zeros_like(self._state.nodes.free[CORES])
        for each in allocations:
            if (whole := each.gang or each) not in verdicts:
                verdicts[whole] = self._search.may_be_taken(each)
            if verdicts[whole] and each.id in each.node.allocations:
                by_node.setdefault(each.node, []).append(each)
        millicores[[node.slot for node in by_node]] = [
            sum(each.shape.millicores for each in here if not each.suspended)
            for here in by_node.values()
        ]
        return _Candidates(by_node, millicores)

    def _free(
        self, request: Request, ground: Ground, among: dict[Node, list[Allocation]], lacking: int
    ) -> tuple[list[Node], Victims]:
        """Make room on the first of these nodes where that is allowed, until none is lacking."""
        taken, freed = _Taken(self._state, request, ground), list[Node]()
        stopped: set[Allocation | Gang] = set()
        misses: set[Allocation | Gang] = set()
        for node, here in among.items():
            if len(freed) == lacking or len(misses) == _MOST_MISSES:
                break
            for some in ([each for each in here if each.gang in taken.wholes], here):
                found = some and self._search.on_node(
                    node, request.shape.on_node, some, taken.allows
                )
                if found and not (found.stop and ground is Ground.SHORT_TURN):
                    taken.add([*found.stop, *found.suspend])
                    stopped.update(victim.gang or victim for victim in found.stop)
                    freed.append(node)
                    break
            else:
                misses.add(here[0].gang or here[0])
        stop = [victim for victim in taken.victims if (victim.gang or victim) in stopped]
        suspend = [victim for victim in taken.victims if (victim.gang or victim) not in stopped]
        return freed, Victims(suspend, stop)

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
