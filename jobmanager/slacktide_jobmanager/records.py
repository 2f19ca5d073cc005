"""These records are a job's durable state.

The journal stores these structs by field name, and leaves out fields at their defaults. So a field
may be added, but renaming one or changing a default needs a migration.
"""

import enum
from dataclasses import dataclass, field

import msgspec

from slacktide._protocol.messages import NO_HOLDS, Hold, Holds, SavedState
from slacktide.spec import JobSpec, JobState, StageSpec, TaskState

# The start, stop and step of each range of task indices.
Runs = list[tuple[int, int, int]]

EARLIER_ATTEMPTS_KEPT = 10
# Of the present run, whose log they make up.
RUN_ATTEMPTS_KEPT = 1_000
_HOLDS = {
    (False, False): NO_HOLDS,
    (True, False): Holds({Hold.SHRINK}),
    (False, True): Holds({Hold.PREEMPT}),
    (True, True): Holds({Hold.SHRINK, Hold.PREEMPT}),
}


class Reason(enum.StrEnum):
    """A reason says why a task is in its state."""

    EXIT_CODE = "exit_code"
    TIME_LIMIT = "time_limit"
    OUT_OF_MEMORY = "out_of_memory"
    START_FAILED = "start_failed"
    INPUT_FAILED = "input_failed"
    COLLECT_FAILED = "collect_failed"
    DECLINED = "declined"
    CANCELLED = "cancelled"
    DEPENDENCY = "dependency"
    MAX_FAILURES = "max_failures"
    JOB_TIME_LIMIT = "job_time_limit"
    MANAGER_LOST = "manager_lost"
    SHRINK = "shrink"
    PREEMPT = "preempt"
    EVICTED = "evicted"
    DRAIN = "drain"
    NODE_LOST = "node_lost"
    NODE_FAULT = "node_fault"
    STORAGE = "storage"
    HUNG_PATH = "hung_path"
    REQUEUED = "requeued"


class Cause(msgspec.Struct, frozen=True, array_like=True):
    reason: Reason | None
    detail: str


class StoryStep(msgspec.Struct, frozen=True, array_like=True):
    at: float
    state: TaskState
    cause: str


class StopOrder(msgspec.Struct, frozen=True):
    """This is an order to end an attempt, which its node has yet to confirm."""

    cause: Cause
    requeue: bool
    # Its resources have gone to the task that replaces it.
    replaced: bool = False
    # The task asked for it, and has put its affairs in order.
    by_itself: bool = False
    # The scheduler chose it so as to move the task, and it is void if the save fails.
    if_saved: bool = False

    @property
    def is_users_requeue(self) -> bool:
        return self.cause.reason is Reason.REQUEUED


class MemberVerdict(msgspec.Struct, frozen=True):
    """This is what one member's ending means for a task that spans nodes."""

    # A value of `AttemptOutcome`.
    outcome: str
    cause: Cause
    exit_code: int | None = None


class Attempt(msgspec.Struct, omit_defaults=True):
    """This is a task's latest attempt."""

    id: int
    node: str
    millicores: int
    memory_bytes: int
    # When it was assigned, or last reported, suspended or resumed. The sums below run to then.
    since: float
    run_seconds: float = 0.0
    suspended_seconds: float = 0.0
    preempted_seconds: float = 0.0
    started_at: float | None = None
    # How `holds` is stored.
    shrunk: bool = False
    preempted: bool = False
    # Counts the orders to suspend and resume it.
    revision: int = 0
    stop: StopOrder | None = None
    # Its progress that is already counted in the job's saved time.
    saved_seconds: float = 0.0
    chance: float | None = None
    candidates: tuple[tuple[str, float, float, float], ...] = ()
    # The sizes of its logs, and their ends.
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    stdout_tail: bytes = b""
    stderr_tail: bytes = b""
    # What it used, where its node could measure that.
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    # It waits on its node, in a convoy, to take over the place of this attempt.
    follows: int | None = None
    # Its command has ended and its place is free, but its files found no room on the server.
    awaits_room: bool = False
    # It went on from a checkpoint, and so continues the run of an earlier attempt.
    goes_on: bool = False
    # The part of its run time that the newest checkpoint holds, if it has made one.
    checkpointed_seconds: float | None = None
    # It could not be saved and stayed on its node, so it is not asked to move again.
    unsavable: bool = False
    # If the task spans nodes, this attempt runs the command, and these hold its other nodes.
    peers: tuple["Attempt", ...] = ()
    # Set on each member that has ended, until the last has.
    verdict: MemberVerdict | None = None
    # Set on the first member: what befell a peer, which may overrule its own verdict.
    peer_trouble: MemberVerdict | None = None
    # Set on the first member if its own node told how it ended.
    end_reported: bool = False

    @property
    def members(self) -> tuple["Attempt", ...]:
        return (self, *self.peers)

    @property
    def cores(self) -> float:
        """On all its nodes together."""
        return self.millicores * (1 + len(self.peers)) / 1000

    @property
    def all_cpu_seconds(self) -> float | None:
        if not self.peers or self.cpu_seconds is None:
            return self.cpu_seconds
        return sum(member.cpu_seconds or 0.0 for member in self.members)

    @property
    def holds(self) -> Holds:
        return _HOLDS[self.shrunk, self.preempted]

    @holds.setter
    def holds(self, holds: Holds) -> None:
        self.shrunk, self.preempted = Hold.SHRINK in holds, Hold.PREEMPT in holds

    @property
    def core_seconds(self) -> float:
        return self.run_seconds * self.cores

    @property
    def checkpointed_core_seconds(self) -> float:
        return (self.checkpointed_seconds or 0.0) * self.cores


class EarlierAttempt(msgspec.Struct, frozen=True, array_like=True):
    """This is enough of an earlier attempt to find its logs."""

    number: int
    id: int
    node: str
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    # As in Attempt.
    goes_on: bool = False
    # It was lost with its node, so nobody knows how much it wrote.
    end_is_lost: bool = False


class Task(msgspec.Struct, omit_defaults=True, eq=False):
    """This is a task that has been placed. Until then it is an index in a range."""

    job: int
    stage: int
    index: int
    state: TaskState
    story: list[StoryStep]
    attempts: int = 0
    failures: int = 0
    attempt: Attempt | None = None
    earlier: tuple[EarlierAttempt, ...] = ()
    exit_code: int | None = None
    cause: Cause | None = None
    ended_at: float | None = None
    # Given by the program that manages the job, if one does.
    command: tuple[str, ...] = ()
    # What tells it from the others, if it has a row or an input of its own.
    item: str = ""
    # Its newest checkpoint, until that can no longer be used.
    saved: SavedState | None = None
    # How often it has gone on from one.
    moves: int = 0
    # What checkpoints have kept of its present run's attempts before `attempt`.
    kept_run_seconds: float = 0.0
    kept_cpu_seconds: float = 0.0
    kept_core_seconds: float = 0.0
    # The part of that work which is counted in the job's `moved_core_seconds`.
    moved_core_seconds: float = 0.0
    # The run time from before its time limit last began afresh.
    forgiven_seconds: float = 0.0
    # Why its last save or restore failed, in plain words.
    move_failure: str = ""

    @property
    def run_seconds(self) -> float:
        """Of its whole run, like `cpu_seconds`."""
        return self.kept_run_seconds + (self.attempt.run_seconds if self.attempt else 0.0)

    @property
    def cpu_seconds(self) -> float | None:
        own = self.attempt.all_cpu_seconds if self.attempt else None
        return (self.kept_cpu_seconds or None) if own is None else self.kept_cpu_seconds + own

    @property
    def end_is_lost(self) -> bool:
        """Its latest attempt was lost with the node of its command, and so was its log's end."""
        lost = self.cause is not None and self.cause.reason is Reason.NODE_LOST
        return lost and not (self.attempt and self.attempt.end_reported)

    @property
    def progress_seconds(self) -> float:
        """The run time that its checkpoint holds."""
        if not (self.saved and self.attempt):
            return 0.0
        return self.kept_run_seconds + (self.attempt.checkpointed_seconds or 0.0)


class Unstarted(msgspec.Struct):
    """These are tasks that ended together without ever being placed."""

    runs: Runs
    state: TaskState
    cause: Cause
    at: float


class StageRecord(msgspec.Struct, omit_defaults=True, eq=False):
    job: int
    number: int
    name: str
    counts: dict[TaskState, int]
    # Tasks that have not been placed yet, and have not ended.
    fresh: Runs
    blocked: bool = False
    # It is blocked until the stages of its `after_each` have ended, since they run again.
    awaits_all_partners: bool = False
    # Kept apart from `fresh`: those whose partners, in the stages of `after_each`, have not ended.
    awaiting: Runs = []
    # Those that ended without success. It is kept only if a later stage is paired with this one.
    unsuccessful: Runs = []
    unstarted: list[Unstarted] = []
    # The run time of all its tasks that succeeded.
    succeeded_seconds: float = 0.0
    # The most that one of those used. Cores are averaged over its run.
    peak_memory_bytes: int | None = None
    used_millicores: int = 0
    longest_seconds: float | None = None
    # What its tasks get since one ran out of memory.
    raised_memory_bytes: int | None = None
    # The tasks that were left failed by the last retry, and no longer count toward `max_failures`.
    old_failures: int = 0
    # Its time limit was changed while tasks were on nodes, which may have an older one.
    retimed: bool = False
    # Its user gave no time limit, so the one in its spec is its queue's.
    has_queues_limit: bool = False


class JobRecord(msgspec.Struct, omit_defaults=True, eq=False):
    id: int
    user: str
    name: str
    queue: str
    priority: int
    submitted_at: float
    state: JobState = JobState.PENDING
    counts: dict[TaskState, int] = {}
    request_id: str | None = None
    held: bool = False
    filtered: bool = False
    may_move_to_long: bool = False
    # What its submitter may use in any queue, beyond that queue's own limit.
    granted_priority: int = 0
    # Jobs that it comes after, and that have not yet been seen to end as it needs them to.
    blocked_on: list[int] = []
    # Its place among its user's live jobs of this name. A singleton waits until it is the first.
    turn: int = 0
    awaits_turn: bool = False
    # A program manages it, and it stays open until it has a verdict.
    managed: bool = False
    # How it ends whatever its tasks did: set by a cancel of the whole job, or by its program.
    verdict: JobState | None = None
    # It was cancelled because a job that it comes after did not succeed.
    dependency_failed: bool = False
    started_at: float | None = None
    retried_at: float | None = None
    ended_at: float | None = None
    useful_core_seconds: float = 0.0
    wasted_core_seconds: float = 0.0
    saved_core_seconds: float = 0.0
    suspensions: int = 0
    requeues: int = 0
    # How often its tasks went on from a checkpoint, and the work that those kept.
    moves: int = 0
    moved_core_seconds: float = 0.0
    # Refunds: how often failed tasks were requeued because their node was to blame.
    pardons: int = 0
    # After a restore, none of its tasks starts until then: nodes may still run the same ones.
    not_before: float | None = None
    # Its user wants none of its tasks to start until then. None once that time has come.
    begin_at: float | None = None
    # What that was. Its queue's `max_job_time` counts from then.
    came_due_at: float | None = None
    # None of its tasks starts, since the server has no room for what they would leave.
    awaits_room: bool = False
    # About what it takes in the journal, without its files. It is 0 until that has been counted.
    stored_bytes: int = 0
    # The part of that which its ended tasks take.
    task_bytes: int = 0
    # A notice of its start has become due, and one of its end at this time.
    told_of_start: bool = False
    told_of_end: float | None = None

    @property
    def withheld(self) -> bool:
        return self.held or self.awaits_room or self.withheld_until is not None

    @property
    def withheld_until(self) -> float | None:
        return max(filter(None, (self.not_before, self.begin_at)), default=None)


class JobNotice(msgspec.Struct, frozen=True):
    """This is all that a message may say of a job that has begun or ended."""

    job: int
    user: str
    name: str
    queue: str
    state: JobState
    at: float
    started_at: float | None
    counts: dict[TaskState, int]
    # As the user asked.
    to: tuple[str, ...]


@dataclass(slots=True)
class StoredJob:
    """This is all that a manager needs to take a job up. Tasks that have ended stay on disk."""

    record: JobRecord
    # With no stages: they are below, in an order in which they can run.
    spec: JobSpec
    stages: list[tuple[StageSpec, StageRecord]]
    tasks: list[Task] = field(default_factory=list)


class Move(msgspec.Struct, gc=False):
    """This is a task's change of state, for logs and metrics. It is not stored."""

    at: float
    job: JobRecord
    stage: str
    index: int
    before: TaskState
    state: TaskState
    cause: Cause
    # Its latest attempt, and the number of that.
    attempt: Attempt | None
    number: int
    exit_code: int | None


class JobChanges(msgspec.Struct):
    """This is what must be written. The objects are live, so encode them before the next event."""

    jobs: dict[int, JobRecord] = {}
    job_specs: dict[int, JobSpec] = {}
    stages: dict[tuple[int, int], StageRecord] = {}
    stage_specs: dict[tuple[int, int], StageSpec] = {}
    tasks: dict[tuple[int, int, int], Task] = {}
    estimates: dict[bytes, float] = {}
    moves: list[Move] = []
    notices: list[JobNotice] = []
