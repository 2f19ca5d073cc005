"""The fleet carries out the policy's plan against a provider that may fail. It does no I/O.

A node is a member of the pool, and counts against the maximum, from before its create is called
until a listing that was begun after its delete no longer shows it.
"""

import dataclasses
import math
from collections.abc import Mapping

from slacktide_acquirer.calls import Backoff, Calls
from slacktide_acquirer.config import Settings
from slacktide_acquirer.events import (
    AcquirerSteps,
    CallFailure,
    ClusterView,
    Listing,
    Note,
    Outcome,
    PoolDemand,
    ProviderCall,
    Verb,
)
from slacktide_acquirer.policy import MemberPhase, PoolPlan, Sighting
from slacktide_acquirer.sizing import Sizing
from slacktide_acquirer.state import AcquirerState, Machine, ProvidedNode

_KINDS_KEPT = 8
# Well past the time that the RM takes to notice a connection that has died.
_LINGER_SECONDS = 60.0
_LIST = ProviderCall(Verb.LIST)


class Fleet:
    def __init__(self, settings: Settings, state: AcquirerState) -> None:
        self.state = state
        self.calls = Calls()
        self.notes: list[Note] = []
        self._settings = settings
        self._members = state.pool.members
        self._sizing = Sizing(*settings.bounds, settings.grow_after)
        self._view: ClusterView | None = None
        self._releasing = False
        self._creating = Backoff(settings.retry_after)
        self._listing = Backoff(settings.retry_after)
        # Each node for which a delete has been tried.
        self._deleting: dict[str, Backoff] = {}
        self._listed_at = -math.inf
        self._list_is_due = True
        # The nodes that the listing under way can speak for, and those of them that were deleted.
        self._settled: set[str] = set()
        self._deleted: set[str] = set()

    @property
    def kinds(self) -> list[ProvidedNode]:
        """What new nodes offer: as the latest have proved, or else as the settings say."""
        node = self._settings.node
        declared = ProvidedNode(node.cores or 0, node.memory or 0, node.resources, node.labels)
        return list(self.state.kinds.values()) or ([declared] if node.cores else [])

    @property
    def knows_provider(self) -> bool:
        return self._listed_at > -math.inf and not self._listing.failures

    def release_all(self) -> None:
        self._releasing = True

    def step(self, view: ClusterView | None, now: float) -> AcquirerSteps:
        """With no `view` the RM is away. Nodes are then neither judged nor asked for."""
        self.state.now = now
        plan = self._decide(view, now)
        self._view = view
        self._delete_spent(now)
        self._list_if_due(now)
        self._create(plan.acquire, now)
        gone = [name for name, m in self.state.machines.items() if m.gone_at is not None]
        return AcquirerSteps(self.calls.take_new(), plan.drain, gone if view else ())

    def rehearse(self, view: ClusterView | None, listing: Listing, now: float) -> PoolPlan:
        """What a fleet that had been running would plan. It makes no call."""
        self._view, self._settled = view, set(self.state.alive())
        self._listed(listing, now)
        return self._decide(view, now)

    def finished(self, call: ProviderCall, outcome: Outcome, now: float) -> None:
        self.calls.running.remove(call)
        if isinstance(outcome, CallFailure):
            self.state.problems[call.verb] = outcome.cause
            self._warn(f"{call.verb} failed", node=call.node or None, cause=outcome.cause)
        else:
            self.state.problems.pop(call.verb, None)
        if call.verb is Verb.CREATE:
            self._created(call.node, outcome, now)
        elif call.verb is Verb.DELETE:
            # Whatever it says: some return early, and some fail because there is nothing to do.
            self._deleting.setdefault(call.node, Backoff(self._settings.retry_after)).fail(now)
            self._list_is_due = True
        elif isinstance(outcome, Listing):
            self._listed(outcome, now)
        else:
            self._listing.fail(now)
            self._list_is_due = True

    def forgotten(self, name: str) -> None:
        """The RM knows that the node is deleted."""
        state = self.state
        machine = state.machines.pop(name)
        state.node_seconds += machine.seconds(state.now)
        state.useful_core_seconds += machine.useful_core_seconds
        state.pool.released(name)

    def _decide(self, view: ClusterView | None, now: float) -> PoolPlan:
        if view:
            self._take_in(view, now)
        if self._releasing:
            self.state.size = 0
            for name, member in self._members.items():
                # A delete now would come before the machine, and miss it.
                if not self._may_yet_appear(name, now):
                    member.phase = MemberPhase.SPENT
        return self._plan(view, now) if view and not self._releasing else PoolPlan(0, {}, ())

    def in_doubt(self, now: float) -> list[str]:
        return [name for name in self.state.alive() if self._may_yet_appear(name, now)]

    def _may_yet_appear(self, name: str, now: float) -> bool:
        machine, settings = self.state.machines[name], self._settings
        due = machine.requested_at + settings.provider_timeout + settings.join_timeout
        is_joining = self._members[name].phase is MemberPhase.JOINING
        return is_joining and not machine.exists and now < due

    def _plan(self, view: ClusterView, now: float) -> PoolPlan:
        pool, settings = self.state.pool, self._settings
        for name in pool.named(MemberPhase.JOINING):
            # The time to join runs only while there is a machine to join, and an RM to be joined.
            if self._view is None or self.calls.is_busy_with(name):
                self._members[name].since = now
        idle = {
            name
            for name, machine in self.state.machines.items()
            if machine.busy_at is not None and now - machine.busy_at > settings.release_idle_after
        }
        size = self._resize(view.demand, idle, now)
        before = {name: member.phase for name, member in self._members.items()}
        plan = pool.plan(settings.for_policy(size), self._sightings(view, idle), now)
        for name, member in self._members.items():
            if member.phase is not before[name]:
                if name in view.nodes and view.nodes[name].sighting.quarantined:
                    self._warn("node quarantined", node=name, cause="its tasks keep failing")
                self._moved(name, before[name], now)
        if len(pool.named(MemberPhase.SERVING)) >= size:
            for step in (Verb.CREATE, "join"):
                self.state.problems.pop(step, None)
        return plan

    def _resize(self, demand: PoolDemand, idle: set[str], now: float) -> int:
        pool = self.state.pool
        size = self._sizing.size(pool, demand, idle, now)
        if size != self.state.size:
            self._note("target changed", nodes=size, waiting_tasks=demand.tasks)
        self.state.size = size
        if size < len(pool.named(MemberPhase.SERVING, MemberPhase.OUTGOING)):
            # Or a busy node that awaits its replacement would go in place of an idle one.
            for name in pool.named(MemberPhase.OUTGOING):
                if name not in idle:
                    self._members[name].phase = MemberPhase.SERVING
        return size

    def _take_in(self, view: ClusterView, now: float) -> None:
        state = self.state
        for change in view.changes:
            state.pool.observe(change.node, change.millicores, now - change.seconds_ago)
        state.sequence = view.sequence
        for name, machine in state.machines.items():
            if (node := view.nodes.get(name)) is None:
                continue
            if node.connected and now > (machine.gone_at or math.inf) + _LINGER_SECONDS:
                machine.gone_at = None
                self._warn("node still connected", node=name, cause="the listing leaves it out")
            # Short tasks may come and go between two looks.
            worked = node.useful_core_seconds > machine.useful_core_seconds
            if node.connected and (machine.busy_at is None or name in state.kinds):
                state.kinds[name] = node.kind
            if machine.busy_at is None or node.sighting.tasks or worked or self._view is None:
                machine.busy_at = now
            machine.exists = True
            machine.useful_core_seconds = max(machine.useful_core_seconds, node.useful_core_seconds)
        state.kinds = dict(list(state.kinds.items())[-_KINDS_KEPT:])

    def _sightings(self, view: ClusterView, idle: set[str]) -> Mapping[str, Sighting]:
        """A node in service counts as busy until it has been idle for long enough."""
        seen = {name: node.sighting for name, node in view.nodes.items()}
        for name in self.state.pool.named(
            MemberPhase.JOINING, MemberPhase.SERVING, MemberPhase.OUTGOING
        ):
            if name in seen and name not in idle:
                seen[name] = dataclasses.replace(seen[name], tasks=max(seen[name].tasks, 1))
        return seen

    def _moved(self, name: str, before: MemberPhase, now: float) -> None:
        member = self._members[name]
        if before is MemberPhase.JOINING and member.record:
            self._creating.clear()
            self.state.problems.pop("join", None)
        if member.phase is not MemberPhase.SPENT or before is MemberPhase.DRAINING:
            self._note(f"node {member.phase}", node=name)
        elif before is MemberPhase.JOINING:
            self._did_not_join(name, "it did not reach the server within join_timeout", now)
        else:
            self._warn("node given up", node=name, cause="the server has lost it")

    def _did_not_join(self, name: str, cause: str, now: float) -> None:
        self._creating.fail(now)
        self._members[name].phase = MemberPhase.SPENT
        self.state.problems["join"] = f"{name}: {cause}"
        self._warn("node never joined", node=name, cause=cause)

    def _give_up(self, name: str, cause: str) -> None:
        if self._members[name].phase is not MemberPhase.SPENT:
            self._members[name].phase = MemberPhase.SPENT
            self._warn("node given up", node=name, cause=cause)

    def _create(self, wanted: int, now: float) -> None:
        """Never without a listing, which would show a node that came late."""
        if not self.knows_provider or now < self._creating.until:
            return
        room = self.calls.room_for(Verb.CREATE)
        if self._creating.failures:
            room = 1 - self.calls.count(Verb.CREATE)
        for _ in range(min(wanted, room)):
            self.state.serial += 1
            name = f"{self.state.prefix}-{self.state.serial}"
            self._enrol(name, now)
            self.calls.begin(ProviderCall(Verb.CREATE, name))
            self._note("node requested", node=name)

    def _enrol(self, name: str, now: float) -> None:
        self.state.pool.requested(name, now)
        self.state.machines[name] = Machine(now)

    def _created(self, name: str, outcome: Outcome, now: float) -> None:
        member = self._members[name]
        if not isinstance(outcome, CallFailure):
            self.state.machines[name].exists = True
            self._list_is_due = True
            return
        self._creating.fail(now)
        # One in doubt keeps its place for as long as it may take to join.
        if member.phase is MemberPhase.JOINING and not outcome.in_doubt:
            member.phase = MemberPhase.SPENT

    def _delete_spent(self, now: float) -> None:
        for name in self.state.pool.named(MemberPhase.SPENT):
            tried = self._deleting.get(name)
            awaits_listing = self._list_is_due or _LIST in self.calls.running
            if tried and (now < tried.until or (awaits_listing and not self._listing.failures)):
                continue
            is_there = self.state.machines[name].gone_at is None
            if is_there and self.calls.room_for(Verb.DELETE) and not self.calls.is_busy_with(name):
                self.calls.begin(ProviderCall(Verb.DELETE, name))

    def _list_if_due(self, now: float) -> None:
        if _LIST in self.calls.running or now < self._listing.until:
            return
        every, alive = self._settings.list_every, self.state.alive()
        if self._view and not all(map(self._is_connected, alive)):
            every = min(every, self._settings.poll_every)
        if self._list_is_due or now >= self._listed_at + every:
            self._list_is_due = False
            self._settled = {name for name in alive if not self.calls.is_busy_with(name)}
            self._deleted = self._settled & self._deleting.keys()
            self.calls.begin(_LIST)

    def _listed(self, listing: Listing, now: float) -> None:
        self._listing.clear()
        self._listed_at = now
        for name in sorted(listing.names):
            if (serial := self.state.serial_of(name)) is not None:
                self._found(name, serial, now)
        for name in sorted(self._settled):
            machine = self.state.machines[name]
            if name not in listing.names and name in self._deleted:
                self._confirm_deleted(name, now)
            elif name in listing.stopped:
                self._ended(name, f"its agent has ended: {listing.stopped[name]}", now)
            elif name not in listing.names and machine.listed:
                self._ended(name, "the provider no longer has it", now)

    def _found(self, name: str, serial: int, now: float) -> None:
        if name not in self.state.machines:
            self.state.serial = max(self.state.serial, serial)
            self._enrol(name, now)
            self._give_up(name, "it appeared after it had been given up")
        machine = self.state.machines[name]
        machine.exists = machine.listed = True
        machine.gone_at = None

    def _confirm_deleted(self, name: str, now: float) -> None:
        if not self.calls.is_busy_with(name):
            self.state.machines[name].gone_at = now
            self.state.problems.pop(Verb.DELETE, None)
            del self._deleting[name]
            self._note("node deleted", node=name)

    def _ended(self, name: str, cause: str, now: float) -> None:
        """A listing can be wrong, so the RM must miss the node too. It is deleted all the same."""
        if self._view is None or self._is_connected(name):
            return
        if self._members[name].phase is MemberPhase.JOINING:
            self._did_not_join(name, cause, now)
        else:
            self._give_up(name, cause)

    def _is_connected(self, name: str) -> bool:
        node = self._view.nodes.get(name) if self._view else None
        return node is not None and node.connected

    def _note(self, event: str, **fields: object) -> None:
        self.notes.append(Note(event, fields))

    def _warn(self, event: str, **fields: object) -> None:
        self.notes.append(Note(event, fields, warning=True))
