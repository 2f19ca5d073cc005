"""These are the messages between an agent and the RM. `agents.proto` explains their fields.

Both cores, the simulator and the tests use them as they are. `wire.py` has their gRPC forms.
"""

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slacktide._version import __version__
from slacktide.spec import JobSpec, StageSpec


class Hold(enum.StrEnum):
    """A hold is a reason for an attempt to be frozen. It runs when it has none."""

    SHRINK = "shrink"
    PREEMPT = "preempt"


Holds = frozenset[Hold]
NO_HOLDS = Holds()


class EndKind(enum.StrEnum):
    EXITED = "exited"
    TIME_LIMIT = "time_limit"
    OUT_OF_MEMORY = "out_of_memory"
    START_FAILED = "start_failed"
    INPUT_FAILED = "input_failed"
    STOPPED = "stopped"
    EVICTED = "evicted"
    NO_ROOM = "no_room"
    UNSUITABLE = "unsuitable"
    INPUT_MISSING = "input_missing"
    COLLECT_FAILED = "collect_failed"
    CROWDED_OUT = "crowded_out"
    CANNOT_RESTORE = "cannot_restore"
    CHECKPOINT_LOST = "checkpoint_lost"


@dataclass(slots=True)
class Capacity:
    millicores: int
    memory_bytes: int
    network_load: float = 0.0
    network_bytes_per_second: int = 0


@dataclass(slots=True)
class EvictionNotice:
    reason: str
    seconds_left: float


@dataclass(slots=True, kw_only=True)
class Hello:
    """This is an agent's first message on a stream: who the node is, and what it holds."""

    name: str
    capacity: Capacity
    version: str = __version__
    node_id: str = ""
    keeper_id: str = ""
    incarnation: str = ""
    attempts: Collection[int] = ()
    rack: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    resources: Mapping[str, int] = field(default_factory=dict)
    isolation: str = ""
    leaving: bool = False
    eviction: EvictionNotice | None = None
    fault: str = ""
    checkpoint_obstacle: str = ""
    address: str = ""
    remarks: tuple[str, ...] = ()
    end: EvictionNotice | None = None


@dataclass(frozen=True, slots=True)
class SavedState:
    """This names a checkpoint in the store. The journal keeps it by these field names."""

    key: str
    size_bytes: int = 0
    save_seconds: float = 0.0
    # How long the attempt that made it had run by then.
    run_seconds: float = 0.0
    needs: bytes = field(default=b"", repr=False)


@dataclass(slots=True)
class Ending:
    """This is how an attempt ended, with the last of its output."""

    kind: EndKind
    exit_code: int | None = None
    detail: str = ""
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    stdout_tail: bytes = b""
    stderr_tail: bytes = b""


class AttemptUsage(NamedTuple):
    """This is what an attempt has used, with None where the node cannot measure it."""

    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None


UNMEASURED = AttemptUsage()


@dataclass(slots=True)
class AttemptReport:
    attempt: int
    started: bool = False
    holds: Holds = NO_HOLDS
    revision: int = 0
    run_seconds: float = 0.0
    ending: Ending | None = None
    usage: AttemptUsage = UNMEASURED
    waiting_for: str = ""
    saved: SavedState | None = None
    save_failure: str = ""


# An input's source and user, and its size if it has become local or None if it no longer is.
InputChange = tuple[tuple[str, str], int | None]


@dataclass(slots=True, kw_only=True)
class Report:
    """This is an agent's heartbeat, with the node's news."""

    sequence: int = 0
    # None means unchanged.
    capacity: Capacity | None = None
    attempts: Sequence[AttemptReport] = ()
    inputs: Sequence[InputChange] = ()
    fetched_bytes: int = 0
    leaving: bool = False
    eviction: EvictionNotice | None = None
    fault: str = ""
    emptying: bool = False
    remarks: tuple[str, ...] = ()


@dataclass(slots=True, eq=False, repr=False)
class Template:
    """This is what the launches of one stage share.

    The RM hands the two specs on whole, so an option that only the node uses needs no field here.
    """

    job: int
    user: str
    priority: int
    # What is reserved for each task.
    millicores: int
    memory_bytes: int
    # Files.ListBundles has files for the scratch folder.
    has_files: bool
    job_spec: JobSpec
    stage: StageSpec


@dataclass(slots=True)
class Launch:
    """This is the order to run one attempt."""

    # It is unique within the incarnation, and a larger one is younger.
    attempt: int
    template: Template
    # The task's index in its stage, and which attempt of that task this is, from 1.
    index: int = 1
    number: int = 1
    # The task's own input, which comes before the stage's.
    input: str = field(default="", repr=False)
    # As in HoldOrder. A launch that arrives suspended does not start until it is resumed.
    revision: int = 0
    suspend: bool = False
    # Puts it in the convoy behind that attempt, which has the same needs. A follower holds nothing,
    # and is not reported, until it has taken over the place. The node declines those that still
    # wait when the convoy is late, the holder of the place is stopped or frozen, or the stream
    # ends. An order to suspend an earlier holder suspends the present one.
    follows: int = 0
    # The task's own variables, such as its row of a sheet. They override all others.
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    saved: SavedState | None = None
    earlier_run_seconds: float = 0.0
    # For a task that spans nodes: the name and address of each, and which of them this one is.
    # Only member 0 runs the command.
    hosts: Sequence[Sequence[str]] = ()
    member: int = 0

    @property
    def job(self) -> int:
        return self.template.job

    @property
    def stage(self) -> StageSpec:
        return self.template.stage

    @property
    def inputs(self) -> Sequence[str]:
        shared = self.template.stage.inputs
        return (self.input, *shared) if self.input else shared


@dataclass(slots=True)
class HoldOrder:
    """This is the order to suspend or resume an attempt."""

    attempt: int
    revision: int
    suspend: bool


@dataclass(slots=True)
class SignalOrder:
    """This is the order to send a signal, by its name, to an attempt's processes."""

    attempt: int
    signal: str
    command_only: bool = False
    other_sessions_only: bool = False


@dataclass(slots=True, kw_only=True)
class Orders:
    """These are the RM's orders to one node, which applies them as one step."""

    epoch: int = 0
    acknowledged: int = 0
    forget: list[int] = field(default_factory=list)
    stop: list[int] = field(default_factory=list)
    holds: list[HoldOrder] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    priorities: dict[int, int] = field(default_factory=dict)
    time_limits: dict[int, float] = field(default_factory=dict)
    recall: list[int] = field(default_factory=list)
    requeue: list[int] = field(default_factory=list)
    signals: list[SignalOrder] = field(default_factory=list)


@dataclass(slots=True)
class Welcome:
    """This is the RM's answer to a Hello, which gives the node its lease."""

    incarnation: str
    lease_seconds: float
    orders: Orders
