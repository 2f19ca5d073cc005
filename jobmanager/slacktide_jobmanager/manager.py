"""A job manager asks for what its job's ready tasks need, and decides what each ending means."""

import enum
import sys
from collections.abc import Sequence

from slacktide._formats.indices import Indices, parse_selection
from slacktide._formats.units import counted, format_size
from slacktide.spec import Checkpoint, JobState, OnShrink, StageSpec, TaskState
from slacktide_jobmanager import dependants, runs, sizes
from slacktide_jobmanager.context import ManagerContext
from slacktide_jobmanager.records import (
    Attempt,
    Cause,
    Move,
    Reason,
    StageRecord,
    StoredJob,
    Task,
)
from slacktide_jobmanager.sizes import NewLimits, shape_of
from slacktide_jobmanager.stage import Stage, new_stage_record
from slacktide_scheduler.model.moves import Saving
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.resources import tally
from slacktide_scheduler.model.work import JobEntry, Request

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


def command_bytes(command: Sequence[str]) -> int:
    return sum(map(sys.getsizeof, command))


def _checkpoint_outlasts(spec: StageSpec, attempt: Attempt, outcome: AttemptOutcome) -> bool:
    """Processes are never restored twice, so theirs must be new or certainly unused."""
    if spec.checkpoint is Checkpoint.SELF or attempt.checkpointed_seconds is not None:
        return True
    # Only a node's report makes an attempt fail, and that says whether it had started.
    failed_unstarted = outcome is AttemptOutcome.FAILED and attempt.started_at is None
    return outcome is AttemptOutcome.DECLINED or failed_unstarted


class JobManager:
    def __init__(self, stored: StoredJob, queue: Queue, context: ManagerContext) -> None:
        """Call `start` next."""
        record = self.record = stored.record
        self.spec = stored.spec
        self.stages: list[Stage] = []
        # How often a user has cancelled a part of it, and has updated it.
        self.cancels = self.updates = 0
        # It was submitted with many others, which are probably like it.
        self.in_batch = False
        # The room that one of its tasks last asked the server for, for its files.
        self.asked_bytes = 0
        self.stages_by_name: dict[str, Stage] = {}
        self.job = JobEntry(record.id, record.user, queue, record.priority, record.withheld)
        self.job.filtered, self.job.may_move_to_long = record.filtered, record.may_move_to_long
        self.job.spent_work = record.useful_core_seconds + record.wasted_core_seconds
        self.context = context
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
            self.advance(stage, now)

    def close(self) -> None:
        """Take the job out of the scheduler."""
        guessing = self.context.guessing
        for stage in self.stages:
            for key in stage.unknown_keys:
                if guessing.get(key, {}).pop(stage, None) and not guessing[key]:
                    del guessing[key]
        self.context.scheduler.remove_job(self.job)

    def stored(self) -> StoredJob:
        return StoredJob(self.record, self.spec, [(s.spec, s.record) for s in self.stages])

    def placed(self) -> list[Task]:
        return [task for stage in self.stages for task in stage.placed.values()]

    def add_stage(self, spec: StageSpec, now: float) -> Stage:
        number = len(self.stages)
        stage = self._take_up(spec, new_stage_record(self.record, number, spec))
        self.context.changes.stage_specs[self.record.id, number] = spec
        self.save_stage(stage)
        dependants.cancel_if_barred(self, stage, now)
        self.advance(stage, now)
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
        self.context.changes.moves.append(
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
        self.save_stage(stage)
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
                sizes.note_use(stage.record, task)
            case AttemptOutcome.FAILED if more := self._raise_memory(stage, attempt, cause):
                task.forgiven_seconds = task.progress_seconds
                cause = Cause(cause.reason, f"{cause.detail}; it gets {format_size(more)} next")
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
            self.context.teach(self.record, stage, now)
            for later in stage.partner_of:
                if later.partner_succeeded(task.index):
                    self.save_stage(later)
                    self.advance(later, now)
        elif state.ended:
            dependants.pass_on_failure(self, stage, Indices.of([task.index]), now)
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
        self.advance(stage, now)

    def end_unplaced(
        self, stage: Stage, among: Indices, state: TaskState, cause: Cause, now: float
    ) -> int:
        """Cancel or fail tasks that no node holds, and return how many there were."""
        if ended := self.end_waiting(stage, among, state, cause, now):
            dependants.pass_on_failure(self, stage, ended, now)
            self._follow_up(stage, now)
        return len(ended)

    def end_waiting(
        self, stage: Stage, among: Indices, state: TaskState, cause: Cause, now: float
    ) -> Indices:
        """As `end_unplaced`, but the caller passes the news on."""
        requeued = stage.requeued_among(among)
        for task in requeued:
            if task.saved:
                self._drop_checkpoint(task, _ENDED_WAITING[state], state)
            self.move(task, state, cause, now)
        ended = stage.end_fresh(among.runs, state, cause, now)
        ended.add(Indices.of(task.index for task in requeued))
        if ended:
            self.save_stage(stage)
        return ended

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

    def set_limits(self, stage: Stage, limits: NewLimits) -> None:
        """They hold for its tasks that wait. Call `start` next."""
        if limits.memory_bytes:
            stage.record.raised_memory_bytes = None
        if limits.time_limit_seconds is not None:
            stage.record.has_queues_limit = False
            stage.record.retimed |= bool(stage.placed)
        if (spec := limits.applied_to(stage.spec)) is not stage.spec:
            self.set_spec(stage, spec)

    def set_spec(self, stage: Stage, spec: StageSpec) -> None:
        stage.spec = self.context.changes.stage_specs[self.record.id, stage.record.number] = spec
        self.save_stage(stage)

    def save(self) -> None:
        self.context.changes.jobs[self.record.id] = self.record

    def save_whole(self) -> None:
        changes = self.context.changes
        changes.job_specs[self.record.id] = self.spec
        self.save()
        for stage in self.stages:
            changes.stage_specs[self.record.id, stage.record.number] = stage.spec
            self.save_stage(stage)

    def save_task(self, task: Task) -> None:
        self.context.changes.tasks[task.job, task.stage, task.index] = task

    def _book(self, task: Task, work: float, outcome: AttemptOutcome, state: TaskState) -> None:
        """Count core-seconds by what came of them. `state` is the one that the task goes to."""
        self.context.ended_work[self.record.queue, outcome] += work
        if outcome is AttemptOutcome.SUCCEEDED:
            self.record.useful_core_seconds += work
        elif outcome is AttemptOutcome.INTERRUPTED and not state.ended:
            runs.waste(self.record, task, work)

    def _drop_checkpoint(self, task: Task, outcome: AttemptOutcome, state: TaskState) -> None:
        work, task.saved = runs.held_work(task), None
        self._book(task, work, outcome, state)

    def _count_command(self, task: Task, sign: int) -> None:
        if task.command:
            tally(self.context.command_bytes, self.record.user, sign * command_bytes(task.command))

    def save_stage(self, stage: Stage) -> None:
        self.context.changed_stages[stage] = None
        self.save()

    def _take_up(self, spec: StageSpec, record: StageRecord) -> Stage:
        policy = self.context.scheduler.policy
        request = Request(
            self.job,
            record.number,
            shape_of(spec, policy, record.raised_memory_bytes),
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
        for name in dict.fromkeys(spec.after_any):
            stage.follow(self.stages_by_name[name])
        stage.unknown_keys = self.context.estimates.unknown_keys(self.record, spec)
        for key in stage.unknown_keys:
            self.context.guessing.setdefault(key, {})[stage] = self
        return stage

    def advance(self, stage: Stage, now: float) -> None:
        """Unblock the stage if it may start, and bring its request up to date."""
        record, scheduler = stage.record, self.context.scheduler
        waits_for_jobs = self.record.blocked_on or self.record.awaits_turn
        if record.blocked and not waits_for_jobs and stage.may_start():
            stage.unblock()
            self.save_stage(stage)
        succeeded = record.counts.get(TaskState.SUCCEEDED, 0)
        estimates = self.context.estimates
        asked = sizes.as_asked(stage.spec, record)
        known = estimates.of(self.record, asked, succeeded, record.succeeded_seconds)
        policy = scheduler.policy
        estimate = known or estimates.guess(self.record, policy.default_estimate_seconds)
        shape = shape_of(stage.spec, policy, record.raised_memory_bytes)
        stage.request.revise(shape, estimate, known=known is not None)
        scheduler.ask(stage.request, stage.ready, stage.unplaced, now)
        stage.request.throttled = stage.throttled
        if stage.saved:
            self.context.saved_stages[stage] = self

    def _follow_up(self, stage: Stage, now: float) -> None:
        if stage.has_failed_too_often and stage.unplaced:
            failed = counted(stage.spec.max_failures or 0, "task")
            cause = Cause(Reason.MAX_FAILURES, f"{failed} failed, which is its max_failures")
            self.end_unplaced(stage, ALL_TASKS, TaskState.CANCELLED, cause, now)
        dependants.pass_on_end(self, stage, now)
        self._finish_if_done(now)

    def _raise_memory(self, stage: Stage, attempt: Attempt, cause: Cause) -> int | None:
        """Returns what the task will get, if it ran out of memory and may have more."""
        if cause.reason is not Reason.OUT_OF_MEMORY:
            return None
        scheduler, had = self.context.scheduler, attempt.memory_bytes
        if more := sizes.more_memory(stage.spec, had, self.job.queue, scheduler):
            # It may have started before others of its stage raised that further.
            more = stage.record.raised_memory_bytes = max(more, stage.request.shape.memory_bytes)
        return more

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
        self.context.finished.append(self)
