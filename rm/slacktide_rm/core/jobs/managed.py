"""This module serves jobs whose manager is a program outside the RM."""

from collections.abc import Sequence

from msgspec.msgpack import encode

from slacktide._formats.job_rules import MAX_STAGES, launch_bytes
from slacktide._formats.stage_rules import MAX_TASKS, check_command, check_stage
from slacktide.errors import InvalidInput, Refused
from slacktide.spec import JobState, StageSpec
from slacktide_jobmanager.manager import JobManager, command_bytes
from slacktide_jobmanager.records import Cause, Reason, StopOrder, Task
from slacktide_jobmanager.sizes import as_asked
from slacktide_rm.core.attempts.live import LiveAttempt, LiveAttempts
from slacktide_rm.core.deadlines import Deadlines
from slacktide_rm.core.jobs import admission, time_limits
from slacktide_rm.core.jobs.quota import stage_bytes
from slacktide_rm.core.jobs.registry import Jobs, no_such_stage
from slacktide_scheduler.scheduler import Scheduler


class ManagedJobs:
    def __init__(self, scheduler: Scheduler, jobs: Jobs, attempts: LiveAttempts) -> None:
        self.abandoned_at = Deadlines[int]()
        self._scheduler = scheduler
        self._jobs = jobs
        self._attempts = attempts

    def attach(self, manager: JobManager) -> list[Task]:
        """Returns the tasks whose grants are still unused."""
        if not manager.record.managed:
            raise Refused(f"job {manager.record.id} is not managed by a program")
        self.abandoned_at.set(manager.record.id, None)
        return [live.task for live in self._attempts.of(manager.placed()) if live.awaits_command]

    def detach(self, job: int, until: float) -> None:
        self.abandoned_at.set(job, until)

    def ask(self, manager: JobManager, spec: StageSpec, now: float) -> None:
        record = manager.record
        queue, policy = manager.job.queue, self._scheduler.policy
        [spec] = admission.fit_to_queue(queue, policy, [spec], new=True, managed=True)
        if earlier := manager.stages_by_name.get(spec.name):
            # As stored, since the journal gives lists where the wire gives tuples.
            if encode(as_asked(earlier.spec, earlier.record), order="sorted") != encode(
                spec, order="sorted"
            ):
                raise InvalidInput(f"job {record.id} has a different stage named {spec.name!r}")
            return
        if spec.command:
            raise InvalidInput("an ask has no command: each launch gives one")
        if spec.after_each:
            raise InvalidInput("an ask cannot have after_each: ask for each task when it is due")
        if spec.nodes != 1:
            raise InvalidInput("an ask cannot span nodes: only a submitted job's stages can")
        if spec.bundle:
            raise InvalidInput("an ask cannot bring files: only a submitted job's stages can")
        if record.verdict:
            raise Refused(f"job {record.id} is ending, and takes no more work")
        tasks = check_stage(spec) + sum(record.counts.values())
        if len(manager.stages) >= MAX_STAGES or tasks > MAX_TASKS:
            raise Refused(f"a job may have at most {MAX_STAGES:,} asks and {MAX_TASKS:,} tasks")
        for name in (*spec.after, *spec.after_any):
            if name not in manager.stages_by_name:
                raise no_such_stage(record.id, name, manager.stages_by_name)
        size = stage_bytes(spec)
        self._jobs.quota.check(record.user, size, new_job=False)
        self._jobs.quota.charge(record.user, record.id, size)
        time_limits.follow_queue(manager, [manager.add_stage(spec, now)])

    def launch(self, manager: JobManager, grant: int, command: Sequence[str]) -> None:
        if live := self._unused(manager, grant):
            check_command(command, launch_bytes(manager.spec, live.stage.spec))
            self._jobs.quota.check(manager.record.user, command_bytes(command), new_job=False)
            manager.set_command(live.task, command)
            self._attempts.tell(live)

    def release(self, manager: JobManager, grant: int, now: float) -> None:
        if live := self._unused(manager, grant):
            cause = Cause(Reason.CANCELLED, "its manager released the grant")
            self._attempts.stop(live, StopOrder(cause, requeue=False), now)

    def finish(self, manager: JobManager, now: float, *, succeeded: bool) -> None:
        if not manager.record.verdict:
            verdict = JobState.SUCCEEDED if succeeded else JobState.FAILED
            cause = Cause(Reason.CANCELLED, "its manager finished the job")
            self._jobs.conclude(manager, verdict, cause, now)

    def expire(self, now: float) -> None:
        for job in self.abandoned_at.pop_due(now):
            manager = self._jobs.managers.get(job)
            if manager and not manager.record.verdict:
                cause = Cause(Reason.MANAGER_LOST, "the program that managed the job went away")
                self._jobs.conclude(manager, JobState.CANCELLED, cause, now)

    def _unused(self, manager: JobManager, grant: int) -> LiveAttempt | None:
        live = self._attempts.by_id.get(grant)
        return live if live and live.manager is manager and live.awaits_command else None
