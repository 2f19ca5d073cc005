"""This module holds what the job managers of a cluster share, and the changes that they make."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from slacktide.spec import TaskState
from slacktide_jobmanager.estimates import Estimates, basis_of
from slacktide_jobmanager.records import JobChanges, JobRecord
from slacktide_jobmanager.stage import Stage
from slacktide_scheduler.outlook.run_times import PastStage
from slacktide_scheduler.scheduler import Scheduler

if TYPE_CHECKING:
    from slacktide_jobmanager.manager import AttemptOutcome, JobManager

_PAST_STAGES = 500


@dataclass(slots=True)
class ManagerContext:
    """This is what all the job managers of a cluster share."""

    scheduler: Scheduler
    estimates: Estimates
    changes: JobChanges = field(default_factory=JobChanges)
    changed_stages: dict[Stage, None] = field(default_factory=dict)
    # Those whose jobs have just ended.
    finished: list[JobManager] = field(default_factory=list)
    # Stages by what they have yet to learn, so that a job that is already waiting learns it too.
    guessing: dict[bytes, dict[Stage, JobManager]] = field(default_factory=dict)
    # For each user, the commands that programs have given to tasks that have not ended.
    command_bytes: Counter[str] = field(default_factory=Counter)
    # Those in which tasks wait, or lately waited, with checkpoints.
    saved_stages: dict[Stage, JobManager] = field(default_factory=dict)
    # By queue and outcome, the core-seconds whose fate has become known since the last step.
    ended_work: defaultdict[tuple[str, AttemptOutcome], float] = field(
        default_factory=lambda: defaultdict(float)
    )
    # The latest that succeeded, from which forecasts learn.
    past_stages: deque[PastStage] = field(default_factory=lambda: deque(maxlen=_PAST_STAGES))

    def take_changes(self) -> JobChanges:
        changes, self.changes = self.changes, JobChanges()
        for stage in self.changed_stages:
            changes.stages[stage.record.job, stage.record.number] = stage.record
        self.changed_stages.clear()
        return changes

    def teach(self, job: JobRecord, stage: Stage, now: float) -> None:
        """Learn from a stage's first task, so that others need not wait, and from its last."""
        succeeded = stage.record.counts[TaskState.SUCCEEDED]
        if succeeded not in (1, stage.size):
            return
        mean = stage.record.succeeded_seconds / succeeded
        if succeeded == stage.size:
            self.past_stages.append(_past_stage(job, stage, mean))
        learned = self.estimates.learn(job, stage.spec, mean)
        self.changes.estimates |= learned
        for key in learned:
            for waiting, manager in self.guessing.pop(key, {}).items():
                manager.advance(waiting, now)


def _past_stage(job: JobRecord, stage: Stage, mean: float) -> PastStage:
    request = stage.request
    return PastStage(
        job.user,
        job.queue,
        job.priority,
        job.submitted_at,
        request.shape,
        request.nodes,
        stage.size,
        basis_of(stage.spec, request, stage.size - 1),
        stage.spec.estimate_seconds or request.estimate,
        mean,
        stage.record.longest_seconds or mean,
    )
