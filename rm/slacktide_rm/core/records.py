"""These records are the cluster's durable state beside its jobs. A job's records' rules apply."""

from dataclasses import dataclass, field

import msgspec

from slacktide_jobmanager.records import StoredJob
from slacktide_scheduler.granted.past_use import Use


class Drain(msgspec.Struct, frozen=True):
    """This is a reason for a node to take no more tasks."""

    reason: str
    # When the tasks that are still there are requeued.
    deadline: float | None = None


class NodeEnd(msgspec.Struct, frozen=True):
    """This is a time by which a node must be empty."""

    reason: str
    at: float
    # When it takes no more tasks and saves those that can move, and when it stops the others.
    closes_at: float
    stops_at: float
    closed: bool = False


class Quarantine(msgspec.Struct, frozen=True):
    reason: str
    # Up to two of the affected users, whose tasks proved it.
    accusers: tuple[str, ...]
    seconds: float
    until: float
    # It takes tasks again. A success clears it, and one proved failure doubles its term.
    on_probation: bool = False


class NodeRecord(msgspec.Struct, omit_defaults=True, eq=False):
    name: str
    node_id: str = ""
    keeper_id: str = ""
    version: str = ""
    isolation: str = ""
    # Why it cannot save and restore processes. Empty if it can.
    checkpoint_obstacle: str = ""
    # Where tasks on other nodes reach it.
    address: str = ""
    rack: str = ""
    labels: dict[str, str] = {}
    resources: dict[str, int] = {}
    millicores: int = 0
    memory_bytes: int = 0
    resized_at: float = 0.0
    peak_millicores: int = 0
    peak_memory_bytes: int = 0
    # The lease that its agent was given, which a later change of the setting does not shorten.
    lease_seconds: float = 0.0
    drain: Drain | None = None
    # The node's own drain, which it also lifts. By the deadline it has ended its tasks itself.
    eviction: Drain | None = None
    # What is wrong with it, such as a full disk or an agent of another release. It lifts itself.
    fault: Drain | None = None
    # The end that an admin has given it, and the one that its agent knows of.
    planned_end: NodeEnd | None = None
    own_end: NodeEnd | None = None
    quarantine: Quarantine | None = None
    lost_at: float | None = None
    # It said farewell. One that only fell silent may well come back.
    left: bool = False
    useful_core_seconds: float = 0.0

    @property
    def closed_by(self) -> Drain | NodeEnd | None:
        ending = self.own_end if self.own_end and self.own_end.closed else None
        return self.eviction or self.drain or self.fault or ending

    @property
    def end(self) -> NodeEnd | None:
        planned, own = self.planned_end, self.own_end
        return own if own and not (planned and planned.at <= own.at) else planned

    @property
    def quarantined(self) -> Quarantine | None:
        return None if self.quarantine and self.quarantine.on_probation else self.quarantine


class CapacityChange(msgspec.Struct, frozen=True):
    at: float
    node: str
    # None when the node has gone.
    millicores: int | None
    memory_bytes: int = 0


@dataclass(slots=True)
class Snapshot:
    """This is what a starting RM reads back. The default is a new cluster."""

    # Those that have not ended, oldest first.
    jobs: list[StoredJob] = field(default_factory=list)
    nodes: list[NodeRecord] = field(default_factory=list)
    # The recent ones, oldest first.
    capacity: list[CapacityChange] = field(default_factory=list)
    estimates: list[tuple[bytes, float]] = field(default_factory=list)
    next_job: int = 1
    next_attempt: int = 1
    past_use: list[Use] = field(default_factory=list)
