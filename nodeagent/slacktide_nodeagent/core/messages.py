"""What the agent and the RM tell each other. `agents.proto` explains each field."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


class Hold(enum.StrEnum):
    SHRINK = "shrink"
    PREEMPT = "preempt"
    LEASE = "lease"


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


@dataclass(frozen=True, slots=True)
class Ending:
    kind: EndKind
    detail: str = ""
    exit_code: int | None = None
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    stdout_tail: bytes = b""
    stderr_tail: bytes = b""


@dataclass(frozen=True, slots=True)
class AttemptUsage:
    """None where the node cannot measure it."""

    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None


UNMEASURED = AttemptUsage()


@dataclass(frozen=True, slots=True, kw_only=True)
class Template:
    job: int = 0
    stage: str = ""
    user: str = ""
    command: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: str = ""
    millicores: int = 1000
    memory_bytes: int = 0
    enforce_memory: bool = False
    resources: Mapping[str, int] = field(default_factory=dict)
    time_limit_seconds: float | None = None
    priority: int = 3
    inputs: Sequence[str] = field(default=(), repr=False)
    cache: bool = False
    stdout: str = ""
    stderr: str = ""
    image: str = ""
    collect: Sequence[str] = ()
    has_files: bool = False
    append: bool = False
    chosen_variables: Sequence[str] = ()
    umask: int | None = None
    limits: Mapping[str, int] = field(default_factory=dict)
    streamed: bool = False
    exclusive: bool = False


@dataclass(frozen=True, slots=True)
class Launch:
    attempt: int
    template: Template
    index: int = 1
    number: int = 1
    input: str = field(default="", repr=False)
    revision: int = 0
    suspend: bool = False
    follows: int = 0
    env: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def inputs(self) -> Sequence[str]:
        return (self.input, *self.template.inputs) if self.input else self.template.inputs


@dataclass(frozen=True, slots=True)
class HoldOrder:
    attempt: int
    revision: int
    suspend: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Orders:
    epoch: int
    acknowledged: int = 0
    forget: Sequence[int] = ()
    stop: Sequence[int] = ()
    holds: Sequence[HoldOrder] = ()
    launches: Sequence[Launch] = ()
    priorities: Mapping[int, int] = field(default_factory=dict)
    recall: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Eviction:
    reason: str
    # When the tasks that are still there are stopped.
    stop_at: float


@dataclass(frozen=True, slots=True)
class Hello:
    keeper_id: str
    incarnation: str
    attempts: Sequence[int]
    leaving: bool


@dataclass(frozen=True, slots=True)
class Welcome:
    incarnation: str
    lease_seconds: float
    orders: Orders


@dataclass(frozen=True, slots=True)
class AttemptReport:
    attempt: int
    started: bool = False
    holds: frozenset[Hold] = frozenset()
    revision: int = 0
    run_seconds: float = 0.0
    ending: Ending | None = None
    usage: AttemptUsage = UNMEASURED
    waiting_for: str = ""


@dataclass(frozen=True, slots=True)
class Report:
    sequence: int
    attempts: Sequence[AttemptReport]
    leaving: bool
