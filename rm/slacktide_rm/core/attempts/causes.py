"""This module words why an attempt is suspended, resumed or requeued, for its task's story."""

from slacktide._formats.units import format_duration
from slacktide._protocol.messages import Hold
from slacktide.spec import TaskState
from slacktide_jobmanager.records import Attempt, Cause, Reason, Task
from slacktide_rm.core.phrases import cores
from slacktide_scheduler.decisions import Ground, Preempt
from slacktide_scheduler.model.work import Allocation


def of_preemption(decision: Preempt) -> Cause:
    by = decision.by
    if decision.ground is Ground.SHORT_TURN:
        detail = f"lent its nodes to job {by.id}, which is much shorter"
    elif decision.ground is Ground.TURN_OVER:
        detail = f"ran past twice its estimate, and gave job {by.id} its nodes back"
    elif decision.reclaim:
        detail = f"gave way to job {by.id}, for queue {by.queue.name}'s guarantee"
    else:
        detail = f"gave way to job {by.id}, for priority {by.priority}"
    return Cause(Reason.PREEMPT, detail)


def of_frozen_member(member: Allocation) -> Cause:
    reason = Reason.PREEMPT if member.preempted else Reason.SHRINK
    return Cause(reason, f"it was frozen on {member.node.name}")


def of_requeue(allocation: Allocation, attempt: Attempt, now: float) -> Cause:
    frozen_for = format_duration(now - allocation.since)
    fate = f"it {'moves' if allocation.can_move else 'starts over'} after {frozen_for} frozen"
    if not allocation.suspended:
        return Cause(Reason.DRAIN, f"{attempt.node} is draining, so it moves")
    if allocation.preempted and Hold.SHRINK not in attempt.holds:
        return Cause(Reason.PREEMPT, f"gave way to other work, and {fate}")
    return Cause(Reason.SHRINK, f"{attempt.node} shrank, and {fate}")


def of_report(task: Task, attempt: Attempt, millicores: int) -> Cause:
    """Why it stands as its node, which has `millicores`, has just reported."""
    if Hold.SHRINK in attempt.holds:
        return Cause(Reason.SHRINK, f"{attempt.node} shrank to {cores(millicores)}")
    if attempt.holds:
        # Its node passed on an order that was meant for an earlier task of its convoy.
        return Cause(Reason.PREEMPT, "gave way to other work")
    if task.state is TaskState.SUSPENDED:
        return Cause(None, "resumed by its node")
    return Cause(None, "went on from its checkpoint" if attempt.goes_on else "started")
