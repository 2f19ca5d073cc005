"""Defines what a job is, and the states that it and its tasks pass through."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

__all__ = [
    "Checkpoint",
    "Interactive",
    "JobSpec",
    "JobState",
    "OnShrink",
    "Sheet",
    "StageSpec",
    "TaskState",
]


class JobState(enum.StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self in _ENDED


class TaskState(enum.StrEnum):
    BLOCKED = "blocked"
    PENDING = "pending"
    ASSIGNED = "assigned"
    RUNNING = "running"
    SUSPENDED = "suspended"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"

    @property
    def ended(self) -> bool:
        return self in _ENDED


_ENDED = frozenset({"succeeded", "failed", "cancelled", "lost"})


class OnShrink(enum.StrEnum):
    """This says what happens to a task when its node no longer has cores for it."""

    SUSPEND = "suspend"
    RESTART = "restart"


class Checkpoint(enum.StrEnum):
    """This is how a task's state is saved, so that it can go on from there on any node."""

    NONE = "none"
    SELF = "self"
    PROCESS = "process"


class Interactive(enum.StrEnum):
    """This is what a task gets from the `run` that submitted it."""

    INPUT = "input"
    TERMINAL = "terminal"


@dataclass(frozen=True, slots=True, kw_only=True)
class Sheet:
    """A sheet is a table of text. A task finds its row in `SLACKTIDE_ROW_<column>`."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]] = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class StageSpec:
    """A stage is tasks that share a command and a size. Every amount is per task.

    The fields are those of `StageSpec` in `proto/slacktide/api/v1/spec.proto`. Paths are absolute,
    and a `cwd` of None means a fresh scratch folder on the node.
    """

    command: Sequence[str]
    name: str = "main"
    millicores: int = 1000
    memory_bytes: int | None = None
    max_memory_bytes: int | None = None
    resources: Mapping[str, int] = field(default_factory=dict)
    require: Mapping[str, str] = field(default_factory=dict)
    estimate_seconds: float | None = None
    time_limit_seconds: float | None = None
    retries: int = 0
    max_failures: int | None = None
    on_shrink: OnShrink | None = None
    at_most_once: bool = False
    array: str | None = None
    each_input: Sequence[str] = ()
    each_row: Sheet | None = None
    inputs: Sequence[str] = ()
    cache: bool = False
    after: Sequence[str] = ()
    after_each: Sequence[str] = ()
    after_any: Sequence[str] = ()
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    stdout: str | None = None
    stderr: str | None = None
    image: str | None = None
    # Paths on the submitter's machine, which may be relative. A submit uploads them as `bundle`.
    files: Sequence[str] = ()
    bundle: int | None = None
    collect: Sequence[str] = ()
    append: bool = False
    only_nodes: Sequence[str] = ()
    exclude_nodes: Sequence[str] = ()
    exclusive: bool = False
    checkpoint: Checkpoint | None = None
    checkpoint_every_seconds: float | None = None
    signal: str | None = None
    grace_seconds: float | None = None
    nodes: int = 1
    interactive: Interactive | None = None
    terminal_size: Sequence[int] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class JobSpec:
    """This is a job as the server takes it: nothing is filled in from the submitter's process."""

    stages: Sequence[StageSpec]
    name: str = ""
    queue: str | None = None
    priority: int = 3
    after: Sequence[int] = ()
    after_any: Sequence[int] = ()
    singleton: bool = False
    held: bool = False
    begin_at: float | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    umask: int | None = None
    limits: Mapping[str, int] = field(default_factory=dict, repr=False)
    streamed: bool = False
    notify: Sequence[str] = ()
    notify_to: Sequence[str] = ()
