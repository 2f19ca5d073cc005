"""This module takes in what nodes report of saving and restoring an attempt."""

from slacktide._formats.units import format_duration
from slacktide._protocol.messages import AttemptReport, Ending, EndKind
from slacktide.spec import Checkpoint, TaskState
from slacktide_jobmanager.records import Cause
from slacktide_rm.core.attempts.live import LiveAttempt, LiveAttempts


def note_progress(attempts: LiveAttempts, live: LiveAttempt, report: AttemptReport) -> None:
    """Call this after `observe`, for an attempt that has not ended."""
    is_self = live.stage.spec.checkpoint is Checkpoint.SELF
    # Processes that still live may run again, which would leave their checkpoint behind.
    if is_self:
        _take(live, report)
    if report.save_failure:
        live.task.move_failure = report.save_failure
        if not is_self:
            attempts.keep_in_place(live)


def note_ending(
    attempts: LiveAttempts, live: LiveAttempt, report: AttemptReport, ending: Ending, now: float
) -> bool:
    """Call this after `account`. Returns whether the attempt was saved as it ended."""
    task, attempt = live.task, live.attempt
    if ending.kind in (EndKind.CANNOT_RESTORE, EndKind.CHECKPOINT_LOST):
        task.move_failure = f"{attempt.node} could not restore it: {ending.detail or ending.kind}"
        if ending.kind is EndKind.CANNOT_RESTORE:
            live.stage.cannot_restore.setdefault(task.index, set()).add(attempt.node)
        return False
    is_stop = ending.kind in (EndKind.STOPPED, EndKind.EVICTED)
    is_stop &= attempt.stop is None or live.saves_first
    is_self = live.stage.spec.checkpoint is Checkpoint.SELF
    is_new = (is_stop or is_self) and _take(live, report)
    if report.save_failure:
        task.move_failure = report.save_failure
        # A node that ran out of time says nothing of the stage's other tasks.
        if ending.kind is EndKind.STOPPED:
            attempts.scheduler.note_failed_save(live.allocation)
        return False
    if not (is_new and is_stop and report.saved):
        return False
    seconds = report.saved.save_seconds
    if is_self and live.stop_ordered_at is not None:
        seconds = now - live.stop_ordered_at
    attempts.scheduler.note_save(live.stage.request, seconds)
    return True


def with_fate(live: LiveAttempt, cause: Cause, report: AttemptReport, *, moves: bool) -> Cause:
    """The cause of a stop, with what became of the task's progress. Its story tells this."""
    if moves:
        fate = f"it was saved after {format_duration(live.task.progress_seconds)} of work"
    elif report.save_failure:
        fate = "it could not be saved"
    else:
        return cause
    return Cause(cause.reason, f"{cause.detail}; {fate}")


def give_up_if_lost(live: LiveAttempt, ending: Ending, now: float) -> None:
    """Call this once the attempt has ended, and for a member of a gang also just before."""
    task = live.task
    if ending.kind is not EndKind.CHECKPOINT_LOST or not task.saved:
        return
    if task.state is TaskState.PENDING:
        live.manager.start_over(task, "its checkpoint is damaged or gone", now)
    elif live.gang:
        task.saved = None


def _take(live: LiveAttempt, report: AttemptReport) -> bool:
    """Returns whether the report brings a new checkpoint. Nodes repeat their newest."""
    task, attempt, saved = live.task, live.attempt, report.saved
    if saved is None or attempt.started_at is None:
        return False
    is_new = task.saved is None or task.saved.key != saved.key
    if task.saved and attempt.checkpointed_seconds is not None:
        # A restarted agent may know only an earlier one, which has since been deleted.
        is_new &= saved.run_seconds >= task.saved.run_seconds
    if is_new:
        task.saved, task.move_failure = saved, ""
        attempt.checkpointed_seconds = min(saved.run_seconds, attempt.run_seconds)
    return is_new
