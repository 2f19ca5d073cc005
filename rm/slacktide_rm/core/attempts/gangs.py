"""A gang is the attempts of a task that spans nodes. This module makes them act as one.

The first member runs the command, and is the task's `attempt`. Its peers only hold their nodes. An
end or a stop of any member stops them all, and the task's fate is decided when the last has gone.
A command often fails before the RM hears that a peer is dead. But a dead peer never confirms its
stop, so by then the RM knows.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import structs

from slacktide_jobmanager.manager import AttemptOutcome
from slacktide_jobmanager.records import Cause, MemberVerdict, Reason, StopOrder

if TYPE_CHECKING:
    from slacktide_rm.core.attempts.live import LiveAttempt, LiveAttempts

# A command takes a while to notice that its connections to a node have broken.
_NOTICING_SECONDS = 60.0
_FAILURES = (AttemptOutcome.FAILED, AttemptOutcome.HOPELESS)
_RUNS_AGAIN = (AttemptOutcome.INTERRUPTED, AttemptOutcome.MOVED)
COMMAND_ENDED = Cause(None, "its command has ended")


def unended(live: LiveAttempt) -> list[LiveAttempt]:
    return [member for member in live.members if not member.attempt.verdict]


def peers_are_ready(first: LiveAttempt) -> bool:
    return all(peer.started_at is not None for peer in reversed(first.attempt.peers))


def stop(attempts: LiveAttempts, live: LiveAttempt, order: StopOrder, now: float) -> None:
    """Stop the gang of which `live` is a member."""
    first = live.first
    if not first.command_is_over:
        # Its peers may die before its own node hears of this, so its exit code now means nothing.
        _note_trouble(first, MemberVerdict(AttemptOutcome.INTERRUPTED, order.cause))
    elif first.attempt.verdict and not order.requeue:
        first.attempt.stop = order
        first.manager.save_task(first.task)
    _stop_each(attempts, unended(live), structs.replace(order, replaced=False), now)
    if order.replaced and live.attempt.stop:
        live.attempt.stop = structs.replace(live.attempt.stop, replaced=True)


def release_peers(attempts: LiveAttempts, first: LiveAttempt, now: float) -> None:
    """The command is over. If the task is to run again, the peers get its signal and grace."""
    verdict = first.attempt.verdict
    order = StopOrder(COMMAND_ENDED, requeue=verdict is not None and verdict.outcome in _RUNS_AGAIN)
    peers = [peer for peer in unended(first) if peer.is_peer and not peer.attempt.stop]
    _stop_each(attempts, peers, order, now)


def member_ended(
    attempts: LiveAttempts, live: LiveAttempt, verdict: MemberVerdict, now: float
) -> None:
    """Its place is free already."""
    first, order = live.first, live.attempt.stop
    live.attempt.verdict = verdict
    is_trouble = live.is_peer and not (order and order.cause == verdict.cause)
    if is_trouble:
        _note_trouble(first, verdict)
    if live is first:
        attempts.awaiting_peers[first.attempt.id] = first
    if all(member.attempt.verdict for member in reversed(live.members)):
        _conclude(attempts, first, now)
        return
    live.manager.save_task(live.task)
    if live is first:
        release_peers(attempts, first, now)
    elif is_trouble and not first.command_is_over:
        stop(attempts, first, StopOrder(verdict.cause, requeue=True), now)


def fail(live: LiveAttempt, cause: Cause) -> None:
    """Have a gang that is being stopped fail, whatever else has befallen it."""
    live.first.attempt.peer_trouble = MemberVerdict(AttemptOutcome.HOPELESS, cause)
    live.manager.save_task(live.task)


def _note_trouble(first: LiveAttempt, verdict: MemberVerdict) -> None:
    """The earliest stands, since the rest probably follows from it."""
    first.attempt.peer_trouble = first.attempt.peer_trouble or verdict


def _stop_each(
    attempts: LiveAttempts, members: list[LiveAttempt], order: StopOrder, now: float
) -> None:
    """All have their orders before any ends, so that no ending has more to stop."""
    for member in members:
        attempts.order_stop(member, order, now)
    for member in members:
        if not member.sent and member.attempt.id in attempts.by_id:
            assert member.attempt.stop
            attempts.end(member, AttemptOutcome.DECLINED, member.attempt.stop.cause, now)


def _conclude(attempts: LiveAttempts, first: LiveAttempt, now: float) -> None:
    verdict = _verdict(first)
    del attempts.awaiting_peers[first.attempt.id]
    if verdict is first.attempt.peer_trouble:
        first.task.exit_code = verdict.exit_code
    first.attempt.peer_trouble = None
    for peer in first.attempt.peers:
        peer.stop = peer.verdict = None
    attempts.end_task(first, AttemptOutcome(verdict.outcome), verdict.cause, now)


def _verdict(first: LiveAttempt) -> MemberVerdict:
    own, trouble = first.attempt.verdict, first.attempt.peer_trouble
    assert own
    if trouble and trouble.outcome in _FAILURES:
        return trouble
    if trouble and _may_follow_from(own, trouble):
        return MemberVerdict(AttemptOutcome.INTERRUPTED, trouble.cause)
    if own.cause.reason is Reason.EXIT_CODE and not first.stage.spec.at_most_once:
        for member in first.members:
            if member.rejoined_at >= first.attempt.since - _NOTICING_SECONDS:
                away = f"{member.attempt.node} was out of touch; no retry used"
                cause = Cause(Reason.NODE_FAULT, f"{own.cause.detail}, but {away}")
                return MemberVerdict(AttemptOutcome.INTERRUPTED, cause)
    return own


def _may_follow_from(own: MemberVerdict, trouble: MemberVerdict) -> bool:
    """A script may exit with 0 after its launcher has failed, or wait for a dead peer for ever."""
    return (
        own.outcome == AttemptOutcome.SUCCEEDED
        or own.cause.reason is Reason.EXIT_CODE
        or (own.cause.reason, trouble.cause.reason) == (Reason.TIME_LIMIT, Reason.NODE_LOST)
    )
