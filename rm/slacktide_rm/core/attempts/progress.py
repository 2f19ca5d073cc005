"""This module keeps an attempt's times, and its task's state, up to date."""

from __future__ import annotations

from typing import TYPE_CHECKING

from slacktide._protocol.messages import AttemptReport
from slacktide.spec import Checkpoint, TaskState
from slacktide_jobmanager import runs
from slacktide_jobmanager.records import Cause, Reason

if TYPE_CHECKING:
    from slacktide_rm.core.attempts.live import LiveAttempt, LiveAttempts


def account(
    attempts: LiveAttempts, live: LiveAttempt, report: AttemptReport | None, now: float
) -> None:
    """Bring its times up to now: by the agent's word where there is one.

    A gang is charged for all its nodes, by the time for which its command runs.
    """
    attempt = live.attempt
    since, charged_seconds = attempt.since, attempt.run_seconds
    if attempt.holds:
        attempt.suspended_seconds += now - attempt.since
    elif attempt.started_at is not None:
        attempt.run_seconds += now - attempt.since
    attempt.preempted_seconds = live.allocation.time_preempted(now)
    attempt.since = now
    if report:
        attempt.run_seconds = report.run_seconds
        if report.started and attempt.started_at is None:
            attempt.started_at = now - report.run_seconds
            if attempt.goes_on:
                _note_move(attempts, live, attempt.started_at)
            if live.is_peer and not live.first.sent and not live.first.attempt.verdict:
                attempts.tell(live.first)
        # An agent that has just adopted it has yet to measure it.
        if report.usage.cpu_seconds is not None:
            attempt.cpu_seconds = report.usage.cpu_seconds
        if (peak := report.usage.peak_memory_bytes) is not None:
            earlier = attempt.peak_memory_bytes if attempt.goes_on else None
            attempt.peak_memory_bytes = max(peak, earlier or 0)
    if (seconds := attempt.run_seconds - charged_seconds) and not live.is_peer:
        attempts.tally.charge(live.manager.record, seconds * attempt.cores, since, now)


def show_holds(attempts: LiveAttempts, live: LiveAttempt, cause: Cause, now: float) -> None:
    """Give the task the state that follows from its holds, or from those of any member."""
    attempt, task, record = live.first.attempt, live.task, live.manager.record
    if attempt.verdict:
        state = task.state
    elif attempt.awaits_room:
        state = TaskState.RUNNING
        cause = task.cause = Cause(
            Reason.STORAGE, f"finished; its files wait on {attempt.node} for room on the server"
        )
    elif attempt.holds or (attempt.peers and any(peer.holds for peer in attempt.peers)):
        state = TaskState.SUSPENDED
    else:
        state = TaskState.ASSIGNED if attempt.started_at is None else TaskState.RUNNING
    if state is task.state:
        live.manager.save_task(task)
        return
    if state is TaskState.SUSPENDED:
        record.suspensions += 1
    elif task.cause and task.cause.reason is Reason.SHRINK and not attempt.stop:
        kept = max(attempt.run_seconds - attempt.saved_seconds, 0) * attempt.cores
        record.saved_core_seconds += kept
        attempts.tally.saved[record.queue] += kept
        attempt.saved_seconds = attempt.run_seconds
    live.manager.move(task, state, cause, now)


def _note_move(attempts: LiveAttempts, live: LiveAttempt, started_at: float) -> None:
    task, record = live.task, live.manager.record
    attempts.tally.moves[record.queue] += 1
    attempts.tally.moved[record.queue] += runs.count_move(record, task)
    live.manager.save()
    live.stage.cannot_restore.pop(task.index, None)
    if live.stage.spec.checkpoint is Checkpoint.PROCESS:
        task.saved = None
    if live.granted_at is not None:
        attempts.scheduler.note_restore(live.stage.request, max(started_at - live.granted_at, 0.0))
