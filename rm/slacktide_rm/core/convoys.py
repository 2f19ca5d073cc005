"""Lines tiny tasks up on their nodes, and calls back those that may no longer start."""

from collections import defaultdict
from collections.abc import Sequence

from slacktide_jobmanager.manager import AttemptOutcome, ManagerContext
from slacktide_jobmanager.records import Cause, Reason
from slacktide_scheduler.model.work import Request
from slacktide_scheduler.passes import convoys

from slacktide_rm.core.attempts.live import LiveAttempt, LiveAttempts, command_key
from slacktide_rm.core.jobs.registry import Jobs
from slacktide_rm.core.nodes.membership import Members

# Each is an attempt to make and write, and a step must not keep heartbeats waiting.
_FOLLOWERS_PER_STEP = 5_000


class Convoys:
    def __init__(
        self, shared: ManagerContext, jobs: Jobs, members: Members, attempts: LiveAttempts
    ) -> None:
        self._shared = shared
        self._scheduler = shared.scheduler
        self._jobs = jobs
        self._members = members
        self._attempts = attempts

    def form(self, granted: Sequence[LiveAttempt], now: float) -> None:
        """Behind the attempts that a pass has just placed."""
        attempts = self._attempts
        enough = len(attempts.followers) + _FOLLOWERS_PER_STEP
        leaders_by_node = defaultdict[str, list[LiveAttempt]](list)
        for live in granted:
            if self._members.by_name[live.attempt.node].runs_convoys:
                leaders_by_node[live.attempt.node].append(live)
        for leaders in leaders_by_node.values():
            for place, leader in enumerate(leaders):
                if len(attempts.followers) >= enough:
                    return
                # Convoys that ended together would leave the whole node waiting for the next.
                part = 1 - place / len(leaders)
                for follower in self._scheduler.followers(
                    leader.allocation, self._record, part, now
                ):
                    attempts.line_up(self._jobs.managers[follower.job.id], follower, leader)

    def review(self, now: float) -> None:
        """Follow the events since the last step."""
        attempts = self._attempts
        if not attempts.followers:
            return
        for live in attempts.followers_never_received():
            cause = Cause(Reason.DECLINED, f"{live.attempt.node} reconnected before it started")
            attempts.end(live, AttemptOutcome.DECLINED, cause, now)
        for record in self._shared.changes.jobs.values():
            if record.held and (manager := self._jobs.managers.get(record.id)):
                attempts.recall(attempts.of(manager.placed()))
        for name in self._members.changed:
            node = self._scheduler.nodes.find(name)
            if node and not node.open:
                attempts.recall(attempts.on(name))

    def _record(self, request: Request) -> convoys.TrackRecord | None:
        """None for tasks that must not wait in a convoy, however tiny."""
        manager = self._jobs.managers[request.job.id]
        stage = manager.stages[request.stage]
        spec = stage.spec
        # A node that is lost may have started any follower, which would cost such tasks their turn.
        if spec.at_most_once:
            return None
        # Its program launches in each grant what it likes, when it likes.
        if manager.record.managed:
            return None
        # A device, or a whole node, belongs to one attempt.
        if spec.resources or spec.exclusive:
            return None
        # These do work before or after the command, which its run time does not show.
        if spec.inputs or spec.each_input or spec.image or spec.collect or stage.has_files:
            return None
        return self._attempts.track_records.get(command_key(manager, stage))
