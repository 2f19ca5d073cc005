"""This module runs ended tasks again, with all that was cancelled for them or reported on them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from slacktide._formats.indices import Indices
from slacktide._formats.job_rules import earlier_stages
from slacktide.errors import Refused
from slacktide.spec import JobState, Sheet, StageSpec, TaskState
from slacktide_jobmanager.items import Items
from slacktide_jobmanager.manager import ALL_TASKS, JobManager
from slacktide_jobmanager.records import Cause, Reason, StoredJob, Task
from slacktide_jobmanager.sizes import NewLimits, as_asked
from slacktide_jobmanager.stage import UNSUCCESSFUL, Stage


@dataclass(frozen=True, slots=True)
class Repair:
    """This is what a retry may do beyond running every failure of some stages again."""

    among: Indices = ALL_TASKS
    # Corrected sheets, by the number of their stage.
    sheets: Mapping[int, Sheet] = field(default_factory=dict)
    # The ended tasks of the stages that `reports_on` names.
    later_tasks: Sequence[Task] = ()


def stages_to_retry(job: StoredJob, stage: str) -> list[StageSpec]:
    """No name means any."""
    return [
        as_asked(spec, record)
        for spec, record in job.stages
        if stage in ("", spec.name) and not record.counts.keys().isdisjoint(UNSUCCESSFUL)
    ]


def reports_on(stages: Iterable[StageSpec], names: Iterable[str]) -> set[str]:
    """The stages that would be out of date if these ran again. `stages` are in running order.

    A report is a stage that follows others with `after_any`. What comes after one counts too.
    """
    changed, reports = set(names), set[str]()
    for spec in stages:
        earlier = earlier_stages(spec)
        if not (changed.isdisjoint(spec.after_any) and reports.isdisjoint(earlier)):
            reports.add(spec.name)
        if not changed.isdisjoint(earlier):
            changed.add(spec.name)
    return reports


def check_reports_can_rerun(job: StoredJob, stage: str, repair: Repair) -> None:
    retried = (spec.name for spec in stages_to_retry(job, stage))
    reports = reports_on((spec for spec, _ in job.stages), retried)
    read = _by_stage(task for task in repair.later_tasks if task.state is TaskState.SUCCEEDED)
    for _, record in job.stages:
        # One may also have succeeded since the tasks were read.
        is_known = len(read[record.number]) == record.counts.get(TaskState.SUCCEEDED, 0)
        if record.name in reports and not (is_known and record.counts.keys().isdisjoint(_PLACED)):
            raise Refused(
                f"stage {record.name} is running on what job {record.job} has so far, and would "
                "miss these tasks: retry when it has ended, and it then runs again too"
            )


def retry(
    manager: JobManager,
    chosen: Iterable[Stage],
    ended: Iterable[Task],
    limits: NewLimits,
    repair: Repair,
    now: float,
) -> int:
    """Revive what did not succeed in the `chosen` stages. Returns how many tasks will run."""
    chosen, failures, later = set(chosen), _by_stage(ended), _by_stage(repair.later_tasks)
    # The stages in which tasks are revived, and those of them whose results were out of date.
    changed, outdated = set[Stage](), set[Stage]()
    revived = 0
    for stage in manager.stages:
        number, own = stage.record.number, 0
        _correct_rows(manager, stage, repair.sheets.get(number))
        if stage in chosen and not stage.barred:
            tasks = [task for task in failures[number] if task.index in repair.among]
            own = _requeue(manager, stage, tasks, Cause(None, "retried"), now)
            own += stage.revive_unstarted(
                lambda batch: batch.cause.reason is not Reason.DEPENDENCY, repair.among
            )
        if own:
            stage.request.refusals.clear()
            manager.set_limits(stage, limits)
        is_outdated = not (changed.isdisjoint(stage.follows) and outdated.isdisjoint(stage.earlier))
        if is_outdated and not stage.spec.at_most_once:
            outdated.add(stage)
            stage.record.awaits_all_partners |= any(
                p.requeued for p in stage.partners if p in outdated
            )
            for index in list(stage.saved):
                manager.start_over(stage.requeued[index], "tasks before it were retried", now)
        if not stage.barred:
            again = [task for task in later[number] if _must_rerun(task, stage in outdated)]
            own += _requeue(manager, stage, again, _OUTDATED, now)
        if own := own + _revive_dependants_in(manager, stage):
            changed.add(stage)
            stage.record.old_failures = stage.record.counts.get(TaskState.FAILED, 0)
        revived += own
    if revived:
        _reopen(manager, now)
    return revived


def refund(manager: JobManager, tasks: Iterable[Task], cause: Cause, now: float) -> None:
    """Requeue failed tasks of a live job that proved not to be at fault."""
    manager.record.pardons += 1
    for number, own in _by_stage(tasks).items():
        stage = manager.stages[number]
        # A report that has begun would never hear of them. A retry by hand also reruns that.
        reports = reports_on((s.spec for s in manager.stages), [stage.spec.name])
        if not any(manager.stages_by_name[name].has_begun for name in reports):
            _requeue(manager, stage, own, cause, now)
            left = stage.record.counts.get(TaskState.FAILED, 0)
            stage.record.old_failures = min(stage.record.old_failures, left)
            if not stage.has_failed_too_often:
                stage.revive_unstarted(lambda batch: batch.cause.reason is Reason.MAX_FAILURES)
    for stage in manager.stages:
        _revive_dependants_in(manager, stage)
    manager.start(now)


_PLACED = (TaskState.ASSIGNED, TaskState.RUNNING, TaskState.SUSPENDED)
_OUTDATED = Cause(None, "runs again, since tasks before it were retried")


def _by_stage(tasks: Iterable[Task]) -> defaultdict[int, list[Task]]:
    by_stage = defaultdict[int, list[Task]](list)
    for task in tasks:
        by_stage[task.stage].append(task)
    return by_stage


def _must_rerun(task: Task, is_outdated: bool) -> bool:
    if task.state is TaskState.CANCELLED:
        return task.cause is not None and task.cause.reason is Reason.DEPENDENCY
    return is_outdated


def _requeue(manager: JobManager, stage: Stage, tasks: list[Task], cause: Cause, now: float) -> int:
    requeued = 0
    for task in tasks:
        # Another retry may have revived it since it was read.
        if stage.has_not_ended(task.index):
            continue
        if any(task.index in partner.unsuccessful for partner in stage.partners):
            continue
        if any(partner.has_not_ended(task.index) for partner in stage.partners):
            stage.record.awaits_all_partners = True
        if task.state is TaskState.SUCCEEDED:
            stage.record.succeeded_seconds -= task.run_seconds
        task.failures, task.item = 0, stage.items.name(task.index)
        manager.move(task, TaskState.PENDING, cause, now)
        requeued += 1
    return requeued


def _correct_rows(manager: JobManager, stage: Stage, sheet: Sheet | None) -> None:
    if sheet:
        manager.set_spec(stage, replace(stage.spec, each_row=sheet))
    if sheet or not stage.spec.each_row:
        stage.items = Items.of(stage.spec, [partner.items for partner in stage.partners])


def _revive_dependants_in(manager: JobManager, stage: Stage) -> int:
    """Call this for each stage in turn, since it looks at those before."""
    stage.dependants_cancelled = False
    stage.block_if_early()
    manager.save_stage(stage)
    if stage.barred:
        return 0
    return stage.revive_unstarted(lambda batch: batch.cause.reason is Reason.DEPENDENCY)


def _reopen(manager: JobManager, now: float) -> None:
    record = manager.record
    if record.state.ended and manager.spec.streamed:
        # Its reader has gone, and its tasks would wait for that one for ever.
        manager.spec = replace(manager.spec, streamed=False)
        manager.context.changes.job_specs[record.id] = manager.spec
    record.state = JobState.RUNNING if manager.job.allocations else JobState.PENDING
    record.verdict = record.ended_at = None
    record.dependency_failed, record.retried_at = False, now
    manager.start(now)
