"""The waiting jobs in the order in which a pass takes them."""

from bisect import bisect_left, insort
from collections.abc import Container, Hashable
from typing import TypeVar

from scheduler import order
from scheduler.order import LineKey
from scheduler.queues import Queue
from scheduler.settings import Policy
from scheduler.work import Demand, Job

Line = list[tuple[LineKey, Job]]
K = TypeVar("K", bound=Hashable)

# Jobs of one queue, user and priority that ask for the same. What blocks one blocks those after it.
_Kind = tuple[Queue, str, int, frozenset[Demand] | Job]
# A job with more is a kind of its own, which saves comparing them at each grant.
_MAX_DEMANDS = 16


class Lines:
    """Each user's line in a queue shows only the first job of each kind.

    So a pass can set ten thousand jobs aside in one step.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.by_queue: dict[Queue, dict[str, Line]] = {}
        self._by_kind: dict[_Kind, Line] = {}
        self._places: dict[Job, tuple[_Kind, LineKey]] = {}
        self._shown: dict[_Kind, LineKey] = {}
        self._hidden: set[_Kind] = set()
        self._hidden_by: dict[Job, _Kind] = {}

    def first(self, closed: Container[tuple[Queue, str]]) -> Job | None:
        """Leaving out the `closed` lines."""
        heads = {}
        for queue, by_user in self.by_queue.items():
            if firsts := [line[0] for user, line in by_user.items() if (queue, user) not in closed]:
                heads[queue] = firsts
        return order.next_job(heads, self._policy.order) if heads else None

    def count_before(self, job: Job) -> int:
        """In its queue."""
        key = (order.line_key(job, self._policy),)
        lines = (line for kind, line in self._by_kind.items() if kind[0] is job.queue)
        return sum(bisect_left(line, key) for line in lines)

    def add(self, job: Job) -> None:
        if job not in self._places:
            self._reveal_kind_of(job)
            demands = frozenset(job.demands) if len(job.demands) <= _MAX_DEMANDS else job
            kind = (job.queue, job.user, job.priority, demands)
            key = order.line_key(job, self._policy)
            self._places[job] = kind, key
            insort(self._by_kind.setdefault(kind, []), (key, job))
            self._show_first(kind)

    def remove(self, job: Job, *, with_its_kind: bool = False) -> None:
        """Its kind stays out of sight until the job is next added or removed."""
        self._reveal_kind_of(job)
        if place := self._places.pop(job, None):
            kind, key = place
            delete(self._by_kind, kind, key)
            if with_its_kind:
                self._hidden.add(kind)
                self._hidden_by[job] = kind
            self._show_first(kind)

    def _reveal_kind_of(self, job: Job) -> None:
        if kind := self._hidden_by.pop(job, None):
            self._hidden.discard(kind)
            self._show_first(kind)

    def _show_first(self, kind: _Kind) -> None:
        queue, user, _, _ = kind
        if shown := self._shown.pop(kind, None):
            delete(self.by_queue[queue], user, shown)
            if not self.by_queue[queue]:
                del self.by_queue[queue]
        if (line := self._by_kind.get(kind)) and not (self._hidden and kind in self._hidden):
            self._shown[kind] = line[0][0]
            insort(self.by_queue.setdefault(queue, {}).setdefault(user, []), line[0])


def delete(lines: dict[K, Line], name: K, key: LineKey) -> None:
    line = lines[name]
    del line[bisect_left(line, (key,))]
    if not line:
        del lines[name]
