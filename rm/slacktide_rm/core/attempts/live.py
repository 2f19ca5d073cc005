"""These are the attempts under way. Decisions become orders here, and reports task states."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec import structs

from slacktide._formats.units import format_duration
from slacktide._protocol.messages import NO_HOLDS, AttemptReport, Hold, Holds
from slacktide.spec import Checkpoint, TaskState
from slacktide_jobmanager.manager import AttemptOutcome, JobManager
from slacktide_jobmanager.records import Attempt, Cause, MemberVerdict, Reason, StopOrder, Task
from slacktide_jobmanager.sizes import sized_shape
from slacktide_jobmanager.stage import Stage
from slacktide_rm.core.attempts import causes, gangs, progress
from slacktide_rm.core.attempts.orders import DueOrders
from slacktide_rm.core.phrases import some_of
from slacktide_rm.core.usage import UsageTally
from slacktide_scheduler.decisions import Grant, Preempt, SuspendMember
from slacktide_scheduler.model.resources import tally
from slacktide_scheduler.model.work import Allocation, Gang
from slacktide_scheduler.passes.convoys import TINY_SECONDS, TrackRecords
from slacktide_scheduler.scheduler import Scheduler


@dataclass(slots=True, eq=False, repr=False)
class LiveAttempt:
    """This is an attempt of a task that is under way, with all that belongs to it."""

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
    # If the task spans nodes: all its members, with those that have ended.
    gang: Sequence["LiveAttempt"] = ()
    # When its node last connected anew, after its launch had been sent.
    rejoined_at: float = -math.inf

    @property
    def members(self) -> Sequence["LiveAttempt"]:
        return self.gang or (self,)

    @property
    def first(self) -> "LiveAttempt":
        """The member that runs the command."""
        return self.gang[0] if self.gang else self

    @property
    def is_peer(self) -> bool:
        return bool(self.gang) and self.gang[0] is not self

    def member_on(self, node: str) -> "LiveAttempt | None":
        return next((each for each in gangs.unended(self) if each.attempt.node == node), None)

    @property
    def command_is_over(self) -> bool:
        return self.attempt.awaits_room or self.attempt.verdict is not None

    @property
    def may_launch(self) -> bool:
        return not self.awaits_command and (not self.gang or gangs.peers_are_ready(self))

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
        self.due = DueOrders()
        # The first members that have ended, while their peers are being stopped.
        self.awaiting_peers: dict[int, LiveAttempt] = {}

    def on(self, node: str) -> list[LiveAttempt]:
        return list(self.by_node.get(node, {}).values())

    def of(self, tasks: Iterable[Task]) -> list[LiveAttempt]:
        """For a task that spans nodes, its first member."""
        attempts = (task.attempt.id for task in tasks if task.attempt)
        return [self.by_id.get(attempt) or self.awaiting_peers[attempt] for attempt in attempts]

    def granted(self, manager: JobManager, grant: Grant, now: float) -> LiveAttempt:
        allocation = grant.allocation
        attempt = _new_attempt(allocation, now)
        attempt.chance, attempt.candidates = grant.chance, tuple(grant.candidates)
        attempt.preempted_seconds = allocation.preempted_seconds
        if not allocation.gang:
            local = ", which has its input" if grant.input_is_local else ""
            why = f"placed on {attempt.node}{local}"
            return self._assign(manager, allocation, attempt, grant.index, why)
        places = allocation.gang.members[1:]
        attempt.peers = tuple(_new_attempt(place, now) for place in places)
        why = f"placed on {some_of([member.node for member in attempt.members])}"
        first = self._assign(manager, allocation, attempt, grant.index, why)
        first.gang = gang = [first]
        for peer, place in zip(attempt.peers, places, strict=True):
            gang.append(LiveAttempt(manager, first.stage, first.task, peer, place, gang=gang))
            self._file(gang[-1])
            self.tell(gang[-1])
        return first

    def line_up(self, manager: JobManager, allocation: Allocation, leader: LiveAttempt) -> None:
        attempt = _new_attempt(allocation, allocation.since)
        attempt.follows = leader.attempt.id
        why = f"queued on {attempt.node} behind other short tasks"
        self.followers[self._assign(manager, allocation, attempt, allocation.index, why)] = None

    def recall(self, lives: Iterable[LiveAttempt]) -> None:
        """Ask for those of them back that still wait in a convoy. Unlike a stop, it kills none."""
        self.due.recalled.update((live, None) for live in lives if live in self.followers)

    def followers_never_received(self) -> list[LiveAttempt]:
        """Between steps. Their nodes have reconnected without them, and without their convoys."""
        return [live for live in self.due.changed if not live.sent and live in self.followers]

    def restore(self, manager: JobManager, stage: Stage, task: Task, now: float) -> None:
        assert task.attempt
        members = task.attempt.members
        # One that has ended holds nothing, and its node may be gone.
        some_node = next(attempt.node for attempt in members if not attempt.verdict)
        lives = []
        for attempt in members:
            place = self._place_of(stage, task, attempt, some_node if attempt.verdict else "")
            lives.append(LiveAttempt(manager, stage, task, attempt, place))
        if task.attempt.peers:
            Gang.of(live.allocation for live in lives if not live.attempt.verdict)
            for live in lives:
                live.gang = lives
        if task.attempt.verdict:
            self.awaiting_peers[task.attempt.id] = lives[0]
        for live in gangs.unended(lives[0]):
            attempt = live.attempt
            if attempt.follows:
                self.followers[live] = None
                manager.job.followers += 1
                stage.request.followers += 1
            elif attempt.awaits_room:
                tally(self.awaiting_room, manager.record.user, 1)
            elif not (attempt.stop and attempt.stop.replaced):
                self.scheduler.restore(live.allocation, now)
            live.sent = live.may_launch
            self._file(live)

    def preempt(self, decision: Preempt, now: float) -> None:
        live, cause = self.by_id[decision.allocation.id], causes.of_preemption(decision)
        if decision.stop:
            detail = f"{cause.detail}, which needed its memory, devices or node"
            self.stop(
                live, StopOrder(Cause(Reason.PREEMPT, detail), requeue=True, replaced=True), now
            )
        else:
            self._order_holds(live, cause, now, Holds({Hold.PREEMPT}))

    def suspend_member(self, decision: SuspendMember, now: float) -> None:
        cause = causes.of_frozen_member(decision.because)
        self._order_holds(self.by_id[decision.allocation.id], cause, now, Holds({Hold.PREEMPT}))

    def resume(self, allocation: Allocation, now: float) -> None:
        live = self.by_id[allocation.id]
        frozen_for = format_duration(now - live.task.story[-1].at)
        self._order_holds(live, Cause(None, f"resumed after {frozen_for}"), now, NO_HOLDS)

    def requeue(self, allocation: Allocation, now: float) -> None:
        if allocation.gang and (at_fault := allocation.gang.at_fault) and at_fault.id in self.by_id:
            allocation = at_fault
        live = self.by_id[allocation.id]
        cause = causes.of_requeue(allocation, live.attempt, now)
        self.stop(live, StopOrder(cause, requeue=True, if_saved=allocation.can_move), now)

    def stop(self, live: LiveAttempt, stop: StopOrder, now: float) -> None:
        """Stop its task, on all its nodes."""
        if live.gang:
            gangs.stop(self, live, stop, now)
        elif self.order_stop(live, stop, now) and not live.sent:
            self.end(live, AttemptOutcome.DECLINED, stop.cause, now)

    def order_stop(self, live: LiveAttempt, stop: StopOrder, now: float) -> bool:
        """Returns whether it is news. A cancel overrides a user's requeue, and that any other."""
        earlier = live.attempt.stop
        if earlier and _rank(stop) <= _rank(earlier):
            return False
        live.attempt.stop = structs.replace(stop, replaced=(earlier or stop).replaced)
        if not earlier:
            live.stop_ordered_at = now
        self.scheduler.stop(live.allocation)
        live.manager.save_task(live.task)
        self.tell(live)
        return True

    def keep_in_place(self, live: LiveAttempt) -> None:
        """Its processes could not be saved, and its node has dropped the order to requeue it."""
        attempt, stop = live.attempt, live.attempt.stop
        attempt.unsavable = True
        self.scheduler.note_failed_save(live.allocation)
        if stop and stop.requeue and (stop.if_saved or live.stage.spec.at_most_once):
            attempt.stop = None
            self.scheduler.revoke_stop(live.allocation)
        if stop:
            # A stop is sent in place of any change in its holds, which the node may now need.
            self.tell(live)

    def await_room(self, live: LiveAttempt, now: float) -> None:
        """Its command has ended, and its node has freed its place while its files wait."""
        attempt = live.attempt
        if not attempt.awaits_room:
            progress.account(self, live, None, now)
            attempt.awaits_room = True
            tally(self.awaiting_room, live.manager.record.user, 1)
            self.scheduler.release(live.allocation, now)
            progress.show_holds(self, live, gangs.COMMAND_ENDED, now)
            gangs.release_peers(self, live, now)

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
            if live.stage.at_once:
                live.manager.advance(live.stage, now)
        progress.account(self, live, report, now)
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
        progress.show_holds(self, live, causes.of_report(live.task, attempt, millicores), now)

    def charge_so_far(self, manager: JobManager, now: float) -> None:
        """Before its record names another queue."""
        for live in self.of(manager.placed()):
            if live.task.state is TaskState.RUNNING and not live.attempt.verdict:
                progress.account(self, live, None, now)
                manager.save_task(live.task)

    def note_result(self, live: LiveAttempt, outcome: AttemptOutcome) -> None:
        key, seconds = command_key(live.manager, live.stage), live.task.run_seconds
        if seconds > TINY_SECONDS:
            self.track_records.forget(key)
        elif outcome is AttemptOutcome.SUCCEEDED:
            self.track_records.note_success(key, seconds)
        elif record := self.track_records.get(key):
            record.note_setback()

    def end(
        self,
        live: LiveAttempt,
        outcome: AttemptOutcome,
        cause: Cause,
        now: float,
        exit_code: int | None = None,
    ) -> None:
        """Free its place. A member of a gang gives its `exit_code`, which may become the task's."""
        attempt = live.attempt
        del self.by_id[attempt.id], self.by_node[attempt.node][attempt.id]
        if not self.by_node[attempt.node]:
            del self.by_node[attempt.node]
        self.due.changed.pop(live, None)
        self.due.reprioritised.pop(live, None)
        if attempt.follows:
            self._leave_convoy(live)
            live.manager.job.spent_work += attempt.core_seconds
        if attempt.awaits_room:
            attempt.awaits_room = False
            tally(self.awaiting_room, live.manager.record.user, -1)
        attempt.candidates, attempt.holds = (), NO_HOLDS
        self.scheduler.release(live.allocation, now)
        if live.gang:
            gangs.member_ended(self, live, MemberVerdict(outcome, cause, exit_code), now)
        else:
            self.end_task(live, outcome, cause, now)

    def end_task(
        self, live: LiveAttempt, outcome: AttemptOutcome, cause: Cause, now: float
    ) -> None:
        """Nothing of the task is left on any node."""
        stop, live.attempt.stop = live.attempt.stop, None
        if stop and not stop.requeue and outcome is not AttemptOutcome.SUCCEEDED:
            live.task.attempts -= outcome is AttemptOutcome.DECLINED
            outcome, cause = AttemptOutcome.CANCELLED, stop.cause
        elif stop and stop.is_users_requeue:
            live.task.forgiven_seconds = live.task.progress_seconds
        live.manager.attempt_ended(live.task, outcome, cause, now)

    def lose(self, live: LiveAttempt, detail: str, now: float) -> None:
        """It is certain that it no longer runs, but not how it ended."""
        progress.account(self, live, None, now)
        outcome = AttemptOutcome.INTERRUPTED if live.sent else AttemptOutcome.DECLINED
        self.end(live, outcome, Cause(Reason.NODE_LOST, detail), now)

    def tell(self, live: LiveAttempt) -> None:
        self.due.changed[live] = None

    def reprioritise(self, live: LiveAttempt) -> None:
        """Its node is told its priority, and its time limit if that was ever changed."""
        self.due.reprioritised.update(dict.fromkeys(gangs.unended(live)))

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

    def _place_of(self, stage: Stage, task: Task, attempt: Attempt, stand_in: str) -> Allocation:
        node = self.scheduler.nodes.find(stand_in or attempt.node)
        assert node
        return Allocation(
            attempt.id,
            stage.request,
            node,
            sized_shape(stage.spec, attempt.millicores, attempt.memory_bytes),
            since=attempt.since,
            progress_seconds=attempt.run_seconds,
            suspended=bool(attempt.holds),
            preempted=Hold.PREEMPT in attempt.holds,
            preempted_seconds=attempt.preempted_seconds,
            stopping=attempt.stop is not None,
            kept_seconds=task.kept_run_seconds,
            save_failed=attempt.unsavable,
        )

    def _leave_convoy(self, live: LiveAttempt) -> None:
        del self.followers[live]
        self.due.recalled.pop(live, None)
        live.attempt.follows = None
        live.manager.job.followers -= 1
        live.stage.request.followers -= 1

    def _file(self, live: LiveAttempt) -> None:
        self.by_id[live.attempt.id] = self.by_node[live.attempt.node][live.attempt.id] = live

    def _order_holds(self, live: LiveAttempt, cause: Cause, now: float, holds: Holds) -> None:
        progress.account(self, live, None, now)
        live.attempt.holds = holds
        live.attempt.revision += 1
        progress.show_holds(self, live, cause, now)
        self.tell(live)


def _rank(stop: StopOrder) -> tuple[bool, bool, bool]:
    return not stop.requeue, stop.is_users_requeue, not stop.if_saved


def _new_attempt(allocation: Allocation, now: float) -> Attempt:
    shape, node = allocation.shape, allocation.node.name
    return Attempt(allocation.id, node, shape.millicores, shape.memory_bytes, now)
