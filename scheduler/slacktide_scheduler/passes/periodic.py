"""This phase follows what time alone changes: ranks, work left, and who has outrun `short`."""

import math
from collections import defaultdict

from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.work import Allocation, JobEntry
from slacktide_scheduler.state import SchedulerState
from slacktide_scheduler.waiting import ageing

# How often running tasks are measured against their estimates. Where there are too many for one
# go, each round takes longer.
_ROUND_SECONDS = 2.0
_SLICE, _SLICE_SECONDS = 500, 0.2


class PeriodicReview:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._aged_at = self._next_slice = -math.inf
        # The looks at the ranks before this one are not worth a pass.
        self._next_needed = -math.inf
        # The next is last.
        self._unreviewed: list[Allocation] = []

    def first_look_from(self, at: float, now: float) -> float:
        """When the ranks are first looked at from then on. Earlier looks may be left out."""
        gap = self._state.policy.age_after_seconds / ageing.LOOKS
        look = self._aged_at + gap
        # One that is due already has more jobs to raise.
        if now < look < at:
            look = look + math.ceil((at - look) / gap) * gap if at < math.inf else at
        self._next_needed = look
        return look

    def age(self, now: float) -> bool:
        """Raise the ranks that are due. Returns whether that is worth a pass."""
        gap = self._state.policy.age_after_seconds / ageing.LOOKS
        if now < self._aged_at + gap:
            return False
        # The looks keep their beat, so that leaving some out changes no later decision.
        late = (now - self._aged_at) % gap if now < self._next_needed else 0.0
        self._next_needed = -math.inf
        if self._state.backlog.age(now - late):
            self._aged_at = now - late
        suspended = self._state.allocations.suspended
        return not late and bool(self._state.backlog.waiting or suspended.by_id or suspended.gangs)

    def reassess(self, now: float) -> list[tuple[JobEntry, Queue]]:
        """Returns the jobs that must move, and where to."""
        if now < self._next_slice:
            return []
        state, policy = self._state, self._state.policy
        classes = state.short_and_long
        outran = []
        for job, allocations in self._take_slice(now, classes[0] if classes else None).items():
            in_short = classes is not None and job.queue is classes[0] and job.may_move_to_long
            if in_short or job.requests:
                for allocation in allocations:
                    state.allocations.reassess(allocation, now)
            if job.requests:
                state.backlog.reorder(job, now)
            if classes and in_short and _work_of(job, now) > policy.short_job_core_seconds:
                outran.append((job, classes[1]))
        return outran

    def _take_slice(self, now: float, short: Queue | None) -> dict[JobEntry, list[Allocation]]:
        """Only jobs that wait, or may outrun `short`, have anything to learn from it."""
        if not self._unreviewed:
            for held in filter(None, self._state.allocations.by_priority.values()):
                self._unreviewed += held.values()
            self._unreviewed.reverse()
        by_job = defaultdict(list)
        for allocation in reversed(self._unreviewed[-_SLICE:]):
            job = allocation.request.job
            if (job.requests or job.queue is short) and allocation.id in job.allocations:
                by_job[job].append(allocation)
        del self._unreviewed[-_SLICE:]
        self._next_slice = now + (_SLICE_SECONDS if self._unreviewed else _ROUND_SECONDS)
        return by_job


def _work_of(job: JobEntry, now: float) -> float:
    """A job that chose `short` by name is judged only by what it has used."""
    spent = job.spent_work + sum(
        allocation.progress(now) * allocation.shape.millicores / 1000
        for allocation in job.allocations.values()
    )
    return spent + job.work_left if job.filtered else spent
