"""The evidence that a node, and not the work that it is given, is what fails.

A node's record is its failures since its last success, as one case for each kind of work. Failures
alone prove nothing, since a bad job's tasks gather on whichever node they free fastest. A node is
doubted once the same work does better elsewhere, and proved bad only by witnesses: tasks that
failed on it, and then succeeded on another.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from slacktide.spec import TaskState
from slacktide_jobmanager.manager import JobManager
from slacktide_jobmanager.records import Task
from slacktide_jobmanager.stage import Stage

FAILURES_TO_DOUBT = 5
WITNESSES = 2
# Failures that can still be taken back, in the whole cluster.
MAX_HELD = 10_000
_MAX_CASES_PER_NODE = 20
_MAX_DEBTS = 10_000
# Work that fails by itself is no evidence until it has succeeded this many times.
_DEBT_PER_FAILURE = 10
_MOST_DEBT = 1_000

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
    """One that was charged, and could be taken back."""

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
class Case:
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
    witnesses: set[Task] = field(default_factory=set)
    proofs: int = 0
    avoided: bool = False
    # Until when its array waits to be tried on another node. Each case has one such wait.
    trial_ends_at: float | None = None

    @property
    def awaits_witnesses(self) -> bool:
        return any(not task.state.ended for task in self.witnesses)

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
        self.by_node: dict[str, dict[Work, Case]] = {}
        self._by_work: dict[Work, dict[str, Case]] = {}
        self._debts: OrderedDict[Work, int] = OrderedDict()
        self._held = 0

    def against(self, node: str) -> list[Case]:
        return list(self.by_node.get(node, {}).values())

    def about(self, work: Work) -> list[Case]:
        return list(self._by_work.get(work, {}).values())

    def is_credible(self, work: Work) -> bool:
        return work not in self._debts

    def needs_trial(self, case: Case) -> bool:
        """Whether an array keeps failing on this node, and nothing is known of it elsewhere."""
        return (
            case.failures >= FAILURES_TO_DOUBT
            and case.stage.size > 1
            and not case.better_elsewhere
            and self._by_work.get(case.work, {}).keys() == {case.node}
            and self.is_credible(case.work)
        )

    def doubted(self, node: str, *, on_probation: bool) -> list[Case]:
        credible = [case for case in self.against(node) if self.is_credible(case.work)]
        if on_probation:
            return credible
        telling = [case for case in credible if case.better_elsewhere]
        return telling if sum(case.failures for case in telling) >= FAILURES_TO_DOUBT else []

    def failed(self, node: str, manager: JobManager, stage: Stage) -> Case | None:
        """None if the node has too many cases already."""
        work, cases = work_of(manager, stage), self.by_node.setdefault(node, {})
        if work not in cases:
            if len(cases) == _MAX_CASES_PER_NODE:
                idle = next((case for case in cases.values() if not case.avoided), None)
                if idle is None:
                    return None
                self.close(idle)
            cases[work] = Case(node, work, manager.record.user, manager, stage)
            self._by_work.setdefault(work, {})[node] = cases[work]
        case = cases[work]
        case.manager, case.stage = manager, stage
        case.failures += 1
        return case

    def hold(self, case: Case, task: Task, failure: HeldFailure) -> None:
        if task in case.held or self._held < MAX_HELD:
            self._held += task not in case.held
            case.held[task] = failure

    def release(self, case: Case, task: Task) -> HeldFailure | None:
        self._held -= task in case.held
        return case.held.pop(task, None)

    def succeeded(self, work: Work, task: Task) -> list[Case]:
        """Returns the cases that this strengthens. Close those of its own node first."""
        if debt := self._debts.pop(work, 0):
            if debt > 1:
                self._debts[work] = debt - 1
            return []
        cases = self.about(work)
        for case in cases:
            case.better_elsewhere = True
            case.proofs += self.release(case, task) is not None or task in case.witnesses
            case.witnesses.discard(task)
        return cases

    def blame_work(self, work: Work, failures: int = _MOST_DEBT) -> None:
        debt = self._debts.pop(work, 0) + failures * _DEBT_PER_FAILURE
        self._debts[work] = min(debt, _MOST_DEBT)
        if len(self._debts) > _MAX_DEBTS:
            self._debts.popitem(last=False)

    def close(self, case: Case) -> None:
        self._held -= len(case.held)
        del self.by_node[case.node][case.work], self._by_work[case.work][case.node]
        if not self.by_node[case.node]:
            del self.by_node[case.node]
        if not self._by_work[case.work]:
            del self._by_work[case.work]
