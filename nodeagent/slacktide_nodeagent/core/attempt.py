"""This module describes one attempt on this node, and the room that is left beside it."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from slacktide._protocol.messages import NO_HOLDS, UNMEASURED, AttemptUsage, Holds, Launch

# Each report of usage is a write to the RM's journal, so they thin out as an attempt ages.
_USAGE_GAP_SECONDS = (2.0, 600.0)


class Phase(enum.Enum):
    FETCHING = enum.auto()
    WAITING = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()


@dataclass(frozen=True, slots=True)
class Holding:
    """A holding is what an attempt has of the node. The keeper stores it for the next agent."""

    millicores: int
    memory_bytes: int
    resources: Mapping[str, int]
    priority: int
    revision: int
    holds: Holds = NO_HOLDS
    # For each named resource, which of the node's units it has, counted from 0.
    devices: Mapping[str, Sequence[int]] = field(default_factory=dict)
    exclusive: bool = False


@dataclass(slots=True)
class HeldAttempt:
    id: int
    holding: Holding
    phase: Phase
    # None for one adopted from an earlier agent.
    launch: Launch | None = None
    stopping: bool = False
    earlier_run_seconds: float = 0.0
    running_since: float | None = None
    usage: AttemptUsage = UNMEASURED
    # The run time at which its usage is next worth a report.
    usage_due: float = 0.0
    # The path whose file system holds up its start.
    waiting_for: str = ""

    @property
    def spawned(self) -> bool:
        return self.phase in (Phase.STARTING, Phase.RUNNING)

    def run_seconds(self, now: float) -> float:
        since = now if self.running_since is None else self.running_since
        return self.earlier_run_seconds + max(0.0, now - since)

    def measure(self, usage: AttemptUsage, now: float) -> bool:
        """Returns whether it is time to tell the RM."""
        self.usage, age = usage, self.run_seconds(now)
        if age < self.usage_due:
            return False
        least, most = _USAGE_GAP_SECONDS
        self.usage_due = age + min(max(age / 2, least), most)
        return True

    def clock(self, now: float, *, fenced: bool) -> None:
        """Start or stop counting run time, after anything that may have frozen or thawed it."""
        self.earlier_run_seconds = self.run_seconds(now)
        runs = self.phase is Phase.RUNNING and not self.holding.holds and not fenced
        self.running_since = now if runs else None


@dataclass(slots=True)
class Room:
    """This is what is left of a node. Cores and memory are negative just after a shrink."""

    millicores: int
    memory_bytes: int
    resources: dict[str, int]
    tasks: int = 0
    # One of them has the node to itself.
    taken: bool = False

    def take(self, holding: Holding) -> None:
        # One that has vacated its place is in nobody's way.
        self.tasks += bool(holding.millicores)
        self.taken |= holding.exclusive
        if not holding.holds:
            self.millicores -= holding.millicores
        self.memory_bytes -= holding.memory_bytes
        for name, amount in holding.resources.items():
            self.resources[name] = self.resources.get(name, 0) - amount

    def without(self, attempts: Iterable[HeldAttempt]) -> "Room":
        left = replace(self, resources=dict(self.resources))
        for attempt in attempts:
            left.take(attempt.holding)
        return left

    def lacks(self, holding: Holding) -> str | None:
        """The name of something that there is too little of."""
        if self.taken or (holding.exclusive and self.tasks):
            return "room"
        if not holding.holds and holding.millicores > self.millicores:
            return "cores"
        if holding.memory_bytes > self.memory_bytes:
            return "memory"
        for name, amount in holding.resources.items():
            if amount > self.resources.get(name, 0):
                return name
        return None
