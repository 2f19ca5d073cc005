"""This module keeps the waiting jobs in the order in which a pass takes them."""

from bisect import bisect_left, insort
from collections.abc import Callable, Container, Hashable, Iterable
from itertools import islice
from typing import TypeVar

from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.work import Demand, JobEntry
from slacktide_scheduler.settings import Policy
from slacktide_scheduler.waiting import order
from slacktide_scheduler.waiting.by_size import MAX_DEMANDS, LinesBySize, TaskSize, size_of
from slacktide_scheduler.waiting.order import Line, LineKey

K = TypeVar("K", bound=Hashable)
# Only those whose first job has changed most lately, so that a turn stays cheap.
_KINDS_COMPARED = 64

# Jobs of one queue, user and priority that ask for the same. What blocks one blocks those after it.
# One with too many demands to compare at each grant is a kind of its own.
_Kind = tuple[Queue, str, int, frozenset[Demand] | JobEntry]


class LinesByKind:
    """These are the lines of waiting jobs, one for each kind of job.

    Only the first of each kind is shown, so a pass can set ten thousand jobs aside in one step.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        # A job that waits alone needs no line, and on a small cluster that is the usual case.
        self._alone: JobEntry | None = None
        self._by_queue: dict[Queue, LinesBySize] = {}
        self._by_kind: dict[_Kind, Line] = {}
        self._places: dict[JobEntry, tuple[_Kind, LineKey, TaskSize]] = {}
        self._shown: dict[_Kind, tuple[TaskSize, LineKey]] = {}
        self._hidden: set[_Kind] = set()
        self._hidden_by: dict[JobEntry, _Kind] = {}

    def queues(self) -> Iterable[Queue]:
        """Those with a job in line."""
        return (self._alone.queue,) if self._alone else self._by_queue

    def is_in_sight(self, job: JobEntry) -> bool:
        """Whether it is in line, and has not been set aside with its kind."""
        place = self._places.get(job)
        if place is None:
            return job is self._alone
        return not (self._hidden and place[0] in self._hidden)

    def first(
        self,
        closed: Container[tuple[Queue, str]],
        too_large: Callable[[Queue], tuple[TaskSize, ...]] = lambda _: (),
    ) -> JobEntry | None:
        """The next job, leaving out the `closed` lines and the sizes that are too large."""
        if job := self._alone:
            return None if (job.queue, job.user) in closed else job
        heads = {}
        for queue, fronts in self._by_queue.items():
            firsts = fronts.firsts(too_large(queue))
            if closed:
                firsts = [first for first in firsts if (queue, first[1].user) not in closed]
            if firsts and queue.rest and order.gives_way(firsts[0][1]):
                firsts = self._much_shorter(firsts[0][1], closed) or firsts
            if firsts:
                heads[queue] = firsts
        return order.next_job(heads, self._policy.order) if heads else None

    def _much_shorter(self, first: JobEntry, closed: Container[tuple[Queue, str]]) -> Line:
        """The shortest job that may pass this one, if there is any."""
        shorter = [
            place
            for kind in islice(reversed(self._shown), _KINDS_COMPARED)
            if kind[0] is first.queue
            and order.is_much_shorter((place := self._by_kind[kind][0])[1], than=first)
            and kind[:2] not in closed
        ]
        return shorter and [min(shorter, key=lambda place: (place[1].work_left, place[1].id))]

    def count_before(self, job: JobEntry) -> int:
        """How many jobs are ahead of it in its queue."""
        key = (order.line_key(job, self._policy),)
        lines = [line for kind, line in self._by_kind.items() if kind[0] is job.queue]
        if self._policy.order.ranks_jobs:
            lines = [line for line in lines if not order.passes_by_use(job, line[0][1])]
        return sum(bisect_left(line, key) for line in lines)

    def add(self, job: JobEntry) -> None:
        if not (self._places or self._hidden) and self._alone in (None, job):
            self._alone = job
            return
        if self._alone:
            self._line_up(self._alone)
            self._alone = None
        self._line_up(job)

    def _line_up(self, job: JobEntry) -> None:
        if job not in self._places:
            self._reveal_kind_of(job)
            demands = frozenset(job.demands) if len(job.demands) <= MAX_DEMANDS else job
            kind = (job.queue, job.user, job.priority, demands)
            key = order.line_key(job, self._policy)
            self._places[job] = kind, key, size_of(job)
            line = self._by_kind.setdefault(kind, [])
            insort(line, (key, job))
            if line[0][1] is job:
                self._show_first(kind)

    def remove(self, job: JobEntry, *, with_its_kind: bool = False) -> None:
        """Its kind stays out of sight until the job is next added or removed."""
        if job is self._alone:
            self._alone = None
            if not with_its_kind:
                return
            self._line_up(job)
        self._reveal_kind_of(job)
        if place := self._places.pop(job, None):
            kind, key, _ = place
            delete(self._by_kind, kind, key)
            if with_its_kind:
                self._hidden.add(kind)
                self._hidden_by[job] = kind
            self._show_first(kind)

    def reorder(self, job: JobEntry) -> bool:
        """Move a job whose demands are unchanged. Returns False if it is in no line."""
        if not (place := self._places.get(job)):
            return False
        kind, key, size = place
        line, new_key = self._by_kind[kind], order.line_key(job, self._policy)
        if new_key == key:
            return True
        first = line[0][1]
        del line[bisect_left(line, (key,))]
        insort(line, (new_key, job))
        self._places[job] = kind, new_key, size
        if job is first or job is line[0][1]:
            self._show_first(kind)
        return True

    def _reveal_kind_of(self, job: JobEntry) -> None:
        if kind := self._hidden_by.pop(job, None):
            self._hidden.discard(kind)
            self._show_first(kind)

    def _show_first(self, kind: _Kind) -> None:
        queue, user, _, _ = kind
        fronts = self._by_queue.get(queue) or self._by_queue.setdefault(queue, LinesBySize())
        if shown := self._shown.pop(kind, None):
            fronts.remove(user, *shown)
        if (line := self._by_kind.get(kind)) and not (self._hidden and kind in self._hidden):
            _, key, size = self._places[line[0][1]]
            self._shown[kind] = size, key
            fronts.add(user, size, line[0])
        elif not fronts.by_user:
            del self._by_queue[queue]


def delete(lines: dict[K, Line], name: K, key: LineKey) -> None:
    line = lines[name]
    del line[bisect_left(line, (key,))]
    if not line:
        del lines[name]
