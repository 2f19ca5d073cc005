"""A job manager asks for what its job's ready tasks need, and decides what each ending means."""

import enum
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

from slacktide._formats.indices import Indices, parse_selection
from slacktide.spec import Checkpoint, JobState, OnShrink, StageSpec, TaskState
from slacktide_jobmanager import runs
from slacktide_jobmanager.estimates import Estimates
from slacktide_jobmanager.records import (
    Attempt,
    Cause,
    JobChanges,
    Move,
    Reason,
    StageRecord,
    StoredJob,
    Task,
)
from slacktide_jobmanager.stage import Stage, new_stage_record
from slacktide_scheduler.model.moves import Saving
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.resources import Shape, tally
from slacktide_scheduler.model.work import JobEntry, Request
from slacktide_scheduler.scheduler import Scheduler
from slacktide_scheduler.settings import Policy

ALL_TASKS = parse_selection("")


class AttemptOutcome(enum.StrEnum):
    """An outcome says how an attempt ended."""

    SUCCEEDED = enum.auto()
    # By the task's own doing. It uses a retry.
    FAILED = enum.auto()
    # In a way that a retry would only repeat.
    HOPELESS = enum.auto()
    CANCELLED = enum.auto()
    # Cut short through no fault of its own.
    INTERRUPTED = enum.auto()
    # It is certain that it never started.
    DECLINED = enum.auto()
    # It was saved as it was stopped.
    MOVED = enum.auto()
    # It asked to be requeued.
    YIELDED = enum.auto()


# Work that no checkpoint holds is booked under its attempt's outcome, but for these.
_BOOKED_AS = {
    AttemptOutcome.MOVED: AttemptOutcome.INTERRUPTED,
    AttemptOutcome.YIELDED: AttemptOutcome.SUCCEEDED,
}
_ENDED_WAITING = {
    TaskState.FAILED: AttemptOutcome.HOPELESS,
    TaskState.CANCELLED: AttemptOutcome.CANCELLED,
    TaskState.LOST: AttemptOutcome.INTERRUPTED,
}


@dataclass(slots=True)
class ManagerContext:
    """This is what all the job managers of a cluster share."""

    scheduler: Scheduler
    estimates: Estimates
    changes: JobChanges = field(default_factory=JobChanges)
    changed_stages: dict[Stage, None] = field(default_factory=dict)
    # Those whose jobs have just ended.
    finished: list["JobManager"] = field(default_factory=list)
    # Stages by what they have yet to learn, so that a job that is already waiting learns it too.
    guessing: dict[bytes, dict[Stage, "JobManager"]] = field(default_factory=dict)
    # For each user, the commands that programs have given to tasks that have not ended.
    command_bytes: Counter[str] = field(default_factory=Counter)
    # Those in which tasks wait, or lately waited, with checkpoints.
    saved_stages: dict[Stage, "JobManager"] = field(default_factory=dict)
    # By queue and outcome, the core-seconds whose fate has become known since the last step.
    ended_work: defaultdict[tuple[str, AttemptOutcome], float] = field(
        default_factory=lambda: defaultdict(float)
    )

    def take_changes(self) -> JobChanges:
        changes, self.changes = self.changes, JobChanges()
        for stage in self.changed_stages:
            changes.stages[stage.record.job, stage.record.number] = stage.record
        self.changed_stages.clear()
        return changes


@dataclass(frozen=True, slots=True)
class NewLimits:
    """These are the limits that a retry changes. None keeps the old value."""

    millicores: int | None = None
    memory_bytes: int | None = None
    time_limit_seconds: float | None = None

    def applied_to(self, spec: StageSpec) -> StageSpec:
        return replace(spec, **{k: v for k, v in asdict(self).items() if v is not None})


def shape_of(spec: StageSpec, policy: Policy) -> Shape:
    memory = spec.memory_bytes or policy.memory_bytes_per_core * spec.millicores // 1000
    return sized_shape(spec, spec.millicores, memory)


def sized_shape(spec: StageSpec, millicores: int, memory_bytes: int) -> Shape:
    shape = Shape.of(millicores, memory_bytes, spec.resources, spec.require)
    if not (spec.only_nodes or spec.exclude_nodes or spec.exclusive):
        return shape
    return shape._replace(
        only_nodes=frozenset(spec.only_nodes),
        exclude_nodes=frozenset(spec.exclude_nodes),
        exclusive=spec.exclusive,
    )


def command_bytes(command: Sequence[str]) -> int:
    return sum(map(sys.getsizeof, command))


def _checkpoint_outlasts(spec: StageSpec, attempt: Attempt, outcome: AttemptOutcome) -> bool:
    """Processes are never restored twice, so theirs must be new or certainly unused."""
    if spec.checkpoint is Checkpoint.SELF or attempt.checkpointed_seconds is not None:
        return True
    # Only a node's report makes an attempt fail, and that says whether it had started.
    failed_unstarted = outcome is AttemptOutcome.FAILED and attempt.started_at is None
    return outcome is AttemptOutcome.DECLINED or failed_unstarted


class _Dependants(NamedTuple):
    stage: Stage
    spans: list[range]
    # Each is linked to the task that failed by `after_each` alone, and so has the same index.
    paired: bool


def _dependants(stage: Stage, ended: Indices, *, paired: bool) -> list[_Dependants]:
    """What waits directly for these tasks of the stage, and has not been dealt with."""
    whole = [] if stage.dependants_cancelled else stage.downstream
    stage.dependants_cancelled = True
    return [
        *(_Dependants(later, ALL_TASKS.runs, False) for later in whole),
        *(_Dependants(later, ended.spans(), paired) for later in stage.partner_of),
    ]


class JobManager:
    def __init__(self, stored: StoredJob, queue: Queue, context: ManagerContext) -> None:
        """Call `start` next."""
        record = self.record = stored.record
        self.spec = stored.spec
        self.stages: list[Stage] = []
        # How often a user has cancelled a part of it.
        self.cancels = 0
        # It was submitted with many others, which are probably like it.
        self.in_batch = False
        # The room that one of its tasks last asked the server for, for its files.
        self.asked_bytes = 0
        self.stages_by_name: dict[str, Stage] = {}
        self.job = JobEntry(record.id, record.user, queue, record.priority, record.withheld)
        self.job.filtered, self.job.may_move_to_long = record.filtered, record.may_move_to_long
        self.job.spent_work = record.useful_core_seconds + record.wasted_core_seconds
        self._context = context
        context.scheduler.add_job(self.job)
        for spec, stage_record in stored.stages:
            self._take_up(spec, stage_record)
        for task in stored.tasks:
            self.stages[task.stage].adopt(task)
            self._count_command(task, 1)
            waits = task.state is TaskState.PENDING
            self.job.spent_work += runs.held_work(task) if waits else task.kept_core_seconds

    def start(self, now: float) -> None:
        """Ask for all that can run. Call it again when `blocked_on` or the policy has changed."""
        for stage in self.stages:
            self._advance(stage, now)

    def close(self) -> None:
        """Take the job out of the scheduler."""
        guessing = self._context.guessing
        for stage in self.stages:
            for key in stage.unknown_keys:
                if guessing.get(key, {}).pop(stage, None) and not guessing[key]:
                    del guessing[key]
        self._context.scheduler.remove_job(self.job)

    def stored(self) -> StoredJob:
        return StoredJob(self.record, self.spec, [(s.spec, s.record) for s in self.stages])

    def placed(self) -> list[Task]:
        return [task for stage in self.stages for task in stage.placed.values()]

    def add_stage(self, spec: StageSpec, now: float) -> Stage:
        number = len(self.stages)
        stage = self._take_up(spec, new_stage_record(self.record, number, spec))
        self._context.changes.stage_specs[self.record.id, number] = spec
        self._save(stage)
        if failed := next((upstream for upstream in stage.upstream if upstream.doomed), None):
            self._cancel_dependants(failed, [_Dependants(stage, ALL_TASKS.runs, False)], now)
        self._advance(stage, now)
        return stage

    def assign(self, stage: Stage, index: int | None, attempt: Attempt, why: str) -> Task:
        """Put a task in a grant."""
        task = stage.take(index)
        runs.begin(task, attempt)
        task.attempts += 1
        task.attempt, task.exit_code = attempt, None
        self.record.state = JobState.RUNNING
        if self.record.started_at is None:
            self.record.started_at = attempt.since
        self.move(task, TaskState.ASSIGNED, Cause(None, why), attempt.since)
        return task

    def set_command(self, task: Task, command: Sequence[str]) -> None:
        task.command = tuple(command)
        self._count_command(task, 1)
        self.save_task(task)

    def move(self, task: Task, state: TaskState, cause: Cause, now: float) -> None:
        stage = self.stages[task.stage]
        self._context.changes.moves.append(
            Move(
                now,
                self.record,
                stage.spec.name,
                task.index,
                task.state,
                state,
                cause,
                task.attempt,
                task.attempts,
                task.exit_code,
            )
        )
        stage.move(task, state, cause, now)
        if state.ended:
            self._count_command(task, -1)
        self._save(stage)
        self.save_task(task)

    def attempt_ended(self, task: Task, outcome: AttemptOutcome, cause: Cause, now: float) -> None:
        stage, attempt = self.stages[task.stage], task.attempt
        assert attempt
        state = TaskState.PENDING
        goes_on = task.saved and _checkpoint_outlasts(stage.spec, attempt, outcome)
        if attempt.goes_on and not goes_on:
            stage.cannot_restore.pop(task.index, None)
            # It was reported started before it was declined, so its run cannot simply begin again.
            if outcome is AttemptOutcome.DECLINED:
                outcome = AttemptOutcome.INTERRUPTED
        match outcome:
            case AttemptOutcome.SUCCEEDED:
                state = TaskState.SUCCEEDED
                stage.record.succeeded_seconds += task.run_seconds
            case AttemptOutcome.FAILED if task.failures < stage.spec.retries:
                task.failures += 1
                task.forgiven_seconds = task.progress_seconds
                retry = f"retry {task.failures} of {stage.spec.retries}"
                cause = Cause(cause.reason, f"{cause.detail}; {retry}")
            case AttemptOutcome.FAILED | AttemptOutcome.HOPELESS:
                state = TaskState.FAILED
            case AttemptOutcome.CANCELLED:
                state = TaskState.CANCELLED
            case AttemptOutcome.INTERRUPTED if stage.spec.at_most_once:
                state = TaskState.LOST
            case AttemptOutcome.INTERRUPTED | AttemptOutcome.YIELDED:
                self.record.requeues += 1
            case AttemptOutcome.DECLINED:
                task.attempts -= 1
        if goes_on and not state.ended:
            work = max(attempt.core_seconds - attempt.checkpointed_core_seconds, 0.0)
        else:
            task.saved, work = None, task.kept_core_seconds + attempt.core_seconds
        self._book(task, work, _BOOKED_AS.get(outcome, outcome), state)
        self.move(task, state, cause, now)
        if state is TaskState.SUCCEEDED:
            self._teach(stage, now)
            for later in stage.partner_of:
                if later.partner_succeeded(task.index):
                    self._save(later)
                    self._advance(later, now)
        elif state.ended:
            self._pass_on_failure(stage, Indices.of([task.index]), now)
        self._follow_up(stage, now)

    def start_over(self, task: Task, why: str, now: float) -> None:
        """A task that waits cannot use its checkpoint. It uses no retry."""
        stage = self.stages[task.stage]
        if stage.spec.at_most_once:
            cause = Cause(Reason.DECLINED, f"{why}, and it runs at most once")
            self.end_unplaced(stage, Indices.of([task.index]), TaskState.LOST, cause, now)
            return
        self._drop_checkpoint(task, AttemptOutcome.INTERRUPTED, task.state)
        self.record.requeues += 1
        stage.cannot_restore.pop(task.index, None)
        # Its reason stays, since that tells whether the end of its last log is known.
        reason = task.cause.reason if task.cause else Reason.DECLINED
        stage.tell(task, Cause(reason, f"{why}, so it starts over"), now)
        self.save()
        self.save_task(task)
        self._advance(stage, now)

    def end_unplaced(
        self, stage: Stage, among: Indices, state: TaskState, cause: Cause, now: float
    ) -> int:
        """Cancel or fail tasks that no node holds, and return how many there were."""
        requeued = stage.requeued_among(among)
        for task in requeued:
            if task.saved:
                self._drop_checkpoint(task, _ENDED_WAITING[state], state)
            self.move(task, state, cause, now)
        ended = stage.end_fresh(among.runs, state, cause, now)
        ended.add(Indices.of(task.index for task in requeued))
        if ended:
            self._save(stage)
            self._pass_on_failure(stage, ended, now)
            self._follow_up(stage, now)
        return len(ended)

    def conclude(self, verdict: JobState, cause: Cause, now: float) -> int:
        """End the job once its placed tasks have stopped. Returns how many others it cancelled."""
        if self.record.state.ended:
            return 0
        self.record.verdict = verdict
        self.save()
        # Last stage first, so that each is cancelled for this cause and not as a dependant.
        ended = sum(
            self.end_unplaced(stage, ALL_TASKS, TaskState.CANCELLED, cause, now)
            for stage in reversed(self.stages)
        )
        self._finish_if_done(now)
        return ended

    def retry(
        self, chosen: Iterable[Stage], ended: Iterable[Task], limits: NewLimits, now: float
    ) -> int:
        """Revive what did not succeed in the `chosen` stages, and what was cancelled for it."""
        chosen = set(chosen)
        by_stage: dict[int, list[Task]] = {}
        for task in ended:
            by_stage.setdefault(task.stage, []).append(task)
        revived = 0
        for stage in self.stages:
            own = 0
            if stage in chosen and not stage.barred:
                # Another retry may have revived some since they were read.
                tasks = [
                    task
                    for task in by_stage.get(stage.record.number, [])
                    if task.index not in stage.placed and task.index not in stage.requeued
                ]
                for task in tasks:
                    task.failures = 0
                    self.move(task, TaskState.PENDING, Cause(None, "retried"), now)
                own = len(tasks) + stage.revive_unstarted(
                    lambda batch: batch.cause.reason is not Reason.DEPENDENCY
                )
            if own:
                stage.request.refusals.clear()
                stage.spec = limits.applied_to(stage.spec)
                self._context.changes.stage_specs[self.record.id, stage.record.number] = stage.spec
            revived += own + self._revive_dependants_in(stage)
        if revived:
            record = self.record
            if record.state.ended and self.spec.streamed:
                # Its reader has gone, and its tasks would wait for that one for ever.
                self.spec = replace(self.spec, streamed=False)
                self._context.changes.job_specs[record.id] = self.spec
            record.state = JobState.RUNNING if self.job.allocations else JobState.PENDING
            record.verdict = record.ended_at = None
            record.dependency_failed, record.retried_at = False, now
            self.start(now)
        return revived

    def refund(self, tasks: Iterable[Task], cause: Cause, now: float) -> None:
        """Requeue failed tasks of a live job that proved not to be at fault."""
        self.record.pardons += 1
        for task in tasks:
            task.failures = 0
            self.move(task, TaskState.PENDING, cause, now)
        for stage in self.stages:
            self._revive_dependants_in(stage)
        self.start(now)

    def save(self) -> None:
        self._context.changes.jobs[self.record.id] = self.record

    def save_whole(self) -> None:
        changes = self._context.changes
        changes.job_specs[self.record.id] = self.spec
        self.save()
        for stage in self.stages:
            changes.stage_specs[self.record.id, stage.record.number] = stage.spec
            self._save(stage)

    def save_task(self, task: Task) -> None:
        self._context.changes.tasks[task.job, task.stage, task.index] = task

    def _book(self, task: Task, work: float, outcome: AttemptOutcome, state: TaskState) -> None:
        """Count core-seconds by what came of them. `state` is the one that the task goes to."""
        self._context.ended_work[self.record.queue, outcome] += work
        if outcome is AttemptOutcome.SUCCEEDED:
            self.record.useful_core_seconds += work
        elif outcome is AttemptOutcome.INTERRUPTED and not state.ended:
            runs.waste(self.record, task, work)

    def _drop_checkpoint(self, task: Task, outcome: AttemptOutcome, state: TaskState) -> None:
        work, task.saved = runs.held_work(task), None
        self._book(task, work, outcome, state)

    def _count_command(self, task: Task, sign: int) -> None:
        if task.command:
            tally(self._context.command_bytes, self.record.user, sign * command_bytes(task.command))

    def _save(self, stage: Stage) -> None:
        self._context.changed_stages[stage] = None
        self.save()

    def _revive_dependants_in(self, stage: Stage) -> int:
        """Call this for each stage in turn, since it looks at those before."""
        stage.dependants_cancelled = False
        self._save(stage)
        if stage.barred:
            return 0
        return stage.revive_unstarted(lambda batch: batch.cause.reason is Reason.DEPENDENCY)

    def _take_up(self, spec: StageSpec, record: StageRecord) -> Stage:
        policy = self._context.scheduler.policy
        request = Request(
            self.job,
            record.number,
            shape_of(spec, policy),
            policy.default_estimate_seconds,
            restart_on_shrink=spec.on_shrink is OnShrink.RESTART if spec.on_shrink else None,
            at_most_once=spec.at_most_once,
            nodes=spec.nodes,
            saving=Saving(spec.checkpoint or "none"),
        )
        partners = [self.stages_by_name[name] for name in dict.fromkeys(spec.after_each)]
        stage = self.stages_by_name[spec.name] = Stage(self.record, spec, record, request, partners)
        self.stages.append(stage)
        for name in dict.fromkeys(spec.after):
            stage.come_after(self.stages_by_name[name])
        stage.unknown_keys = self._context.estimates.unknown_keys(self.record, spec)
        for key in stage.unknown_keys:
            self._context.guessing.setdefault(key, {})[stage] = self
        return stage

    def _advance(self, stage: Stage, now: float) -> None:
        """Unblock the stage if it may start, and bring its request up to date."""
        record, scheduler = stage.record, self._context.scheduler
        waits_for_jobs = self.record.blocked_on or self.record.awaits_turn
        if record.blocked and not waits_for_jobs and stage.upstream_succeeded():
            stage.unblock()
            self._save(stage)
        succeeded = record.counts.get(TaskState.SUCCEEDED, 0)
        estimates = self._context.estimates
        known = estimates.of(self.record, stage.spec, succeeded, record.succeeded_seconds)
        policy = scheduler.policy
        estimate = known or estimates.guess(self.record, policy.default_estimate_seconds)
        stage.request.revise(shape_of(stage.spec, policy), estimate, known=known is not None)
        scheduler.ask(stage.request, stage.ready, stage.unplaced, now)
        if stage.saved:
            self._context.saved_stages[stage] = self

    def _teach(self, stage: Stage, now: float) -> None:
        """Learn from its first task, so that others need not wait, and again from its last."""
        context, succeeded = self._context, stage.record.counts[TaskState.SUCCEEDED]
        if succeeded not in (1, stage.size):
            return
        mean = stage.record.succeeded_seconds / succeeded
        learned = context.estimates.learn(self.record, stage.spec, mean)
        context.changes.estimates |= learned
        for key in learned:
            for waiting, manager in context.guessing.pop(key, {}).items():
                manager._advance(waiting, now)

    def _follow_up(self, stage: Stage, now: float) -> None:
        self._advance(stage, now)
        if stage.succeeded:
            for dependant in stage.downstream:
                self._advance(dependant, now)
        self._finish_if_done(now)

    def _pass_on_failure(self, stage: Stage, ended: Indices, now: float) -> None:
        self._cancel_dependants(stage, _dependants(stage, ended, paired=True), now)

    def _cancel_dependants(self, failed: Stage, reached: list[_Dependants], now: float) -> None:
        of_stage = Cause(Reason.DEPENDENCY, f"stage {failed.spec.name} did not succeed")
        of_task = Cause(Reason.DEPENDENCY, f"its task in stage {failed.spec.name} did not succeed")
        while reached:
            stage, spans, paired = reached.pop()
            cause = of_task if paired else of_stage
            if ended := stage.end_fresh(spans, TaskState.CANCELLED, cause, now):
                self._save(stage)
                self._advance(stage, now)
                reached += _dependants(stage, ended, paired=paired)

    def _finish_if_done(self, now: float) -> None:
        record = self.record
        if record.state.ended or (record.managed and not record.verdict):
            return
        if not all(state.ended for state in record.counts):
            return
        if record.managed and record.verdict:
            record.state = record.verdict
        elif record.counts.keys() == {TaskState.SUCCEEDED}:
            record.state = JobState.SUCCEEDED
        elif TaskState.FAILED in record.counts or TaskState.LOST in record.counts:
            record.state = record.verdict or JobState.FAILED
        else:
            record.state = JobState.CANCELLED
        record.ended_at = now
        self.save()
        self._context.finished.append(self)
