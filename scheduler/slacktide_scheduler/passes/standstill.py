"""This module says for how long after a pass more passes would change nothing.

Reservations make the outcome of a pass depend on the time, so a pass follows each look at the
ranks. Most such passes would only repeat the last. A rule that lets time alone help a task must
either plan its own pass, with `PassContext.wake`, or be listed here. Forecasts drift too, but that
earns no pass, with or without reservations: one who waits by a forecast plans its own.
"""

import math
from collections.abc import Iterator

from slacktide_scheduler.model.work import STARVED_RANK, JobEntry
from slacktide_scheduler.state import SchedulerState
from slacktide_scheduler.waiting import order

# With more jobs and tasks to go through, this would cost more than the passes that it spares.
_MOST_ASKED = 200


def standstill_until(state: SchedulerState, now: float) -> float:
    """If no event comes. It may be too early, but is never too late."""
    waiting, suspended = state.backlog.waiting, state.allocations.suspended.by_id
    if (
        state.nodes.shortcuts.skips_sizes
        or len(waiting) + len(suspended) > _MOST_ASKED
        or state.has_gangs_to_serve
        or state.gatherings.by_holder
        or state.ends.by_node
        or state.relocating
        or state.reservations.ripe()
    ):
        return now
    until = min(_outruns(state, now), default=math.inf)
    reserve_after = state.policy.reserve_after_seconds
    for job in waiting:
        if job.rank < STARVED_RANK or now - job.waiting_since < reserve_after:
            until = min(until, _gains_a_right(state, job, now))
    longest = max(reserve_after, state.policy.immune_after_seconds)
    for allocation in suspended.values():
        if now - allocation.since > longest:
            continue
        for at in state.reservations.due_and_overdue_at(allocation, now):
            if now < at < until:
                until = at
    return until


def _gains_a_right(state: SchedulerState, job: JobEntry, now: float) -> float:
    """When it may next reserve room, or pass a job that has."""
    reservations, policy, until = state.reservations, state.policy, math.inf
    may_pass = job.queue.may_limit or any(
        job.priority > holder.job.priority
        or (job.waiting_since, job.id) < (holder.job.waiting_since, holder.job.id)
        for holder in reservations.starts
    )
    if may_pass and not job.starved:
        until = order.next_rise(job, policy)
    if may_pass or reservations.has_one_to_spare(job):
        for request in job.requests:
            if now < (due := request.waiting_since + policy.reserve_after_seconds) < until:
                until = due
    return until


def _outruns(state: SchedulerState, now: float) -> Iterator[float]:
    """When each task that runs in `short` might make its job move to `long`."""
    classes = state.short_and_long
    if not classes or not classes[0].running_jobs:
        return
    if len(classes[0].jobs) > _MOST_ASKED:
        yield now
        return
    for job in classes[0].jobs.values():
        for allocation in job.allocations.values() if job.may_move_to_long else ():
            if not allocation.suspended:
                left = allocation.request.estimate - allocation.progress(now)
                # Its work stays as estimated until a task has outlived its estimate.
                yield now + left - allocation.kept_seconds if job.filtered else now
