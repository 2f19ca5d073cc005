"""This module signals and requeues running tasks, as their users ask."""

from slacktide._formats.indices import Indices
from slacktide._protocol.messages import SignalOrder
from slacktide.errors import Refused
from slacktide_jobmanager.manager import JobManager
from slacktide_jobmanager.records import Cause, Reason, StopOrder
from slacktide_rm.core.attempts.live import LiveAttempt, LiveAttempts
from slacktide_rm.core.jobs.registry import select_stages
from slacktide_rm.core.nodes.membership import Members


class Controls:
    def __init__(self, attempts: LiveAttempts, members: Members) -> None:
        self._attempts = attempts
        self._members = members

    def signal(
        self,
        manager: JobManager,
        stage: str,
        among: Indices,
        signal: str,
        *,
        command_only: bool = False,
        other_sessions_only: bool = False,
    ) -> int:
        """Returns how many tasks were sent it: those that have started, on nodes that are there."""
        sent = 0
        for live in self._chosen(manager, stage, among):
            if live.attempt.started_at is not None:
                order = SignalOrder(live.attempt.id, signal, command_only, other_sessions_only)
                sent += self._members.send_signal(live.attempt.node, order)
                for peer in () if command_only else live.attempt.peers:
                    # The process that holds a peer's node must not get it.
                    if not peer.verdict:
                        order = SignalOrder(peer.id, signal, other_sessions_only=True)
                        self._members.send_signal(peer.node, order)
        return sent

    def requeue(
        self,
        manager: JobManager,
        stage: str,
        among: Indices,
        by: str,
        now: float,
        *,
        by_itself: bool = False,
    ) -> int:
        """Run placed tasks again, with no retry used and a fresh time limit. Returns how many."""
        chosen = [live for live in self._chosen(manager, stage, among) if not live.is_cancelled]
        for live in chosen:
            if live.stage.spec.at_most_once and (
                by_itself or not self._members.prospects.could_move(live)
            ):
                raise Refused(
                    f"task {live.task.index} of job {manager.record.id} runs at most once and "
                    "cannot move, so it is not requeued: cancel it, and then use retry"
                )
        cause = Cause(Reason.REQUEUED, f"requeued by {'itself' if by_itself else by}")
        for live in chosen:
            self._attempts.stop(live, StopOrder(cause, requeue=True, by_itself=by_itself), now)
        return len(chosen)

    def _chosen(self, manager: JobManager, stage: str, among: Indices) -> list[LiveAttempt]:
        """Those whose commands may still be running."""
        placed = (task for s in select_stages(manager, stage) for task in s.placed.values())
        lives = self._attempts.of(task for task in placed if task.index in among)
        return [live for live in lives if not live.command_is_over]
