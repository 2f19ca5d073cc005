"""What the core tells the shell to do: first write the changes, and only then send the orders."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from slacktide_jobmanager.records import JobChanges, Task
from slacktide_scheduler.decisions import Decision
from slacktide_scheduler.model.resources import Shape

from slacktide.spec import JobSpec, StageSpec
from slacktide_rm.core.records import CapacityChange, NodeRecord
from slacktide_rm.core.usage import UsageTally


@dataclass(slots=True)
class Launch:
    attempt: int
    job: int
    user: str
    priority: int
    job_spec: JobSpec
    stage: StageSpec
    command: Sequence[str]
    shape: Shape
    index: int
    number: int
    input: str
    has_files: bool
    revision: int
    suspend: bool
    follows: int | None
    env: Mapping[str, str]


@dataclass(slots=True)
class HoldOrder:
    attempt: int
    revision: int
    suspend: bool


@dataclass(slots=True)
class Orders:
    """For one connection of one node. If that has ended, drop them: the next one gets its own."""

    connection: int
    # Set in the first orders of a connection, which answer its Hello.
    lease_seconds: float | None = None
    acknowledged: int = 0
    forget: list[int] = field(default_factory=list)
    stop: list[int] = field(default_factory=list)
    holds: list[HoldOrder] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    priorities: dict[int, int] = field(default_factory=dict)
    recall: list[int] = field(default_factory=list)
    # The node has left, or been removed. End the connection after these.
    dismiss: bool = False

    @property
    def can_wait(self) -> bool:
        """They only answer a report."""
        commands = self.launches or self.stop or self.holds or self.priorities or self.recall
        return not (commands or self.dismiss or self.lease_seconds is not None)


@dataclass(slots=True)
class Changes:
    jobs: JobChanges
    # None removes the node.
    nodes: dict[str, NodeRecord | None]
    capacity: list[CapacityChange]
    next_job: int
    next_attempt: int
    tally: UsageTally = field(default_factory=UsageTally)
    # The bytes that these changes add to what each user keeps in the journal.
    growth: Counter[str] = field(default_factory=Counter)

    def __bool__(self) -> bool:
        return bool(self.jobs.jobs or self.jobs.tasks or self.nodes or self.capacity)


@dataclass(slots=True)
class Instructions:
    changes: Changes
    orders: dict[str, Orders]
    # Tasks of program-managed jobs that have a place, and wait for a command.
    grants: list[Task]
    # What the scheduler decided, for whoever watches. The above already carry it out.
    decisions: list[Decision]
