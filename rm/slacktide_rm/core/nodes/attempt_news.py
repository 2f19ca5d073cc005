"""This module takes in what a node says of its attempts, in a Hello and in its reports."""

from __future__ import annotations

from typing import TYPE_CHECKING

from slacktide._protocol.messages import AttemptReport, Ending, EndKind
from slacktide.spec import TaskState
from slacktide_jobmanager.manager import AttemptOutcome
from slacktide_jobmanager.records import Cause, Reason, StopOrder
from slacktide_rm.core.attempts import checkpoints, endings, hung_paths
from slacktide_rm.core.attempts.live import LiveAttempt, LiveAttempts

if TYPE_CHECKING:
    from slacktide_rm.core.nodes.membership import Member, Members


class AttemptNews:
    def __init__(self, members: Members, attempts: LiveAttempts) -> None:
        self._members = members
        self._attempts = attempts

    def reconcile(self, member: Member, held: set[int], now: float) -> None:
        ours = self._attempts.by_node.get(member.record.name, {})
        self._members.orders_for(member).stop += sorted(held - ours.keys())
        member.earlier = [live.attempt.id for live in ours.values() if live.sent]
        member.missing = [attempt for attempt in member.earlier if attempt not in held]
        for live in list(ours.values()):
            attempt = live.attempt
            if attempt.id in held:
                live.rejoined_at = now
                self._attempts.reprioritise(live)
                if attempt.stop or attempt.revision:
                    self._attempts.tell(live)
            elif not live.sent:
                self._launch_afresh(member, live, now)

    def settle_missing(self, member: Member, now: float) -> None:
        """A Hello may arrive after a later one, and only a report shows that it was up to date."""
        name, missing, member.missing = member.record.name, member.missing, []
        for live in filter(None, map(self._attempts.by_id.get, missing)):
            attempt = live.attempt
            if member.keeper_id != member.record.keeper_id or attempt.started_at is not None:
                self._attempts.lose(live, f"{name} was restarted and lost its tasks", now)
            elif attempt.stop:
                self._attempts.end(live, AttemptOutcome.DECLINED, attempt.stop.cause, now)
            else:
                # A keeper holds on to every attempt until it is told to forget, so this one's
                # launch never arrived.
                self._launch_afresh(member, live, now)

    def _launch_afresh(self, member: Member, live: LiveAttempt, now: float) -> None:
        live.sent = False
        if member.mismatch:
            cause = Cause(Reason.DECLINED, f"{member.record.name} declined it: {member.mismatch}")
            self._attempts.end(live, AttemptOutcome.DECLINED, cause, now)
        else:
            self._attempts.tell(live)

    def take_attempt(self, member: Member, report: AttemptReport, now: float) -> None:
        live = self._attempts.by_node.get(member.record.name, {}).get(report.attempt)
        if report.ending is None:
            if live:
                self._attempts.observe(live, report, member.record.millicores, now)
                hung_paths.note(live, report.waiting_for)
                if report.saved or report.save_failure:
                    checkpoints.note_progress(self._attempts, live, report)
            else:
                self._members.orders_for(member).stop.append(report.attempt)
            return
        self._members.orders_for(member).forget.append(report.attempt)
        if live:
            if live.gang:
                excuse = self._excuse_of_gang(live, report.ending)
            else:
                excuse = self._members.quarantines.weigh(
                    member.record, live, report, report.ending, now
                )
            is_refused = endings.note_refusal(live, report.ending)
            endings.conclude(self._attempts, live, report, report.ending, now, excuse=excuse)
            self._credit_nodes(live)
            if is_refused and not self._members.prospects.may_yet_accept(live):
                endings.fail_refused(live, report.ending, now)

    def _credit_nodes(self, live: LiveAttempt) -> None:
        task, attempt = live.task, live.first.attempt
        succeeded = task.state is TaskState.SUCCEEDED
        if succeeded or (task.saved and task.state is TaskState.PENDING):
            useful = attempt.core_seconds if succeeded else attempt.checkpointed_core_seconds
            for each in attempt.members:
                if member := self._members.by_name.get(each.node):
                    member.record.useful_core_seconds += useful / (1 + len(attempt.peers))
                    self._members.changed[each.node] = member.record

    def _excuse_of_gang(self, live: LiveAttempt, ending: Ending) -> Cause | None:
        """Nobody can tell which node failed a gang, so it is evidence neither for nor against."""
        if ending.kind is not EndKind.EXITED or not ending.exit_code:
            return None
        if live.attempt.stop or live.stage.spec.at_most_once:
            return None
        for each in live.members:
            if (
                member := self._members.by_name.get(each.attempt.node)
            ) and member.record.quarantined:
                blame = f"{member.record.name} may be to blame; no retry used"
                return Cause(Reason.NODE_FAULT, f"exited with code {ending.exit_code}, but {blame}")
        return None

    def warn_gangs(self, name: str, now: float) -> None:
        """The node is signalling the tasks that asked for a warning, and all members need that."""
        cause = Cause(Reason.EVICTED, f"{name} is being taken away")
        for live in self._attempts.on(name):
            spec = live.stage.spec
            asked = spec.checkpoint or spec.signal or spec.grace_seconds is not None
            if live.gang and asked and not (live.attempt.stop or live.first.command_is_over):
                self._attempts.stop(live, StopOrder(cause, requeue=True), now)
