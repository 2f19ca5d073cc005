"""This is the node's state machine.

Call a method for each event, then `settle` once for the instructions that they add up to. Every
`now` is on the keeper's lease clock.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from slacktide._protocol.messages import (
    AttemptReport,
    AttemptUsage,
    Ending,
    Hello,
    Orders,
    Report,
    SavedState,
    Welcome,
)
from slacktide_nodeagent.core.attempt import HeldAttempt, Holding, Phase, Room
from slacktide_nodeagent.core.attempts import BRIEF_SECONDS, HeldAttempts
from slacktide_nodeagent.core.convoys import NodeConvoys
from slacktide_nodeagent.core.instructions import (
    Eviction,
    Instruction,
    Reconnect,
    RenewLease,
    SignalAttempt,
    WarnAttempt,
)
from slacktide_nodeagent.core.lease import NodeLease
from slacktide_nodeagent.core.saves import Saves

_MAX_REPORT_BYTES = 768 * 1024
_ENTRY_BYTES = 64
# Long enough to ride on a heartbeat.
_USAGE_NEWS_SECONDS = 4.0
_LEFT = "the node left the cluster"


@dataclass(frozen=True, slots=True, kw_only=True)
class Inheritance:
    """This is what a keeper has for an agent that connects to it."""

    keeper_id: str
    max_processes: int
    incarnation: str = ""
    epoch: int = 0
    lease_until: float = 0.0
    fenced: bool = True
    live: Sequence[HeldAttempt] = ()
    ended: Sequence[AttemptReport] = ()
    # For those of `ended` that left a `StopAttempt.receipt`.
    holdings: Mapping[int, Holding] = field(default_factory=dict)


class NodeCore:
    def __init__(
        self, resources: Mapping[str, int], kill_grace: float = 5.0, save_timeout: float = 600.0
    ) -> None:
        self.incarnation = ""
        self.connected = False
        self.leaving = False
        self.eviction: Eviction | None = None
        # A launch that fits is waiting, because the keeper can have no more processes.
        self.crowded = False
        # It would not start a task as that was ordered, so the node takes none.
        self.keeper_is_outdated = False
        self._outbox: list[Instruction] = []
        self._attempts = HeldAttempts(resources, self._outbox)
        self._convoys = NodeConvoys(self._attempts, self._outbox)
        self._saves = Saves(self._attempts, self._outbox, kill_grace, save_timeout)
        self._lease = NodeLease()
        self._epoch = 0
        self._keeper_id = ""
        self._keeper_silent = False
        self._max_processes = 0
        self._disowning = False
        # The report that withdraws a notice. Until it is acknowledged, the RM counts on the notice.
        self._withdrawal = 0

    @property
    def live(self) -> int:
        return len(self._attempts.live) + len(self._convoys.followers)

    @property
    def millicores(self) -> int:
        return self._attempts.capacity.millicores

    @property
    def notice(self) -> Eviction | None:
        """What the RM may be promised. A follower that has just started has yet to be warned."""
        return None if self._convoys.followers else self.eviction

    @property
    def has_news(self) -> bool:
        # While the node empties, news of free cores would only bring it more launches. But saves
        # take long, and the machine may go before the last has ended.
        quiet = self.leaving and self.live and not self.is_saving
        return bool(self._attempts.unreported) and not quiet

    @property
    def is_saving(self) -> bool:
        """Some task is being saved, or has its own grace, before it is requeued."""
        return self._saves.any_departing

    @property
    def news_due(self) -> float:
        """When the next report must go."""
        return self._attempts.news_due if self.has_news else math.inf

    @property
    def wake_at(self) -> float:
        """When to call `settle` and look at `news_due`, if no event comes first."""
        news_due = self.news_due if self.connected else math.inf
        return min(news_due, self._convoys.wake_at, self._saves.wake_at)

    @property
    def holds_results(self) -> bool:
        return bool(self._attempts.ended)

    @property
    def may_connect(self) -> bool:
        return bool(self._keeper_id) and not (self._disowning or self._keeper_silent)

    @property
    def fenced(self) -> bool:
        return self._lease.fenced

    def adopt(self, kept: Inheritance, now: float) -> None:
        """A keeper has answered. What an earlier one ran has been stopped, and is not reported."""
        for attempt_id in self._attempts.live.keys() - {attempt.id for attempt in kept.live}:
            self._attempts.drop(self._attempts.live[attempt_id])
        self._keeper_id, self._max_processes = kept.keeper_id, kept.max_processes
        self._keeper_silent = False
        if kept.incarnation:
            self.incarnation, self._epoch = kept.incarnation, kept.epoch
        self._lease = NodeLease(kept.lease_until, kept.fenced)
        self._attempts.live.update((attempt.id, attempt) for attempt in kept.live)
        for attempt in kept.live:
            self._saves.adopt(attempt, now)
        for report in kept.ended:
            if holding := kept.holdings.get(report.attempt):
                self._saves.adopt_exit(report, holding, now)
            else:
                self._attempts.record(report)
        self._attempts.set_fenced(kept.fenced, now)
        self._attempts.give_way(now)
        self.expect(self.eviction)
        if self.leaving:
            self.leave()

    def keeper_lost(self) -> None:
        self._keeper_id = ""
        self._convoys.abandon()
        self._reconnect("the keeper died")

    def keeper_answers(self, answers: bool) -> None:
        """The node cannot vouch for its tasks without the keeper, so it lets the lease run out."""
        if not (answers or self._keeper_silent):
            self._reconnect("the keeper does not answer")
        self._keeper_silent = not answers

    def resize(self, millicores: int, memory_bytes: int, now: float) -> None:
        capacity = self._attempts.capacity
        capacity.millicores, capacity.memory_bytes = millicores, memory_bytes
        self._attempts.give_way(now)

    def hello(self, machine: Hello, now: float) -> Hello:
        """Add what the node holds to the shell's description of its `machine`."""
        self.connected = False
        self._lease.send_hello(now)
        self._withdrawal = 0
        held = [*self._attempts.live, *self._attempts.ended]
        self._attempts.unreported, self._attempts.news_due = dict.fromkeys(held), -math.inf
        return replace(
            machine,
            keeper_id=self._keeper_id,
            incarnation=self.incarnation,
            attempts=[*held, *self._convoys.followers],
            leaving=self.leaving,
        )

    def welcome(self, welcome: Welcome, now: float) -> None:
        if welcome.incarnation != self.incarnation:
            if self.live:
                self._disown(now)
                return
            self._attempts.forget_all()
            self.incarnation, self._epoch = welcome.incarnation, 0
        if not self._accept_epoch(welcome.orders.epoch):
            return
        if not self._lease.grant(welcome.lease_seconds, now):
            self._reconnect("the server took longer to answer than the lease lasts")
            return
        self.connected = True
        self._apply(welcome.orders, now)
        self._attempts.set_fenced(False, now)
        self._renew(reconciled=True)

    def obey(self, orders: Orders, now: float) -> None:
        self._check_lease(now)
        if self.connected and self._accept_epoch(orders.epoch):
            if self._lease.acknowledge(orders.acknowledged):
                self._renew(reconciled=False)
            if orders.acknowledged >= self._withdrawal:
                self._withdrawal = 0
            self._apply(orders, now)

    def disconnect(self) -> None:
        self.connected = False

    def report(self, now: float) -> Report:
        """The next report to send. If not all results fit in it, `has_news` stays true."""
        entries, size = [], 0
        for attempt_id in self._attempts.unreported if self.has_news else ():
            # Without its successor, a result would show a convoy's place as free.
            if size >= _MAX_REPORT_BYTES and attempt_id not in self._attempts.live:
                continue
            entry = self._attempts.report_on(attempt_id, now)
            entries.append(entry)
            size += _ENTRY_BYTES + len(entry.save_failure)
            size += len(entry.saved.needs) if entry.saved else 0
            if ending := entry.ending:
                size += len(ending.detail.encode()) + len(ending.stdout_tail + ending.stderr_tail)
        for entry in entries:
            self._attempts.reported(entry.attempt)
        gone = self.leaving and not self.live and not self.has_news
        sequence = self._lease.send_report(now)
        return Report(sequence=sequence, attempts=entries, leaving=gone, emptying=self.leaving)

    def inputs_ready(self, attempt_id: int) -> None:
        attempt = self._attempts.live.get(attempt_id)
        if attempt and attempt.phase is Phase.FETCHING:
            attempt.phase = Phase.WAITING

    def started(self, attempt_id: int, now: float) -> None:
        if attempt := self._attempts.live.get(attempt_id):
            attempt.phase = Phase.RUNNING
            attempt.clock(now, fenced=self._lease.fenced)
            self._attempts.tell(attempt_id, now + BRIEF_SECONDS)

    def waits_for(self, attempt_id: int, path: str) -> None:
        if attempt := self._attempts.live.get(attempt_id):
            attempt.waiting_for = path
            self._attempts.tell(attempt_id)

    def vacate(self, attempt_id: int) -> None:
        """Its processes have ended, so others may have its place while its files wait."""
        if attempt := self._attempts.live.get(attempt_id):
            attempt.holding = attempt.holding.vacated()
            self._attempts.tell(attempt_id)

    def pass_on(self, attempt_id: int, successor: int) -> None:
        """The keeper has given its place to a follower, though its files are still to be sent.

        The RM hears of it when they have been, since it would take both to hold that place.
        """
        if attempt := self._attempts.live.get(attempt_id):
            attempt.holding = attempt.holding.vacated()
            self._attempts.unreported.pop(attempt_id, None)
        if successor in self._convoys.followers:
            self._convoys.promote(successor)

    def saved(self, attempt_id: int, state: SavedState, now: float) -> None:
        self._saves.saved(attempt_id, state, now)

    def save_failed(self, attempt_id: int, why: str, now: float) -> None:
        self._saves.failed(attempt_id, why, now)

    def measured(self, attempt_id: int, usage: AttemptUsage, now: float) -> None:
        attempt = self._attempts.live.get(attempt_id)
        if attempt and attempt.measure(usage, now):
            self._attempts.tell(attempt_id, now + _USAGE_NEWS_SECONDS)

    def ended(
        self,
        attempt_id: int,
        ending: Ending,
        run_seconds: float = 0.0,
        usage: AttemptUsage | None = None,
        successor: int | None = None,
        *,
        spoiled: bool = False,
    ) -> None:
        """A task is `spoiled` if it had to be killed in its grace, or ran on after its dump."""
        if attempt := self._attempts.live.get(attempt_id):
            attempt.usage = usage or attempt.usage
            if attempt.holding.departure:
                self._saves.ended(attempt, ending, run_seconds, spoiled=spoiled)
            else:
                # A successor says when the RM must hear of both.
                due = math.inf if successor else -math.inf
                self._attempts.end(attempt, ending, run_seconds, due)
        elif attempt_id in self._convoys.followers:
            self._convoys.returned(attempt_id, ending)
        if successor in self._convoys.followers:
            self._convoys.promote(successor)

    def lease_ended(self, now: float) -> None:
        """By our clock, or by the keeper's word if a renewal reached it too late."""
        self._lease.fenced = True
        self._attempts.set_fenced(True, min(now, self._lease.until))
        if self.connected:
            self._reconnect("the lease ran out")

    def expect(self, eviction: Eviction | None) -> None:
        """None takes tasks again. Those that were warned still stop, as the RM was promised."""
        if self.eviction and eviction is None:
            self._withdrawal = self._lease.next_sequence
        self.eviction = eviction
        if eviction is None:
            return
        for attempt in list(self._attempts.live.values()):
            self._give_notice(attempt, eviction)

    def leave(self) -> None:
        self.leaving = True
        for attempt in list(self._attempts.live.values()):
            self._attempts.evict(attempt, _LEFT)

    def settle(self, now: float) -> list[Instruction]:
        """Call this after each batch of events, and now and then when there are none."""
        self._check_lease(now)
        for attempt in self._convoys.take_up_successors(now):
            self._catch_up(attempt, now)
        self._saves.settle(now, self.eviction, leaving=self.leaving, connected=self.connected)
        if self._disowning and not self.live:
            self._attempts.forget_all()
            self._disowning = False
        if self._keeper_id and not self._lease.fenced:
            if not self.connected:
                self._attempts.lift_shrink_holds(now)
            self.crowded = self._attempts.start_what_fits(self._max_processes)
        closed = "the node takes no more tasks" if self._closed else None
        self._convoys.settle(now, closed if self.connected else "the node lost its connection")
        instructions = self._outbox.copy()
        self._outbox.clear()
        return instructions

    def validate(self) -> None:
        self._attempts.validate()
        self._convoys.validate()
        assert self._attempts.fenced == self._lease.fenced
        assert not (self.connected and self._lease.fenced)

    @property
    def _closed(self) -> bool:
        return bool(self.leaving or self.eviction or self._withdrawal or self.keeper_is_outdated)

    def _apply(self, orders: Orders, now: float) -> None:
        self._attempts.forget(orders.forget)
        for attempt_id in self._convoys.stop(orders.stop):
            if attempt_id in orders.requeue:
                self._attempts.requeue(attempt_id)
            else:
                self._saves.cancel(attempt_id, now)
        for order in orders.signals:
            if (attempt := self._attempts.live.get(order.attempt)) and attempt.spawned:
                self._outbox.append(SignalAttempt(order))
        if orders.holds:
            self._convoys.pass_on_suspensions(orders.holds, now)
            self._attempts.apply_holds(orders.holds, now)
        if orders.launches:
            room = Room(-1, -1, {}) if self._closed else self._attempts.room()
            for launch in orders.launches:
                if launch.follows:
                    self._convoys.arrive(launch)
                else:
                    self._attempts.admit(launch, room)
        for attempt_id, priority in orders.priorities.items():
            self._attempts.set_priority(attempt_id, priority)
        self._convoys.reprioritise(orders.priorities)
        self._convoys.recall(orders.recall, "the server called it back")
        for attempt_id, seconds in orders.time_limits.items():
            self._attempts.set_time_limit(attempt_id, seconds if seconds < math.inf else None)

    def _catch_up(self, attempt: HeldAttempt, now: float) -> None:
        """Do to a successor what was done to the node while the keeper was starting it."""
        if self._disowning:
            self._attempts.stop(attempt.id)
        elif self.leaving:
            self._attempts.evict(attempt, _LEFT)
        elif self.eviction:
            self._give_notice(attempt, self.eviction)
        self._attempts.give_way(now)

    def _give_notice(self, attempt: HeldAttempt, eviction: Eviction) -> None:
        """One that can save itself, or be saved, gains nothing by waiting for the deadline."""
        if attempt.spawned and not attempt.holding.terms:
            self._outbox.append(WarnAttempt(attempt.id, eviction))
        else:
            self._attempts.evict(attempt, eviction.reason)

    def _disown(self, now: float) -> None:
        """The old incarnation stays ours until its attempts are gone, so ids never collide."""
        self._disowning = True
        for attempt_id in list(self._attempts.live):
            self._saves.cancel(attempt_id, now)
        self._reconnect("the server has a new journal, so the tasks of the old one are stopped")

    def _accept_epoch(self, epoch: int) -> bool:
        if epoch < self._epoch:
            self._reconnect(f"the server's epoch {epoch} is older than {self._epoch}")
            return False
        self._epoch = epoch
        return True

    def _check_lease(self, now: float) -> None:
        if not self._lease.fenced and now >= self._lease.until:
            self.lease_ended(now)

    def _renew(self, *, reconciled: bool) -> None:
        self._outbox.append(
            RenewLease(self._lease.until, reconciled, self.incarnation, self._epoch)
        )

    def _reconnect(self, reason: str) -> None:
        self.connected = False
        self._outbox.append(Reconnect(reason))
