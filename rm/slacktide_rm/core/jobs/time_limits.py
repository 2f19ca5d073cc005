"""This module holds jobs to their queues' rules of time."""

import math
from collections.abc import Iterable, Sequence

from slacktide._formats.stage_rules import stage_indices
from slacktide._formats.units import format_duration
from slacktide.errors import Refused
from slacktide.spec import StageSpec
from slacktide_jobmanager.manager import JobManager
from slacktide_jobmanager.sizes import NewLimits, as_asked
from slacktide_jobmanager.stage import Stage
from slacktide_scheduler.model.queues import Queue


def check(queue: Queue, stages: Sequence[StageSpec]) -> None:
    if refusal := refusal_of(queue, stages):
        raise Refused(refusal)


def refusal_of(queue: Queue, stages: Sequence[StageSpec]) -> str:
    """Why the queue would not give these stages the time that they ask for. Empty if it would."""
    most, whole = queue.settings.max_time_limit_seconds, queue.settings.max_job_seconds
    usual = queue.settings.usual_time_limit_seconds
    if usual is None and whole is None:
        return ""
    elsewhere = "or choose another queue with --queue"
    limit = max((spec.time_limit_seconds or 0 for spec in stages), default=0)
    if most is not None and limit > most:
        return (
            f"a task in queue {queue.name} may run for at most {format_duration(most)}, not "
            f"{format_duration(limit)}: lower --time-limit, {elsewhere}"
        )
    estimate = max(map(_estimate, stages), default=0)
    if most is not None and estimate > most:
        return (
            f"a task in queue {queue.name} may run for at most {format_duration(most)}, and the "
            f"estimate is {format_duration(estimate)}: correct --estimate, {elsewhere}"
        )
    estimate = max((_estimate(s) for s in stages if s.time_limit_seconds is None), default=0)
    if usual is not None and estimate > usual:
        return (
            f"queue {queue.name} would stop a task after {format_duration(usual)}, and the "
            f"estimate is {format_duration(estimate)}: give a longer --time-limit, {elsewhere}"
        )
    if whole is not None and (needed := _least_seconds(stages)) > whole:
        return (
            f"queue {queue.name} ends a job after {format_duration(whole)}, its max_job_time, and "
            f"by its estimates this one needs at least {format_duration(needed)}: "
            f"split the job, correct --estimate, {elsewhere}"
        )
    return ""


def follow_queue(manager: JobManager, stages: Iterable[Stage]) -> list[Stage]:
    """Give its queue's limit to the stages with none of their own. Returns those that changed."""
    limit = manager.job.queue.settings.usual_time_limit_seconds
    changed = [
        stage
        for stage in stages
        if stage.spec.time_limit_seconds != limit
        and (stage.record.has_queues_limit or stage.spec.time_limit_seconds is None)
        and not stage.ended
    ]
    for stage in changed:
        manager.set_limits(stage, NewLimits(time_limit_seconds=limit or math.inf))
        stage.record.has_queues_limit = True
    return changed


def may_move(manager: JobManager, queue: Queue, age: float) -> bool:
    """Whether the job may be moved to that queue unasked, as far as time goes.

    Not if that queue would have refused it, would shorten its tasks' limits, or would cancel it
    before it is twice as old, which is how long work that has outrun its estimate should last.
    """
    there = queue.settings
    stages = [stage for stage in manager.stages if not stage.ended]
    asked = [as_asked(stage.spec, stage.record) for stage in stages]
    usual = there.usual_time_limit_seconds or math.inf
    loses_time = any(
        spec.time_limit_seconds is None and usual < (stage.spec.time_limit_seconds or usual)
        for stage, spec in zip(stages, asked, strict=True)
    )
    ends_soon = (there.max_job_seconds or math.inf) < 2 * age
    return not (loses_time or ends_soon or refusal_of(queue, asked))


def _estimate(spec: StageSpec) -> float:
    return min(spec.estimate_seconds or 0, spec.time_limit_seconds or math.inf)


def _least_seconds(stages: Sequence[StageSpec]) -> float:
    """How long they would take on an empty cluster without bounds. They are in running order."""
    first_ends: dict[str, float] = {}
    last_ends: dict[str, float] = {}
    for spec in stages:
        awaited = [last_ends.get(name, 0.0) for name in (*spec.after, *spec.after_any)]
        awaited += [first_ends.get(name, 0.0) for name in spec.after_each]
        indices, at_once = stage_indices(spec)
        start, rounds = (
            max(awaited, default=0.0),
            math.ceil(len(indices) / at_once) if at_once else 1,
        )
        first_ends[spec.name] = start + _estimate(spec)
        last_ends[spec.name] = start + rounds * _estimate(spec)
    return max(last_ends.values(), default=0.0)
