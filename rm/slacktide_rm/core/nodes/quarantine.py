"""A quarantine takes a node that fails everything out of service, and refunds its failures.

`fault_evidence.py` keeps the evidence. That is in memory only, and a quarantine is in the journal.
"""

import math
from collections.abc import Callable, Collection
from itertools import islice

from msgspec import structs

from slacktide._formats.units import counted
from slacktide._protocol.messages import AttemptReport, Ending, EndKind
from slacktide_jobmanager.manager import JobManager
from slacktide_jobmanager.records import Cause, Reason, Task
from slacktide_jobmanager.retries import refund
from slacktide_jobmanager.stage import Stage
from slacktide_rm.core.attempts.live import LiveAttempt, LiveAttempts
from slacktide_rm.core.nodes.fault_evidence import (
    TRIAL_TASKS,
    Evidence,
    FaultRecord,
    HeldFailure,
    work_of,
)
from slacktide_rm.core.records import NodeRecord, Quarantine
from slacktide_scheduler.scheduler import Scheduler

# A task that fails later than this has shown that its node can run it.
QUICK_SECONDS = 60.0
FIRST_TERM_SECONDS = 600.0
LONGEST_TERM_SECONDS = 86400.0
# How long a failure counts against a node, and a success speaks for it.
MEMORY_SECONDS = 3600.0
# How long an array that fails on the only free node waits for a place on another.
TRIAL_SECONDS = 600.0
_REVIEW_SECONDS = 2.0
_SIBLINGS_SEEN = 20
# Limits are the task's own, whichever node it is on.
_NODE_MAY_CAUSE = (EndKind.EXITED, EndKind.START_FAILED, EndKind.INPUT_FAILED)


class Quarantines:
    def __init__(
        self, scheduler: Scheduler, attempts: LiveAttempts, changed: Callable[[NodeRecord], None]
    ) -> None:
        self.wake_at = math.inf
        # Those who have unended jobs.
        self.users: Collection[str] = ()
        self._scheduler = scheduler
        self._attempts = attempts
        self._changed = changed
        self._evidence = Evidence()
        # Of the nodes that are quarantined, and of those with evidence against them.
        self._records: dict[str, NodeRecord] = {}
        # For each node, when the last two users to succeed there did so.
        self._served: dict[str, dict[str, float]] = {}

    def restore(self, record: NodeRecord, now: float) -> None:
        if record.quarantined:
            self._watch(record, now)

    def weigh(
        self,
        record: NodeRecord,
        live: LiveAttempt,
        report: AttemptReport,
        ending: Ending,
        now: float,
    ) -> Cause | None:
        """Call it before the ending is noted. Returns a cause if the task is to rerun for free."""
        if ending.kind is EndKind.EXITED and ending.exit_code == 0:
            self._succeeded(record, live, now)
        elif ending.kind in _NODE_MAY_CAUSE and not live.attempt.stop:
            return self._failed(record, live, report, ending, now)
        elif ending.kind in (EndKind.UNSUITABLE, EndKind.INPUT_MISSING):
            self._declined(live)
        return None

    def avoided_by(self, manager: JobManager, stage: Stage) -> list[str]:
        """The nodes that this work is kept off, because it has been failing there."""
        return [
            fault.node for fault in self._evidence.about(work_of(manager, stage)) if fault.avoided
        ]

    def lift(self, record: NodeRecord) -> None:
        """Forget all that speaks against the node."""
        for fault in self._evidence.against(record.name):
            self._close(fault)
        if record.quarantine:
            record.quarantine = None
            self._changed(record)

    def forget(self, record: NodeRecord) -> None:
        self.lift(record)
        self._served.pop(record.name, None)
        self._records.pop(record.name, None)

    def review(self, now: float) -> None:
        """Call it at each step, so that nobody waits for a node on another user's word alone."""
        for name, record in self._records.items():
            if (term := record.quarantined) and (
                now >= term.until or self._is_one_sided(name, term.accusers, now)
            ):
                record.quarantine = structs.replace(term, on_probation=True)
                self._changed(record)
        if now < self.wake_at:
            return
        for name, record in list(self._records.items()):
            for fault in self._evidence.against(name):
                self._review_fault(fault, now)
            self._judge(record, now)
            if not (record.quarantined or name in self._evidence.by_node):
                del self._records[name]
        self.wake_at = self._next_review(now)

    def _next_review(self, now: float) -> float:
        if self._evidence.by_node:
            return now + _REVIEW_SECONDS
        terms = (record.quarantined for record in self._records.values())
        return min((term.until for term in terms if term), default=math.inf)

    def _watch(self, record: NodeRecord, now: float) -> None:
        self._records[record.name] = record
        self.wake_at = min(self.wake_at, now + _REVIEW_SECONDS)

    def _succeeded(self, record: NodeRecord, live: LiveAttempt, now: float) -> None:
        served, user = self._served.setdefault(record.name, {}), live.manager.record.user
        served.pop(user, None)
        served[user] = now
        if len(served) > 2:
            del served[next(iter(served))]
        if self._evidence.is_empty and not record.quarantine:
            return
        if not record.quarantined:
            for fault in self._evidence.against(record.name):
                self._evidence.blame_work(fault.work, fault.failures)
            self.lift(record)
        for fault in self._evidence.succeeded(work_of(live.manager, live.stage), live.task):
            self._judge(self._records[fault.node], now)

    def _failed(
        self,
        record: NodeRecord,
        live: LiveAttempt,
        report: AttemptReport,
        ending: Ending,
        now: float,
    ) -> Cause | None:
        name, task, stage = record.name, live.task, live.stage
        may_have_run = report.started or live.attempt.started_at is not None
        may_rerun = not (stage.spec.at_most_once and may_have_run)
        detail = ending.detail or f"exited with code {ending.exit_code}"
        excuse = Cause(Reason.NODE_FAULT, f"{detail}, but {name} may be to blame; no retry used")
        if record.quarantined:
            return excuse if may_rerun and self._has_other_node(stage, name) else None
        fault = None
        # One that went on from a checkpoint may well have been about to fail anywhere.
        if report.run_seconds < QUICK_SECONDS and not live.attempt.goes_on:
            fault = self._evidence.failed(name, live.manager, stage)
        if fault:
            fault.failed_at = now
            fault.longest_seconds = max(fault.longest_seconds, report.run_seconds)
            self._watch(record, now)
        if fault and fault in self._doubted(record) and self._avoid(fault, stage):
            if may_rerun:
                fault.trial_tasks.add(task)
            self._judge(record, now)
            return excuse if may_rerun else None
        self._note_trial_failure(live)
        # A program that manages its job acts on a failure at once, so that is final.
        is_final = live.manager.record.managed or not may_rerun
        if fault and not is_final and self._evidence.is_credible(fault.work):
            self._evidence.hold(fault, task, HeldFailure(live.manager, live.attempt.id))
        if fault:
            self._seek_trial(fault, now)
        return None

    def _declined(self, live: LiveAttempt) -> None:
        """An avoided node has not declined the work, and may be the last that would take it."""
        for fault in self._evidence.about(work_of(live.manager, live.stage)):
            if fault.avoided and not self._has_other_node(
                live.stage, fault.node, live.attempt.node
            ):
                live.stage.request.refusals.get(None, set()).discard(fault.node)

    def _seek_trial(self, fault: FaultRecord, now: float) -> None:
        """Or a busy cluster's one bad node would fail the whole array, and never be doubted."""
        if self._evidence.needs_trial(fault) and not self._siblings_elsewhere(fault):
            fault.trial_ends_at = fault.trial_ends_at or now + TRIAL_SECONDS
            if now < fault.trial_ends_at:
                self._avoid(fault, fault.stage)

    def _siblings_elsewhere(self, fault: FaultRecord) -> list[LiveAttempt]:
        siblings = self._attempts.of(islice(fault.stage.placed.values(), _SIBLINGS_SEEN))
        return [live for live in siblings if live.attempt.node != fault.node]

    def _note_trial_failure(self, live: LiveAttempt) -> None:
        """One that fails on another node too shows that the work is at fault."""
        work = work_of(live.manager, live.stage)
        faults = self._evidence.about(work)
        if any(
            live.task in fault.trial_tasks and fault.node != live.attempt.node for fault in faults
        ):
            self._evidence.blame_work(work)
            for fault in faults:
                self._close(fault)

    def _review_fault(self, fault: FaultRecord, now: float) -> None:
        for task in [task for task, failure in fault.held.items() if not failure.stands]:
            self._evidence.release(fault, task)
        is_over = fault.stage.size > 1 and fault.manager.record.state.ended
        # With nowhere else to go, trial tasks would wait for ever beside a node that may be sound.
        may_be_proved = fault.awaits_trial_tasks and self._has_other_node(fault.stage, fault.node)
        if is_over or (now > fault.failed_at + MEMORY_SECONDS and not may_be_proved):
            self._close(fault)
            return
        fault.better_elsewhere |= any(
            live.attempt.started_at is not None and fault.is_outlived(live.allocation.progress(now))
            for live in self._siblings_elsewhere(fault)
        )
        if fault.trial_ends_at:
            is_moot = now >= fault.trial_ends_at or not self._evidence.needs_trial(fault)
            if is_moot and fault not in self._doubted(self._records[fault.node]):
                self._stop_avoiding(fault)

    def _doubted(self, record: NodeRecord) -> list[FaultRecord]:
        return self._evidence.doubted(record.name, on_probation=record.quarantine is not None)

    def _judge(self, record: NodeRecord, now: float) -> None:
        faults = self._doubted(record)
        proofs = sum(fault.proofs for fault in faults)
        is_proved = proofs >= (1 if record.quarantine else TRIAL_TASKS)
        for fault in faults:
            if is_proved:
                self._avoid(fault, fault.stage)
                self._refund(fault, list(fault.held), now)
            elif self._avoid(fault, fault.stage):
                wanted = TRIAL_TASKS - fault.proofs - len(fault.trial_tasks)
                trial_tasks = fault.final_failures()[:wanted] if wanted > 0 else []
                fault.trial_tasks.update(trial_tasks)
                self._refund(fault, trial_tasks, now)
        affected_users = {fault.user for fault in faults if fault.proofs}
        affected_users.update(record.quarantine.accusers if record.quarantine else ())
        if is_proved and not self._is_one_sided(record.name, affected_users, now):
            self._impose(record, faults, affected_users, now)

    def _impose(
        self, record: NodeRecord, faults: list[FaultRecord], affected_users: set[str], now: float
    ) -> None:
        earlier = record.quarantine
        seconds = min(2 * earlier.seconds, LONGEST_TERM_SECONDS) if earlier else FIRST_TERM_SECONDS
        failures, job = sum(fault.failures for fault in faults), faults[-1].manager.record.id
        reason = (
            f"{counted(failures, 'attempt')} in a row failed there, and tasks that were rerun "
            f"elsewhere succeeded (see job {job})"
        )
        record.quarantine = Quarantine(
            reason, tuple(sorted(affected_users))[:2], seconds, now + seconds
        )
        for fault in self._evidence.against(record.name):
            self._close(fault)
        self._changed(record)

    def _is_one_sided(self, node: str, affected_users: Collection[str], now: float) -> bool:
        """A task can fail on one node on purpose, so one user cannot take it from the others."""
        if len(affected_users) > 1:
            return False
        served = self._served.get(node, {})
        lately = [user for user, at in served.items() if now < at + MEMORY_SECONDS]
        return any(user not in affected_users for user in (*islice(self.users, 2), *lately))

    def _refund(self, fault: FaultRecord, tasks: list[Task], now: float) -> None:
        final = set(fault.final_failures()) if tasks else set()
        revived: dict[JobManager, list[Task]] = {}
        for task in tasks:
            failure = self._evidence.release(fault, task)
            assert failure
            if task in final:
                self._avoid(fault, failure.manager.stages[task.stage])
                revived.setdefault(failure.manager, []).append(task)
            elif failure.stands and not task.state.ended:
                task.failures = 0
                failure.manager.save_task(task)
        cause = Cause(Reason.NODE_FAULT, f"{fault.node} may be to blame; no retry used")
        for manager, own in revived.items():
            refund(manager, own, cause, now)

    def _avoid(self, fault: FaultRecord, stage: Stage) -> bool:
        """Keep the stage off the node, unless it has nowhere else to go."""
        if not self._has_other_node(stage, fault.node):
            return False
        stage.request.refusals.setdefault(None, set()).add(fault.node)
        fault.avoided = True
        return True

    def _has_other_node(self, stage: Stage, *besides: str) -> bool:
        return self._scheduler.nodes.any_would_take(stage.request, besides)

    def _close(self, fault: FaultRecord) -> None:
        self._evidence.close(fault)
        self._stop_avoiding(fault)

    def _stop_avoiding(self, fault: FaultRecord) -> None:
        if fault.avoided:
            fault.avoided = False
            fault.stage.request.refusals.pop(None, None)
            self._scheduler.forget_refusals()
            self._changed(self._records[fault.node])
