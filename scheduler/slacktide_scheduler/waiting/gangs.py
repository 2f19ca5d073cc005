"""This module keeps the waiting gangs in an order of their own, in which they gather nodes."""

from bisect import bisect_left, insort
from collections.abc import Hashable

from slacktide_scheduler.model.work import STARVED_RANK, JobEntry, Request
from slacktide_scheduler.settings import Policy

# Later gangs that are shorter may pass one for so many times its estimate, and at most so long.
_PASSED_FOR_ESTIMATES = 10
_MOST_PASSED_SECONDS = 24 * 3600.0

Claim = tuple[int, bool, float, int, int]
_Key = tuple[float, int, int]


def due(request: Request) -> float:
    """No gang that comes after this goes before it for being shorter."""
    return request.waiting_since + min(
        _PASSED_FOR_ESTIMATES * request.estimate, _MOST_PASSED_SECONDS
    )


def overdue_at(request: Request, policy: Policy) -> float:
    """From then on, neither a priority nor a guarantee puts another gang before it."""
    return due(request) + (STARVED_RANK - request.job.priority) * policy.age_after_seconds


def claim(request: Request, policy: Policy, now: float) -> Claim:
    """Sorts gangs by their right to gather."""
    job = request.job
    if not policy.order.ranks_jobs:
        return 0, False, 0.0, job.id, request.stage
    if now >= (since := overdue_at(request, policy)):
        return -STARVED_RANK, False, since, job.id, request.stage
    return -job.priority, job.queue.fill() >= 1, due(request), job.id, request.stage


def is_short(request: Request, policy: Policy) -> bool:
    """Whether it may have a short turn on the nodes of longer gangs."""
    return (
        policy.order.ranks_jobs
        and request.estimate_known
        and request.estimate <= policy.immune_after_seconds
    )


class GangLines:
    """These are the gangs of the waiting jobs. What stops one stops those behind it in its line."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._lines: dict[Hashable, list[tuple[_Key, Request]]] = {}
        self.by_job: dict[JobEntry, list[tuple[Hashable, _Key]]] = {}

    def add(self, job: JobEntry) -> None:
        policy = self._policy
        for request in job.requests:
            if request.nodes > 1:
                size = request.shape, request.nodes, is_short(request, policy)
                kind = job.queue, job.user, job.priority, size
                key = due(request) if policy.order.ranks_jobs else 0.0, job.id, request.stage
                insort(self._lines.setdefault(kind, []), (key, request))
                self.by_job.setdefault(job, []).append((kind, key))

    def remove(self, job: JobEntry) -> None:
        for kind, key in self.by_job.pop(job, ()):
            line = self._lines[kind]
            del line[bisect_left(line, (key,))]
            if not line:
                del self._lines[kind]

    def firsts(self, now: float) -> list[Request]:
        """The first of each line, by their claims."""
        firsts = [line[0][1] for line in self._lines.values()]
        return sorted(firsts, key=lambda request: claim(request, self._policy, now))
