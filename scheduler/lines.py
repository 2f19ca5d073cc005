"""The waiting jobs in the order in which a pass takes them."""

from bisect import bisect_left, insort
from collections.abc import Callable, Container, Hashable, Iterable
from typing import NamedTuple, TypeVar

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
_MAX_REMEMBERED_SIZES = 256


class Size(NamedTuple):
    millicores: int
    memory_bytes: int

    def covers(self, other: "Size") -> bool:
        return self.millicores >= other.millicores and self.memory_bytes >= other.memory_bytes


def size_of(job: Job) -> Size:
    """No task of it needs less. Memory is rounded down to a power of two, to keep sizes few."""
    if len(job.demands) > _MAX_DEMANDS:
        return Size(min(job.widths), 0)
    memory = min([shape.memory_bytes for shape, _ in job.demands], default=0)
    return Size(min(job.widths, default=0), 1 << memory.bit_length() >> 1)


class _QueueLines:
    """A line for each user and size, and each user's first job among the sizes that may fit."""

    def __init__(self) -> None:
        self.by_user: dict[str, dict[Size, Line]] = {}
        self._too_large: tuple[Size, ...] = ()
        # Every size that has been here, and those of them that are too large.
        self._sizes: set[Size] = set()
        self._unfit: set[Size] = set()
        self._heads: dict[str, tuple[LineKey, Job]] = {}
        self._stale: set[str] = set()

    def add(self, user: str, size: Size, entry: tuple[LineKey, Job]) -> None:
        insort(self.by_user.setdefault(user, {}).setdefault(size, []), entry)
        self._stale.add(user)
        if size not in self._sizes:
            self._sizes.add(size)
            if any(map(size.covers, self._too_large)):
                self._unfit.add(size)

    def remove(self, user: str, size: Size, key: LineKey) -> None:
        delete(self.by_user[user], size, key)
        if not self.by_user[user]:
            del self.by_user[user]
        self._stale.add(user)

    def heads(self, too_large: tuple[Size, ...]) -> dict[str, tuple[LineKey, Job]]:
        if too_large != self._too_large:
            self._too_large = too_large
            self._sift({size for limit in too_large for size in self._sizes if size.covers(limit)})
        while self._stale:
            user = self._stale.pop()
            lines = self.by_user.get(user, {}).items()
            if firsts := [line[0] for size, line in lines if size not in self._unfit]:
                self._heads[user] = min(firsts)
            else:
                self._heads.pop(user, None)
        return self._heads

    def _sift(self, unfit: set[Size]) -> None:
        changed, self._unfit = unfit ^ self._unfit, unfit
        self._stale.update(u for u, lines in self.by_user.items() if not changed.isdisjoint(lines))
        if len(self._sizes) > _MAX_REMEMBERED_SIZES:
            self._sizes = {size for lines in self.by_user.values() for size in lines}


class Lines:
    """A queue's lines show only the first job of each kind.

    So a pass can set ten thousand jobs aside in one step.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        # A job that waits alone needs no line, and on a small cluster that is the usual case.
        self._alone: Job | None = None
        self._by_queue: dict[Queue, _QueueLines] = {}
        self._by_kind: dict[_Kind, Line] = {}
        self._places: dict[Job, tuple[_Kind, LineKey, Size]] = {}
        self._shown: dict[_Kind, tuple[Size, LineKey]] = {}
        self._hidden: set[_Kind] = set()
        self._hidden_by: dict[Job, _Kind] = {}

    def queues(self) -> Iterable[Queue]:
        """Those with a job in line."""
        return (self._alone.queue,) if self._alone else self._by_queue

    def first(
        self,
        closed: Container[tuple[Queue, str]],
        too_large: Callable[[Queue], tuple[Size, ...]] = lambda _: (),
    ) -> Job | None:
        """Leaving out the `closed` lines, and jobs of a size that covers one that is too large."""
        if job := self._alone:
            return None if (job.queue, job.user) in closed else job
        heads = {}
        for queue, lines in self._by_queue.items():
            by_user = lines.heads(too_large(queue))
            if closed:
                by_user = {u: head for u, head in by_user.items() if (queue, u) not in closed}
            if by_user:
                heads[queue] = list(by_user.values())
        return order.next_job(heads, self._policy.order) if heads else None

    def count_before(self, job: Job) -> int:
        """In its queue."""
        key = (order.line_key(job, self._policy),)
        lines = (line for kind, line in self._by_kind.items() if kind[0] is job.queue)
        return sum(bisect_left(line, key) for line in lines)

    def add(self, job: Job) -> None:
        if not (self._places or self._hidden) and self._alone in (None, job):
            self._alone = job
            return
        if self._alone:
            self._line_up(self._alone)
            self._alone = None
        self._line_up(job)

    def _line_up(self, job: Job) -> None:
        if job not in self._places:
            self._reveal_kind_of(job)
            demands = frozenset(job.demands) if len(job.demands) <= _MAX_DEMANDS else job
            kind = (job.queue, job.user, job.priority, demands)
            key = order.line_key(job, self._policy)
            self._places[job] = kind, key, size_of(job)
            insort(self._by_kind.setdefault(kind, []), (key, job))
            self._show_first(kind)

    def remove(self, job: Job, *, with_its_kind: bool = False) -> None:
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

    def _reveal_kind_of(self, job: Job) -> None:
        if kind := self._hidden_by.pop(job, None):
            self._hidden.discard(kind)
            self._show_first(kind)

    def _show_first(self, kind: _Kind) -> None:
        queue, user, _, _ = kind
        if shown := self._shown.pop(kind, None):
            self._by_queue[queue].remove(user, *shown)
            if not self._by_queue[queue].by_user:
                del self._by_queue[queue]
        if (line := self._by_kind.get(kind)) and not (self._hidden and kind in self._hidden):
            _, key, size = self._places[line[0][1]]
            self._shown[kind] = size, key
            if queue not in self._by_queue:
                self._by_queue[queue] = _QueueLines()
            self._by_queue[queue].add(user, size, line[0])


def delete(lines: dict[K, Line], name: K, key: LineKey) -> None:
    line = lines[name]
    del line[bisect_left(line, (key,))]
    if not line:
        del lines[name]
