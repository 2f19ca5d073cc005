"""What agents tell the core. `agents.proto` explains each field."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from slacktide_scheduler.placement.locality import InputKey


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
    name: str
    capacity: Capacity
    node_id: str = ""
    keeper_id: str = ""
    version: str = ""
    isolation: str = ""
    runs_convoys: bool = False
    leaving: bool = False
    # Those of this cluster incarnation that the node holds.
    attempts: frozenset[int] = frozenset()
    rack: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    resources: Mapping[str, int] = field(default_factory=dict)
    eviction: EvictionNotice | None = None
    fault: str = ""


class EndKind(enum.Enum):
    EXITED = enum.auto()
    TIME_LIMIT = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    START_FAILED = enum.auto()
    INPUT_FAILED = enum.auto()
    STOPPED = enum.auto()
    EVICTED = enum.auto()
    NO_ROOM = enum.auto()
    UNSUITABLE = enum.auto()
    INPUT_MISSING = enum.auto()
    COLLECT_FAILED = enum.auto()
    CROWDED_OUT = enum.auto()


@dataclass(slots=True)
class Ending:
    kind: EndKind
    exit_code: int | None = None
    detail: str = ""
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    stdout_tail: bytes = b""
    stderr_tail: bytes = b""


@dataclass(slots=True)
class AttemptReport:
    attempt: int
    started: bool = True
    shrunk: bool = False
    preempted: bool = False
    revision: int = 0
    run_seconds: float = 0.0
    ending: Ending | None = None
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    waiting_for: str = ""


@dataclass(slots=True, kw_only=True)
class Report:
    sequence: int = 0
    # None means unchanged.
    capacity: Capacity | None = None
    attempts: Sequence[AttemptReport] = ()
    # The size of each input that became local, or None for one that no longer is.
    inputs: Sequence[tuple[InputKey, int | None]] = ()
    fetched_bytes: int = 0
    leaving: bool = False
    eviction: EvictionNotice | None = None
    fault: str = ""
