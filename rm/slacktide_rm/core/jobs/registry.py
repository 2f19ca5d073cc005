"""This module holds the jobs that have not ended, and carries out what users do to them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from slacktide._formats.indices import Indices
from slacktide._formats.job_rules import check_job
from slacktide._formats.names import suggestion
from slacktide._formats.units import format_duration
from slacktide.errors import NotFound, Refused
from slacktide.spec import JobSpec, JobState, StageSpec, TaskState
from slacktide_jobmanager.context import ManagerContext
from slacktide_jobmanager.manager import ALL_TASKS, JobManager
from slacktide_jobmanager.records import Cause, JobRecord, Reason, StopOrder, StoredJob, Task
from slacktide_jobmanager.retries import Repair, retry
from slacktide_jobmanager.sizes import NewLimits
from slacktide_jobmanager.stage import Stage, new_stage_record
from slacktide_rm.core import storage
from slacktide_rm.core.attempts.live import LiveAttempts
from slacktide_rm.core.deadlines import Deadlines
from slacktide_rm.core.jobs import admission, notices, time_limits
from slacktide_rm.core.jobs.dependencies import EndedStates, JobDependencies
from slacktide_rm.core.jobs.quota import Quota, job_bytes
from slacktide_rm.core.jobs.retries import check_changes, check_may_retry
from slacktide_rm.core.jobs.singletons import Singletons
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.routing import Submitter
from slacktide_scheduler.model.work import JobEntry

_PLAIN_RETRY = Repair()


def no_such_stage(job: int, name: str, names: Iterable[str]) -> NotFound:
    return NotFound(f"job {job} has no stage {name[:110]!r}{suggestion(name, names)}")


def select_stages(manager: JobManager, name: str) -> list[Stage]:
    """No name selects all."""
    if name and name not in manager.stages_by_name:
        raise no_such_stage(manager.record.id, name, manager.stages_by_name)
    return [manager.stages_by_name[name]] if name else manager.stages


def _timed_since(record: JobRecord) -> float:
    """Its queue's `max_job_time` does not run while it may not begin."""
    return max(record.retried_at or record.submitted_at, record.begin_at or record.came_due_at or 0)


class Jobs:
    def __init__(self, context: ManagerContext, attempts: LiveAttempts, next_id: int) -> None:
        self.managers: dict[int, JobManager] = {}
        self.next_id = next_id
        self.expires_at = Deadlines[int]()
        self.starts_at = Deadlines[int]()
        self.singletons = Singletons()
        self.quota = Quota(context.command_bytes)
        # The shell knows what users keep in the journal. This raises if so much more does not fit.
        self.check_room: Callable[[str, int], None] = lambda user, size: None
        self.over_quota: frozenset[str] = frozenset()
        # As last followed: the users who are over it, and those whose tasks' files wait for room.
        self._short_of_room = frozenset[str](), frozenset[str]()
        self._context = context
        self._scheduler = context.scheduler
        self._scheduler.suits = self._suits
        self._attempts = attempts
        self._dependencies = JobDependencies(self.managers)
        self._by_request: dict[tuple[str, str], int] = {}
        # Ended jobs stay here until their end is durable: through the next step, and the one after.
        self._ended: dict[int, StoredJob] = {}
        self._ended_before: dict[int, StoredJob] = {}

    def just_ended(self, job: int) -> StoredJob | None:
        return None if job in self.managers else self._ended.get(job) or self._ended_before.get(job)

    def record_of(self, job: int) -> JobRecord | None:
        """None if only the journal knows it."""
        holder = self.managers.get(job) or self.just_ended(job)
        return holder.record if holder else None

    def submitted_as(self, user: str, request_id: str) -> int | None:
        return self._by_request.get((user, request_id))

    def submit(
        self,
        spec: JobSpec,
        submitter: Submitter,
        now: float,
        *,
        request_id: str | None = None,
        ended: EndedStates | None = None,
        managed: bool = False,
        checked: Sequence[StageSpec] | None = None,
    ) -> JobManager:
        """`checked` is what `check_job` returned, if the caller has run that off the event loop."""
        specs = check_job(spec, managed=managed) if checked is None else checked
        stored, size, states = self._vet(spec, specs, submitter, now, ended or {}, managed)
        stored.record.request_id = request_id
        self.next_id += 1
        self.singletons.give_turn(stored.record, stored.spec)
        manager = self._take_up(stored, size)
        time_limits.follow_queue(manager, manager.stages)
        manager.save_whole()
        self._await_others(manager, states, now)
        return manager

    @contextmanager
    def on_trial(
        self,
        spec: JobSpec,
        specs: Sequence[StageSpec],
        submitter: Submitter,
        now: float,
        ended: EndedStates,
    ) -> Iterator[JobManager]:
        """The job as `submit` would take it, to be looked at. No step may come in between."""
        stored, _, states = self._vet(spec, specs, submitter, now, ended, False)
        stored.record.dependency_failed = any(
            states[job].ended and states[job] is not JobState.SUCCEEDED for job in spec.after
        )
        aside = ManagerContext(self._scheduler, self._context.estimates)
        manager = JobManager(stored, self._queue_of(stored.record), aside)
        try:
            yield manager
        finally:
            manager.close()

    def _vet(
        self,
        spec: JobSpec,
        specs: Sequence[StageSpec],
        submitter: Submitter,
        now: float,
        ended: EndedStates,
        managed: bool,
    ) -> tuple[StoredJob, int, EndedStates]:
        """Changes nothing. Returns the job, its size in memory, and how those before it stand."""
        spec = replace(spec, stages=())
        record = JobRecord(self.next_id, submitter.name, spec.name, "", spec.priority, now)
        record.managed, record.held = managed, spec.held
        record.begin_at = spec.begin_at if (spec.begin_at or 0) > now else None
        record.blocked_on = list(dict.fromkeys((*spec.after, *spec.after_any)))
        states = self._states_of(record.blocked_on, ended)
        route = admission.choose_queue(
            self._scheduler,
            submitter,
            spec.queue,
            admission.estimated_work(self._context, record, specs),
            specs,
        )
        queue = route.queue
        admission.check_entry(queue, submitter, spec.priority)
        specs = admission.fit_to_queue(
            queue, self._scheduler.policy, specs, new=True, managed=managed
        )
        size = job_bytes(spec, specs)
        self.quota.check(submitter.name, size)
        record.stored_bytes = storage.spec_bytes(spec, specs)
        self.check_room(submitter.name, record.stored_bytes)
        record.granted_priority = submitter.granted_priority
        record.queue, record.filtered = queue.name, route.filtered
        record.may_move_to_long = admission.may_move_to_long(self._scheduler, submitter)
        stages = [
            (stage, new_stage_record(record, number, stage)) for number, stage in enumerate(specs)
        ]
        return StoredJob(record, spec, stages), size, states

    def restore(self, stored: StoredJob, now: float) -> None:
        if not stored.record.stored_bytes:
            storage.count_afresh(stored)
        manager = self._take_up(stored)
        for stage in manager.stages:
            for task in stage.placed.values():
                self._attempts.restore(manager, stage, task, now)
        self._await_others(manager, {}, now)

    def cancel(self, manager: JobManager, stage: str, among: Indices, by: str, now: float) -> int:
        """Returns how many of the chosen tasks had not ended."""
        cause = Cause(Reason.CANCELLED, f"cancelled by {by}")
        if not stage and len(among) == len(ALL_TASKS):
            return self.conclude(manager, JobState.CANCELLED, cause, now)
        stages = select_stages(manager, stage)
        manager.cancels += 1
        unplaced = sum(
            manager.end_unplaced(chosen, among, TaskState.CANCELLED, cause, now)
            for chosen in reversed(stages)
        )
        placed = [task for s in stages for task in s.placed.values() if task.index in among]
        return unplaced + self._stop(placed, cause, now)

    def conclude(self, manager: JobManager, verdict: JobState, cause: Cause, now: float) -> int:
        """End the whole job."""
        unplaced = manager.conclude(verdict, cause, now)
        return unplaced + self._stop(manager.placed(), cause, now)

    def retry(
        self,
        job: JobManager | StoredJob,
        stage: str,
        unsuccessful: Iterable[Task],
        limits: NewLimits,
        ended: EndedStates,
        now: float,
        repair: Repair = _PLAIN_RETRY,
    ) -> int:
        """Returns how many tasks will run again. With none, nothing has changed."""
        record = job.record
        self.settle(now)
        # It may have ended, or been revived, since the caller looked it up.
        job = self.managers.get(record.id) or self.just_ended(record.id) or job
        record = job.record
        # One that has been pruned has ended, which is all that `after_any` asks.
        pruned = dict.fromkeys(set(job.spec.after_any) - set(job.spec.after), JobState.CANCELLED)
        states = self._states_of(record.blocked_on, {**pruned, **ended})
        if record.managed:
            raise Refused(f"job {record.id} is managed by its own program, which must rerun it")
        if not storage.may_run_again(record):
            return 0
        stored, queue = job.stored() if isinstance(job, JobManager) else job, self._queue_of(record)
        check_may_retry(stored, states)
        if stage and stage not in (names := [spec.name for spec, _ in stored.stages]):
            raise no_such_stage(record.id, stage, names)
        if growth := check_changes(stored, stage, limits, repair, queue, self._scheduler.policy):
            self.quota.check(record.user, growth, new_job=False)
            self.check_room(record.user, growth)
        if isinstance(job, StoredJob):
            self.singletons.give_turn(record, job.spec)
        manager = job if isinstance(job, JobManager) else self._take_up(job)
        self.quota.charge(record.user, record.id, growth)
        revived = retry(manager, select_stages(manager, stage), unsuccessful, limits, repair, now)
        if record.state.ended:
            self._put_away(manager)
        elif revived:
            time_limits.follow_queue(manager, manager.stages)
            self._await_others(manager, states, now)
            self._set_expiry(manager)
        return revived

    def check_may_return(self, record: JobRecord, by: Submitter) -> None:
        """An ended job that is retried enters its queue as a new one does."""
        if record.state.ended:
            queue = self._queue_of(record)
            admission.check_may_submit(queue, by)
            admission.check_has_room(queue)
            self.quota.check(record.user, 0)

    def check_may_revive(self, record: JobRecord, owner: Submitter) -> None:
        """Nobody asked for a dependant of a retried job, so it is not put in another queue."""
        if self._queue_of(record).name != record.queue:
            raise Refused(f"queue {record.queue} of job {record.id} no longer exists")
        self.check_may_return(record, owner)

    def set_held(self, manager: JobManager, held: bool, now: float) -> None:
        if not held:
            # The nodes that declined its tasks may have been mended since.
            for stage in manager.stages:
                stage.request.refusals.clear()
        manager.record.held = held
        self.follow_holds(manager, now)

    def follow_holds(self, manager: JobManager, now: float) -> None:
        manager.save()
        self.starts_at.set(manager.record.id, manager.record.withheld_until)
        self._scheduler.set_held(manager.job, manager.record.withheld, now)

    def set_priority(self, manager: JobManager, priority: int, by: Submitter) -> None:
        if priority > manager.record.priority or priority < 1:
            admission.check_may_use_priority(manager.job.queue, by, priority)
            manager.record.granted_priority = by.granted_priority
        self._change_priority(manager, priority)

    def _change_priority(self, manager: JobManager, priority: int) -> None:
        manager.record.priority = priority
        manager.save()
        self._scheduler.set_priority(manager.job, priority)
        for live in self._attempts.of(manager.placed()):
            self._attempts.reprioritise(live)

    def follow_policy(self, manager: JobManager, now: float) -> None:
        """Call this when the policy, or the job's queue, has changed."""
        record, queue = manager.record, manager.job.queue
        limit = max(queue.settings.max_priority, record.granted_priority)
        if record.queue != queue.name and record.priority > limit:
            self._change_priority(manager, limit)
        if record.queue != queue.name:
            for stage in time_limits.follow_queue(manager, manager.stages):
                for live in self._attempts.of(stage.placed.values()):
                    self._attempts.reprioritise(live)
        record.queue = queue.name
        manager.save()
        manager.start(now)
        self._set_expiry(manager)

    def _suits(self, job: JobEntry, queue: Queue, now: float) -> bool:
        manager = self.managers[job.id]
        return time_limits.may_move(manager, queue, now - _timed_since(manager.record))

    def expire(self, now: float) -> None:
        for job in self.starts_at.pop_due(now):
            manager = self.managers[job]
            record = manager.record
            record.came_due_at = record.begin_at or record.came_due_at
            record.not_before = record.begin_at = None
            self.set_held(manager, manager.record.held, now)
        for job in self.expires_at.pop_due(now):
            queue = self.managers[job].job.queue
            limit = format_duration(queue.settings.max_job_seconds or 0)
            cause = Cause(Reason.JOB_TIME_LIMIT, f"queue {queue.name} ends jobs after {limit}")
            self.conclude(self.managers[job], JobState.CANCELLED, cause, now)

    def settle(self, now: float) -> None:
        """Put away the jobs that have ended, and pass the news to those that come after them."""
        while self._context.finished:
            manager = self._context.finished.pop()
            record = manager.record
            self._put_away(manager)
            for dependant in self._dependencies.take_dependants(record.id):
                self._await_others(dependant, {record.id: record.state}, now)
        for job in self.singletons.take_firsts():
            if (manager := self.managers[job]).record.awaits_turn:
                manager.record.awaits_turn = False
                manager.save()
                manager.start(now)

    def follow_room(self, now: float) -> None:
        """Start no task that would add to what has no room, and go on when there is some."""
        short = self.over_quota, frozenset(self._attempts.awaiting_room)
        if short != self._short_of_room:
            self._short_of_room = short
            for manager in self.managers.values():
                record = manager.record
                awaits = self._lacks_room(record, (stage.spec for stage in manager.stages))
                if awaits != record.awaits_room:
                    record.awaits_room = awaits
                    self._scheduler.set_held(manager.job, record.withheld, now)

    def bytes_awaiting_room(self, user: str) -> int:
        """About how much the user's files that wait on nodes would take."""
        lives = (live for live in self._attempts.by_id.values() if live.attempt.awaits_room)
        return sum(live.manager.asked_bytes for live in lives if live.manager.record.user == user)

    def count_changes(self) -> dict[str, int]:
        """Complete the changes before they are written. Returns the bytes they add, by user."""
        changes = self._context.changes
        if not changes.jobs:
            return {}
        growth = storage.count_growth(changes)
        for job, record in changes.jobs.items():
            if (holder := self.managers.get(job) or self.just_ended(job)) and holder.spec.notify:
                changes.notices += notices.take_due(record, holder.spec)
            if record.ended_at is not None:
                stored = self.just_ended(job) or self.managers[job].stored()
                growth[record.user] += storage.put_to_rest(stored, changes)
        return growth

    def forget_durable(self) -> None:
        """The changes of the last step have been written."""
        for job, stored in self._ended_before.items():
            if stored.record.request_id and job not in self.managers and job not in self._ended:
                del self._by_request[stored.record.user, stored.record.request_id]
        self._ended_before, self._ended = self._ended, {}

    def _lacks_room(self, record: JobRecord, stages: Iterable[StageSpec]) -> bool:
        over, waiting = self._short_of_room
        return record.user in over or (record.user in waiting and any(s.collect for s in stages))

    def _take_up(self, stored: StoredJob, size: int = 0) -> JobManager:
        record = stored.record
        size = size or job_bytes(stored.spec, (spec for spec, _ in stored.stages))
        self.quota.charge(record.user, record.id, size)
        record.awaits_room = self._lacks_room(record, (spec for spec, _ in stored.stages))
        manager = self.managers[record.id] = JobManager(
            stored, self._queue_of(record), self._context
        )
        if record.queue != manager.job.queue.name:
            record.queue = manager.job.queue.name
            manager.save()
        if record.request_id:
            self._by_request[record.user, record.request_id] = record.id
        self.singletons.add(record)
        self.starts_at.set(record.id, record.withheld_until)
        self._set_expiry(manager)
        return manager

    def _put_away(self, manager: JobManager) -> None:
        job = manager.record.id
        manager.close()
        self._dependencies.forget(manager.record)
        self.singletons.remove(manager.record)
        self.quota.release(manager.record.user, job)
        self.expires_at.set(job, None)
        self.starts_at.set(job, None)
        self._ended[job] = self.managers.pop(job).stored()

    def _queue_of(self, record: JobRecord) -> Queue:
        """A queue may have left the configuration while the RM was down, but its jobs stay."""
        queues = self._scheduler.queues
        for name in (record.queue, self._scheduler.policy.default_queue):
            if name in queues.by_name and not queues.by_name[name].children:
                return queues.by_name[name]
        return queues.leaves[0]

    def _set_expiry(self, manager: JobManager) -> None:
        limit = manager.job.queue.settings.max_job_seconds
        since = _timed_since(manager.record)
        self.expires_at.set(manager.record.id, None if limit is None else since + limit)

    def _states_of(self, jobs: Iterable[int], ended: EndedStates) -> dict[int, JobState]:
        states = {}
        for job in jobs:
            record = self.record_of(job)
            if record is None and job not in ended:
                raise NotFound(f"there is no job {job} to come after")
            states[job] = record.state if record else ended[job]
        return states

    def _await_others(self, manager: JobManager, states: EndedStates, now: float) -> None:
        """Act on what is known of the jobs that this one comes after."""
        if failed := self._dependencies.note(manager, states):
            manager.record.dependency_failed = True
            cause = Cause(Reason.DEPENDENCY, f"job {failed} did not succeed")
            self.conclude(manager, JobState.CANCELLED, cause, now)
        else:
            manager.start(now)

    def _stop(self, tasks: list[Task], cause: Cause, now: float) -> int:
        for live in self._attempts.of(tasks):
            self._attempts.stop(live, StopOrder(cause, requeue=False), now)
        return len(tasks)
