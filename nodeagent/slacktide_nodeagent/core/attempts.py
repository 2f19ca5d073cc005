"""These are the attempts that a node holds. They get its cores, memory and devices here."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

from slacktide._formats.stage_rules import may_copy
from slacktide._protocol.messages import (
    NO_HOLDS,
    AttemptReport,
    Ending,
    EndKind,
    Hold,
    HoldOrder,
    Holds,
    Launch,
)
from slacktide.spec import Checkpoint
from slacktide_nodeagent.core.attempt import Departure, HeldAttempt, Holding, Phase, Room, terms_of
from slacktide_nodeagent.core.instructions import (
    Fetch,
    ForgetAttempts,
    Instruction,
    Release,
    SetTimeLimit,
    Start,
    StopAttempt,
    UpdateHolding,
)
from slacktide_nodeagent.core.peers import as_peer
from slacktide_scheduler.model.victims import Tenant, seniority, victims

# News that frees nothing waits this long, so a task that ends sooner costs one report and not two.
BRIEF_SECONDS = 0.1
MEMORY_SHRANK = "the node's memory shrank"
REQUEUED = (EndKind.STOPPED, EndKind.EVICTED)
_REMEMBERED_AFTER_FORGET = 10_000


class HeldAttempts:
    def __init__(self, resources: Mapping[str, int], outbox: list[Instruction]) -> None:
        self.capacity = Room(0, 0, dict(resources))
        self.fenced = True
        self.live: dict[int, HeldAttempt] = {}
        self.ended: dict[int, AttemptReport] = {}
        # These two are sets that keep their order.
        self.unreported: dict[int, None] = {}
        self._forgotten: dict[int, None] = {}
        # When the RM must be told of `unreported`.
        self.news_due = math.inf
        self._outbox = outbox

    def room(self) -> Room:
        """What is not promised. Attempts that are being stopped have given theirs up."""
        return self.capacity.without(self._staying())

    def knows(self, attempt_id: int) -> bool:
        return attempt_id in self.live or attempt_id in self.ended or attempt_id in self._forgotten

    def tell(self, attempt_id: int, due: float = -math.inf) -> None:
        self.news_due = min(self.news_due, due) if self.unreported else due
        self.unreported[attempt_id] = None

    def admit(self, launch: Launch, room: Room) -> None:
        if self.knows(launch.attempt):
            return
        if launch.member:
            launch = as_peer(launch)
        template = launch.template
        holding = Holding(
            template.millicores,
            template.memory_bytes,
            launch.stage.resources,
            template.priority,
            launch.revision,
            Holds({Hold.PREEMPT} if launch.suspend else ()),
            exclusive=launch.stage.exclusive,
            terms=terms_of(launch),
            interactive=bool(launch.stage.interactive),
            is_peer=bool(launch.member),
        )
        if lacking := room.lacks(holding):
            ending = Ending(EndKind.NO_ROOM, detail=f"the node no longer has the {lacking} for it")
            self.record(AttemptReport(launch.attempt, revision=launch.revision, ending=ending))
            return
        room.take(holding)
        copies = may_copy(launch.inputs, cache=launch.stage.cache)
        fetches = copies or launch.stage.image or template.has_files or launch.saved
        phase = Phase.FETCHING if fetches else Phase.WAITING
        self.live[launch.attempt] = HeldAttempt(launch.attempt, holding, phase, launch)
        if phase is Phase.FETCHING:
            self._outbox.append(Fetch(launch))
        if launch.suspend:
            self.tell(launch.attempt)

    def start_what_fits(self, max_processes: int) -> bool:
        """Returns whether `max_processes` held one back."""
        waiting = Phase.WAITING
        ready = [a for a in self.live.values() if a.phase is waiting and not a.holding.holds]
        if not ready:
            return False
        spawned = [attempt for attempt in self.live.values() if attempt.spawned]
        idle = self.capacity.without(spawned)
        for attempt in sorted(ready, key=lambda a: seniority(a.holding.priority, a.id)):
            if idle.lacks(attempt.holding):
                continue
            if len(spawned) >= max_processes:
                self._free_a_process(spawned, ready)
                return True
            if attempt.holding.resources:
                attempt.holding = _with_devices(attempt.holding, spawned)
            idle.take(attempt.holding)
            spawned.append(attempt)
            attempt.phase = Phase.STARTING
            assert attempt.launch is not None
            self._outbox.append(Start(attempt.launch, attempt.holding))
        return False

    def apply_holds(self, orders: list[HoldOrder], now: float) -> None:
        """Suspensions come first, since their cores may be meant for those that resume."""
        for order in orders:
            if order.suspend and (attempt := self._addressee(order)):
                holds = attempt.holding.holds | {Hold.PREEMPT}
                self._restate(attempt, now, holds, order.revision)
        spare = self.room().millicores
        for order in orders:
            if not order.suspend and (attempt := self._addressee(order)):
                needed = attempt.holding.millicores if attempt.holding.holds else 0
                if needed <= spare:
                    spare -= needed
                    self._restate(attempt, now, NO_HOLDS, order.revision)
                else:
                    self._restate(attempt, now, Holds({Hold.SHRINK}), order.revision)

    def preempt(self, attempt_id: int, now: float) -> None:
        """With no order of its own, so its revision stays."""
        attempt = self.live.get(attempt_id)
        if attempt and not attempt.stopping:
            holding = attempt.holding
            self._restate(attempt, now, holding.holds | {Hold.PREEMPT}, holding.revision)

    def set_priority(self, attempt_id: int, priority: int) -> None:
        if attempt := self.live.get(attempt_id):
            attempt.holding = replace(attempt.holding, priority=priority)
            if attempt.spawned:
                self._outbox.append(UpdateHolding(attempt.id, attempt.holding))

    def set_time_limit(self, attempt_id: int, seconds: float | None) -> None:
        attempt = self.live.get(attempt_id)
        if attempt and attempt.launch and not attempt.spawned:
            stage = replace(attempt.launch.stage, time_limit_seconds=seconds)
            template = replace(attempt.launch.template, stage=stage)
            attempt.launch = replace(attempt.launch, template=template)
        else:
            # It may be a follower that the keeper has just started.
            self._outbox.append(SetTimeLimit(attempt_id, seconds))

    def give_way(self, now: float) -> None:
        """Bring what is promised back within the capacity."""
        room = self.room()
        if room.millicores >= 0 and room.memory_bytes >= 0:
            return
        tenants = [
            Tenant(a.id, a.holding.priority, a.holding.memory_bytes, a.holding.interactive)
            for a in self._staying()
        ]
        for victim in victims(tenants, self.capacity.memory_bytes):
            self.evict(self.live[victim], MEMORY_SHRANK)
        tenants = [
            Tenant(a.id, a.holding.priority, a.holding.millicores, a.holding.interactive)
            for a in self._staying()
            if not a.holding.holds
        ]
        for victim in victims(tenants, self.capacity.millicores):
            attempt = self.live[victim]
            if attempt.spawned:
                self._restate(attempt, now, Holds({Hold.SHRINK}), attempt.holding.revision)
            else:
                self.evict(attempt, "the node's cores shrank")

    def lift_shrink_holds(self, now: float) -> None:
        frozen = [a for a in self._staying() if a.holding.holds == {Hold.SHRINK}]
        spare = self.room().millicores
        for attempt in sorted(frozen, key=lambda a: (-a.holding.priority, -a.run_seconds(now))):
            if attempt.holding.millicores <= spare:
                spare -= attempt.holding.millicores
                self._restate(attempt, now, NO_HOLDS, attempt.holding.revision)

    def set_fenced(self, fenced: bool, now: float) -> None:
        self.fenced = fenced
        for attempt in self.live.values():
            attempt.clock(now, fenced=fenced)

    def evict(self, attempt: HeldAttempt, detail: str) -> None:
        if attempt.spawned and attempt.holding.terms:
            self._depart(attempt, Departure(EndKind.EVICTED, detail))
        else:
            self._halt(attempt, EndKind.EVICTED if attempt.spawned else EndKind.NO_ROOM, detail)

    def requeue(self, attempt_id: int) -> None:
        attempt = self.live.get(attempt_id)
        if attempt and attempt.spawned and (terms := attempt.holding.terms):
            # The RM may want it gone only because a move is cheap. If not, it will order it again.
            asks_first = terms.at_most_once or not attempt.save_failure
            may_stay = terms.checkpoint is Checkpoint.PROCESS and asks_first
            attempt.signal_at = -math.inf
            self._depart(attempt, Departure(EndKind.STOPPED, may_stay=may_stay))
        else:
            self.stop(attempt_id)

    def stop(self, attempt_id: int) -> None:
        if attempt := self.live.get(attempt_id):
            self._halt(attempt, EndKind.STOPPED, "")
        else:
            never_had = AttemptReport(attempt_id, ending=Ending(EndKind.STOPPED))
            self.record(self.ended.get(attempt_id, never_had))

    def end(
        self, attempt: HeldAttempt, ending: Ending, run_seconds: float, due: float = -math.inf
    ) -> None:
        self.drop(attempt)
        started = attempt.phase is Phase.RUNNING or ending.kind is EndKind.EXITED
        revision = attempt.holding.revision
        report = AttemptReport(
            attempt.id, started, NO_HOLDS, revision, run_seconds, ending, attempt.usage
        )
        report.saved = attempt.holding.saved
        if attempt.save_failure and started and ending.kind in REQUEUED:
            report.save_failure = attempt.save_failure
        self.record(report, due)

    def drop(self, attempt: HeldAttempt) -> None:
        del self.live[attempt.id]
        self.unreported.pop(attempt.id, None)
        self._outbox.append(Release(attempt.id))

    def record(self, report: AttemptReport, due: float = -math.inf) -> None:
        self.ended[report.attempt] = report
        self.tell(report.attempt, due)

    def forget(self, attempt_ids: list[int]) -> None:
        known = [attempt_id for attempt_id in attempt_ids if self.ended.pop(attempt_id, None)]
        for attempt_id in known:
            self.unreported.pop(attempt_id, None)
            self._forgotten[attempt_id] = None
        if len(self._forgotten) > 2 * _REMEMBERED_AFTER_FORGET:
            self._forgotten = dict.fromkeys(list(self._forgotten)[-_REMEMBERED_AFTER_FORGET:])
        if known:
            self._outbox.append(ForgetAttempts(known))

    def forget_all(self) -> None:
        """For a new incarnation, whose attempts may take the same ids."""
        self.forget(list(self.ended))
        self._forgotten.clear()

    def report_on(self, attempt_id: int, now: float) -> AttemptReport:
        attempt = self.live.get(attempt_id)
        if attempt is None:
            return self.ended[attempt_id]
        holds, revision = attempt.holding.holds, attempt.holding.revision
        started, seconds = attempt.phase is Phase.RUNNING, attempt.run_seconds(now)
        report = AttemptReport(
            attempt_id, started, holds, revision, seconds, None, attempt.usage, attempt.waiting_for
        )
        # The image of a process is of no use until the process is dead.
        if attempt.holding.checkpoint is Checkpoint.SELF:
            report.saved = attempt.holding.saved
        if attempt.failure_is_news:
            report.save_failure = attempt.save_failure
        return report

    def reported(self, attempt_id: int) -> None:
        del self.unreported[attempt_id]
        if attempt := self.live.get(attempt_id):
            attempt.failure_is_news = False

    def validate(self) -> None:
        room = self.room()
        assert min(room.millicores, room.memory_bytes) >= 0, room
        assert not self.live.keys() & self.ended.keys()
        assert self.unreported.keys() <= self.live.keys() | self.ended.keys()
        devices = [
            (name, unit)
            for attempt in self.live.values()
            for name, units in attempt.holding.devices.items()
            for unit in units
        ]
        assert len(devices) == len(set(devices)), devices

    def _staying(self) -> list[HeldAttempt]:
        return [attempt for attempt in self.live.values() if not attempt.stopping]

    def _free_a_process(self, spawned: list[HeldAttempt], ready: list[HeldAttempt]) -> None:
        """Give one up if none may ever end.

        The one that waits has the cores of those that are frozen. And two gangs could each wait
        for the other's peer, so the older one goes first.
        """
        members = (a.id for a in ready if a.launch and a.launch.hosts and not a.spawned)
        oldest = min(members, default=math.inf)
        stuck = (a.holding.holds or (a.holding.is_peer and a.id > oldest) for a in spawned)
        if spawned and all(stuck) and not any(a.stopping for a in spawned):
            junior = max(
                spawned, key=lambda a: seniority(a.holding.priority, a.id, a.holding.interactive)
            )
            was = "it was frozen" if junior.holding.holds else "an older task waited"
            self.evict(junior, f"{was}, and the node's open file limit allows no more tasks")

    def _addressee(self, order: HoldOrder) -> HeldAttempt | None:
        """The attempt to apply the order to. It is reported on even if the order is stale."""
        attempt = self.live.get(order.attempt)
        if attempt or order.attempt in self.ended:
            self.tell(order.attempt)
        if attempt and not attempt.stopping and order.revision > attempt.holding.revision:
            return attempt
        return None

    def _restate(self, attempt: HeldAttempt, now: float, holds: Holds, revision: int) -> None:
        attempt.holding = replace(attempt.holding, holds=holds, revision=revision)
        attempt.clock(now, fenced=self.fenced)
        self.tell(attempt.id)
        if attempt.spawned:
            self._outbox.append(UpdateHolding(attempt.id, attempt.holding))

    def _depart(self, attempt: HeldAttempt, departure: Departure) -> None:
        """`Saves.settle` does the rest. The first reason stands, unless only the new one binds."""
        earlier = attempt.holding.departure
        if not attempt.stopping or (earlier and earlier.may_stay and not departure.may_stay):
            attempt.stopping, attempt.failure_is_news = True, False
            attempt.holding = replace(attempt.holding, departure=departure)
            self._outbox.append(UpdateHolding(attempt.id, attempt.holding))

    def _halt(self, attempt: HeldAttempt, kind: EndKind, detail: str) -> None:
        if not attempt.spawned:
            self.end(attempt, Ending(kind, detail=detail), 0.0)
        elif not attempt.stopping:
            attempt.stopping = True
            self._outbox.append(StopAttempt(attempt.id, kind, detail))


def _with_devices(holding: Holding, others: list[HeldAttempt]) -> Holding:
    devices = {}
    for name, amount in holding.resources.items():
        taken = {unit for other in others for unit in other.holding.devices.get(name, ())}
        free = (unit for unit in itertools.count() if unit not in taken)
        devices[name] = list(itertools.islice(free, amount))
    return replace(holding, devices=devices)
