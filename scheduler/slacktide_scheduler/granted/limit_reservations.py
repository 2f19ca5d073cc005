"""This module keeps part of a queue's or a user's maximum for a starved task.

`node_reservations` does the same for a node.
"""

from collections.abc import Iterable, Iterator

from slacktide_scheduler.model.nodes import NodeTable
from slacktide_scheduler.model.queues import Limit, Queue, exceeded
from slacktide_scheduler.model.resources import Amounts, UsedAmounts
from slacktide_scheduler.model.work import Allocation, JobEntry, Request

Holder = Request | Allocation


class LimitReservations:
    def __init__(self, nodes: NodeTable) -> None:
        self._nodes = nodes
        # By the queue, and the user if the maximum is a user's.
        self._holders: dict[tuple[Queue, str | None], Holder] = {}

    @property
    def is_kept(self) -> bool:
        return bool(self._holders)

    def keep(self, holder: Holder, limits: Iterable[Limit]) -> None:
        """Keep room for a starved task, or a long suspended one, that these limits hold back."""
        if self._can_use(holder):
            for limit in limits:
                rival = self._holders.get((limit.queue, limit.user))
                if rival is None or _goes_before(holder.job, rival):
                    self._holders[limit.queue, limit.user] = holder

    def give_back(self, holder: Holder) -> bool:
        if not self._holders:
            return False
        scopes = [scope for scope, other in self._holders.items() if other is holder]
        for scope in scopes:
            del self._holders[scope]
        return bool(scopes)

    def drop_stale(self) -> None:
        if self._holders:
            self._holders = {scope: h for scope, h in self._holders.items() if self._can_use(h)}

    def limits(self, job: JobEntry, amounts: Amounts) -> Iterator[Limit]:
        """The limits that a task would exceed if the holders had started."""
        for (queue, user), holder in self._holders.items():
            if queue not in job.queue.lineage or user not in (None, job.user):
                continue
            if holder.job is job or _goes_before(job, holder):
                continue
            used = queue.used_by_user.get(user, UsedAmounts()) if user else queue.used
            mine, kept = dict(amounts), self._wanted(holder)
            both = tuple((name, mine[name] + amount) for name, amount in kept if mine.get(name))
            for limit in exceeded(queue, user, used, both, queue.user_caps if user else queue.caps):
                # A task that replaces as much as it takes costs the holder nothing.
                excess = min(limit.excess, mine[limit.resource])
                yield limit._replace(excess=excess, kept_for=holder.job.id)

    def _can_use(self, holder: Holder) -> bool:
        job = holder.job
        if isinstance(holder, Request):
            waits = holder.is_waiting and job.starved
            waits = waits and int(self._nodes.fits_when_empty(holder.shape).sum()) >= holder.nodes
        else:
            members = holder.gang.held if holder.gang else [holder]
            waits = holder.is_waiting and all(map(self._nodes.could_resume, members))
        return waits and not job.queue.could_never_allow(self._wanted(holder))

    def _wanted(self, holder: Holder) -> Amounts:
        if isinstance(holder, Request):
            return self._nodes.least_charged(holder.shape).times(holder.nodes).amounts
        return holder.cores_to_resume


def _goes_before(job: JobEntry, holder: Holder) -> bool:
    return isinstance(holder, Request) and job.has_starved_longer_than(holder.job)
