"""This module decides what it means for a task when its node reports an attempt's end."""

from dataclasses import replace
from itertools import takewhile

from slacktide._formats.indices import Indices
from slacktide._protocol.messages import AttemptReport, Ending, EndKind
from slacktide.spec import TaskState
from slacktide_jobmanager.manager import ALL_TASKS, AttemptOutcome
from slacktide_jobmanager.records import Cause, Reason, StopOrder
from slacktide_rm.core.attempts import checkpoints, gangs, progress
from slacktide_rm.core.attempts.live import LiveAttempt, LiveAttempts

# So often a task starts over because others took the memory that it had reserved.
_MAX_CROWDINGS = 3
_NOT_RESTORED = (EndKind.CANNOT_RESTORE, EndKind.CHECKPOINT_LOST)
_FAILURES = {
    EndKind.EXITED: (AttemptOutcome.FAILED, Reason.EXIT_CODE),
    EndKind.TIME_LIMIT: (AttemptOutcome.FAILED, Reason.TIME_LIMIT),
    EndKind.OUT_OF_MEMORY: (AttemptOutcome.FAILED, Reason.OUT_OF_MEMORY),
    EndKind.INPUT_FAILED: (AttemptOutcome.FAILED, Reason.INPUT_FAILED),
    EndKind.START_FAILED: (AttemptOutcome.HOPELESS, Reason.START_FAILED),
    EndKind.COLLECT_FAILED: (AttemptOutcome.HOPELESS, Reason.COLLECT_FAILED),
}


def conclude(
    attempts: LiveAttempts,
    live: LiveAttempt,
    report: AttemptReport,
    ending: Ending,
    now: float,
    *,
    excuse: Cause | None = None,
) -> None:
    """With an `excuse`, the failure is the node's and not the task's."""
    attempt = live.attempt
    if ending.kind in _NOT_RESTORED:
        report = replace(report, started=False, run_seconds=0.0)
    progress.account(attempts, live, report, now)
    if live.is_peer:
        if ending.kind in _NOT_RESTORED:
            checkpoints.note_ending(attempts, live, report, ending, now)
            checkpoints.give_up_if_lost(live, ending, now)
        attempts.end(live, *_peers_meaning(live, report, ending), now, ending.exit_code)
        return
    attempt.stdout_bytes, attempt.stdout_tail = ending.stdout_bytes, ending.stdout_tail
    attempt.stderr_bytes, attempt.stderr_tail = ending.stderr_bytes, ending.stderr_tail
    live.task.exit_code, attempt.end_reported = ending.exit_code, bool(live.gang)
    outcome, cause = (_cut_short(live), excuse) if excuse else _meaning(live, ending, attempt.stop)
    if live.stage.spec.checkpoint:
        moves = checkpoints.note_ending(attempts, live, report, ending, now)
        if outcome is AttemptOutcome.INTERRUPTED:
            outcome = AttemptOutcome.MOVED if moves else outcome
            cause = checkpoints.with_fate(live, cause, report, moves=moves)
    if live.gang:
        checkpoints.give_up_if_lost(live, ending, now)
    else:
        attempts.note_result(live, outcome)
    attempts.end(live, outcome, cause, now)
    if live.task.saved:
        checkpoints.give_up_if_lost(live, ending, now)


def note_refusal(live: LiveAttempt, ending: Ending) -> bool:
    """Returns whether the node will never take this task."""
    if ending.kind not in (EndKind.UNSUITABLE, EndKind.INPUT_MISSING):
        return False
    live.stage.declined_for[live.attempt.node] = _refusal(live, ending)
    refusals = live.stage.request.refusals
    refusals.setdefault(live.task.index if _about_one(live, ending) else None, set()).add(
        live.attempt.node
    )
    return True


def fail_refused(live: LiveAttempt, ending: Ending, now: float) -> None:
    """Every node has declined, so the task fails, with all others that have the same trouble."""
    alone = _about_one(live, ending) or live.task.index in live.stage.request.refusals
    among = Indices.of([live.task.index]) if alone else ALL_TASKS
    said = f"{live.attempt.node} says: {_refusal(live, ending)}"
    who = "too few nodes" if live.gang else "no node"
    cause = Cause(Reason.DECLINED, f"{who} can run it; {said}")
    if live.gang and live.task.index in live.stage.placed:
        gangs.fail(live, cause)
    live.manager.end_unplaced(live.stage, among, TaskState.FAILED, cause, now)


def _refusal(live: LiveAttempt, ending: Ending) -> str:
    """The node's words, which end in advice after a semicolon."""
    if ending.kind is not EndKind.INPUT_MISSING or "; " in ending.detail:
        return ending.detail
    # A node checks an image's file as it does an input, but an image cannot be sent.
    if (image := live.stage.spec.image) and f" {image} " in ending.detail:
        return f"{ending.detail}; put the image where the nodes can read it"
    return f"{ending.detail}; put the input where the nodes can read it, or send it with --file"


def _about_one(live: LiveAttempt, ending: Ending) -> bool:
    return ending.kind is EndKind.INPUT_MISSING and bool(live.stage.spec.each_input)


def _cut_short(live: LiveAttempt) -> AttemptOutcome:
    return (
        AttemptOutcome.DECLINED if live.attempt.started_at is None else AttemptOutcome.INTERRUPTED
    )


def _crowdings(live: LiveAttempt, ending: Ending) -> int:
    """How often it has been requeued for this since it was submitted, or retried by hand."""
    recent = takewhile(lambda step: not step.state.ended, reversed(live.task.story))
    return sum(step.state is TaskState.PENDING and ending.detail in step.cause for step in recent)


def _peers_meaning(
    live: LiveAttempt, report: AttemptReport, ending: Ending
) -> tuple[AttemptOutcome, Cause]:
    """Only the RM's own order may end a peer, since it runs nothing that could finish."""
    node = live.attempt.node
    if ending.kind is EndKind.EXITED:
        detail = f"the process that held {node} for it was killed, with code {ending.exit_code}"
        return AttemptOutcome.FAILED, Cause(Reason.EXIT_CODE, detail)
    if (
        ending.kind is EndKind.STOPPED
        and live.attempt.started_at is not None
        and not report.started
    ):
        return AttemptOutcome.INTERRUPTED, Cause(Reason.NODE_LOST, f"{node} had lost it")
    stop = live.attempt.stop if ending.kind is EndKind.STOPPED else None
    outcome, cause = _meaning(live, ending, stop)
    if outcome in (AttemptOutcome.FAILED, AttemptOutcome.HOPELESS):
        cause = Cause(cause.reason, f"{cause.detail} (on {node})")
    return outcome, cause


def _meaning(
    live: LiveAttempt, ending: Ending, stop: StopOrder | None
) -> tuple[AttemptOutcome, Cause]:
    attempt = live.attempt
    has_started = attempt.started_at is not None
    # A task that requeues itself usually exits before its node hears of that, with any code.
    if stop and stop.is_users_requeue and has_started and not live.stage.spec.at_most_once:
        return AttemptOutcome.YIELDED if stop.by_itself else AttemptOutcome.INTERRUPTED, stop.cause
    if ending.kind is EndKind.EXITED and ending.exit_code == 0:
        return AttemptOutcome.SUCCEEDED, Cause(None, "exited with code 0")
    if ending.kind in _FAILURES:
        outcome, reason = _FAILURES[ending.kind]
        plain = f"exited with code {ending.exit_code}" if reason is Reason.EXIT_CODE else reason
        return outcome, Cause(reason, ending.detail or plain.replace("_", " "))
    if ending.kind is EndKind.CROWDED_OUT and _crowdings(live, ending) >= _MAX_CROWDINGS:
        detail = f"{ending.detail}, as happened {_MAX_CROWDINGS} times before"
        return AttemptOutcome.FAILED, Cause(Reason.OUT_OF_MEMORY, detail)
    if ending.kind in (EndKind.STOPPED, EndKind.EVICTED, EndKind.CROWDED_OUT):
        evicted = Cause(Reason.EVICTED, f"{attempt.node} stopped it: {ending.detail or 'evicted'}")
        return _cut_short(live), stop.cause if stop else evicted
    detail = f"{attempt.node} declined it: {ending.detail or 'it no longer fits'}"
    if ending.kind in _NOT_RESTORED:
        detail = f"{attempt.node} could not restore it"
    return AttemptOutcome.DECLINED, Cause(Reason.DECLINED, detail)
