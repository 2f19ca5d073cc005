"""This module keeps a node's cores for a wide task as they come free, while short ones backfill."""

import math
from collections.abc import Callable, Collection, Container, Iterator
from typing import NamedTuple

from slacktide_scheduler.model.nodes import Mask, Node, NodeTable, has_any
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.resources import CORES, Amounts, Shape
from slacktide_scheduler.model.work import Allocation, JobEntry, Request
from slacktide_scheduler.placement.saved import restorers_of_any
from slacktide_scheduler.settings import Policy

_NODES_PER_RESERVATION = 10
_MOST_FOR_A_QUEUE = 16


class Reservation(NamedTuple):
    """A reservation is room on a node that is kept for one task as it comes free."""

    node: Node
    # A task that waits to start, or a suspended one that waits to resume.
    holder: Request | Allocation
    amounts: Amounts
    # Fixed when it is made, so tasks with false estimates can put the start off only once.
    backfill_until: float


class NodeReservations:
    def __init__(self, nodes: NodeTable, policy: Policy) -> None:
        self._nodes = nodes
        self._policy = policy
        self.by_holder: dict[Request | Allocation, Reservation] = {}
        self.starts: dict[Request, Reservation] = {}
        self._by_slot: dict[int, dict[Request | Allocation, Reservation]] = {}
        self._unreserved: Mask | None = None
        # It rises whenever one is made or dropped.
        self.version = 0

    def drop(self, holder: Request | Allocation) -> bool:
        """Returns whether the holder had a reservation."""
        if holder not in self.by_holder:
            return False
        self.version += 1
        slot = self.by_holder.pop(holder).node.slot
        if isinstance(holder, Request):
            del self.starts[holder]
        del self._by_slot[slot][holder]
        if not self._by_slot[slot]:
            del self._by_slot[slot]
            self.unreserved()[slot] = True
        return True

    def _add(self, reservation: Reservation) -> None:
        self.version += 1
        holder, slot = reservation.holder, reservation.node.slot
        self.by_holder[holder] = self._by_slot.setdefault(slot, {})[holder] = reservation
        if isinstance(holder, Request):
            self.starts[holder] = reservation
        self.unreserved()[slot] = False

    def drop_stale(self, disturbed: Collection[Node]) -> None:
        """Those to resume are checked only on the `disturbed` nodes."""
        changed, self._nodes.changed = self._nodes.changed, set()
        if not self.by_holder:
            return
        suspects = list(self.starts.values())
        for node in disturbed:
            if node.slot in self._by_slot:
                suspects += self._by_slot[node.slot].values()
        for node, holder, amounts, _ in suspects:
            wanted = holder.is_waiting
            if isinstance(holder, Request):
                wanted &= not holder.refusals or node.name not in holder.refusals.get(None, ())
                wanted &= holder.shape.on_node == amounts
                if holder.saved and not holder.unsaved:
                    here = self._nodes.mask_of([node.slot])
                    wanted &= has_any(restorers_of_any(self._nodes, holder, here))
                if wanted and node not in changed:
                    continue
            if not (wanted and self._can_hold(node, amounts)):
                self.drop(holder)

    def unreserved(self) -> Mask:
        if self._unreserved is None or len(self._unreserved) != len(self._nodes.by_slot):
            self._unreserved = ~self._nodes.mask_of(self._by_slot)
        return self._unreserved

    def ripe(self) -> list[Request]:
        """The holders whose node has the cores for them by now."""
        free_cores = self._nodes.free_cores
        return [
            request
            for request, reservation in self.starts.items()
            if free_cores(reservation.node) >= request.shape.millicores
        ]

    def may_reserve(self, request: Request, now: float) -> bool:
        """It has waited long enough, and its queue has a reservation to spare."""
        job, firm = request.job, 0
        for holder in self.starts:
            firm += holder.job.queue is job.queue and not job.has_starved_longer_than(holder.job)
        return (not firm or firm < self._most_for_a_queue) and self.is_due(request, now)

    def has_one_to_spare(self, job: JobEntry) -> bool:
        """Whether its queue may reserve another node."""
        return [h.job.queue for h in self.starts].count(job.queue) < self._most_for_a_queue

    def latest_claim(self, queue: Queue) -> float:
        """No job of the queue that began to wait after this time may reserve a node."""
        latest, held = -math.inf, 0
        for holder in self.starts:
            if (job := holder.job).queue is queue:
                latest, held = max(latest, job.waiting_since if job.starved else math.inf), held + 1
        return latest if held and held >= self._most_for_a_queue else math.inf

    @property
    def has_exclusive_holder(self) -> bool:
        """Such a holder needs its turn, to give up a node that it can no longer afford."""
        return bool(self.starts) and any(holder.shape.exclusive for holder in self.starts)

    @property
    def _most_for_a_queue(self) -> int:
        most = len(self._nodes.by_name) // _NODES_PER_RESERVATION
        return min(most, _MOST_FOR_A_QUEUE) if most else 1

    def nodes_to_reserve(self, request: Request, usable: Mask) -> list[Node]:
        """Those that `reserve_start` chooses among."""
        nodes = self._nodes
        if not has_any(usable & (nodes.free[CORES] > 0)):
            return []
        firm = {r.node for r in self.starts.values() if _is_firm(r, request.job)}
        most = nodes.shortcuts.nodes_to_reserve_among
        first = nodes.at_each(usable.nonzero()[0][: most + len(firm)])
        return [node for node in first if node not in firm][:most]

    def reserve_start(self, request: Request, usable: Mask, now: float) -> bool:
        """Reserve one of the `usable` nodes, if narrower tasks could pass this one there.

        A starved job takes the place of one that has waited less, and then this returns True.
        """
        if not (nodes := self.nodes_to_reserve(request, usable)):
            return False
        job, amounts, starts_reserved = request.job, request.shape.on_node, [*self.starts.values()]
        starts = {node: self._room_at(node, amounts, now) for node in nodes}
        node = min(starts, key=starts.__getitem__)
        displaced = [r for r in starts_reserved if r.node is node]
        ours = [
            r for r in starts_reserved if r.holder.job.queue is job.queue and r.node is not node
        ]
        if len(ours) >= self._most_for_a_queue:
            displaced.append(next(r for r in reversed(ours) if not _is_firm(r, job)))
        for reservation in displaced:
            self.drop(reservation.holder)
        self._add(Reservation(node, request, amounts, starts[node]))
        return bool(displaced)

    def may_reserve_resume(self, allocation: Allocation, now: float) -> bool:
        node = allocation.node
        is_large_enough = node.open and node.millicores >= allocation.shape.millicores
        return is_large_enough and self.is_due(allocation, now)

    def reserve_resume(self, allocation: Allocation, now: float) -> None:
        if self.may_reserve_resume(allocation, now):
            node, amounts = allocation.node, allocation.shape.cores_only
            start = self._room_at(node, amounts, now)
            self._add(Reservation(node, allocation, amounts, start))

    def barring(self, request: Request, among: Mask, now: float) -> Iterator[Reservation]:
        """The reservations that keep this request off some of these nodes."""
        for slot in (among > self.unreserved()).nonzero()[0].tolist():
            for reservation in self._by_slot[slot].values():
                if (
                    request.estimate > reservation.backfill_until - now
                    and self.yields_to(request, reservation.holder, now)
                    and not self._leaves_enough(request, reservation)
                ):
                    yield reservation

    def has_untried_holder(self, shape: Shape, tried: Container[Request]) -> bool:
        return any(holder.shape == shape and holder not in tried for holder in self.starts)

    def is_nearly_short_enough(self, request: Request, now: float) -> bool:
        """It may not backfill, but another request of the same demand might."""
        for reservation in self.by_holder.values():
            left = reservation.backfill_until - now
            if 0 < left < request.estimate and request.demand.least_seconds <= left:
                return True
        return False

    def is_overdue(self, allocation: Allocation, now: float) -> bool:
        """It has been suspended for so long that it resumes before anything starts."""
        suspended_for = max(allocation.time_preempted(now), now - allocation.since)
        return suspended_for >= self._policy.immune_after_seconds

    def due_and_overdue_at(self, allocation: Allocation, now: float) -> tuple[float, float]:
        """When a suspended task may reserve its cores, and the earliest that it can be overdue."""
        suspended_for = max(allocation.time_preempted(now), now - allocation.since)
        return (
            allocation.since + self._policy.reserve_after_seconds,
            now + self._policy.immune_after_seconds - suspended_for,
        )

    def yields_to(self, request: Request, holder: Request | Allocation, now: float) -> bool:
        job, other = request.job, holder.job
        if holder is request:
            return False
        if isinstance(holder, Allocation):
            pressing, outranked = self.is_overdue(holder, now), job.priority > other.priority
        elif job.has_starved_longer_than(other):
            return False
        else:
            pressing, outranked = other.starved, job.rank > other.rank
        return pressing or not (outranked or job.queue.fill() < 1 <= other.queue.fill())

    def _leaves_enough(self, request: Request, reservation: Reservation) -> bool:
        """Whether the task fits beside what is reserved, as one with no GPU may."""
        (_, millicores), node = reservation.amounts[0], reservation.node
        # Nearly always, the cores decide.
        if self._nodes.free_cores(node) - request.shape.millicores < millicores:
            return False
        reserved, slot, free = dict(reservation.amounts), node.slot, self._nodes.free
        for resource, amount in request.shape.on_node:
            if (
                amount
                and resource in reserved
                and free[resource].item(slot) - amount < reserved[resource]
            ):
                return False
        return True

    def is_due(self, holder: Request | Allocation, now: float) -> bool:
        waiting_since = holder.waiting_since if isinstance(holder, Request) else holder.since
        return (
            self._policy.order.reserves_nodes
            and holder not in self.by_holder
            and now - waiting_since >= self._policy.reserve_after_seconds
        )

    def _can_hold(self, node: Node, amounts: Amounts) -> bool:
        nodes = self._nodes
        return (
            nodes.by_slot[node.slot] is node
            and node.open
            and all(nodes.capacity[name].item(node.slot) >= amount for name, amount in amounts)
        )

    def _room_at(self, node: Node, amounts: Amounts, now: float) -> float:
        return now + seconds_until_room(self._nodes, node, amounts, lambda a: a.time_left(now))


def _is_firm(reservation: Reservation, against: JobEntry) -> bool:
    return not against.has_starved_longer_than(reservation.holder.job)


def seconds_until_room(
    nodes: NodeTable, node: Node, amounts: Amounts, time_left: Callable[[Allocation], float]
) -> float:
    """In how long enough of what is on the node should have ended."""
    lacking = {
        resource: missing
        for resource, amount in amounts
        if (missing := amount - nodes.free[resource].item(node.slot)) > 0
    }
    wait = 0.0
    for allocation in sorted(node.allocations.values(), key=time_left) if lacking else ():
        for resource, amount in allocation.on_node:
            if lacking.get(resource, 0) > 0:
                lacking[resource] -= amount
                wait = time_left(allocation)
        if max(lacking.values()) <= 0:
            break
    return wait
