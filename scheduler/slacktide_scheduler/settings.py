"""This is everything that an operator can choose about scheduling, with its default."""

import enum
from dataclasses import dataclass

SHORT_QUEUE = "short"
LONG_QUEUE = "long"


class Order(enum.StrEnum):
    SHORT_FIRST = "short-first"
    CAPACITY = "capacity"
    FAIR = "fair"
    FIFO = "fifo"

    def __init__(self, name: str) -> None:
        # Which rules each order follows. The sort keys are in waiting/order.py.
        short_first = name == "short-first"
        # Jobs go by priority, by how long they have waited, and by the work that they have left.
        self.ranks_jobs = short_first
        self.preempts_by_priority = short_first
        self.reserves_nodes = short_first
        self.waits_for_inputs = short_first
        self.weighs_past_use = short_first or name == "fair"
        self.reclaims_loans = short_first or name == "capacity"


class PlacementName(enum.StrEnum):
    LEVELS = "levels"
    SLACKSCHED = "slacksched"
    BLIND = "blind"


@dataclass(frozen=True, slots=True)
class Fraction:
    """A fraction is a part of a whole, from 0 to 1, of every resource alike."""

    value: float


@dataclass(frozen=True, slots=True)
class Weight:
    """A weight claims, in proportion, what siblings with fractions and absolute amounts leave."""

    value: float


@dataclass(frozen=True, slots=True)
class Absolute:
    """These are fixed amounts. A resource that is left out has no guarantee and no limit."""

    millicores: int | None = None
    memory_bytes: int | None = None
    named: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True, slots=True)
class AccessList:
    everybody: bool = False
    users: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()

    def admits(self, user: str, groups: frozenset[str]) -> bool:
        return self.everybody or user in self.users or not self.groups.isdisjoint(groups)


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueSettings:
    """These settings are one queue's. Jobs run only in leaves. Nothing is inherited,
    so whoever builds the tree writes each queue's own values, its access lists included."""

    # The path from the top, joined by dots.
    name: str
    # Of the parent's guarantee. Guarantees that add up to more are scaled down to fit.
    share: Fraction | Weight | Absolute = Weight(1)
    # Of the parent's maximum.
    max: Fraction | Absolute = Fraction(1)
    # What one user may hold, of this queue's maximum. A user's first task may always start.
    user_max: Fraction | Absolute = Fraction(1)
    # Below 1, a user is held to an equal share of the queue among those with work in it, but never
    # to less than this part. The queue here is its guarantee, or its use if that is more.
    user_min: float = 1.0
    max_priority: int = 3
    # Jobs beyond the first are refused, and jobs beyond the second wait. The first counts the jobs
    # of the queue's descendants too.
    max_jobs: int | None = None
    # None is one for each core of the cluster, and at least 10,000.
    max_active_jobs: int | None = None
    max_task_millicores: int | None = None
    max_task_memory_bytes: int | None = None
    # A job is cancelled this long after it was submitted.
    max_job_seconds: float | None = None
    # The time limit of a task that gives none, and the longest that one may give.
    default_time_limit_seconds: float | None = None
    max_time_limit_seconds: float | None = None
    # For stages that do not say: "none", "self" or "process".
    checkpoint: str = "none"
    # The most that a task may ask for, between its signal and its end.
    max_grace_seconds: float = 600.0
    submitters: AccessList = AccessList(everybody=True)
    # They may also submit, and cancel, hold and reprioritise any job in the queue.
    admins: AccessList = AccessList()
    preemptible: bool = True
    stopped: bool = False
    children: tuple["QueueSettings", ...] = ()

    @property
    def usual_time_limit_seconds(self) -> float | None:
        """What a task gets that gives no time limit."""
        limits = self.default_time_limit_seconds, self.max_time_limit_seconds
        return min(filter(None, limits), default=None)


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueMapping:
    """A mapping sends jobs that name no queue to `queue`. With no user or group it matches all.

    `queue` may hold {user} and {group}, the submitter's primary group. A rule that comes to a
    queue that does not exist is passed over.
    """

    queue: str
    user: str | None = None
    group: str | None = None
    # Applies even to a job that names a queue.
    override: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """A policy is all the settings of a scheduler."""

    order: Order = Order.SHORT_FIRST
    placement: PlacementName = PlacementName.LEVELS
    restart_on_shrink: bool = False
    queues: tuple[QueueSettings, ...] = (
        QueueSettings(name=SHORT_QUEUE, share=Fraction(0.6)),
        QueueSettings(name=LONG_QUEUE, share=Fraction(0.4)),
    )
    mappings: tuple[QueueMapping, ...] = ()
    # Where a job goes if it names no queue and no mapping matches. If this is None: to `short` or
    # `long` where both exist, else to the only queue, and else it is refused.
    default_queue: str | None = None
    # The most work that a job in `short` may have.
    short_job_core_seconds: float = 3600.0
    default_estimate_seconds: float = 60.0
    # Reserved for a task that does not say how much it needs.
    memory_bytes_per_core: int = 256 * 2**20
    # How long a queue stays below its guarantee before it takes lent capacity back.
    reclaim_after_seconds: float = 15.0
    # Each wait of this length raises a job's rank by one.
    age_after_seconds: float = 600.0
    # How long a task is passed by narrower ones before it reserves a node.
    reserve_after_seconds: float = 60.0
    # How long a task is kept preempted, in all, before it becomes immune.
    immune_after_seconds: float = 1800.0
    # Past use counts half after this long. With 0 it does not count.
    usage_half_life_seconds: float = 7 * 86400.0
    # Delay scheduling: the network load from which a job waits for a node that has its input (M),
    # and the wait at full load (T). A wait of 0 turns it off.
    locality_load: float = 0.5
    locality_wait_seconds: float = 30.0
