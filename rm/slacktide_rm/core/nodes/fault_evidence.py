"""This is the evidence that a node, and not the work that it is given, is what fails.

Each node has a fault record for each kind of work that has failed there since its last success.
Failures alone prove nothing, since a bad job's tasks gather on whichever node they free fastest. A
node is doubted once the same work does better elsewhere, and proved bad only by trial tasks: those
that failed on it, and then succeeded on another.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from slacktide.spec import TaskState
from slacktide_jobmanager.manager import JobManager
from slacktide_jobmanager.records import Task
from slacktide_jobmanager.stage import Stage

FAILURES_TO_DOUBT = 5
TRIAL_TASKS = 2
# Failures that can still be taken back, in the whole cluster.
MAX_HELD = 10_000
_MAX_FAULTS_PER_NODE = 20
_MAX_DISTRUSTED = 10_000
# Work that fails by itself is no evidence until it has succeeded this many times.
_DISTRUST_PER_FAILURE = 10
_MOST_DISTRUST = 1_000

# Tasks that can be expected to fare alike.
Work = Hashable


def work_of(manager: JobManager, stage: Stage) -> Work:
    """An array's tasks, or one user's single tasks that run the same program."""
    record, command = manager.record, stage.spec.command
    if stage.size > 1 or not command:
        return record.id, stage.record.number
    program = command[-1].split(maxsplit=1)[:1] if "-c" in command[-2:-1] else command[:1]
    return record.user, record.name, *program


@dataclass(slots=True, eq=False)
class HeldFailure:
    """This is a failure that used a retry, and that may yet be refunded."""

    manager: JobManager
    attempt: int
    retried_at: float | None = field(init=False)
    cancels: int = field(init=False)

    def __post_init__(self) -> None:
        self.retried_at, self.cancels = self.manager.record.retried_at, self.manager.cancels

    @property
    def stands(self) -> bool:
        """After a `retry` its task is another object, and after the job's end it is too late.

        A cancel may have been meant for the task or its dependants, which had ended already.
        """
        record = self.manager.record
        untouched = (record.retried_at, self.manager.cancels) == (self.retried_at, self.cancels)
        return untouched and not (record.state.ended or record.verdict)


@dataclass(slots=True, eq=False)
class FaultRecord:
    """This is the record of how one kind of work has failed on one node."""

    node: str
    work: Work
    user: str
    # Of the latest failure.
    manager: JobManager
    stage: Stage
    failed_at: float = 0.0
    failures: int = 0
    longest_seconds: float = 0.0
    better_elsewhere: bool = False
    held: dict[Task, HeldFailure] = field(default_factory=dict)
    trial_tasks: set[Task] = field(default_factory=set)
    proofs: int = 0
    avoided: bool = False
    # Until when its array waits to be tried on another node. Each record has one such wait.
    trial_ends_at: float | None = None

    @property
    def awaits_trial_tasks(self) -> bool:
        return any(not task.state.ended for task in self.trial_tasks)

    def is_outlived(self, progress_seconds: float) -> bool:
        return progress_seconds > 2 * self.longest_seconds + 2

    def final_failures(self) -> list[Task]:
        return [
            task
            for task, failure in self.held.items()
            if task.state is TaskState.FAILED
            and failure.stands
            and task.attempt
            and task.attempt.id == failure.attempt
        ]


class Evidence:
    def __init__(self) -> None:
        self.by_node: dict[str, dict[Work, FaultRecord]] = {}
        self._by_work: dict[Work, dict[str, FaultRecord]] = {}
        self._distrust: OrderedDict[Work, int] = OrderedDict()
        self._held = 0

    @property
    def is_empty(self) -> bool:
        return not (self.by_node or self._distrust)

    def against(self, node: str) -> list[FaultRecord]:
        return list(self.by_node.get(node, {}).values())

    def about(self, work: Work) -> list[FaultRecord]:
        return list(self._by_work.get(work, {}).values())

    def is_credible(self, work: Work) -> bool:
        return work not in self._distrust

    def needs_trial(self, fault: FaultRecord) -> bool:
        """Whether an array keeps failing on this node, and nothing is known of it elsewhere."""
        return (
            fault.failures >= FAILURES_TO_DOUBT
            and fault.stage.size > 1
            and not fault.better_elsewhere
            and self._by_work.get(fault.work, {}).keys() == {fault.node}
            and self.is_credible(fault.work)
        )

    def doubted(self, node: str, *, on_probation: bool) -> list[FaultRecord]:
        credible = [fault for fault in self.against(node) if self.is_credible(fault.work)]
        if on_probation:
            return credible
        telling = [fault for fault in credible if fault.better_elsewhere]
        return telling if sum(fault.failures for fault in telling) >= FAILURES_TO_DOUBT else []

    def failed(self, node: str, manager: JobManager, stage: Stage) -> FaultRecord | None:
        """None if the node has too many fault records already."""
        work, faults = work_of(manager, stage), self.by_node.setdefault(node, {})
        if work not in faults:
            if len(faults) == _MAX_FAULTS_PER_NODE:
                idle = next((fault for fault in faults.values() if not fault.avoided), None)
                if idle is None:
                    return None
                self.close(idle)
            faults[work] = FaultRecord(node, work, manager.record.user, manager, stage)
            self._by_work.setdefault(work, {})[node] = faults[work]
        fault = faults[work]
        fault.manager, fault.stage = manager, stage
        fault.failures += 1
        return fault

    def hold(self, fault: FaultRecord, task: Task, failure: HeldFailure) -> None:
        if task in fault.held or self._held < MAX_HELD:
            self._held += task not in fault.held
            fault.held[task] = failure

    def release(self, fault: FaultRecord, task: Task) -> HeldFailure | None:
        self._held -= task in fault.held
        return fault.held.pop(task, None)

    def succeeded(self, work: Work, task: Task) -> list[FaultRecord]:
        """Returns the records that this strengthens. Close those of its own node first."""
        if distrust := self._distrust.pop(work, 0):
            if distrust > 1:
                self._distrust[work] = distrust - 1
            return []
        faults = self.about(work)
        for fault in faults:
            fault.better_elsewhere = True
            fault.proofs += self.release(fault, task) is not None or task in fault.trial_tasks
            fault.trial_tasks.discard(task)
        return faults

    def blame_work(self, work: Work, failures: int = _MOST_DISTRUST) -> None:
        distrust = self._distrust.pop(work, 0) + failures * _DISTRUST_PER_FAILURE
        self._distrust[work] = min(distrust, _MOST_DISTRUST)
        if len(self._distrust) > _MAX_DISTRUSTED:
            self._distrust.popitem(last=False)

    def close(self, fault: FaultRecord) -> None:
        self._held -= len(fault.held)
        del self.by_node[fault.node][fault.work], self._by_work[fault.work][fault.node]
        if not self.by_node[fault.node]:
            del self.by_node[fault.node]
        if not self._by_work[fault.work]:
            del self._by_work[fault.work]
