"""Describes jobs and tasks as Slurm would list them."""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from slacktide._formats.indices import Indices
from slacktide._formats.slurm_jobs import TASK_ID_FACTOR
from slacktide._formats.text import quoted
from slacktide._slurm import hostlist
from slacktide.api.v1 import jobs_pb2
from slacktide.errors import InvalidInput
from slacktide.results import TaskStatus, TimeRange
from slacktide.spec import TaskState

_MOST_RANGES = 1_000


class SlurmState(enum.StrEnum):
    PENDING = "PD"
    RUNNING = "R"
    SUSPENDED = "S"
    COMPLETED = "CD"
    CANCELLED = "CA"
    FAILED = "F"
    TIMEOUT = "TO"
    NODE_FAIL = "NF"
    OUT_OF_MEMORY = "OOM"


ACTIVE = frozenset({SlurmState.PENDING, SlurmState.RUNNING, SlurmState.SUSPENDED})
# Scripts may ask for these, but no job is ever in one. Engines take PREEMPTED for a failure.
_OTHER_STATES = {
    *("COMPLETING", "CG", "CONFIGURING", "CF", "PREEMPTED", "PR", "BOOT_FAIL", "BF", "DEADLINE"),
    *("DL", "REQUEUED", "RQ", "REQUEUE_HOLD", "RH", "RESIZING", "RS", "REVOKED", "RV", "STOPPED"),
    *("ST", "SPECIAL_EXIT", "SE", "STAGE_OUT", "SO", "SIGNALING", "SI"),
}
_BY_STATE = {
    TaskState.RUNNING: SlurmState.RUNNING,
    TaskState.SUSPENDED: SlurmState.SUSPENDED,
    TaskState.SUCCEEDED: SlurmState.COMPLETED,
    TaskState.FAILED: SlurmState.FAILED,
    TaskState.CANCELLED: SlurmState.CANCELLED,
    TaskState.LOST: SlurmState.NODE_FAIL,
}
_BY_REASON = {
    "time_limit": SlurmState.TIMEOUT,
    "job_time_limit": SlurmState.TIMEOUT,
    "out_of_memory": SlurmState.OUT_OF_MEMORY,
}
_REASONS = {
    SlurmState.TIMEOUT: "TimeLimit",
    SlurmState.NODE_FAIL: "NodeDown",
    SlurmState.OUT_OF_MEMORY: "OutOfMemory",
}


@dataclass(slots=True)
class JobSize:
    """A job's size is what each of its tasks asked for, on each of its nodes."""

    # Its largest.
    stage: jobs_pb2.Stage

    @property
    def nodes(self) -> int:
        return self.stage.nodes or 1

    @property
    def cores(self) -> int:
        return -(-self.stage.millicores // 1000)

    @property
    def memory_bytes(self) -> int | None:
        return self.stage.memory_bytes or None

    @property
    def resources(self) -> Mapping[str, int]:
        return dict(sorted(self.stage.resources.items()))

    @property
    def time_limit_seconds(self) -> float | None:
        return self.stage.time_limit_seconds or None

    @property
    def cwd(self) -> str:
        return self.stage.cwd


# Not frozen, which would triple the time to make one.
@dataclass(slots=True)
class SlurmJob:
    """This is a job, a task of an array, or the tasks of an array that have not started."""

    job: jobs_pb2.Job
    # The first, if there are several.
    task: TaskStatus
    # None if the job is no array. Several are in brackets.
    indices: str | None
    # It may ask the server, so it is called only if a column needs it.
    size: Callable[[], JobSize]
    # Of its job's first task. It is filled in only on request.
    likely_start: TimeRange | None = None
    state: SlurmState = field(init=False)

    def __post_init__(self) -> None:
        self.state = _BY_STATE.get(self.task.state, SlurmState.PENDING)
        if self.task.reason and self.task.state in (TaskState.FAILED, TaskState.CANCELLED):
            self.state = _BY_REASON.get(self.task.reason, self.state)

    @property
    def id(self) -> str:
        return str(self.job.id) if self.indices is None else f"{self.job.id}_{self.indices}"

    @property
    def raw_id(self) -> int:
        is_task = self.indices is not None and self.indices.isdigit()
        return self.job.id * TASK_ID_FACTOR + self.task.index if is_task else self.job.id

    @property
    def reason(self) -> str:
        if self.task.state is TaskState.ASSIGNED:
            return "None"
        if self.state is SlurmState.PENDING:
            if self.job.begin_at and not self.job.held:
                return "BeginTime"
            blocked = self.task.state is TaskState.BLOCKED
            return "JobHeldUser" if self.job.held else "Dependency" if blocked else "Resources"
        if self.state is SlurmState.FAILED:
            return "NonZeroExitCode" if self.task.reason == "exit_code" else "JobLaunchFailure"
        if self.task.reason == "dependency":
            return "DependencyNeverSatisfied"
        return _REASONS.get(self.state, "None")

    # A requeued task still carries its last attempt, of which Slurm would show nothing.
    @property
    def node(self) -> str:
        return "" if self.state is SlurmState.PENDING else self.task.node or ""

    @property
    def nodes(self) -> Sequence[str]:
        return self.task.nodes or [self.node] if self.node else []

    @property
    def node_list(self) -> str:
        return hostlist.compress(nodes) if (nodes := self.nodes) else ""

    @property
    def node_count(self) -> int:
        return len(self.nodes) or self.size().nodes

    @property
    def started_at(self) -> float | None:
        return None if self.state is SlurmState.PENDING else self.task.started_at

    @property
    def run_seconds(self) -> int:
        return 0 if self.state is SlurmState.PENDING else int(self.task.run_seconds)

    @property
    def exit_code(self) -> str:
        """CODE:SIGNAL."""
        if self.state is SlurmState.FAILED:
            return f"{self.task.exit_code or 1}:0"
        return "0:125" if self.state is SlurmState.OUT_OF_MEMORY else "0:0"


def parse_states(words: Iterable[str]) -> frozenset[SlurmState]:
    states: set[SlurmState] = set()
    for word in words:
        name = word.upper()
        found = {state for state in SlurmState if name in (state.name, state.value, "ALL")}
        if not found and name not in _OTHER_STATES:
            raise InvalidInput(
                f"Invalid job state {quoted(word)}: use {', '.join(SlurmState)} or all"
            )
        states |= found
    return frozenset(states)


def bracketed(runs: Sequence[range]) -> str:
    """The runs are in order. It is written without steps, which some engines cannot read."""
    spans = [run for run in runs if run.step == 1]
    singles = (range(index, index + 1) for run in runs if run.step > 1 for index in run)
    # At least every second one is followed by a gap, so this many make more than are shown.
    spans += islice(singles, 2 * (_MOST_RANGES + 1))
    return f"[{Indices.covering(spans).describe(_MOST_RANGES)}]"
