"""This module describes one attempt on this node, and the room that is left beside it."""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from slacktide._protocol.messages import (
    NO_HOLDS,
    UNMEASURED,
    AttemptUsage,
    Ending,
    EndKind,
    Holds,
    Launch,
    SavedState,
)
from slacktide.spec import Checkpoint

# Each report of usage is a write to the RM's journal, so they thin out as an attempt ages.
_USAGE_GAP_SECONDS = (5.0, 600.0)


class Phase(enum.Enum):
    FETCHING = enum.auto()
    WAITING = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()


_SPAWNED = Phase.RUNNING, Phase.STARTING


@dataclass(frozen=True, slots=True)
class Terms:
    """These say how a task wants to be saved, or warned, before it is requeued."""

    checkpoint: Checkpoint = Checkpoint.NONE
    every_seconds: float | None = None
    signal: str = ""
    grace_seconds: float | None = None
    at_most_once: bool = False
    # These two tell how much work a save would keep.
    millicores: int = 0
    earlier_run_seconds: float = 0.0

    @property
    def wants_warning(self) -> bool:
        asked = bool(self.signal) or self.grace_seconds is not None
        return asked or self.checkpoint is Checkpoint.SELF


def terms_of(launch: Launch) -> Terms | None:
    stage = launch.stage
    checkpoint = stage.checkpoint or Checkpoint.NONE
    if checkpoint is Checkpoint.NONE and not stage.signal and stage.grace_seconds is None:
        return None
    # A peer is warned like the first member, but only that one is saved.
    if launch.member:
        checkpoint = Checkpoint.NONE
    return Terms(
        checkpoint,
        stage.checkpoint_every_seconds if checkpoint is Checkpoint.SELF else None,
        stage.signal or "",
        stage.grace_seconds,
        stage.at_most_once,
        launch.template.millicores,
        launch.earlier_run_seconds,
    )


@dataclass(frozen=True, slots=True)
class Departure:
    """This says why a task with terms is being requeued, and by when it must be gone."""

    kind: EndKind
    detail: str = ""
    # If it cannot be saved, it goes on here.
    may_stay: bool = False
    deadline: float = math.inf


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
    terms: Terms | None = None
    departure: Departure | None = None
    # It is frozen while it is saved, or waits for its turn to be.
    paused: bool = False
    # The newest checkpoint that this attempt has made.
    saved: SavedState | None = None
    interactive: bool = False
    # It only holds this node for a task whose command runs on another.
    is_peer: bool = False

    @property
    def frozen(self) -> bool:
        return bool(self.holds) or self.paused

    @property
    def checkpoint(self) -> Checkpoint:
        return self.terms.checkpoint if self.terms else Checkpoint.NONE

    def vacated(self) -> "Holding":
        return replace(
            self, millicores=0, memory_bytes=0, resources={}, devices={}, exclusive=False
        )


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
    # The rest is for one with terms. While a save is under way, this is when it is given up.
    saving_until: float | None = None
    last_save_run_seconds: float = 0.0
    save_failure: str = ""
    failure_is_news: bool = False
    # A peer that its own node sends away is not signalled before this, unless the RM orders it.
    signal_at: float | None = None
    # Set once the keeper has been told to stop it for its departure.
    kill_at: float | None = None
    # How its processes ended, while its folder is still to be saved.
    ending: Ending | None = None

    @property
    def spawned(self) -> bool:
        return self.phase in _SPAWNED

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
        runs = self.phase is Phase.RUNNING and not (self.holding.frozen or fenced or self.ending)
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
        left = Room(
            self.millicores, self.memory_bytes, dict(self.resources), self.tasks, self.taken
        )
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
