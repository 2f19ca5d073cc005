"""This module changes a job that has not ended, as its owner asks."""

from dataclasses import dataclass, replace
from typing import Protocol

from slacktide._formats.job_rules import check_begin, check_job_name
from slacktide.errors import InvalidInput, Refused
from slacktide.spec import StageSpec
from slacktide_jobmanager.manager import JobManager
from slacktide_jobmanager.sizes import NewLimits, as_asked
from slacktide_jobmanager.stage import Stage
from slacktide_rm.core.attempts.live import LiveAttempts
from slacktide_rm.core.jobs import admission, time_limits
from slacktide_rm.core.jobs.registry import Jobs, select_stages
from slacktide_rm.core.nodes.membership import Members
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.routing import Submitter
from slacktide_scheduler.scheduler import Scheduler

_NO_LIMITS = NewLimits()


class ClusterParts(Protocol):
    """These are the parts of a cluster that an update touches."""

    scheduler: Scheduler
    jobs: Jobs
    attempts: LiveAttempts
    members: Members


@dataclass(frozen=True, slots=True)
class JobUpdate:
    """This is what an update changes. None keeps the old value."""

    name: str | None = None
    queue: str | None = None
    begin_at: float | None = None
    # The stage that the limits are for. With none, they are for all that have not ended.
    stage: str = ""
    limits: NewLimits = _NO_LIMITS


def update(
    cluster: ClusterParts, manager: JobManager, change: JobUpdate, by: Submitter, now: float
) -> list[str]:
    """Returns warnings. All is checked before anything changes."""
    record, scheduler, limits = manager.record, cluster.scheduler, change.limits
    _check_may_change(manager, change)
    chosen, queue = _stages_for(manager, change), manager.job.queue
    moves = change.queue not in (None, queue.name)
    if moves:
        queue = admission.choose_queue(scheduler, by, change.queue, 0.0).queue
        admission.check_entry(queue, by, record.priority, leaving=manager.job.queue)
    stages = [stage for stage in manager.stages if not stage.ended] if moves else chosen
    limited = set(chosen)
    wanted = [(limits if s in limited else _NO_LIMITS).applied_to(_asked(s)) for s in stages]
    specs = admission.fit_to_queue(queue, scheduler.policy, wanted)

    manager.updates += 1
    for stage in chosen:
        manager.set_limits(stage, limits)
    for stage, spec in zip(stages, specs, strict=True):
        if spec != _asked(stage):
            manager.set_spec(stage, replace(spec, time_limit_seconds=stage.spec.time_limit_seconds))
    if moves:
        _move(cluster, manager, queue, by)
    if moves or limits.time_limit_seconds is not None:
        time_limits.follow_queue(manager, stages)
    if change.name not in (None, record.name):
        _rename(cluster, manager, change.name or "")
    if change.begin_at is not None:
        record.begin_at = max(change.begin_at, now)
        cluster.jobs.follow_holds(manager, now)
    cluster.jobs.follow_policy(manager, now)
    return [] if limits.time_limit_seconds is None else _retime(cluster, chosen)


def _asked(stage: Stage) -> StageSpec:
    return as_asked(stage.spec, stage.record)


def _check_may_change(manager: JobManager, change: JobUpdate) -> None:
    record = manager.record
    if change == JobUpdate(stage=change.stage):
        raise InvalidInput("say what to change, such as --time-limit, --memory or --queue")
    if record.verdict:
        raise Refused(f"job {record.id} is ending, and can no longer be changed")
    if record.managed and change.limits != _NO_LIMITS:
        raise Refused(f"job {record.id} is managed by its own program, which sizes its tasks")
    check_job_name(change.name or "")
    check_begin(change.begin_at)
    if change.queue == "":
        raise InvalidInput("the name of the queue is empty")
    if change.begin_at is not None and record.started_at is not None:
        raise Refused(
            f"job {record.id} has begun: `slacktide hold {record.id}` starts no more tasks"
        )
    fixed = {
        "queue": change.queue not in (None, record.queue),
        # It could then run beside another of the new name.
        "name, as a singleton,": manager.spec.singleton and change.name not in (None, record.name),
    }
    if (what := next(filter(fixed.get, fixed), None)) and manager.placed():
        raise Refused(
            f"job {record.id} is running, and its {what} can change only while all its tasks "
            f"wait: `slacktide hold {record.id}` starts no more of them"
        )


def _stages_for(manager: JobManager, change: JobUpdate) -> list[Stage]:
    limits, job = change.limits, manager.record.id
    stages = [stage for stage in select_stages(manager, change.stage) if not stage.ended]
    if limits == _NO_LIMITS:
        return []
    if not stages:
        raise Refused(f"stage {change.stage} of job {job} has ended: see `slacktide retry --help`")
    resizes = (limits.millicores, limits.memory_bytes) != (None, None)
    if resizes and not any(stage.unplaced for stage in stages):
        raise Refused(
            f"job {job} has no such task that waits, and one that runs keeps its size: "
            "cancel it, and then retry it with the new size"
        )
    return stages


def _move(cluster: ClusterParts, manager: JobManager, queue: Queue, by: Submitter) -> None:
    record, entry = manager.record, manager.job
    cluster.scheduler.remove_job(entry)
    entry.queue, record.queue = queue, queue.name
    entry.filtered = record.filtered = False
    record.granted_priority = by.granted_priority
    cluster.scheduler.add_job(entry)
    for stage in manager.stages:
        raised = stage.record.raised_memory_bytes
        if raised and (most := queue.settings.max_task_memory_bytes):
            stage.record.raised_memory_bytes = min(raised, most // stage.spec.nodes)
            manager.save_stage(stage)


def _rename(cluster: ClusterParts, manager: JobManager, name: str) -> None:
    """It goes to the end of the line of its user's jobs of that name."""
    singletons = cluster.jobs.singletons
    singletons.remove(manager.record)
    manager.record.name = name
    singletons.give_turn(manager.record, manager.spec)
    singletons.add(manager.record)


def _retime(cluster: ClusterParts, stages: list[Stage]) -> list[str]:
    nodes = set()
    for stage in stages:
        for live in cluster.attempts.of(stage.placed.values()):
            cluster.attempts.reprioritise(live)
            nodes.add(live.attempt.node)
    warnings = []
    for node in sorted(nodes)[:1000]:
        if cluster.members.lost_at.get(node) is not None:
            warnings.append(f"{node} is silent, so its tasks keep their old limit until it is back")
        elif (fault := cluster.members.by_name[node].record.fault) and "release" in fault.reason:
            warnings.append(f"{node} runs another release, so its tasks keep their old limit")
    return warnings[:5]
