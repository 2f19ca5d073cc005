"""This phase decides who may take another task's place, and when."""

import math
from collections.abc import Sequence

from slacktide_scheduler.decisions import Decision, Ground, Preempt, Requeue, SuspendMember
from slacktide_scheduler.model.nodes import Node
from slacktide_scheduler.model.queues import Limit, Queue
from slacktide_scheduler.model.resources import Shape
from slacktide_scheduler.model.work import NORMAL_PRIORITY, JobEntry, Request
from slacktide_scheduler.passes.gang_victims import GangVictimSearch
from slacktide_scheduler.passes.victim_search import Loans, Victims, VictimSearch, with_fellows
from slacktide_scheduler.settings import Policy
from slacktide_scheduler.state import SchedulerState


def may_reclaim(queue: Queue, policy: Policy, now: float) -> bool:
    return (
        policy.order.reclaims_loans
        and queue.deprived_since is not None
        and now >= queue.deprived_since + policy.reclaim_after_seconds
        and queue.fill() < 1
    )


class Preemptor:
    """A preemptor takes room from other tasks during one pass, for a priority or a guarantee."""

    def __init__(self, state: SchedulerState, now: float) -> None:
        self.found_none: set[tuple[Shape, int, int, Queue, str]] = set()
        self._state = state
        self._policy = state.policy
        self._now = now
        self._gang_search: tuple[int, GangVictimSearch] | None = None

    def is_wanted(self) -> bool:
        """Whether any waiting job has a right to preempt."""
        backlog = self._state.backlog
        if backlog.priorities and self._is_urgent(max(backlog.priorities)):
            return True
        for queue in backlog.lines.queues():
            if queue.deprived_since is not None and may_reclaim(queue, self._policy, self._now):
                return True
        return False

    def may_preempt(self, queue: Queue, priority: int) -> bool:
        """Whether a job that is within its limits has a right to."""
        return self._is_urgent(priority) or may_reclaim(queue, self._policy, self._now)

    def may_find_victims(self, queue: Queue, priority: int) -> bool:
        """Whether such a job has the right, and there is anybody to use it against."""
        return self._is_urgent(priority) or (
            may_reclaim(queue, self._policy, self._now)
            and any(map(Loans(queue).may_include, self._state.queues.leaves))
        )

    def has_right(self, request: Request, limits: Sequence[Limit]) -> bool:
        return self._is_urgent(request.job.priority) or self._is_owed(request.job.queue, limits)

    def make_room(
        self, request: Request, index: int | None, limits: Sequence[Limit]
    ) -> tuple[Node, list[Decision]] | None:
        """Take victims on one node, so that the request's task `index` fits there."""
        state, job, now = self._state, request.job, self._now
        if not self.has_right(request, limits) or (key := _key(request)) in self.found_none:
            return None
        everywhere = state.nodes.fits_when_empty(request.shape)
        usable = state.usable(request, everywhere, now)
        if index is not None and index in request.refusals:
            usable = usable & ~state.nodes.named(request.refusals[index])
        search = VictimSearch(state, now)
        if self._is_urgent(job.priority) and (found := search.by_priority(request, usable, limits)):
            return found.node, self.take(found, job, Ground.PRIORITY)
        if self._is_owed(job.queue, limits) and (found := search.of_loans(request, usable, limits)):
            return found.node, self.take(found, job, Ground.GUARANTEE)
        if usable is everywhere:
            self.found_none.add(key)
        return None

    def grounds(self, request: Request) -> list[Ground]:
        """Those on which a gang that is within its limits may take room."""
        job = request.job
        rights = (
            (Ground.PRIORITY, self._is_urgent(job.priority)),
            (Ground.GUARANTEE, self._is_owed(job.queue, ())),
        )
        return [ground for ground, holds in rights if holds]

    def gang_search(self, decisions: int) -> GangVictimSearch:
        """Waiting gangs share one for as long as the number of the pass's decisions is the same."""
        if not self._gang_search or self._gang_search[0] != decisions:
            self._gang_search = decisions, GangVictimSearch(self._state, self._now)
        return self._gang_search[1]

    def note_none_found(self, request: Request) -> None:
        self.found_none.add(_key(request))

    def note_deprived_queues(self) -> float:
        """Start and stop their grace times. Returns when the next one ends."""
        next_due = math.inf
        for queue in self._state.queues.leaves if self._policy.order.reclaims_loans else ():
            if not queue.waiting or queue.fill() >= 1:
                queue.deprived_since = None
                continue
            began = queue.deprived_since is None
            if queue.deprived_since is None:
                queue.deprived_since = self._now
            due = queue.deprived_since + self._policy.reclaim_after_seconds
            if began or due > self._now:
                next_due = min(next_due, due)
        return next_due

    def _is_urgent(self, priority: int) -> bool:
        return (
            priority >= NORMAL_PRIORITY
            and self._state.allocations.has_any_below(priority)
            and self._policy.order.preempts_by_priority
        )

    def _is_owed(self, queue: Queue, limits: Sequence[Limit]) -> bool:
        if not may_reclaim(queue, self._policy, self._now):
            return False
        return not any(limit.queue is queue for limit in limits)

    def take(self, victims: Victims, by: JobEntry, ground: Ground) -> list[Decision]:
        """The rest of a victim's gang shares its fate."""
        state, now = self._state, self._now
        named = dict.fromkeys(victims.stop + victims.suspend)
        for victim in reversed(named):
            if victim.gang:
                victim.gang.at_fault = victim
        fellows: list[Decision] = []
        for victim in with_fellows(victims.stop):
            since = now - victim.time_preempted(now) - victim.progress_at_risk(now)
            earlier = victim.request.set_back_to
            victim.request.set_back_to = since if earlier is None else min(since, earlier)
            if victim in named:
                victim.stopping = True
                state.allocations.close(victim, now)
                state.backlog.touch(victim.job)
            else:
                state.allocations.note_stopping(victim)
                fellows.append(Requeue(victim))
        for victim in with_fellows(victims.suspend):
            if victim in named or not victim.suspended:
                state.allocations.set_holds(victim, now, suspended=True, preempted=True)
                if victim not in named and victim.gang and victim.gang.at_fault:
                    fellows.append(SuspendMember(victim, victim.gang.at_fault))
        return [*(Preempt(victim, by, victim.stopping, ground) for victim in named), *fellows]


def _key(request: Request) -> tuple[Shape, int, int, Queue, str]:
    job = request.job
    return request.shape, request.nodes, job.priority, job.queue, job.user
