"""This module joins the parts of the state machine. Feed them events, and then call `step`."""

from typing import assert_never

from slacktide._formats.units import counted
from slacktide.errors import Refused
from slacktide_jobmanager.context import ManagerContext
from slacktide_jobmanager.estimates import Estimates
from slacktide_jobmanager.records import Task
from slacktide_rm.core.attempts.live import LiveAttempt, LiveAttempts
from slacktide_rm.core.convoys import Convoys
from slacktide_rm.core.instructions import Changes, Instructions
from slacktide_rm.core.jobs import stranded
from slacktide_rm.core.jobs.controls import Controls
from slacktide_rm.core.jobs.managed import ManagedJobs
from slacktide_rm.core.jobs.registry import Jobs
from slacktide_rm.core.nodes.membership import Members
from slacktide_rm.core.records import Snapshot
from slacktide_rm.core.usage import UsageTally
from slacktide_scheduler.decisions import (
    Decision,
    Grant,
    Preempt,
    Reclassify,
    Requeue,
    ResumeTask,
    SuspendMember,
)
from slacktide_scheduler.model.queues import QueueTree
from slacktide_scheduler.placement import PlacementFactory
from slacktide_scheduler.scheduler import Scheduler
from slacktide_scheduler.settings import Policy


class Cluster:
    """This is the whole state of a cluster.

    Users' events go to `jobs`, `controls` and `managed`, and agents' and operators' to `members`.
    An event that raises has changed nothing. Times are seconds on any clock that never goes back.
    """

    def __init__(
        self,
        policy: Policy,
        now: float,
        *,
        lease_seconds: float = 300.0,
        snapshot: Snapshot | None = None,
        seed: int = 0,
        placement: PlacementFactory | None = None,
        convoys: bool = True,
    ) -> None:
        """The simulator's nodes start a task in no time, so it turns `convoys` off."""
        self._forms_convoys = convoys
        snapshot = snapshot or Snapshot()
        self.scheduler = Scheduler(
            policy, seed=seed, next_id=snapshot.next_attempt, placement=placement
        )
        self._context = ManagerContext(self.scheduler, Estimates(snapshot.estimates))
        self.past_stages = self._context.past_stages
        self.attempts = LiveAttempts(self.scheduler)
        self.members = Members(self.scheduler, self.attempts, lease_seconds)
        self.jobs = Jobs(self._context, self.attempts, snapshot.next_job)
        self.members.quarantines.users = self.jobs.quota.jobs_by_user
        self.managed = ManagedJobs(self.scheduler, self.jobs, self.attempts)
        self.controls = Controls(self.attempts, self.members)
        self._convoys = Convoys(self._context, self.jobs, self.members, self.attempts)
        self.scheduler.restore_use(snapshot.past_use, now)
        self.members.restore(snapshot, now)
        for stored in snapshot.jobs:
            self.jobs.restore(stored, now)
            if stored.record.managed:
                self.managed.detach(stored.record.id, now + lease_seconds)

    @property
    def wake_at(self) -> float:
        """After a step: when to take the next one, if no event comes first."""
        return min(
            self.scheduler.wake_at,
            self.members.wake_at,
            self.jobs.starts_at.earliest,
            self.jobs.expires_at.earliest,
            self.managed.abandoned_at.earliest,
        )

    def step(self, now: float) -> Instructions:
        """One scheduling pass over all events since the last, whose changes must be durable."""
        self.members.expire(now)
        self._convoys.review(now)
        if self._context.saved_stages:
            stranded.review(self._context, self.members.prospects, now)
        self.jobs.settle(now)
        self.jobs.expire(now)
        self.managed.expire(now)
        self.jobs.settle(now)
        self.jobs.follow_room(now)
        decisions = self.scheduler.plan(now)
        granted = self._carry_out(decisions, now)
        if self._forms_convoys:
            self._convoys.form(granted, now)
        self.jobs.forget_durable()
        orders = self.members.take_orders()
        return Instructions(self._take_changes(), orders, self._unused(granted), decisions)

    def reconfigure(self, policy: Policy, lease_seconds: float, now: float) -> None:
        self.jobs.settle(now)
        kept = {leaf.name for leaf in QueueTree(policy.queues).leaves}
        for leaf in self.scheduler.queues.leaves:
            if leaf.jobs and leaf.name not in kept:
                raise Refused(
                    f"queue {leaf.name} still has {counted(len(leaf.jobs), 'job')}: "
                    "set stopped = true on it, and remove it when they have ended"
                )
        self.scheduler.reconfigure(policy)
        self.members.lease_seconds = lease_seconds
        for manager in self.jobs.managers.values():
            self.jobs.follow_policy(manager, now)

    def _carry_out(self, decisions: list[Decision], now: float) -> list[LiveAttempt]:
        """Grants go first: they use up requests that the rest may change."""
        granted = [
            self.attempts.granted(self.jobs.managers[decision.allocation.job.id], decision, now)
            for decision in decisions
            if isinstance(decision, Grant)
        ]
        for decision in decisions:
            match decision:
                case Grant():
                    pass
                case Preempt() | SuspendMember() | ResumeTask() | Requeue() if (
                    decision.allocation.id not in self.attempts.by_id
                ):
                    # It was never sent, and ended when another member of its gang was stopped.
                    pass
                case SuspendMember():
                    self.attempts.suspend_member(decision, now)
                case Preempt():
                    self.attempts.preempt(decision, now)
                case ResumeTask(allocation):
                    self.attempts.resume(allocation, now)
                case Requeue(allocation):
                    self.attempts.requeue(allocation, now)
                case Reclassify(job):
                    self.attempts.charge_so_far(self.jobs.managers[job.id], now)
                    self.jobs.follow_policy(self.jobs.managers[job.id], now)
                case _:
                    assert_never(decision)
        return granted

    def _unused(self, granted: list[LiveAttempt]) -> list[Task]:
        return [
            live.task
            for live in granted
            if live.awaits_command and live.attempt.id in self.attempts.by_id
        ]

    def _take_changes(self) -> Changes:
        members = self.members
        growth = self.jobs.count_changes()
        tally, context = self.attempts.tally, self._context
        tally.ended, context.ended_work = context.ended_work, tally.ended
        changes = Changes(
            self._context.take_changes(),
            members.changed,
            members.capacity_changes,
            self.jobs.next_id,
            self.scheduler.next_id,
            tally,
            growth,
            self.scheduler.take_unsaved_use(),
        )
        self.attempts.tally = UsageTally()
        members.changed, members.capacity_changes = {}, []
        return changes
