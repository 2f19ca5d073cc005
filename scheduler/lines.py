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
        # The front of each of a user's lines, in order.
        self._fronts: dict[str, list[tuple[LineKey, Job, Size]]] = {}
        self._too_large: tuple[Size, ...] = ()
        self._heads: dict[str, tuple[LineKey, Job]] = {}
        self._head_sizes: dict[str, Size] = {}
        self._stale: set[str] = set()

    def add(self, user: str, size: Size, entry: tuple[LineKey, Job]) -> None:
        line = self.by_user.setdefault(user, {}).setdefault(size, [])
        insort(line, entry)
        if line[0] is entry:
            fronts = self._fronts.setdefault(user, [])
            if len(line) > 1:
                del fronts[bisect_left(fronts, line[1][:1])]
            insort(fronts, (*entry, size))
            self._stale.add(user)

    def remove(self, user: str, size: Size, key: LineKey) -> None:
        lines = self.by_user[user]
        line, fronts = lines[size], self._fronts[user]
        position = bisect_left(line, (key,))
        del line[position]
        if position:
            return
        del fronts[bisect_left(fronts, (key,))]
        self._stale.add(user)
        if line:
            insort(fronts, (*line[0], size))
        elif fronts:
            del lines[size]
        else:
            del self.by_user[user], self._fronts[user]

    def heads(self, too_large: tuple[Size, ...]) -> dict[str, tuple[LineKey, Job]]:
        if too_large != self._too_large:
            self._sift(too_large)
        while self._stale:
            user = self._stale.pop()
            for key, job, size in self._fronts.get(user, ()):
                if not _covers_any(size, too_large):
                    self._heads[user], self._head_sizes[user] = (key, job), size
                    break
            else:
                if self._heads.pop(user, None):
                    del self._head_sizes[user]
        return self._heads

    def _sift(self, too_large: tuple[Size, ...]) -> None:
        if all(_covers_any(size, too_large) for size in self._too_large):
            sizes = self._head_sizes.items()
            self._stale.update([user for user, size in sizes if _covers_any(size, too_large)])
        else:
            self._stale.update(self.by_user)
        self._too_large = too_large


def _covers_any(size: Size, others: tuple[Size, ...]) -> bool:
    millicores, memory = size
    for least_millicores, least_memory in others:
        if millicores >= least_millicores and memory >= least_memory:
            return True
    return False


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

    def reorder(self, job: Job) -> bool:
        """For a job that asks for the same as before. False if it has no place in a line."""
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
