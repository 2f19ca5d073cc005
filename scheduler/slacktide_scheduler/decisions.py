"""These are the decisions of a pass. The scheduler's state already shows each one."""

import enum
from dataclasses import dataclass

from slacktide_scheduler.model.work import Allocation, JobEntry, WeighedNode


@dataclass(slots=True)
class Grant:
    """A task may start on a node. For a gang this names the first member, and holds for all."""

    allocation: Allocation
    # A saved task, or one whose input suits the node. None is any task that has no checkpoint.
    index: int | None
    input_is_local: bool = False
    chance: float | None = None
    candidates: tuple[WeighedNode, ...] = ()


class Ground(enum.Enum):
    """A ground is the right by which one job takes another's room."""

    PRIORITY = enum.auto()
    GUARANTEE = enum.auto()
    # A short gang borrows the nodes of a much longer one.
    SHORT_TURN = enum.auto()
    # A suspended gang takes its nodes back from a task that has proved not to be short.
    TURN_OVER = enum.auto()


@dataclass(slots=True)
class Preempt:
    """A task must give way to another job's."""

    allocation: Allocation
    by: JobEntry
    # Its memory or devices are needed, so it is stopped. They count as free already, because
    # its replacement travels in the same order and the agent makes that wait.
    stop: bool
    ground: Ground

    @property
    def reclaim(self) -> bool:
        return self.ground is Ground.GUARANTEE


@dataclass(slots=True)
class SuspendMember:
    """A member of a gang must be frozen, because another is."""

    allocation: Allocation
    because: Allocation


@dataclass(slots=True)
class ResumeTask:
    allocation: Allocation


@dataclass(slots=True)
class Requeue:
    """A task is to move or start over. It keeps what it holds until it has ended."""

    allocation: Allocation


@dataclass(slots=True)
class Reclassify:
    """The job outran `short`, and is now in `long`."""

    job: JobEntry


Decision = Grant | Preempt | SuspendMember | ResumeTask | Requeue | Reclassify
