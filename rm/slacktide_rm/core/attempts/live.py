"""These are the attempts under way. Decisions become orders here, and reports task states."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec import structs

from slacktide._formats.units import format_duration
from slacktide._protocol.messages import (
    NO_HOLDS,
    AttemptReport,
    Hold,
    HoldOrder,
    Holds,
    Orders,
    Template,
)
from slacktide.spec import Checkpoint, TaskState
from slacktide_jobmanager import runs
from slacktide_jobmanager.manager import AttemptOutcome, JobManager, sized_shape
from slacktide_jobmanager.records import Attempt, Cause, Reason, StopOrder, Task
from slacktide_jobmanager.stage import Stage
from slacktide_rm.core.attempts import launches
from slacktide_rm.core.phrases import cores
from slacktide_rm.core.usage import UsageTally
from slacktide_scheduler.decisions import Grant, Preempt
from slacktide_scheduler.model.resources import tally
from slacktide_scheduler.model.work import Allocation
from slacktide_scheduler.passes.convoys import TINY_SECONDS, TrackRecords
from slacktide_scheduler.scheduler import Scheduler


@dataclass(slots=True, eq=False, repr=False)
class LiveAttempt:
    """This is an attempt that has not ended, with all that belongs to it."""

    manager: JobManager
    stage: Stage
    task: Task
    attempt: Attempt
    allocation: Allocation
    # Its launch has been sent, and may have arrived.
    sent: bool = False
    # These time its restore and its save. A restart of the server forgets them.
    granted_at: float | None = None
    stop_ordered_at: float | None = None

    @property
    def is_cancelled(self) -> bool:
        return self.attempt.stop is not None and not self.attempt.stop.requeue

    @property
    def saves_first(self) -> bool:
        """Whether its stop is ordered as a requeue."""
        if not (stop := self.attempt.stop) or not stop.requeue:
            return False
        # Restored, one that requeued itself would only go on to exit.
        return not (stop.by_itself and self.stage.spec.checkpoint is Checkpoint.PROCESS)

    @property
    def awaits_command(self) -> bool:
        return not (self.task.command or self.stage.spec.command)


def command_key(manager: JobManager, stage: Stage) -> int:
    """Jobs of one program that were submitted in batches count as one command, as an array does."""
    user, spec = manager.record.user, stage.spec
    return hash((user, (spec.name, spec.command[0])) if manager.in_batch else (user, *spec.command))


class LiveAttempts:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.by_id: dict[int, LiveAttempt] = {}
        self.by_node: defaultdict[str, dict[int, LiveAttempt]] = defaultdict(dict)
        # Those that wait in a convoy. The scheduler does not count them.
        self.followers: dict[LiveAttempt, None] = {}
        # For each user, those whose files wait for room on the server. Nor does it count these.
        self.awaiting_room = Counter[str]()
        self.track_records = TrackRecords()
        self.tally = UsageTally()
        # Those whose nodes must be told how they now stand.
        self._to_tell: dict[LiveAttempt, None] = {}
        self._reprioritised: dict[LiveAttempt, None] = {}
        self._recalled: dict[LiveAttempt, None] = {}

    def on(self, node: str) -> list[LiveAttempt]:
        return list(self.by_node.get(node, {}).values())

    def of(self, tasks: Iterable[Task]) -> list[LiveAttempt]:
        return [self.by_id[task.attempt.id] for task in tasks if task.attempt]

    def granted(self, manager: JobManager, grant: Grant, now: float) -> LiveAttempt:
        allocation = grant.allocation
        attempt = _new_attempt(allocation, now)
        attempt.chance, attempt.candidates = grant.chance, tuple(grant.candidates)
        attempt.preempted_seconds = allocation.preempted_seconds
        why = f"placed on {attempt.node}" + (
            ", which has its input" if grant.input_is_local else ""
        )
        return self._assign(manager, allocation, attempt, grant.index, why)

    def line_up(self, manager: JobManager, allocation: Allocation, leader: LiveAttempt) -> None:
        attempt = _new_attempt(allocation, allocation.since)
        attempt.follows = leader.attempt.id
        why = f"queued on {attempt.node} behind other short tasks"
        self.followers[self._assign(manager, allocation, attempt, None, why)] = None

    def recall(self, lives: Iterable[LiveAttempt]) -> None:
        """Ask for those of them back that still wait in a convoy. Unlike a stop, it kills none."""
        self._recalled.update((live, None) for live in lives if live in self.followers)

    def followers_never_received(self) -> list[LiveAttempt]:
        """Between steps. Their nodes have reconnected without them, and without their convoys."""
        return [live for live in self._to_tell if not live.sent and live in self.followers]

    def restore(self, manager: JobManager, stage: Stage, task: Task, now: float) -> None:
        attempt, spec = task.attempt, stage.spec
        assert attempt
        node = self.scheduler.nodes.find(attempt.node)
        assert node
        allocation = Allocation(
            attempt.id,
            stage.request,
            node,
            sized_shape(spec, attempt.millicores, attempt.memory_bytes),
            since=attempt.since,
            progress_seconds=attempt.run_seconds,
            suspended=bool(attempt.holds),
            preempted=Hold.PREEMPT in attempt.holds,
            preempted_seconds=attempt.preempted_seconds,
            stopping=attempt.stop is not None,
            kept_seconds=task.kept_run_seconds,
            save_failed=attempt.unsavable,
        )
        live = LiveAttempt(manager, stage, task, attempt, allocation)
        if attempt.follows:
            self.followers[live] = None
            manager.job.followers += 1
        elif attempt.awaits_room:
            tally(self.awaiting_room, manager.record.user, 1)
        elif not (attempt.stop and attempt.stop.replaced):
            self.scheduler.restore(allocation, now)
        live.sent = not live.awaits_command
        self._file(live)

    def preempt(self, decision: Preempt, now: float) -> None:
        live, by = self.by_id[decision.allocation.id], decision.by
        claim = (
            f"queue {by.queue.name}'s guarantee" if decision.reclaim else f"priority {by.priority}"
        )
        cause = Cause(Reason.PREEMPT, f"gave way to job {by.id}, for {claim}")
        if decision.stop:
            detail = f"{cause.detail}, which needed its memory, devices or node"
            self.stop(
                live, StopOrder(Cause(Reason.PREEMPT, detail), requeue=True, replaced=True), now
            )
        else:
            self._order_holds(live, cause, now, Holds({Hold.PREEMPT}))

    def resume(self, allocation: Allocation, now: float) -> None:
        live = self.by_id[allocation.id]
        frozen_for = format_duration(now - live.task.story[-1].at)
        self._order_holds(live, Cause(None, f"resumed after {frozen_for}"), now, NO_HOLDS)

    def requeue(self, allocation: Allocation, now: float) -> None:
        live = self.by_id[allocation.id]
        frozen_for = format_duration(now - allocation.since)
        fate = f"it {'moves' if allocation.can_move else 'starts over'} after {frozen_for} frozen"
        if not allocation.suspended:
            cause = Cause(Reason.DRAIN, f"{live.attempt.node} is draining, so it moves")
        elif allocation.preempted and Hold.SHRINK not in live.attempt.holds:
            cause = Cause(Reason.PREEMPT, f"gave way to other work, and {fate}")
        else:
            cause = Cause(Reason.SHRINK, f"{live.attempt.node} shrank, and {fate}")
        self.stop(live, StopOrder(cause, requeue=True, if_saved=allocation.can_move), now)

    def stop(self, live: LiveAttempt, stop: StopOrder, now: float) -> None:
        """A cancel overrides a user's requeue, which overrides the cluster's own."""
        earlier = live.attempt.stop
        if earlier and _rank(stop) <= _rank(earlier):
            return
        live.attempt.stop = structs.replace(stop, replaced=(earlier or stop).replaced)
        if not earlier:
            live.stop_ordered_at = now
        self.scheduler.stop(live.allocation)
        if live.sent:
            live.manager.save_task(live.task)
            self.tell(live)
        else:
            self.end(live, AttemptOutcome.DECLINED, stop.cause, now)

    def keep_in_place(self, live: LiveAttempt) -> None:
        """Its processes could not be saved, and its node has dropped the order to requeue it."""
        attempt, stop = live.attempt, live.attempt.stop
        attempt.unsavable = True
        self.scheduler.note_failed_save(live.allocation)
        if stop and stop.requeue and (stop.if_saved or live.stage.spec.at_most_once):
            attempt.stop = None
            self.scheduler.revoke_stop(live.allocation)
        elif stop:
            self.tell(live)

    def await_room(self, live: LiveAttempt, now: float) -> None:
        """Its command has ended, and its node has freed its place while its files wait."""
        attempt = live.attempt
        if not attempt.awaits_room:
            self.account(live, None, now)
            attempt.awaits_room = True
            tally(self.awaiting_room, live.manager.record.user, 1)
            self.scheduler.release(live.allocation, now)
            self._show_holds(live, Cause(None, "its command has ended"), now)

    def observe(
        self, live: LiveAttempt, report: AttemptReport, millicores: int, now: float
    ) -> None:
        """Take in a report of an attempt that goes on, from a node that has `millicores`."""
        attempt = live.attempt
        if attempt.follows:
            # A node reports a follower only once it has taken over its predecessor's place.
            self._leave_convoy(live)
            live.allocation.since = now
            self.scheduler.restore(live.allocation, now)
        self.account(live, report, now)
        if attempt.run_seconds > TINY_SECONDS:
            self.track_records.forget(command_key(live.manager, live.stage))
        # Holds that were reported before the latest order arrived are out of date.
        if report.revision >= attempt.revision:
            attempt.holds = report.holds
        holds = attempt.holds
        self.scheduler.observe(
            live.allocation,
            now,
            suspended=bool(holds),
            preempted=Hold.PREEMPT in holds,
            progress=attempt.run_seconds,
        )
        if Hold.SHRINK in holds:
            cause = Cause(Reason.SHRINK, f"{attempt.node} shrank to {cores(millicores)}")
        elif holds:
            # Its node passed on an order that was meant for an earlier task of its convoy.
            cause = Cause(Reason.PREEMPT, "gave way to other work")
        elif live.task.state is TaskState.SUSPENDED:
            cause = Cause(None, "resumed by its node")
        else:
            cause = Cause(None, "went on from its checkpoint" if attempt.goes_on else "started")
        self._show_holds(live, cause, now)

    def account(self, live: LiveAttempt, report: AttemptReport | None, now: float) -> None:
        """Bring its times up to now: by the agent's word where there is one."""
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
                    self._note_move(live, attempt.started_at)
            # An agent that has just adopted it has yet to measure it.
            if report.usage.cpu_seconds is not None:
                attempt.cpu_seconds = report.usage.cpu_seconds
            if (peak := report.usage.peak_memory_bytes) is not None:
                earlier = attempt.peak_memory_bytes if attempt.goes_on else None
                attempt.peak_memory_bytes = max(peak, earlier or 0)
        if seconds := attempt.run_seconds - charged_seconds:
            self.tally.charge(live.manager.record, seconds * attempt.millicores / 1000, since, now)

    def charge_so_far(self, manager: JobManager, now: float) -> None:
        """Before its record names another queue."""
        for live in self.of(manager.placed()):
            if live.task.state is TaskState.RUNNING:
                self.account(live, None, now)
                manager.save_task(live.task)

    def note_result(self, live: LiveAttempt, outcome: AttemptOutcome) -> None:
        key, seconds = command_key(live.manager, live.stage), live.task.run_seconds
        if seconds > TINY_SECONDS:
            self.track_records.forget(key)
        elif outcome is AttemptOutcome.SUCCEEDED:
            self.track_records.note_success(key, seconds)
        elif record := self.track_records.get(key):
            record.note_setback()

    def end(self, live: LiveAttempt, outcome: AttemptOutcome, cause: Cause, now: float) -> None:
        attempt = live.attempt
        if attempt.stop and not attempt.stop.requeue and outcome is not AttemptOutcome.SUCCEEDED:
            live.task.attempts -= outcome is AttemptOutcome.DECLINED
            outcome, cause = AttemptOutcome.CANCELLED, attempt.stop.cause
        elif attempt.stop and attempt.stop.is_users_requeue:
            live.task.forgiven_seconds = live.task.progress_seconds
        del self.by_id[attempt.id], self.by_node[attempt.node][attempt.id]
        if not self.by_node[attempt.node]:
            del self.by_node[attempt.node]
        self._to_tell.pop(live, None)
        self._reprioritised.pop(live, None)
        if attempt.follows:
            self._leave_convoy(live)
            live.manager.job.spent_work += attempt.core_seconds
        if attempt.awaits_room:
            attempt.awaits_room = False
            tally(self.awaiting_room, live.manager.record.user, -1)
        attempt.stop, attempt.candidates, attempt.holds = None, (), NO_HOLDS
        self.scheduler.release(live.allocation, now)
        live.manager.attempt_ended(live.task, outcome, cause, now)

    def lose(self, live: LiveAttempt, detail: str, now: float) -> None:
        """It is certain that it no longer runs, but not how it ended."""
        self.account(live, None, now)
        outcome = AttemptOutcome.INTERRUPTED if live.sent else AttemptOutcome.DECLINED
        self.end(live, outcome, Cause(Reason.NODE_LOST, detail), now)

    def tell(self, live: LiveAttempt) -> None:
        self._to_tell[live] = None

    def reprioritise(self, live: LiveAttempt) -> None:
        """Its node is told its priority, and its time limit if that was ever changed."""
        self._reprioritised[live] = None

    def nodes_to_tell(self) -> Iterable[str]:
        """In an order that is the same in every run."""
        lives = (*self._to_tell, *self._reprioritised, *self._recalled)
        return {live.attempt.node: None for live in lives}

    def write_orders(self, orders: Mapping[str, Orders]) -> None:
        """Orders follow from how each attempt stands now, so several changes make one order.

        Nodes that are away get none. They are told everything when they are back.
        """
        templates: dict[tuple[object, ...], Template] = {}
        for live in self._to_tell:
            attempt = live.attempt
            if not (node := orders.get(attempt.node)) or live.awaits_command:
                continue
            if attempt.stop:
                node.stop.append(attempt.id)
                if live.saves_first:
                    node.requeue.append(attempt.id)
            elif not live.sent:
                live.sent = True
                key = live.stage, id(live.task.command), live.allocation.shape
                if key not in templates:
                    templates[key] = launches.template_of(live)
                node.launches.append(launches.launch_of(live, templates[key]))
            else:
                suspend = Hold.PREEMPT in attempt.holds
                node.holds.append(HoldOrder(attempt.id, attempt.revision, suspend))
        for live in self._reprioritised:
            if node := orders.get(live.attempt.node):
                node.priorities[live.attempt.id] = live.manager.record.priority
                if live.stage.record.retimed:
                    limit = live.stage.spec.time_limit_seconds
                    node.time_limits[live.attempt.id] = limit or float("inf")
        for live in self._recalled:
            if node := orders.get(live.attempt.node):
                node.recall.append(live.attempt.id)
        self._recalled.clear()
        self._to_tell.clear()
        self._reprioritised.clear()

    def _assign(
        self,
        manager: JobManager,
        allocation: Allocation,
        attempt: Attempt,
        index: int | None,
        why: str,
    ) -> LiveAttempt:
        stage = manager.stages[allocation.request.stage]
        task = manager.assign(stage, index, attempt, why)
        live = LiveAttempt(manager, stage, task, attempt, allocation, granted_at=attempt.since)
        self._file(live)
        self.tell(live)
        return live

    def _note_move(self, live: LiveAttempt, started_at: float) -> None:
        task, record = live.task, live.manager.record
        self.tally.moves[record.queue] += 1
        self.tally.moved[record.queue] += runs.count_move(record, task)
        live.manager.save()
        live.stage.cannot_restore.pop(task.index, None)
        if live.stage.spec.checkpoint is Checkpoint.PROCESS:
            task.saved = None
        if live.granted_at is not None:
            self.scheduler.note_restore(live.stage.request, max(started_at - live.granted_at, 0.0))

    def _leave_convoy(self, live: LiveAttempt) -> None:
        del self.followers[live]
        self._recalled.pop(live, None)
        live.attempt.follows = None
        live.manager.job.followers -= 1

    def _file(self, live: LiveAttempt) -> None:
        self.by_id[live.attempt.id] = self.by_node[live.attempt.node][live.attempt.id] = live

    def _order_holds(self, live: LiveAttempt, cause: Cause, now: float, holds: Holds) -> None:
        self.account(live, None, now)
        live.attempt.holds = holds
        live.attempt.revision += 1
        self._show_holds(live, cause, now)
        self.tell(live)

    def _show_holds(self, live: LiveAttempt, cause: Cause, now: float) -> None:
        """Give the task the state that follows from its holds."""
        attempt, task, record = live.attempt, live.task, live.manager.record
        if attempt.awaits_room:
            state = TaskState.RUNNING
            cause = task.cause = Cause(
                Reason.STORAGE, f"finished; its files wait on {attempt.node} for room on the server"
            )
        elif attempt.holds:
            state = TaskState.SUSPENDED
        else:
            state = TaskState.ASSIGNED if attempt.started_at is None else TaskState.RUNNING
        if state is task.state:
            live.manager.save_task(task)
            return
        if state is TaskState.SUSPENDED:
            record.suspensions += 1
        elif task.cause and task.cause.reason is Reason.SHRINK and not attempt.stop:
            kept = max(attempt.run_seconds - attempt.saved_seconds, 0) * attempt.millicores / 1000
            record.saved_core_seconds += kept
            self.tally.saved[record.queue] += kept
            attempt.saved_seconds = attempt.run_seconds
        live.manager.move(task, state, cause, now)


def _rank(stop: StopOrder) -> tuple[bool, bool, bool]:
    return not stop.requeue, stop.is_users_requeue, not stop.if_saved


def _new_attempt(allocation: Allocation, now: float) -> Attempt:
    shape, node = allocation.shape, allocation.node.name
    return Attempt(allocation.id, node, shape.millicores, shape.memory_bytes, now)
