"""The backlog is the jobs that have a task ready to start, kept in order."""

import sys
from bisect import bisect_left, insort
from itertools import islice
from typing import NamedTuple

from slacktide_scheduler.model.nodes import NodeTable
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.resources import tally
from slacktide_scheduler.model.work import JobEntry, Request
from slacktide_scheduler.settings import Policy
from slacktide_scheduler.waiting import order
from slacktide_scheduler.waiting.ageing import Ageing
from slacktide_scheduler.waiting.by_kind import LinesByKind, delete
from slacktide_scheduler.waiting.feasibility import Feasibility
from slacktide_scheduler.waiting.gangs import GangLines
from slacktide_scheduler.waiting.order import Line, LineKey

_MAX_AGED_AT_ONCE = 2_000


class _Entry(NamedTuple):
    """This is what was counted for a waiting job, so that it can be taken off again."""

    queue: Queue
    priority: int
    narrowest: int


class Backlog:
    """A job with a ready task is in exactly one of three places.

    It is `parked` if no node has ever been able to hold any of them, and `unadmitted` if its queue
    has all the active jobs that it may. Neither costs a pass anything. Otherwise it is `waiting`,
    and in the line of its queue and user unless a pass has set it aside.
    """

    def __init__(self, policy: Policy, nodes: NodeTable) -> None:
        self._policy = policy
        # Each with the time at which it was parked.
        self.parked: dict[JobEntry, float] = {}
        self.unadmitted: dict[Queue, Line] = {}
        self.waiting: dict[JobEntry, _Entry] = {}
        self.lines = LinesByKind(policy)
        self.gangs = GangLines(policy)
        self.priorities: dict[int, int] = {}
        self._widths: dict[int, int] = {}
        self._admission_keys: dict[JobEntry, LineKey] = {}
        self._nodes = nodes
        self._ageing = Ageing(policy)
        self.feasibility = Feasibility(nodes)
        self._touched: dict[JobEntry, None] = {}

    def touch(self, job: JobEntry) -> None:
        """Note that its requests, work, priority or hold changed."""
        self._touched[job] = None

    def reorder(self, job: JobEntry, now: float) -> None:
        """A cheaper `touch`, for when only its rank or its work left may have changed."""
        if job in self.waiting and job not in self._touched:
            if job.rank != order.rank(job, self._policy, now):
                self._ageing.forget(job)
                self._ageing.set_rank(job, now)
            if self.lines.reorder(job):
                return
        self.touch(job)

    def note_start(self, request: Request, now: float) -> None:
        """Some of its tasks have started, in a pass."""
        job = request.job
        if request.count and job in self.waiting:
            self._ageing.forget(job)
            self._ageing.set_rank(job, now)
            if self.lines.reorder(job):
                return
        self.refile(job, now)

    def settle(self, now: float) -> None:
        """Put every job that was touched in its place, and admit as many as there is room for."""
        gained, lost = self.feasibility.settle()
        if gained:
            self._touched |= dict.fromkeys(self.parked)
        if lost:
            self._touched |= dict.fromkeys(self.waiting)
        touched, self._touched = self._touched, {}
        most = self._nodes.shortcuts.admitted_at_once
        for job in touched:
            queue = job.queue
            # With room for all of them, their order does not matter.
            if not (job.admitted or self.unadmitted) and (
                len(touched) <= min(most, queue.max_active_jobs - queue.active_jobs)
            ):
                self.count_as_active(job)
            self.refile(job, now)
        for queue in list(self.unadmitted):
            left = most
            while left and self._may_admit(queue):
                count = min(left, queue.max_active_jobs - queue.active_jobs)
                self._admit(queue, count, now)
                left -= count

    @property
    def has_more_to_admit(self) -> bool:
        """Whether `settle` left some jobs for the next pass, though their queues have room."""
        is_limited = self._nodes.shortcuts.admitted_at_once < sys.maxsize
        return is_limited and bool(self.unadmitted) and any(map(self._may_admit, self.unadmitted))

    def refile(self, job: JobEntry, now: float) -> None:
        if job in self.parked:
            # Nobody passed it meanwhile, so this wait must not put it ahead of shorter work.
            job.waiting_since += now - max(self.parked[job], job.waiting_since)
        self._withdraw(job)
        wants = bool(job.requests) and not job.held
        can = wants and self.feasibility.any_possible(job.demands)
        if wants and not can:
            self.parked[job] = now
        if not can:
            if not job.allocations and not job.followers:
                self._dismiss(job)
        elif job.admitted:
            self._enter(job, now)
        else:
            key = self._admission_keys[job] = order.admission_key(job, self._policy)
            insort(self.unadmitted.setdefault(job.queue, []), (key, job))

    def remove(self, job: JobEntry) -> None:
        """Call this before a job ends or changes its queue."""
        self._touched.pop(job, None)
        self._withdraw(job)
        self._dismiss(job)

    def age(self, now: float) -> bool:
        """Raise the ranks that are due. Returns False if some were left for the next call."""
        risen = list(islice(self._ageing.risen(now), _MAX_AGED_AT_ONCE + 1))
        for job in risen[:_MAX_AGED_AT_ONCE]:
            self.reorder(job, now)
        return len(risen) <= _MAX_AGED_AT_ONCE

    def set_aside(self, job: JobEntry, *, with_its_kind: bool = False) -> None:
        self.lines.remove(job, with_its_kind=with_its_kind)

    def put_back(self, job: JobEntry) -> None:
        if job in self.waiting:
            self.lines.add(job)

    def admitted_before(self, job: JobEntry) -> int | None:
        """How many jobs will be admitted before it. None if it does not wait for admission."""
        key = self._admission_keys.get(job)
        return None if key is None else bisect_left(self.unadmitted[job.queue], (key,))

    def narrowest(self) -> int:
        """No waiting task asks for fewer millicores."""
        return min(self._widths) if self._widths else 0

    def _may_admit(self, queue: Queue) -> bool:
        return queue in self.unadmitted and queue.active_jobs < queue.max_active_jobs

    def _admit(self, queue: Queue, most: int, now: float) -> None:
        # All at once, since each cut from the front moves the whole of a long line.
        line = self.unadmitted[queue]
        admitted, line[:most] = line[:most], []
        if not line:
            del self.unadmitted[queue]
        for _, job in admitted:
            del self._admission_keys[job]
            self.count_as_active(job)
            self.refile(job, now)

    def count_as_active(self, job: JobEntry) -> None:
        job.admitted = True
        job.queue.active_jobs += 1

    def _enter(self, job: JobEntry, now: float) -> None:
        narrowest = min(job.widths)
        self.waiting[job] = _Entry(job.queue, job.priority, narrowest)
        job.queue.waiting[job.user] += 1
        tally(self.priorities, job.priority, 1)
        tally(self._widths, narrowest, 1)
        self._ageing.set_rank(job, now)
        self.lines.add(job)
        if job.gangs:
            self.gangs.add(job)

    def _withdraw(self, job: JobEntry) -> None:
        self.parked.pop(job, None)
        if (key := self._admission_keys.pop(job, None)) is not None:
            delete(self.unadmitted, job.queue, key)
        if entry := self.waiting.pop(job, None):
            self.lines.remove(job)
            if self.gangs.by_job:
                self.gangs.remove(job)
            self._ageing.forget(job)
            tally(entry.queue.waiting, job.user, -1)
            tally(self.priorities, entry.priority, -1)
            tally(self._widths, entry.narrowest, -1)

    def _dismiss(self, job: JobEntry) -> None:
        if job.admitted:
            job.admitted = False
            job.queue.active_jobs -= 1
