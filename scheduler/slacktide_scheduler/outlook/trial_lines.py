"""This module keeps a trial's waiting jobs in the scheduler's own order."""

import heapq
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator

from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.resources import tally
from slacktide_scheduler.model.work import JobEntry
from slacktide_scheduler.settings import Policy
from slacktide_scheduler.waiting import order
from slacktide_scheduler.waiting.order import Line, LineKey


class TrialLines:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.keys: dict[JobEntry, LineKey] = {}
        self._lines: dict[tuple[Queue, str], Line] = {}
        self._unadmitted = defaultdict[Queue, list[tuple[LineKey, JobEntry]]](list)
        self._knocking: set[JobEntry] = set()
        # How many jobs at the front of each line have been passed over in this round.
        self._passed: dict[tuple[Queue, str], int] = {}
        # The first of each line that has not been. None once a job has been filed since.
        self._heads: dict[Queue, Line] | None = None

    def __len__(self) -> int:
        return len(self._lines)

    def file(self, job: JobEntry, now: float, *, runs: bool) -> None:
        """Put a job where it belongs, after any change to it."""
        queue, line_of, self._heads = job.queue, (job.queue, job.user), None
        if (key := self.keys.pop(job, None)) is not None:
            line = self._lines[line_of]
            del line[bisect_left(line, (key,))]
            tally(queue.waiting, job.user, -1)
            if not line:
                del self._lines[line_of]
        if not job.admitted and (runs or (job.requests and job not in self._knocking)):
            if runs or queue.active_jobs < queue.max_active_jobs:
                job.admitted = True
                queue.active_jobs += 1
            else:
                self._knocking.add(job)
                key = order.admission_key(job, self._policy)
                heapq.heappush(self._unadmitted[queue], (key, job))
        if job.admitted and job.requests:
            job.rank = order.rank(job, self._policy, now)
            key = self.keys[job] = order.line_key(job, self._policy)
            insort(self._lines.setdefault(line_of, []), (key, job))
            queue.waiting[job.user] += 1
        elif job.admitted and not runs:
            job.admitted = False
            queue.active_jobs -= 1
            if knocking := self._unadmitted[queue]:
                _, first = heapq.heappop(knocking)
                self._knocking.remove(first)
                self.file(first, now, runs=False)

    def turns(self) -> Iterator[JobEntry]:
        """Whose turn it is, again and again. A job that cannot start must be passed over."""
        self._passed.clear()
        self._heads = None
        while True:
            if self._heads is None:
                self._heads = {}
                for line_of, line in self._lines.items():
                    if (place := self._passed.get(line_of, 0)) < len(line):
                        insort(self._heads.setdefault(line_of[0], []), line[place])
            if not self._heads:
                return
            yield order.next_job(self._heads, self._policy.order)

    def take_apart(self) -> Iterator[None]:
        """Let go of the jobs one by one, so that they are not all freed in one step."""
        self._heads = None
        self._knocking.clear()
        for line in (*self._lines.values(), *self._unadmitted.values()):
            while line:
                self.keys.pop(line.pop()[1], None)
                yield

    def pass_over(self, job: JobEntry, *, with_its_line: bool) -> None:
        line = self._lines[line_of := (job.queue, job.user)]
        step = len(self.keys) if with_its_line else 1
        place = self._passed[line_of] = self._passed.get(line_of, 0) + step
        if self._heads:
            heads = self._heads[job.queue]
            del heads[bisect_left(heads, (self.keys[job],))]
            if place < len(line):
                insort(heads, line[place])
            if not heads:
                del self._heads[job.queue]

    def pass_over_queue(self, queue: Queue) -> None:
        self._passed.update((each, len(self.keys)) for each in self._lines if each[0] is queue)
        if self._heads:
            del self._heads[queue]
