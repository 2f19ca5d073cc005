"""Defines what a `Client` or a `Job` reports. The fields are also the keys of `--json`.

Times are Unix seconds. Cores are whole numbers where they can be, such as 4, and otherwise 0.5.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from slacktide.spec import JobState, TaskState

__all__ = [
    "Amount",
    "Candidate",
    "Collected",
    "CollectedFile",
    "Explanation",
    "JobExplanation",
    "JobForecast",
    "JobStatus",
    "JobStorage",
    "LogChunk",
    "NodeExplanation",
    "NodeState",
    "NodeStatus",
    "QueueStatus",
    "Retried",
    "StageStatus",
    "Storage",
    "TaskStatus",
    "TimeRange",
    "Transition",
    "Usage",
]


class NodeState(enum.StrEnum):
    READY = "ready"
    DRAINING = "draining"
    DRAINED = "drained"
    QUARANTINED = "quarantined"
    SILENT = "silent"
    LOST = "lost"


@dataclass(frozen=True, slots=True, kw_only=True)
class StageStatus:
    name: str
    counts: Mapping[TaskState, int]
    # Empty for another user's job.
    command: tuple[str, ...]
    # A task has its cores on each of its nodes.
    cores: float
    nodes: int
    memory_bytes: int | None
    time_limit_seconds: float | None
    # What its tasks get since one ran out of memory, under `max_memory`.
    raised_memory_bytes: int | None
    # The most that one task used, of those that succeeded. Cores are 0 until they are measured.
    used_cores: float
    peak_memory_bytes: int | None
    longest_seconds: float | None
    # "process" or "self", if its tasks can move.
    checkpoint: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class JobStatus:
    id: int
    name: str
    user: str
    state: JobState
    queue: str
    priority: int
    held: bool
    # It starts no task before then. None once that time has come.
    begin_at: float | None
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    # Tasks in each state that has any.
    counts: Mapping[TaskState, int]
    # Empty in a listing of jobs.
    stages: tuple[StageStatus, ...]
    useful_core_seconds: float
    wasted_core_seconds: float
    # Progress that tasks kept because a shrink suspended them instead of stopping them.
    saved_core_seconds: float
    suspensions: int
    requeues: int
    # How often its tasks went on from a checkpoint, and the work that those checkpoints kept.
    moves: int
    moved_core_seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskStatus:
    stage: str
    index: int
    # The name of its row or input, once it has been placed.
    item: str | None
    # Its cells by column. Empty if it has no row, and for another user's job.
    row: Mapping[str, str]
    state: TaskState
    # Where its command runs, and all the nodes that it spans.
    node: str | None
    nodes: tuple[str, ...]
    attempts: int
    # How often it went on from a checkpoint.
    moves: int
    exit_code: int | None
    # One word for why it is in this state, and the same as a sentence.
    reason: str | None
    detail: str | None
    started_at: float | None
    ended_at: float | None
    # Since it last started over, and the part of that which checkpoints kept.
    run_seconds: float
    kept_seconds: float
    suspended_seconds: float
    # The CPU time of that run, and the peak of its latest attempt. None until they are measured.
    cpu_seconds: float | None
    peak_memory_bytes: int | None
    # The files that take that attempt's output in place of its log.
    stdout_file: str | None
    stderr_file: str | None
    # How much of its log was cut out or is gone. None if that was not asked, or is not known.
    log_missing_bytes: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class LogChunk:
    stage: str
    index: int
    attempt: int
    stdout: bytes
    stderr: bytes
    # Says so when output was passed over, when the task has started again, and when its output goes
    # to a file, whose last lines then follow.
    note: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class CollectedFile:
    # Within the folder of a download. One that ends in a slash is an empty folder.
    path: str
    # The task that collected it.
    stage: str
    index: int
    bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Collected:
    files: tuple[CollectedFile, ...]
    # About what tasks had to leave out, such as links that lead out of their folders.
    warnings: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Retried:
    tasks: int
    # Jobs that had been cancelled because they depended on this one.
    revived_jobs: tuple[int, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """A candidate is a node that placement weighed."""

    node: str
    chance: float
    wait_seconds: float
    expected_seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Transition:
    at: float
    state: TaskState
    cause: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Explanation:
    """This explains one task, or several of one stage that are in the same position."""

    stage: str
    tasks: str
    count: int
    state: TaskState
    reason: str | None
    summary: str
    remedy: str | None
    node: str | None
    # As predicted at placement, that no shrink hits this attempt.
    chance: float | None
    candidates: tuple[Candidate, ...]
    story: tuple[Transition, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class JobExplanation:
    explanations: tuple[Explanation, ...]
    # Tasks that the explanations do not cover. Asking for fewer reaches them.
    omitted_tasks: int


@dataclass(frozen=True, slots=True, kw_only=True)
class TimeRange:
    # The time should fall between `early` and `late` 8 times in 10.
    early: float
    middle: float
    late: float


@dataclass(frozen=True, slots=True, kw_only=True)
class JobForecast:
    job: int
    # When its first task starts, and its last ends. None once it has, or if nothing can be said.
    start: TimeRange | None
    end: TimeRange | None
    # One word for why a job that has not ended has no `end`, and the same as a sentence.
    reason: str | None
    detail: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Amount:
    cores: float
    memory_bytes: int
    resources: Mapping[str, int]


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeStatus:
    name: str
    state: NodeState
    # What it has right now.
    cores: float
    memory_bytes: int
    resources: Mapping[str, int]
    used: Amount
    peak_cores: float
    running_tasks: int
    suspended_tasks: int
    # None until there is history to tell from.
    shrinks_per_day: float | None
    network_load: float
    fetched_bytes: int
    rack: str | None
    labels: Mapping[str, str]
    version: str
    # What contains its tasks.
    isolation: str | None
    # Why it cannot save and restore processes with CRIU. None if it can.
    checkpoint_obstacle: str | None
    drain_reason: str | None
    quarantine_reason: str | None
    # What its agent says works less well than it should. It takes tasks all the same.
    remarks: tuple[str, ...]
    # Its known end, while that is ahead. It takes only tasks that will finish by then, or can move.
    ends_at: float | None
    end_reason: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeExplanation:
    node: NodeStatus
    reasons: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueStatus:
    """This is a queue's share, use and backlog. A parent's figures include its children's."""

    name: str
    parent: str | None
    guarantee: Amount
    max: Amount
    used: Amount
    borrowed_cores: float
    lent_cores: float
    active_jobs: int
    unadmitted_jobs: int
    waiting_tasks: int
    waiting_cores: float
    stopped: bool
    # The time limit of a task that gives none, and the longest that one may give.
    default_time_limit_seconds: float | None
    max_time_limit_seconds: float | None
    # A job is cancelled this long after it was submitted.
    max_job_seconds: float | None
    # The policy in force, spelled as in the configuration. It is the same in every queue.
    order: str
    placement: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    user: str
    queue: str
    # The cores that tasks held, times how long they ran, whatever came of them.
    core_hours: float
    # The user's part of everybody's recent use, as fair share weighs it now, from 0 to 1.
    recent_share: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class JobStorage:
    id: int
    name: str
    state: JobState
    # Its records and files. Files that were sent with several jobs count for each.
    bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Storage:
    """This is what one user keeps on the server."""

    user: str
    bytes: int
    quota_bytes: int
    # The 20 that hold most, the largest first.
    largest_jobs: tuple[JobStorage, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class DryRun:
    """This is what the server would make of a job that it does not refuse."""

    queue: str
    tasks: int
    warnings: tuple[str, ...]
