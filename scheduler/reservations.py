"""Keeps a node's cores for a wide task as they come free, while short tasks backfill."""

from collections.abc import Container, Iterator
from itertools import islice
from typing import NamedTuple

from scheduler.nodes import Mask, Node, NodeTable
from scheduler.resources import CORES, Amounts, Shape
from scheduler.settings import Order, Policy
from scheduler.work import Allocation, Request

_NODES_PER_RESERVATION = 10
_NODES_WEIGHED = 64


class Reservation(NamedTuple):
    node: Node
    # A task that waits to start, or a suspended one that waits to resume.
    holder: Request | Allocation
    amounts: Amounts
    # Fixed when it is made, so tasks with false estimates can put the start off only once.
    backfill_until: float


class Reservations:
    def __init__(self, nodes: NodeTable, policy: Policy) -> None:
        self._nodes = nodes
        self._policy = policy
        self.by_holder: dict[Request | Allocation, Reservation] = {}

    def drop_stale(self) -> None:
        for holder, reservation in list(self.by_holder.items()):
            node = reservation.node
            wanted = holder.is_waiting
            if isinstance(holder, Request):
                wanted &= node.name not in holder.refusals.get(None, ())
                wanted &= holder.shape.amounts == reservation.amounts
            if not (wanted and self._can_hold(node, reservation.amounts)):
                del self.by_holder[holder]

    def reserve_start(self, request: Request, usable: Mask, now: float) -> bool:
        """Reserve one of the `usable` nodes, if narrower tasks could pass this one there.

        A starved job takes the place of one that has waited less, and then this returns True.
        """
        job = request.job
        starts_reserved = [r for r in self.by_holder.values() if isinstance(r.holder, Request)]
        firm = [r for r in starts_reserved if not job.has_starved_longer_than(r.holder.job)]
        most = max(1, len(self._nodes.by_name) // _NODES_PER_RESERVATION)
        if sum(r.holder.job.queue is job.queue for r in firm) >= most:
            return False
        if not (usable & (self._nodes.free[CORES] > 0)).any():
            return False
        unreserved = usable & ~self._nodes.mask_of(r.node.slot for r in firm)
        amounts = request.shape.amounts
        starts = {
            node: self._room_at(node, amounts, now)
            for node in islice(self._nodes.among(unreserved), _NODES_WEIGHED)
        }
        if not starts:
            return False
        node = min(starts, key=starts.__getitem__)
        displaced = [r for r in starts_reserved if r.node is node]
        ours = [
            r for r in starts_reserved if r.holder.job.queue is job.queue and r.node is not node
        ]
        if len(ours) >= most:
            displaced.append(next(r for r in reversed(ours) if r not in firm))
        for reservation in displaced:
            del self.by_holder[reservation.holder]
        self.by_holder[request] = Reservation(node, request, amounts, starts[node])
        return bool(displaced)

    def reserve_resume(self, allocation: Allocation, now: float) -> None:
        node, amounts = allocation.node, allocation.shape.cores_only
        if self.is_due(allocation, now) and self._can_hold(node, amounts):
            start = self._room_at(node, amounts, now)
            self.by_holder[allocation] = Reservation(node, allocation, amounts, start)

    def barring(self, request: Request, now: float) -> Iterator[Reservation]:
        """The reservations that keep this request off their nodes."""
        for reservation in self.by_holder.values():
            if request.estimate <= reservation.backfill_until - now:
                continue
            if self._yields_to(request, reservation.holder, now) and not self._leaves_enough(
                request, reservation
            ):
                yield reservation

    def has_untried_holder(self, shape: Shape, tried: Container[Request]) -> bool:
        return any(
            isinstance(holder, Request) and holder.shape == shape and holder not in tried
            for holder in self.by_holder
        )

    def is_nearly_short_enough(self, request: Request, now: float) -> bool:
        """It may not backfill, but another request of the same demand might."""
        return any(
            request.demand.least_seconds <= r.backfill_until - now < request.estimate
            for r in self.by_holder.values()
        )

    def is_overdue(self, allocation: Allocation, now: float) -> bool:
        """It has been frozen for so long that it resumes before anything starts."""
        frozen_for = max(allocation.time_preempted(now), now - allocation.since)
        return frozen_for >= self._policy.immune_after_seconds

    def _yields_to(self, request: Request, holder: Request | Allocation, now: float) -> bool:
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
        """Such as a task with no GPU, beside a reservation that lacks only the GPU."""
        reserved, slot = dict(reservation.amounts), reservation.node.slot
        return all(
            self._nodes.free[resource][slot] - amount >= reserved[resource]
            for resource, amount in request.shape.amounts
            if amount and resource in reserved
        )

    def is_due(self, holder: Request | Allocation, now: float) -> bool:
        waiting_since = holder.waiting_since if isinstance(holder, Request) else holder.since
        return (
            self._policy.order is Order.SHORT_FIRST
            and holder not in self.by_holder
            and now - waiting_since >= self._policy.reserve_after_seconds
        )

    def _can_hold(self, node: Node, amounts: Amounts) -> bool:
        nodes = self._nodes
        return (
            nodes.by_slot[node.slot] is node
            and bool(nodes.open[node.slot])
            and all(nodes.capacity[resource][node.slot] >= amount for resource, amount in amounts)
        )

    def _room_at(self, node: Node, amounts: Amounts, now: float) -> float:
        """When enough of what is on the node should have ended."""
        lacking = {
            resource: amount - int(self._nodes.free[resource][node.slot])
            for resource, amount in amounts
        }
        wait = 0.0
        for allocation in sorted(node.allocations.values(), key=lambda a: a.time_left(now)):
            if max(lacking.values()) <= 0:
                break
            for resource, amount in allocation.held_amounts:
                if lacking.get(resource, 0) > 0:
                    lacking[resource] -= amount
                    wait = allocation.time_left(now)
        return now + wait
