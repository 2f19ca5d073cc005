"""A stage keeps its tasks as ranges until they are placed, and as objects while under way."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import starmap

from slacktide._formats.indices import Indices
from slacktide._formats.stage_rules import may_copy, stage_indices
from slacktide.spec import StageSpec, TaskState
from slacktide_jobmanager import transitions
from slacktide_jobmanager.items import Items
from slacktide_jobmanager.records import (
    Cause,
    JobRecord,
    Reason,
    Runs,
    StageRecord,
    StoryStep,
    Task,
    Unstarted,
)
from slacktide_scheduler.model.work import Request

UNSUCCESSFUL = (TaskState.FAILED, TaskState.CANCELLED, TaskState.LOST)
_STORY_LENGTH = 20


def to_runs(indices: Indices) -> Runs:
    return [(run.start, run.stop, run.step) for run in indices.runs]


def from_runs(runs: Runs) -> Indices:
    return Indices(starmap(range, runs))


class _Recorded(Indices):
    """These indices keep a record's runs up to date, which may be too many to convert anew."""

    __slots__ = ("_stored",)

    def __init__(self, stored: Runs) -> None:
        super().__init__(starmap(range, stored))
        self._stored = stored

    def _splice(self, first: int, last: int, runs: list[range]) -> None:
        self.runs[first:last] = runs
        self._stored[first:last] = [(run.start, run.stop, run.step) for run in runs]


def new_stage_record(job: JobRecord, number: int, spec: StageSpec) -> StageRecord:
    """Its tasks begin blocked, and are counted in the job."""
    indices, _ = stage_indices(spec)
    job.counts[TaskState.BLOCKED] = job.counts.get(TaskState.BLOCKED, 0) + len(indices)
    counts = {TaskState.BLOCKED: len(indices)}
    runs = to_runs(indices)
    fresh, awaiting = ([], runs) if spec.after_each else (runs, [])
    return StageRecord(job.id, number, spec.name, counts, fresh, blocked=True, awaiting=awaiting)


class Stage:
    def __init__(
        self,
        job: JobRecord,
        spec: StageSpec,
        record: StageRecord,
        request: Request,
        partners: Sequence["Stage"],
    ) -> None:
        """`partners` are the stages of its `after_each`."""
        self.spec = spec
        self.record = record
        self.request = request
        self.size = sum(record.counts.values())
        self.indices, self.at_once = stage_indices(spec)
        self.items: Items = Items.of(spec, [partner.items for partner in partners])
        self.fresh = _Recorded(record.fresh)
        self.awaiting = _Recorded(record.awaiting)
        self.unsuccessful = _Recorded(record.unsuccessful)
        self.requeued: OrderedDict[int, Task] = OrderedDict()
        # Those of them that wait with a checkpoint, and the nodes that could not restore each.
        self.saved: dict[int, None] = {}
        self.cannot_restore: dict[int, set[str]] = {}
        self.placed: dict[int, Task] = {}
        self.upstream: list[Stage] = []
        self.downstream: list[Stage] = []
        # The same for `after_any`.
        self.follows: list[Stage] = []
        self.followed_by: list[Stage] = []
        self.partners = partners
        self.partner_of: list[Stage] = []
        for partner in partners:
            partner.partner_of.append(self)
            partner.request.awaited = True
        # Those of `upstream` that have not yet been seen to succeed, and of `follows` to end.
        self._awaited: list[Stage] = []
        self._unended: list[Stage] = []
        self.dependants_cancelled = False
        # What each node last said when it declined one of its tasks.
        self.declined_for: dict[str, str] = {}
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
    def ended(self) -> bool:
        return all(state.ended for state in self.record.counts)

    @property
    def has_begun(self) -> bool:
        ran = self.record.counts.keys() & (TaskState.SUCCEEDED, TaskState.FAILED, TaskState.LOST)
        return bool(ran or self.placed or self.requeued)

    @property
    def has_failed_too_often(self) -> bool:
        if (limit := self.spec.max_failures) is None:
            return False
        return self.record.counts.get(TaskState.FAILED, 0) - self.record.old_failures >= limit

    @property
    def earlier(self) -> tuple["Stage", ...]:
        """All that it waits for, in whatever way."""
        return (*self.upstream, *self.partners, *self.follows)

    @property
    def doomed(self) -> bool:
        return any(state in self.record.counts for state in UNSUCCESSFUL)

    @property
    def barred(self) -> bool:
        return any(upstream.doomed for upstream in self.upstream)

    @property
    def unplaced(self) -> int:
        return len(self.fresh) + len(self.requeued) + len(self.awaiting)

    @property
    def ready(self) -> int:
        if self.at_once is None:
            return self._due
        return min(self._due, max(self.at_once - len(self.placed) + self.request.followers, 0))

    @property
    def throttled(self) -> int | None:
        return None if self.at_once is None else self._due - self.ready

    @property
    def _due(self) -> int:
        if self.record.blocked or self._job.awaits_turn:
            return 0
        return len(self.fresh) + len(self.requeued)

    @property
    def fresh_state(self) -> TaskState:
        return TaskState.BLOCKED if self.record.blocked else TaskState.PENDING

    @cached_property
    def has_files(self) -> bool:
        """Whether its tasks' scratch folders start with anything in them. Each launch asks."""
        inherits = self.spec.cwd is None and any(stage.spec.collect for stage in self.earlier)
        return inherits or self.spec.bundle is not None

    @cached_property
    def copies_inputs(self) -> bool:
        return may_copy((*self.spec.each_input, *self.spec.inputs), cache=self.spec.cache)

    def come_after(self, upstream: "Stage") -> None:
        self.upstream.append(upstream)
        self._awaited.append(upstream)
        upstream.downstream.append(self)
        upstream.request.awaited = True

    def follow(self, earlier: "Stage") -> None:
        self.follows.append(earlier)
        self._unended.append(earlier)
        earlier.followed_by.append(self)
        earlier.request.awaited = True

    def may_start(self) -> bool:
        while self._awaited and self._awaited[-1].succeeded:
            self._awaited.pop()
        while self._unended and self._unended[-1].ended:
            self._unended.pop()
        if self.record.awaits_all_partners and not all(p.ended for p in self.partners):
            return False
        return not (self._awaited or self._unended)

    def block_if_early(self) -> None:
        """Stages that it comes after may have been revived."""
        self._awaited, self._unended = list(self.upstream), list(self.follows)
        if not (self.record.blocked or self.may_start()):
            self.record.blocked = True
            self._recount(TaskState.PENDING, TaskState.BLOCKED, len(self.fresh))

    def requeued_among(self, among: Indices) -> list[Task]:
        if len(among) < len(self.requeued):
            return [self.requeued[index] for index in among if index in self.requeued]
        return [task for index, task in self.requeued.items() if index in among]

    def input_of(self, index: int) -> str:
        return self.spec.each_input[index - 1] if self.spec.each_input else ""

    def unblock(self) -> None:
        self.record.blocked = self.record.awaits_all_partners = False
        self._recount(TaskState.BLOCKED, TaskState.PENDING, len(self.fresh))

    def partner_succeeded(self, index: int) -> bool:
        """Returns whether that was the last partner that the task waited for."""
        if index not in self.awaiting or any(p.has_not_ended(index) for p in self.partners):
            return False
        self._add_fresh(self.awaiting.cut([range(index, index + 1)]), TaskState.BLOCKED)
        return True

    def has_not_ended(self, index: int) -> bool:
        return any(index in s for s in (self.placed, self.requeued, self.fresh, self.awaiting))

    def take(self, index: int | None) -> Task:
        """With no index, one that has no checkpoint: a requeued one, or else a fresh one."""
        if index is None and len(self.requeued) > len(self.saved):
            while (first := next(iter(self.requeued))) in self.saved:
                self.requeued.move_to_end(first)
            return self.requeued.pop(first)
        if index is None:
            index = self.fresh.pop_first()
        elif index in self.requeued:
            return self.requeued.pop(index)
        else:
            self.fresh.cut([range(index, index + 1)])
        item = self.items.name(index)
        return Task(self.record.job, self.record.number, index, TaskState.PENDING, [], item=item)

    def adopt(self, task: Task) -> None:
        """File a task by its state."""
        self.placed.pop(task.index, None)
        if task.saved or self.saved:
            self._file_checkpoint(task)
        if task.state is TaskState.PENDING:
            self.requeued[task.index] = task
            if self.request.inputs is not None:
                self.request.inputs[task.index] = self.input_of(task.index)
                # A declined task goes to the back, so that it does not hide those that can start.
                self.request.inputs.move_to_end(task.index, task.index in self.request.refusals)
        elif task.state.ended:
            self.requeued.pop(task.index, None)
            self.request.refusals.pop(task.index, None)
            if self.cannot_restore:
                self.cannot_restore.pop(task.index, None)
            if self.request.inputs:
                self._drop_inputs([task.index])
        else:
            self.placed[task.index] = task

    def move(self, task: Task, state: TaskState, cause: Cause, now: float) -> None:
        self._recount(task.state, state, 1)
        if self.partner_of and state in UNSUCCESSFUL:
            self.unsuccessful.merge(Indices.of([task.index]), self.indices)
        elif self.partner_of and task.state in UNSUCCESSFUL:
            self.unsuccessful.cut([range(task.index, task.index + 1)])
        task.state = state
        task.ended_at = now if state.ended else None
        self.tell(task, cause, now)

    def tell(self, task: Task, cause: Cause, now: float) -> None:
        """Add to a task's story, and file it anew."""
        task.cause = cause if cause.reason else None
        task.story.append(StoryStep(now, task.state, cause.detail))
        del task.story[:-_STORY_LENGTH]
        self.adopt(task)

    def refused_by(self, index: int | None) -> set[str]:
        """The nodes that would not run the task, even from its beginning."""
        refusals = self.request.refusals
        return refusals.get(None, set()) | refusals.get(index, set())

    def end_fresh(
        self, spans: Sequence[range], state: TaskState, cause: Cause, now: float
    ) -> Indices:
        """End those in `spans` that were never placed, and return them."""
        ended, awaiting = self.fresh.cut(spans), self.awaiting.cut(spans)
        self._recount(self.fresh_state, state, len(ended))
        self._recount(TaskState.BLOCKED, state, len(awaiting))
        self._drop_inputs(ended)
        ended.merge(awaiting, self.indices)
        if ended:
            self._file_unstarted(ended, state, cause, now)
            if self.partner_of:
                self.unsuccessful.merge(ended, self.indices)
        return ended

    def revive_unstarted(
        self, wanted: Callable[[Unstarted], bool], among: Indices | None = None
    ) -> int:
        """Those with a partner that did not succeed stay as they are."""
        before = self.unplaced
        for batch in filter(wanted, self.record.unstarted):
            revived, barred = from_runs(batch.runs), Indices()
            if among is not None:
                revived, barred = revived.cut(among.runs), revived
            for partner in self.partners:
                barred.merge(revived.cut(partner.unsuccessful.spans()), self.indices)
            batch.runs = to_runs(barred)
            self.unsuccessful.cut(revived.spans())
            for partner in self.partners:
                awaiting = revived.cut(partner._unended_spans())
                self.awaiting.merge(awaiting, self.indices)
                self._recount(batch.state, TaskState.BLOCKED, len(awaiting))
            self._add_fresh(revived, batch.state)
        self.record.unstarted = [batch for batch in self.record.unstarted if batch.runs]
        return self.unplaced - before

    def _file_checkpoint(self, task: Task) -> None:
        if task.saved and task.state is TaskState.PENDING:
            self.saved[task.index] = None
            unable = self.cannot_restore.get(task.index, ())
            self.request.add_saved(task.index, task.progress_seconds, unable)
        elif task.index in self.saved:
            del self.saved[task.index]
            self.request.drop_saved(task.index)

    def _unended_spans(self) -> list[range]:
        under_way = Indices.of((*self.placed, *self.requeued))
        spans = self.fresh.spans() + self.awaiting.spans() + under_way.spans()
        return sorted(spans, key=lambda span: span.start)

    def _add_fresh(self, indices: Indices, were: TaskState) -> None:
        self.fresh.merge(indices, self.indices)
        if were is not self.fresh_state:
            self._recount(were, self.fresh_state, len(indices))
        if self.request.inputs is not None:
            self.request.inputs.update((index, self.input_of(index)) for index in indices)

    def _file_unstarted(self, ended: Indices, state: TaskState, cause: Cause, now: float) -> None:
        """Partners fail one by one, and those that are cancelled for it share a batch."""
        if cause.reason is Reason.DEPENDENCY:
            for batch in self.record.unstarted:
                if batch.cause == cause:
                    # Only the runs nearby are looked at, since there may be very many.
                    first = max(bisect_left(batch.runs, (ended.runs[0][0],)) - 1, 0)
                    last = bisect_left(batch.runs, (ended.runs[-1][-1],)) + 1
                    nearby = from_runs(batch.runs[first:last])
                    nearby.merge(ended, self.indices)
                    batch.runs[first:last], batch.at = to_runs(nearby), now
                    return
        self.record.unstarted.append(Unstarted(to_runs(ended), state, cause, now))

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
