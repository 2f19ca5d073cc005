"""This is the scheduler's view of jobs: what they ask for, and what they have been granted."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from slacktide_scheduler.model.moves import MoveTimes, SavedTask, Saving
from slacktide_scheduler.model.resources import CORES, SEATS, Amounts, Shape, tally

if TYPE_CHECKING:
    from slacktide_scheduler.model.nodes import Node
    from slacktide_scheduler.model.queues import Queue

HIGHEST_PRIORITY = 5
PRIORITIES = range(1, HIGHEST_PRIORITY + 1)
# From this priority up, a job may suspend tasks of lower priority.
NORMAL_PRIORITY = 3
# Waiting raises a job's rank as far as this, where the longest wait goes first.
STARVED_RANK = 6


class Demand(NamedTuple):
    """A demand is a task's shape and rough length, which decide whether it finds room."""

    shape: Shape
    # Its estimate, rounded down to a power of two.
    least_seconds: float
    nodes: int
    saving: Saving


@dataclass(slots=True, eq=False, repr=False)
class JobEntry:
    """This is a job as the scheduler knows it."""

    # Ids rise with submit time.
    id: int
    user: str
    queue: Queue
    priority: int
    held: bool = False
    # Its estimated work chose its queue, so it is judged by estimates as well as by its use.
    filtered: bool = False
    may_move_to_long: bool = False
    # The queue that it has outrun.
    came_from: Queue | None = None
    # Those with tasks ready to start, in the order in which they are served.
    requests: dict[Request, None] = field(default_factory=dict)
    # How many of them have each demand, and each number of millicores.
    demands: dict[Demand, int] = field(default_factory=dict)
    widths: dict[int, int] = field(default_factory=dict)
    # How many of them are for gangs.
    gangs: int = 0
    allocations: dict[int, Allocation] = field(default_factory=dict)
    # Attempts that wait on a node for another's place. They keep the job admitted.
    followers: int = 0
    # Work is counted in core-seconds.
    unplaced_work: float = 0.0
    placed_work_left: float = 0.0
    spent_work: float = 0.0
    # Since it became ready, or since its last grant.
    waiting_since: float = 0.0
    rank: int = 0
    admitted: bool = False
    # Another job comes after it.
    awaited: bool = False

    @property
    def work_left(self) -> float:
        return self.unplaced_work + self.placed_work_left

    @property
    def starved(self) -> bool:
        return self.rank >= STARVED_RANK

    def has_starved_longer_than(self, other: JobEntry) -> bool:
        return self.rank >= STARVED_RANK and (
            other.rank < STARVED_RANK
            or (self.waiting_since, self.id) < (other.waiting_since, other.id)
        )


class WeighedNode(NamedTuple):
    """This is a node that placement weighed, as `why` shows it."""

    node: str
    chance: float
    wait_seconds: float
    expected_seconds: float


class BetterNodeWait(NamedTuple):
    """A task waits for a busy node, on which it should end sooner."""

    since: float
    node: str
    candidates: tuple[WeighedNode, ...]


class InputWait(NamedTuple):
    """A task waits for a node that has its input."""

    since: float
    until: float
    network_load: float
    holders: tuple[str, ...]


@dataclass(slots=True, eq=False, repr=False)
class Request:
    """A request stands for the identical tasks of one stage, however many."""

    job: JobEntry
    stage: int
    shape: Shape
    estimate: float
    # False while the estimate is only the configured default.
    estimate_known: bool = True
    # None follows the policy.
    restart_on_shrink: bool | None = None
    at_most_once: bool = False
    saving: Saving = Saving.NONE
    # Above 1, each task is a gang: it takes `shape` on so many distinct nodes.
    nodes: int = 1
    # Another stage comes after it.
    awaited: bool = False
    # Ready to start, and not yet placed whether ready or not.
    count: int = 0
    unplaced: int = 0
    # Those that only their array's throttle keeps from being ready, or None if it has none.
    throttled: int | None = None
    # Its attempts that wait in convoys. They take no place of their own under the throttle.
    followers: int = 0
    waiting_since: float = 0.0
    # Each ready task's own input by its index, or else the one that all share.
    inputs: OrderedDict[int, str] | None = None
    shared_input: str | None = None
    # Names of nodes that declined one task, by its index, or any task, under None.
    refusals: dict[int | None, set[str]] = field(default_factory=dict)
    # Preemption stopped a task, and so has cost it all the time since this. That counts toward the
    # immunity of the next one to start.
    set_back_to: float | None = None
    input_wait: InputWait | None = None
    better_node_wait: BetterNodeWait | None = None
    # The ready tasks that have a checkpoint, by index, and the run time that they have kept.
    saved: dict[int, SavedTask] = field(default_factory=dict)
    saved_seconds: float = 0.0
    # None until a save or a restore of one of its tasks has been measured.
    move_times: MoveTimes | None = None
    # The latest save of one of its tasks failed, as the next one probably will.
    save_failed: bool = False

    @property
    def can_move(self) -> bool:
        """Whether its tasks keep their progress when they are stopped, on a node that can save."""
        if self.saving is Saving.NONE or self.save_failed:
            return False
        # A program that saves itself may repeat what it did after its last save.
        return self.nodes == 1 if self.saving is Saving.PROCESS else not self.at_most_once

    @property
    def unsaved(self) -> int:
        """How many of its ready tasks start from the beginning."""
        return max(self.count - len(self.saved), 0)

    @property
    def saved_work(self) -> float:
        """The part of its unplaced tasks' work that is done already."""
        seconds = min(self.saved_seconds, len(self.saved) * self.estimate)
        return seconds * self.shape.millicores * self.nodes / 1000

    @property
    def task_work(self) -> float:
        return self.estimate * self.shape.millicores * self.nodes / 1000

    @property
    def demand(self) -> Demand:
        least_seconds = 2.0 ** (math.frexp(self.estimate)[1] - 1)
        return tuple.__new__(Demand, (self.shape, least_seconds, self.nodes, self.saving))

    @property
    def is_waiting(self) -> bool:
        return self.count > 0 and self.job.admitted and not self.job.held

    def set_counts(self, count: int, unplaced: int, now: float) -> None:
        job = self.job
        if unplaced != self.unplaced:
            job.unplaced_work += (unplaced - self.unplaced) * self.task_work
        if count and not self.count:
            if not job.requests:
                job.waiting_since = now
            job.requests[self] = None
            self._count_demand(1)
            self.waiting_since = now
        elif self.count and not count:
            del job.requests[self]
            self._count_demand(-1)
            self.input_wait = self.better_node_wait = None
        self.count, self.unplaced = count, unplaced

    def add_saved(self, index: int, kept_seconds: float, unable: Iterable[str] = ()) -> None:
        self.drop_saved(index)
        before = self.saved_work
        self.saved[index] = SavedTask(kept_seconds, frozenset(unable))
        self.saved_seconds += kept_seconds
        self.job.unplaced_work -= self.saved_work - before

    def drop_saved(self, index: int) -> float:
        """Returns the run time that the task had kept."""
        if index not in self.saved:
            return 0.0
        before, kept_seconds = self.saved_work, self.saved.pop(index).kept_seconds
        self.saved_seconds -= kept_seconds
        self.job.unplaced_work -= self.saved_work - before
        return kept_seconds

    def note_placed(self, tasks: int, now: float) -> None:
        self.set_counts(self.count - tasks, self.unplaced - tasks, now)
        self.job.waiting_since = self.waiting_since = now

    def note_lined_up(self, tasks: int, now: float) -> None:
        self.followers += tasks
        self.job.followers += tasks
        if self.throttled:
            freed = min(tasks, self.throttled)
            self.throttled -= freed
            self.set_counts(self.count + freed, self.unplaced, now)
        self.note_placed(tasks, now)

    def revise(self, shape: Shape, estimate: float, *, known: bool) -> None:
        self.estimate_known = known
        if shape is self.shape and estimate == self.estimate:
            return
        before, saved_before = self.task_work, self.saved_work if self.saved else 0.0
        is_alike = shape == self.shape and math.frexp(estimate)[1] == math.frexp(self.estimate)[1]
        if self.count and not is_alike:
            self._count_demand(-1)
        self.shape, self.estimate = shape, estimate
        if self.count and not is_alike:
            self._count_demand(1)
        self.job.unplaced_work += self.unplaced * (self.task_work - before)
        if self.saved:
            self.job.unplaced_work -= self.saved_work - saved_before

    def _count_demand(self, times: int) -> None:
        tally(self.job.demands, self.demand, times)
        tally(self.job.widths, self.shape.millicores, times)
        if self.nodes > 1:
            self.job.gangs += times


@dataclass(slots=True, eq=False, repr=False)
class Allocation:
    """An allocation is what one attempt holds on a node. It has the attempt's id."""

    id: int
    request: Request
    node: Node
    # Copied, since a retry may resize the request.
    shape: Shape
    # When it was granted, or last suspended or resumed, and its progress until then.
    since: float
    progress_seconds: float = 0.0
    suspended: bool = False
    # Suspended for other work, and not by a shrink alone.
    preempted: bool = False
    preempted_seconds: float = 0.0
    # It has been told to stop, so it is neither resumed nor taken as a victim.
    stopping: bool = False
    # While suspended: its node's free millicores, and until when it stays if they do not change.
    patience: tuple[int, float] | None = None
    work_left: float = 0.0
    # Starved jobs of its queue that waited since this or later had to let it go first.
    ahead_of: float = math.inf
    # The progress that it brought along in a checkpoint, beside its own.
    kept_seconds: float = 0.0
    save_failed: bool = False
    gang: Gang | None = None
    # For a follower in a convoy: the task that it is for, if its input decided that.
    index: int | None = None

    @property
    def job(self) -> JobEntry:
        return self.request.job

    @property
    def is_waiting(self) -> bool:
        """Whether it waits to resume."""
        return self.suspended and not self.stopping and self.id in self.node.allocations

    @property
    def can_move(self) -> bool:
        """Whether a stop would keep its progress."""
        request = self.request
        return (
            request.can_move
            and not self.save_failed
            and (self.node.checkpoints or request.saving is Saving.SELF)
        )

    @property
    def held_amounts(self) -> Amounts:
        return self.shape.kept if self.suspended else self.shape.amounts

    @property
    def on_node(self) -> Amounts:
        """All that it holds of its node."""
        return (*self.held_amounts, (SEATS, self.shape.seats))

    @property
    def charged(self) -> Shape:
        """What it counts for in its queue: an exclusive task, for all the cores of its node."""
        if self.suspended:
            return self.shape.with_cores(0)
        if self.shape.exclusive:
            return self.shape.with_cores(max(self.node.millicores, self.shape.millicores))
        return self.shape

    @property
    def cores_to_resume(self) -> Amounts:
        """What resuming would add to its queue's use: for a member, that of its whole gang."""
        if not self.gang:
            return self.shape.cores_only
        return ((CORES, sum(a.shape.millicores for a in self.gang.held if a.suspended)),)

    def restarts(self, by_default: bool) -> bool:
        """Whether it starts over at once, now that it is suspended."""
        request = self.request
        restart = by_default if request.restart_on_shrink is None else request.restart_on_shrink
        return restart and not self.preempted and not request.at_most_once

    def progress(self, now: float) -> float:
        return self.progress_seconds + (0.0 if self.suspended else now - self.since)

    def progress_at_risk(self, now: float) -> float:
        """What a stop would throw away."""
        return 0.0 if self.can_move else self.kept_seconds + self.progress(now)

    def time_preempted(self, now: float) -> float:
        return self.preempted_seconds + (now - self.since if self.preempted else 0.0)

    def time_left(self, now: float) -> float:
        """A task that has outlived its estimate is expected to run about as long again."""
        progress = self.kept_seconds + self.progress(now)
        estimate = self.request.estimate
        return estimate - progress if progress < estimate else progress


@dataclass(slots=True, eq=False, repr=False)
class Gang:
    """A gang is one attempt of a task that spans nodes. Each member is an allocation on one."""

    # The first runs the command. Those that have been released stay here.
    members: list[Allocation] = field(default_factory=list)
    # The member for whose sake the others were last suspended or requeued.
    at_fault: Allocation | None = None

    @classmethod
    def of(cls, members: Iterable[Allocation]) -> Gang:
        gang = cls()
        for member in members:
            gang.add(member)
        return gang

    def add(self, member: Allocation) -> None:
        self.members.append(member)
        member.gang = self

    @property
    def held(self) -> list[Allocation]:
        """The members that still hold room on their nodes."""
        return [member for member in self.members if member.id in member.node.allocations]

    @property
    def is_ending(self) -> bool:
        return any(member.stopping for member in self.members)

    def longest_suspended(self, now: float) -> Allocation:
        """The member by which the wait of a suspended gang is judged."""
        suspended = (member for member in self.held if member.suspended)
        return max(suspended, key=lambda a: max(a.time_preempted(now), now - a.since))
