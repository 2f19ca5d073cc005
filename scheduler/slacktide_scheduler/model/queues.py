"""The queue tree says what each queue is entitled to, what it uses, and which limits follow."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from slacktide_scheduler.model.resources import CORES, MEMORY, Amounts, Shape, UsedAmounts
from slacktide_scheduler.model.work import JobEntry
from slacktide_scheduler.settings import Absolute, Fraction, QueueSettings

# Shares are floats, and 60% of 5,000 millicores must not come out below 3,000.
_ROUNDING = 1e-9
_LEAST_DEFAULT_ACTIVE_JOBS = 10_000

Entitlement = dict[str, float]


class Limit(NamedTuple):
    """A limit is a maximum that more use would exceed: a queue's, or one user's in that queue."""

    queue: Queue
    user: str | None
    resource: str
    used: float
    allowed: float
    # How much would have to be freed first.
    excess: float
    # It is exceeded only because the rest is kept for a task of this job, which has waited long.
    kept_for: int | None = None

    def covers(self, job: JobEntry) -> bool:
        return self.queue in job.queue.lineage and self.user in (None, job.user)


class Rest(NamedTuple):
    """A rest is a time after a task, and as long, in which shorter work may pass starved jobs."""

    until: float
    # It holds back only jobs that have waited since this or later, so it cannot be renewed forever.
    ahead_of: float


class Queue:
    def __init__(self, settings: QueueSettings, parent: Queue | None) -> None:
        self.settings = settings
        self.name = settings.name
        self.parent = parent
        # This queue first, and the root last.
        self.lineage: tuple[Queue, ...] = (self, *(parent.lineage if parent else ()))
        # The users whose holdings have changed. The whole tree shares it, and `PastUse` clears it.
        self.changed_users: set[str] = parent.changed_users if parent else set()
        self.children = [Queue(child, self) for child in settings.children]
        self.guarantee: Entitlement = {}
        self.max: Entitlement = {}
        # The parts of `max` that are below the whole cluster, and so need checking.
        self.caps: Entitlement = {}
        self.user_caps: Entitlement = {}
        # Some maximum that applies here is below the whole cluster.
        self.is_capped = False
        self.used = UsedAmounts()
        # This is a part of `used`.
        self.kept_by_suspended = UsedAmounts()
        self.used_by_user: dict[str, UsedAmounts] = {}
        # On the root only: each user's past use, and the cores that a unit of it is worth.
        self.past_use: Mapping[str, float] = {}
        self.cores_per_past_use = 0.0
        self.running_jobs = 0
        self.jobs: dict[int, JobEntry] = {}
        self.active_jobs = 0
        self.max_active_jobs = _max_active_jobs(settings, 0)
        # Admitted jobs with a task ready to start, by user.
        self.waiting: Counter[str] = Counter()
        # Since when it has had work waiting while below its guarantee.
        self.deprived_since: float | None = None
        # A pass clears it once it is over.
        self.rest: Rest | None = None
        # None once its use or its guarantee has changed.
        self.known_fill: float | None = None
        # The sums that each user's tasks here count toward.
        self._accounts: dict[str, tuple[UsedAmounts, ...]] = {}

    def walk(self) -> Iterator[Queue]:
        yield self
        for child in self.children:
            yield from child.walk()

    def fill(self) -> float:
        """Its running tasks' dominant share of its guarantee: above 1, it borrows."""
        if self.known_fill is None:
            self.known_fill = self.fill_without({})
        return self.known_fill

    def fill_without(self, less: Mapping[str, int]) -> float:
        if not any(self.guarantee.values()):
            return math.inf
        fill = 0.0
        for resource, guaranteed in self.guarantee.items():
            running = self.used[resource] - self.kept_by_suspended[resource] - less.get(resource, 0)
            if running > 0:
                fill = max(fill, running / guaranteed + _ROUNDING if guaranteed else math.inf)
        return fill

    def rest_of(self, job: JobEntry) -> Rest | None:
        """The rest that this job must sit out, if shorter work is waiting."""
        rest = self.rest
        return rest if rest and job.starved and job.waiting_since >= rest.ahead_of else None

    def is_too_small_for(self, job: JobEntry, tasks: int) -> bool:
        """Whether so many tasks like the job's next would take more than the guarantee."""
        request = next(iter(job.requests), None)
        if request is None:
            return False
        for resource, amount in request.shape.amounts:
            if tasks * request.nodes * amount > self.guarantee.get(resource, math.inf):
                return True
        return request.shape.exclusive

    def busy_ratio(self) -> float:
        return max(self.running_jobs, 1) / max(self.used.millicores / 1000, 1)

    @property
    def may_limit(self) -> bool:
        """If not, `limits` is empty for everybody."""
        return self.is_capped or (self.settings.user_min < 1 and len(self.waiting) > 1)

    @property
    def is_shared_equally(self) -> bool:
        return self.settings.user_min < 1 and len(self.waiting) > 1

    def limits(self, user: str, amounts: Amounts) -> Iterator[Limit]:
        """The limits that `user` would exceed by taking `amounts` in this queue."""
        for queue in self.lineage:
            if queue.caps:
                yield from exceeded(queue, None, queue.used, amounts, queue.caps)
        mine = self.used_by_user.get(user)
        if mine is None or not mine.millicores:
            return
        if self.user_caps:
            yield from exceeded(self, user, mine, amounts, self.user_caps)
        if self.is_shared_equally:
            yield from self._above_equal_share(user, mine, amounts)

    def _above_equal_share(self, user: str, mine: UsedAmounts, amounts: Amounts) -> Iterator[Limit]:
        """By the queue's dominant resource alone, so that users never all hold each other back."""
        totals = self.lineage[-1].max
        resource = max(totals, key=lambda name: self.used[name] / (totals[name] or math.inf))
        part = max(self.settings.user_min, 1 / len(self.waiting))
        of_guarantee, of_use = part * self.guarantee.get(resource, 0), part * self.used[resource]
        held = mine[resource]
        if dict(amounts).get(resource) and held >= of_guarantee and held > of_use * (1 + _ROUNDING):
            allowed = max(of_guarantee, of_use)
            yield Limit(self, user, resource, held, allowed, held - allowed + 1)

    def could_never_allow(self, amounts: Amounts) -> bool:
        """Whether so much would exceed a maximum even if nothing else ran."""
        return any(any(exceeded(q, None, UsedAmounts(), amounts, q.caps)) for q in self.lineage)

    def would_take(self, job: JobEntry) -> bool:
        """Whether a job of another queue may move here."""
        if any(
            queue.settings.stopped or len(queue.jobs) >= (queue.settings.max_jobs or math.inf)
            for queue in self.lineage
            if queue not in job.queue.lineage
        ):
            return False
        shapes = {request.shape.times(request.nodes) for request in job.requests}
        shapes.update(a.shape.times(a.request.nodes) for a in job.allocations.values())
        return all(
            shape.millicores <= (self.settings.max_task_millicores or math.inf)
            and shape.memory_bytes <= (self.settings.max_task_memory_bytes or math.inf)
            for shape in shapes
        )

    def charge(self, user: str, shape: Shape, times: int) -> None:
        millicores, memory_bytes = times * shape.millicores, times * shape.memory_bytes
        amounts = shape.amounts
        accounts = self._accounts.get(user) or self._open_accounts(user)
        self.changed_users.add(user)
        for usage in accounts:
            usage.millicores += millicores
            usage.memory_bytes += memory_bytes
        if len(amounts) > 2:
            for usage in accounts:
                usage.add(amounts[2:], times)
        for queue in self.lineage:
            queue.known_fill = None
        if not accounts[0].millicores:
            self._close_empty_accounts(user)

    def _open_accounts(self, user: str) -> tuple[UsedAmounts, ...]:
        # A leaf's figure is for user limits, and the root's is for the `fair` order.
        here = self.used_by_user[user] = UsedAmounts()
        anywhere = self.lineage[-1].used_by_user.setdefault(user, UsedAmounts())
        self._accounts[user] = (here, anywhere, *[queue.used for queue in self.lineage])
        return self._accounts[user]

    def _close_empty_accounts(self, user: str) -> None:
        here, anywhere = self._accounts[user][:2]
        if here.is_empty:
            del self._accounts[user], self.used_by_user[user]
            if anywhere.is_empty:
                del self.lineage[-1].used_by_user[user]


class QueueTree:
    def __init__(self, top: tuple[QueueSettings, ...]) -> None:
        self.root = Queue(QueueSettings(name="", children=top), None)
        self.by_name = {queue.name: queue for queue in self.root.walk() if queue.parent}
        self.leaves = [queue for queue in self.by_name.values() if not queue.children]

    def entitle(self, totals: Entitlement) -> None:
        """Work out every guarantee and maximum from the capacity that the cluster has now."""
        before, self.root.max = self.root.max, totals
        self.root.guarantee = totals
        # Mostly only the cores have changed.
        is_alike = before.keys() == totals.keys()
        changed = [name for name in totals if not is_alike or totals[name] != before[name]]
        for parent in (self.root, *self.by_name.values()):
            parent.known_fill = None
            if not parent.children:
                continue
            for child in parent.children:
                child.max = _part_of(parent.max, child.settings.max)
                child.caps = _caps(child.max, child.settings.max)
                user_max = _part_of(child.max, child.settings.user_max)
                child.user_caps = _caps(user_max, child.settings.user_max)
                child.is_capped = bool(child.user_caps or child.caps) or (
                    parent.is_capped and any(queue.caps for queue in parent.lineage)
                )
                child.guarantee = dict(child.guarantee) if is_alike else {}
                child.max_active_jobs = _max_active_jobs(child.settings, totals.get(CORES, 0))
            for resource in changed:
                _divide(parent, resource)


def _max_active_jobs(settings: QueueSettings, cluster_millicores: float) -> int:
    """By default, enough for jobs of one core each to fill the cluster."""
    return settings.max_active_jobs or max(
        _LEAST_DEFAULT_ACTIVE_JOBS, int(cluster_millicores / 1000)
    )


def _divide(parent: Queue, resource: str) -> None:
    """Share one resource of a queue's guarantee among its children."""
    whole = parent.guarantee.get(resource)
    fixed: dict[Queue, float] = {}
    weights: dict[Queue, float] = {}
    for child in parent.children:
        share = child.settings.share
        if isinstance(share, Absolute):
            if resource in (amounts := _amounts(share)):
                fixed[child] = amounts[resource]
        elif whole is not None and isinstance(share, Fraction):
            fixed[child] = share.value * whole
        elif whole is not None:
            weights[child] = share.value
    if whole is None:
        whole = parent.max[resource]
    promised, weight = sum(fixed.values()), sum(weights.values())
    scale = whole / promised if promised > whole else 1.0
    per_weight = max(whole - promised, 0) / weight if weight else 0.0
    for portions, unit in ((fixed, scale), (weights, per_weight)):
        for child, portion in portions.items():
            child.guarantee[resource] = min(portion * unit, child.max[resource])


def _part_of(whole: Entitlement, part: Fraction | Absolute) -> Entitlement:
    if isinstance(part, Fraction):
        if part.value == 1:
            return whole
        return {resource: amount * part.value for resource, amount in whole.items()}
    fixed = _amounts(part)
    return {
        resource: min(amount, fixed.get(resource, amount)) for resource, amount in whole.items()
    }


def _caps(maximum: Entitlement, part: Fraction | Absolute) -> Entitlement:
    if isinstance(part, Fraction):
        return maximum if part.value < 1 else {}
    return dict(_amounts(part))


def _amounts(absolute: Absolute) -> dict[str, int]:
    pairs = ((CORES, absolute.millicores), (MEMORY, absolute.memory_bytes), *absolute.named)
    return {resource: amount for resource, amount in pairs if amount is not None}


def exceeded(
    queue: Queue, user: str | None, used: UsedAmounts, amounts: Amounts, caps: Entitlement
) -> Iterator[Limit]:
    for resource, amount in amounts:
        if amount and resource in caps:
            excess = used[resource] + amount - caps[resource] * (1 + _ROUNDING)
            if excess > 0:
                yield Limit(queue, user, resource, used[resource], caps[resource], excess)
