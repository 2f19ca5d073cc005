"""One stage's tasks: ranges for those never placed, and an object for each that is under way."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from jobmanager import transitions
from jobmanager.records import Cause, JobRecord, Runs, StageRecord, Task, Unstarted
from scheduler.work import Request
from slacktide._indices import Indices
from slacktide._validation import stage_indices
from slacktide.spec import StageSpec, TaskState

UNSUCCESSFUL = (TaskState.FAILED, TaskState.CANCELLED, TaskState.LOST)


def to_runs(indices: Indices) -> Runs:
    return [(run.start, run.stop, run.step) for run in indices.runs]


def from_runs(runs: Runs) -> Indices:
    return Indices(range(*run) for run in runs)


def new_stage_record(job: JobRecord, number: int, spec: StageSpec) -> StageRecord:
    """Its tasks begin blocked, and are counted in the job."""
    indices, _ = stage_indices(spec)
    job.counts[TaskState.BLOCKED] = job.counts.get(TaskState.BLOCKED, 0) + len(indices)
    counts = {TaskState.BLOCKED: len(indices)}
    return StageRecord(job.id, number, spec.name, counts, to_runs(indices), blocked=True)


class Stage:
    def __init__(
        self, job: JobRecord, spec: StageSpec, record: StageRecord, request: Request
    ) -> None:
        self.spec = spec
        self.record = record
        self.request = request
        self.size = sum(record.counts.values())
        self.at_once = stage_indices(spec)[1]
        self.fresh = from_runs(record.fresh)
        self.requeued: OrderedDict[int, Task] = OrderedDict()
        self.placed: dict[int, Task] = {}
        self.upstream: list[Stage] = []
        self.downstream: list[Stage] = []
        # Those of `upstream` that have not yet been seen to succeed.
        self._awaited: list[Stage] = []
        self.dependants_cancelled = False
        self.unknown_keys: list[bytes] = []
        self._job = job
        if spec.each_input:
            request.inputs = OrderedDict((index, self.input_of(index)) for index in self.fresh)
        elif spec.inputs:
            request.shared_input = spec.inputs[0]

    @property
    def succeeded(self) -> bool:
        return self.record.counts.get(TaskState.SUCCEEDED) == self.size

    @property
    def doomed(self) -> bool:
        return any(state in self.record.counts for state in UNSUCCESSFUL)

    @property
    def unplaced(self) -> int:
        return len(self.fresh) + len(self.requeued)

    @property
    def ready(self) -> int:
        if self.record.blocked:
            return 0
        if self.at_once is None:
            return self.unplaced
        return min(self.unplaced, self.at_once - len(self.placed))

    @property
    def fresh_state(self) -> TaskState:
        return TaskState.BLOCKED if self.record.blocked else TaskState.PENDING

    @property
    def has_files(self) -> bool:
        """Whether its tasks' scratch folders start with anything in them."""
        inherits = self.spec.cwd is None and any(stage.spec.collect for stage in self.upstream)
        return inherits or self.spec.bundle is not None

    def come_after(self, upstream: "Stage") -> None:
        self.upstream.append(upstream)
        self._awaited.append(upstream)
        upstream.downstream.append(self)
        upstream.request.awaited = True

    def upstream_succeeded(self) -> bool:
        while self._awaited and self._awaited[-1].succeeded:
            self._awaited.pop()
        return not self._awaited

    def requeued_among(self, among: Indices) -> list[Task]:
        if len(among) < len(self.requeued):
            return [self.requeued[index] for index in among if index in self.requeued]
        return [task for index, task in self.requeued.items() if index in among]

    def input_of(self, index: int) -> str:
        return self.spec.each_input[index - 1] if self.spec.each_input else ""

    def unblock(self) -> None:
        self.record.blocked = False
        self._recount(TaskState.BLOCKED, TaskState.PENDING, len(self.fresh))

    def take(self, index: int | None) -> Task:
        """The task to place next. One that has had to start over goes before the fresh ones."""
        if index is None and self.requeued:
            return self.requeued.popitem(last=False)[1]
        if index is None:
            index = self.fresh.pop_first()
        elif index in self.requeued:
            return self.requeued.pop(index)
        else:
            self.fresh.cut([range(index, index + 1)])
        return Task(self.record.job, self.record.number, index, TaskState.PENDING, [])

    def adopt(self, task: Task) -> None:
        """File a task by its state."""
        self.placed.pop(task.index, None)
        if task.state is TaskState.PENDING:
            self.requeued[task.index] = task
            if self.request.inputs is not None:
                self.request.inputs[task.index] = self.input_of(task.index)
                # A declined task goes to the back, so that it does not hide those that can start.
                self.request.inputs.move_to_end(task.index, task.index in self.request.refusals)
        elif task.state.ended:
            self.requeued.pop(task.index, None)
            self.request.refusals.pop(task.index, None)
            self._drop_inputs([task.index])
        else:
            self.placed[task.index] = task

    def move(self, task: Task, state: TaskState, cause: Cause, now: float) -> None:
        self._recount(task.state, state, 1)
        transitions.move(task, state, cause, now)
        self.adopt(task)

    def end_fresh(self, among: Indices, state: TaskState, cause: Cause, now: float) -> int:
        ended = self.fresh.cut(among.runs)
        if ended:
            self.record.unstarted.append(Unstarted(to_runs(ended), state, cause, now))
            self._recount(self.fresh_state, state, len(ended))
            self._drop_inputs(ended)
        return len(ended)

    def revive_unstarted(self, wanted: Callable[[Unstarted], bool]) -> int:
        revived = [batch for batch in self.record.unstarted if wanted(batch)]
        self.record.unstarted = [batch for batch in self.record.unstarted if not wanted(batch)]
        before = len(self.fresh)
        for batch in revived:
            indices = from_runs(batch.runs)
            self.fresh.add(indices)
            self._recount(batch.state, self.fresh_state, len(indices))
            if self.request.inputs is not None:
                self.request.inputs.update((index, self.input_of(index)) for index in indices)
        return len(self.fresh) - before

    def saved(self) -> StageRecord:
        self.record.fresh = to_runs(self.fresh)
        return self.record

    def _drop_inputs(self, indices: Iterable[int]) -> None:
        if self.request.inputs:
            for index in indices:
                self.request.inputs.pop(index, None)

    def _recount(self, before: TaskState, after: TaskState, tasks: int) -> None:
        if not tasks:
            return
        assert after in transitions.LEGAL[before], f"{before} -> {after}"
        for counts in (self.record.counts, self._job.counts):
            counts[after] = counts.get(after, 0) + tasks
            counts[before] -= tasks
            if not counts[before]:
                del counts[before]
