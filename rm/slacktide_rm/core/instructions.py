"""This is what the core tells the shell: write the changes, and only then send the orders."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Struct, field

from slacktide._protocol.messages import Orders, Welcome
from slacktide_jobmanager.records import JobChanges, Task
from slacktide_rm.core.records import CapacityChange, NodeRecord
from slacktide_rm.core.usage import UsageTally
from slacktide_scheduler.decisions import Decision
from slacktide_scheduler.granted.past_use import Use


@dataclass(slots=True)
class AddressedOrders(Orders):
    """These are orders for one connection of a node. Drop them if that has ended."""

    connection: int
    # Set in the first orders of a connection, which answer its Hello.
    lease_seconds: float | None = None
    # The node has left, or been removed. End the connection after these.
    dismiss: bool = False

    @property
    def can_wait(self) -> bool:
        """They only answer a report."""
        commands = self.launches or self.stop or self.holds or self.priorities or self.recall
        return not (commands or self.signals or self.dismiss or self.lease_seconds is not None)

    def message(self, epoch: int, incarnation: str) -> Welcome | Orders:
        self.epoch = epoch
        lease = self.lease_seconds
        return self if lease is None else Welcome(incarnation, lease, self)


class Changes(Struct):
    """This is all that one step has to write to the journal."""

    jobs: JobChanges
    # None removes the node.
    nodes: dict[str, NodeRecord | None]
    capacity: list[CapacityChange]
    next_job: int
    next_attempt: int
    tally: UsageTally = field(default_factory=UsageTally)
    # The bytes that these changes add to what each user keeps in the journal.
    growth: Mapping[str, int] = field(default_factory=dict)
    past_use: list[Use] = field(default_factory=list)

    def __bool__(self) -> bool:
        jobs = self.jobs
        return bool(jobs.jobs or jobs.tasks or self.nodes or self.capacity or self.past_use)


class Instructions(Struct):
    """This is the outcome of one step of the core."""

    changes: Changes
    orders: dict[str, AddressedOrders]
    # Tasks of program-managed jobs that have a place, and wait for a command.
    grants: list[Task]
    # What the scheduler decided, for whoever watches. The above already carry it out.
    decisions: list[Decision]
