"""This short cut places tasks roughly and in runs, so as to keep up with a large cluster."""

from slacktide_scheduler.model.nodes import has_any
from slacktide_scheduler.model.queues import exceeded
from slacktide_scheduler.model.resources import CORES, UsedAmounts
from slacktide_scheduler.model.work import Request
from slacktide_scheduler.placement import Run
from slacktide_scheduler.placement.locality import Match
from slacktide_scheduler.placement.matching import Matching
from slacktide_scheduler.state import SchedulerState
from slacktide_scheduler.waiting import order

# How many tasks a pass still weighs in full.
_CAREFUL_CHOICES = 32
# With so many jobs waiting every free place is about to be taken, so none is weighed in full.
_CROWD = 64
_LONGEST_RUN = 64
# A run takes at most one part in so many of what its job could use, so that shares stay fair.
_RUNS_TO_FILL = 100


def rough_placement(state: SchedulerState) -> Matching | None:
    placement, is_wanted = state.placement, state.nodes.shortcuts.rough_placement
    return placement if is_wanted and isinstance(placement, Matching) else None


class PlacementShortcut:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._careful_choices_left = _CAREFUL_CHOICES if len(state.backlog.waiting) < _CROWD else 0

    def choose(self, request: Request, match: Match, tasks: int) -> Run | None:
        """Free places for some of so many tasks, or None if the next is to be weighed in full."""
        if not (placement := rough_placement(self._state)):
            return None
        if tasks <= self._careful_choices_left:
            self._careful_choices_left -= 1
            return None
        room = match.nodes
        if tasks > 1 and match.index is None and (count := self._count(request, tasks)) > 1:
            # What may go on a reserved node depends on what has just gone there.
            unreserved = room & self._state.reservations.unreserved()
            if has_any(unreserved):
                return placement.choose_roughly(request, unreserved, count)
        return placement.choose_roughly(request, room, 1)

    def _count(self, request: Request, tasks: int) -> int:
        return min(tasks, request.unsaved, self._run(request))

    def _run(self, request: Request) -> int:
        """How many of its tasks may start in one turn."""
        state, job = self._state, request.job
        # What such a task counts for depends on its node.
        if request.shape.exclusive:
            return 1
        # A rank that waiting has earned is good for one start.
        if job.rank > order.rank(job, state.policy, job.waiting_since):
            return 1
        nodes = state.nodes.count_large_enough(request.shape)
        tasks = job.queue.max[CORES] // request.shape.millicores
        count = min(int(min(nodes, tasks) / _RUNS_TO_FILL), _LONGEST_RUN)
        while count > 1 and not self._is_within_limits(request, count):
            count //= 2
        return count

    def _is_within_limits(self, request: Request, count: int) -> bool:
        job = request.job
        if self._state.limit_reservations.is_kept or job.queue.is_shared_equally:
            return False
        if not job.queue.is_capped:
            return True
        amounts = tuple((name, count * amount) for name, amount in request.shape.amounts)
        mine = job.queue.used_by_user.get(job.user, UsedAmounts())
        # The user's own maximum is asked for by itself, since it spares only a first task.
        own = exceeded(job.queue, job.user, mine, amounts, job.queue.user_caps)
        return not any(own) and not any(job.queue.limits(job.user, amounts))
