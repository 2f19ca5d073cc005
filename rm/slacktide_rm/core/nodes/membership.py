"""This is the nodes' membership of the cluster: joining, leases, capacity, draining and leaving."""

import math
from dataclasses import dataclass, field

from slacktide._formats.names import suggestion
from slacktide._formats.units import format_duration
from slacktide._protocol.messages import (
    Capacity,
    EvictionNotice,
    Hello,
    Report,
    SignalOrder,
)
from slacktide._version import __version__
from slacktide.errors import NotFound, Refused, Unreachable
from slacktide.results import NodeState
from slacktide_jobmanager.records import Cause, Reason, StopOrder
from slacktide_rm.core.attempts.live import LiveAttempts
from slacktide_rm.core.deadlines import Deadlines
from slacktide_rm.core.instructions import AddressedOrders
from slacktide_rm.core.nodes.attempt_news import AttemptNews
from slacktide_rm.core.nodes.ends import Endings, announced, plan_end
from slacktide_rm.core.nodes.prospects import Prospects
from slacktide_rm.core.nodes.quarantine import Quarantines
from slacktide_rm.core.records import CapacityChange, Drain, NodeRecord, Snapshot
from slacktide_scheduler.model.nodes import Node
from slacktide_scheduler.placement.locality import InputKey
from slacktide_scheduler.scheduler import Scheduler

# The node counts its lease on its own clock, and needs a moment to freeze its tasks.
_MARGIN_SHARE = 0.1
_LEAST_MARGIN_SECONDS = 1.0
# An answer costs more than the heartbeat, so a lease is renewed once up to this much has gone.
# The wait for the next heartbeat makes that a tenth.
_RENEWAL_SHARE = 0.09
_KEEP_LOST_SECONDS = 86400.0
_EVICTION_MARGIN_SECONDS = 5.0


@dataclass(slots=True, eq=False, repr=False)
class Member:
    """This is a node as the RM knows it: its record, and the state of its connection."""

    record: NodeRecord
    # None while it is lost.
    node: Node | None = None
    # None while it is away.
    connection: int | None = None
    # Of this connection. The record's is the one that would still have whatever was sent.
    keeper_id: str = ""
    # Attempts that were sent, and that the Hello of this connection did not list.
    missing: list[int] = field(default_factory=list)
    # Attempts that were sent before this connection began.
    earlier: list[int] = field(default_factory=list)
    network_load: float = 0.0
    fetched_bytes: int = 0
    remarks: tuple[str, ...] = ()
    # Until then, a heartbeat needs no answer.
    renew_at: float = -math.inf
    # It has connected only to say goodbye, and may be gone before it hears of a launch.
    leaving: bool = False
    # It has begun to leave on this connection, and is saving its tasks.
    emptying: bool = False

    @property
    def listens(self) -> bool:
        return self.connection is not None and not self.leaving

    @property
    def mismatch(self) -> str:
        """An agent of another release keeps its tasks and gets no new ones. This says so."""
        if (version := self.record.version or "unknown") == __version__:
            return ""
        return f"its agent is of release {version}, and must be of the server's, {__version__}"


class Members:
    def __init__(self, scheduler: Scheduler, attempts: LiveAttempts, lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self.by_name: dict[str, Member] = {}
        self.lost_at = Deadlines[str]()
        self.changed: dict[str, NodeRecord | None] = {}
        self.capacity_changes: list[CapacityChange] = []
        self.prospects = Prospects(scheduler, lambda name: self.by_name[name].record)
        self.quarantines = Quarantines(scheduler, attempts, self._save)
        self._endings = Endings(attempts, self.prospects, self._save)
        self._scheduler = scheduler
        self._attempts = attempts
        self._news = AttemptNews(self, attempts)
        self._emptied_at = Deadlines[str]()
        self._forgotten_at = Deadlines[str]()
        self._orders: dict[str, AddressedOrders] = {}
        self._connections = 0

    @property
    def wake_at(self) -> float:
        return min(
            self.quarantines.wake_at,
            self.lost_at.earliest,
            self._emptied_at.earliest,
            self._endings.due_at.earliest,
            self._forgotten_at.earliest,
        )

    def find(self, name: str) -> Member:
        if name not in self.by_name:
            raise NotFound(f"there is no node {name[:110]!r}{suggestion(name, self.by_name)}")
        return self.by_name[name]

    def state_of(self, member: Member) -> NodeState:
        if member.node is None:
            return NodeState.LOST
        if not member.listens:
            return NodeState.SILENT
        if member.record.closed_by is None and not member.emptying:
            return NodeState.QUARANTINED if member.record.quarantined else NodeState.READY
        busy = member.record.name in self._attempts.by_node
        return NodeState.DRAINING if busy else NodeState.DRAINED

    def restore(self, snapshot: Snapshot, now: float) -> None:
        """Every node begins silent, with a lease that is counted afresh."""
        present = {record.name: record for record in snapshot.nodes if record.lost_at is None}
        recent = {change.node for change in snapshot.capacity}
        quiet = [
            CapacityChange(record.resized_at, name, record.millicores)
            for name, record in present.items()
            if name not in recent
        ]
        for change in sorted(quiet + snapshot.capacity, key=lambda change: change.at):
            node = self._scheduler.nodes.find(change.node)
            if change.millicores is not None:
                node = node or self._scheduler.add_node(change.node)
                self._scheduler.record_cores(node, change.millicores, change.at)
            elif node:
                self._scheduler.remove_node(node, change.at)
        for record in snapshot.nodes:
            member = self.by_name[record.name] = Member(record)
            self.quarantines.restore(record, now)
            if record.lost_at is not None:
                self._plan_to_forget(record)
                continue
            node = member.node = self._scheduler.nodes.find(record.name)
            assert node
            self._scheduler.describe_node(node, record.rack, record.labels, record.resources)
            self._scheduler.set_checkpoints(node, not record.checkpoint_obstacle)
            self._scheduler.resize_node(node, record.millicores, record.memory_bytes)
            self._scheduler.raise_peaks(node, record.peak_millicores, record.peak_memory_bytes)
            self._emptied_at.set(record.name, record.drain.deadline if record.drain else None)
            self._endings.follow(record)
            self._go_silent(member, now)

    def join(self, hello: Hello, now: float) -> int:
        """Returns the number of this connection, which supersedes any earlier one of the node."""
        member = self.by_name.get(hello.name) or Member(NodeRecord(hello.name))
        self._check_name_is_free(member, hello, now)
        self.by_name[hello.name] = member
        record = member.record
        record.node_id, member.keeper_id = hello.node_id, hello.keeper_id
        record.version, record.rack, record.isolation = hello.version, hello.rack, hello.isolation
        record.address = hello.address
        record.labels, record.resources = dict(hello.labels), dict(hello.resources)
        record.lease_seconds, record.lost_at, record.left = self.lease_seconds, None, False
        record.checkpoint_obstacle = member.mismatch or hello.checkpoint_obstacle
        record.own_end = announced(record.own_end, hello.end, now)
        self._endings.follow(record)
        self.changed[hello.name] = record
        is_new = member.node is None
        node = member.node = member.node or self._scheduler.add_node(hello.name)
        self._connections += 1
        member.connection, member.renew_at = self._connections, -math.inf
        member.leaving, member.emptying = hello.leaving, False
        member.remarks = hello.remarks
        self.lost_at.set(hello.name, None)
        self._forgotten_at.set(hello.name, None)
        self._scheduler.describe_node(node, record.rack, record.labels, record.resources)
        self._scheduler.set_checkpoints(node, not record.checkpoint_obstacle)
        self._scheduler.forget_inputs(node)
        self._show_state(member)
        self._take_capacity(member, hello.capacity, now, joining=is_new)
        self._orders[hello.name] = AddressedOrders(
            member.connection, lease_seconds=self.lease_seconds
        )
        self._news.reconcile(member, set(hello.attempts), now)
        self._note_keeper(member)
        # The notice of an outdated Hello says nothing of the attempts that were sent since.
        self._take_fault(member, hello.fault)
        self._take_eviction(member, None if member.missing else hello.eviction, now)
        return member.connection

    def report(self, name: str, connection: int, report: Report, now: float) -> None:
        member = self.by_name.get(name)
        if member is None or member.connection != connection:
            return
        assert member.node
        is_due = report.eviction or member.record.eviction or now >= member.renew_at
        member.fetched_bytes, member.remarks = report.fetched_bytes, report.remarks
        self._take_eviction(member, report.eviction, now)
        self._take_fault(member, report.fault)
        if report.emptying and not member.emptying:
            member.emptying = True
            self._show_state(member)
        if report.capacity:
            self._take_capacity(member, report.capacity, now)
        for key, size in report.inputs:
            self._scheduler.set_input(member.node, InputKey(*key), size)
        self._news.settle_missing(member, now)
        for attempt in report.attempts:
            self._news.take_attempt(member, attempt, now)
        if report.eviction or report.emptying:
            self._news.warn_gangs(name, now)
        self._note_keeper(member)
        if is_due or name in self._orders:
            self._renew(member, report.sequence, now)
        if report.leaving:
            # It has reported all that it had, so these launches crossed its farewell.
            for live in self._attempts.on(name):
                live.sent = live.attempt.started_at is not None
            member.record.left = True
            self.remove(name, f"{name} left the cluster", now)

    def needs_report(self, name: str, now: float) -> bool:
        """If not, a heartbeat that repeats the node's last report would change nothing."""
        member = self.by_name.get(name)
        return member is not None and (
            now >= member.renew_at
            or member.record.eviction is not None
            or member.record.keeper_id != member.keeper_id
        )

    def disconnect(self, name: str, connection: int, now: float) -> None:
        member = self.by_name.get(name)
        if member and member.connection == connection:
            self._orders.pop(name, None)
            self._go_silent(member, now)

    def remove(self, name: str, why: str, now: float) -> None:
        """It is certain that nothing runs there any more, so its tasks are free at once."""
        member = self.find(name)
        if member.node is None:
            return
        for live in self._attempts.on(name):
            self._attempts.lose(live, why, now)
        if member.connection is not None:
            self.orders_for(member).dismiss = True
        self._scheduler.remove_node(member.node, now)
        member.node = member.connection = None
        member.record.lost_at, self.prospects.changed = now, True
        self.changed[name] = member.record
        self.capacity_changes.append(CapacityChange(now, name, None))
        self.lost_at.set(name, None)
        self._plan_to_forget(member.record)

    def forget(self, name: str, now: float) -> None:
        """Its machine has been deleted. The next step takes it off the list."""
        if self.find(name).connection is not None:
            raise Refused(f"{name} is still connected, so its tasks may still be running")
        self.remove(name, f"{name} was deleted", now)
        self._forgotten_at.set(name, now)

    def drain(self, name: str, drain: Drain | None) -> None:
        """None lets it take tasks again, even if it was quarantined or given an end."""
        member = self.find(name)
        member.record.drain = drain
        if drain is None:
            member.record.planned_end = None
            self._endings.follow(member.record)
            self.quarantines.lift(member.record)
        self.changed[name] = member.record
        self._emptied_at.set(name, drain.deadline if drain else None)
        self._plan_to_forget(member.record)
        self._show_state(member)

    def drain_at(self, name: str, reason: str, at: float, now: float) -> None:
        """Have it empty and drained by then. This replaces an earlier plan, but lifts no drain."""
        record = self.find(name).record
        record.planned_end = plan_end(reason, at, now)
        self._endings.follow(record)
        self._plan_to_forget(record)
        self._save(record)

    def expire(self, now: float) -> None:
        for name in self.lost_at.pop_due(now):
            record = self.by_name[name].record
            why = f"was silent for longer than its lease of {format_duration(record.lease_seconds)}"
            if record.eviction:
                why = f"went silent after an {record.eviction.reason}"
            self.remove(name, f"{name} {why}", now)
        for name in self._emptied_at.pop_due(now):
            cause = Cause(Reason.DRAIN, f"{name} reached the deadline of its drain")
            for live in self._attempts.on(name):
                if not live.stage.spec.at_most_once or self.prospects.could_move(live):
                    self._attempts.stop(live, StopOrder(cause, requeue=True), now)
        for name in self._endings.due_at.pop_due(now):
            self._endings.review(self.by_name[name].record, now)
        for name in self._forgotten_at.pop_due(now):
            self._endings.due_at.set(name, None)
            self.quarantines.forget(self.by_name[name].record)
            del self.by_name[name]
            self._emptied_at.set(name, None)
            self.changed[name] = None
        self.quarantines.review(now)

    def send_signal(self, name: str, order: SignalOrder) -> bool:
        """A node that is away gets none, since a signal that comes late may do harm."""
        member = self.by_name[name]
        if member.connection is not None:
            self.orders_for(member).signals.append(order)
        return member.connection is not None

    def orders_for(self, member: Member) -> AddressedOrders:
        assert member.connection is not None
        name = member.record.name
        if name not in self._orders:
            self._orders[name] = AddressedOrders(member.connection)
        return self._orders[name]

    def take_orders(self) -> dict[str, AddressedOrders]:
        due = self._attempts.due
        if due.changed or due.reprioritised or due.recalled:
            for name in due.nodes():
                if self.by_name[name].connection is not None:
                    self.orders_for(self.by_name[name])
            due.write(self._orders, lambda name: self.by_name[name].record.address or name)
        orders, self._orders = self._orders, {}
        return orders

    def _renew(self, member: Member, sequence: int, now: float) -> None:
        orders = self.orders_for(member)
        orders.acknowledged = max(orders.acknowledged, sequence)
        # Nodes that joined together must not stay in step.
        spread = 1 - orders.connection % 16 / 32
        member.renew_at = now + member.record.lease_seconds * _RENEWAL_SHARE * spread

    def _check_name_is_free(self, member: Member, hello: Hello, now: float) -> None:
        record, connected = member.record, member.connection is not None
        if record.node_id == hello.node_id:
            if connected and member.keeper_id != hello.keeper_id:
                raise Unreachable(f"the last connection of {hello.name} has not timed out yet")
        elif connected:
            raise Refused(f"a node named {hello.name} is connected already: choose another --name")
        elif hello.name in self._attempts.by_node:
            left = format_duration((self.lost_at.get(hello.name) or now) - now)
            raise Unreachable(
                f"a silent node named {hello.name} keeps its tasks for another {left}"
            )

    def _note_keeper(self, member: Member) -> None:
        """Not while results from the last keeper are due: only the agent has those, and may die."""
        record, unended = member.record, self._attempts.by_id.keys()
        if record.keeper_id != member.keeper_id and unended.isdisjoint(member.earlier):
            record.keeper_id = member.keeper_id
            self.changed[record.name] = record

    def _take_capacity(
        self, member: Member, capacity: Capacity, now: float, *, joining: bool = False
    ) -> None:
        record, node = member.record, member.node
        assert node
        member.network_load = capacity.network_load
        self._scheduler.set_network(node, capacity.network_load, capacity.network_bytes_per_second)
        cores_changed = joining or capacity.millicores != record.millicores
        if not cores_changed and capacity.memory_bytes == record.memory_bytes:
            return
        record.millicores, record.memory_bytes = capacity.millicores, capacity.memory_bytes
        record.peak_millicores = max(record.peak_millicores, record.millicores)
        record.peak_memory_bytes = max(record.peak_memory_bytes, record.memory_bytes)
        self.changed[record.name] = record
        self._scheduler.resize_node(node, record.millicores, record.memory_bytes)
        if cores_changed:
            record.resized_at = now
            self._scheduler.record_cores(node, record.millicores, now)
            self.capacity_changes.append(
                CapacityChange(now, record.name, record.millicores, record.memory_bytes)
            )

    def _take_eviction(self, member: Member, notice: EvictionNotice | None, now: float) -> None:
        record = member.record
        eviction = Drain(notice.reason, now + notice.seconds_left) if notice else None
        # Every report repeats it, and few say anything new.
        if eviction and (known := record.eviction) and eviction.reason == known.reason:
            drift = abs((eviction.deadline or now) - max(known.deadline or now, now))
            eviction = known if drift < _LEAST_MARGIN_SECONDS else eviction
        if eviction != record.eviction:
            record.eviction = eviction
            self.changed[record.name] = record
            self._show_state(member)

    def _take_fault(self, member: Member, reason: str) -> None:
        reason = member.mismatch or reason
        if (fault := Drain(reason) if reason else None) != member.record.fault:
            member.record.fault = fault
            self._save(member.record)

    def _plan_to_forget(self, record: NodeRecord) -> None:
        """A drained node is remembered, or it would take tasks when it came back from repair."""
        lost_at = None if record.drain or record.planned_end else record.lost_at
        self._forgotten_at.set(
            record.name, None if lost_at is None else lost_at + _KEEP_LOST_SECONDS
        )

    def _go_silent(self, member: Member, now: float) -> None:
        member.connection = None
        lease = member.record.lease_seconds
        if math.isfinite(lease):
            margin = max(lease * _MARGIN_SHARE, _LEAST_MARGIN_SECONDS)
            lost_at = now + lease + margin
            if (eviction := member.record.eviction) and eviction.deadline is not None:
                lost_at = min(lost_at, max(eviction.deadline, now) + _EVICTION_MARGIN_SECONDS)
            self.lost_at.set(member.record.name, lost_at)
        self._show_state(member)

    def _save(self, record: NodeRecord) -> None:
        self.changed[record.name] = record
        self._show_state(self.by_name[record.name])

    def _show_state(self, member: Member) -> None:
        self.prospects.changed = True
        if member.node:
            closed = bool(member.record.closed_by or member.record.quarantined or member.emptying)
            self._scheduler.set_node_state(member.node, connected=member.listens, draining=closed)
            end = member.record.end
            self._scheduler.set_end(member.node, end.stops_at if end else None)
