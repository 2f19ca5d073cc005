"""This module keeps nodes for gangs as they come free, while short work fills them.

A gang holds nothing while it gathers, and a task gives way to a gathering only by a rule that
cannot hold both ways. So two gangs never wait for each other.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

from slacktide_scheduler.granted.node_reservations import NodeReservations
from slacktide_scheduler.model.nodes import Column, Mask, NodeTable
from slacktide_scheduler.model.resources import Amounts
from slacktide_scheduler.model.work import Allocation, Gang, Request
from slacktide_scheduler.settings import Policy
from slacktide_scheduler.waiting.gangs import claim


class Gathering(NamedTuple):
    """A gathering is room on several nodes that is kept for one gang."""

    # A gang that waits to start, or a member of one that waits to resume or is moving.
    holder: Request | Allocation
    slots: Column
    # On each node.
    amounts: Amounts
    # When all the nodes should be ready. Work that ends before may use them.
    backfill_until: float


class Gatherings:
    def __init__(self, nodes: NodeTable, reservations: NodeReservations, policy: Policy) -> None:
        self._nodes = nodes
        self._reservations = reservations
        self._policy = policy
        self.by_holder: dict[Request | Gang, Gathering] = {}

    def drop_stale(self) -> None:
        self.by_holder = {
            holder: gathering
            for holder, gathering in self.by_holder.items()
            if gathering.holder.is_waiting
            or (isinstance(holder, Gang) and holder.is_ending and holder.held)
        }

    def slots(self) -> Mask:
        """All the nodes on which anything is kept."""
        mask = self._nodes.mask_of(())
        for gathering in self.by_holder.values():
            mask[gathering.slots] = True
        return mask

    def beside(self, request: Request, among: Mask, now: float) -> Mask:
        """Leave out the nodes that are kept against this request."""
        for _, slots in self.barring(request, among, now):
            among = among.copy()
            among[slots] = False
        return among

    def not_kept_against(self, request: Request, among: Mask, now: float) -> Mask:
        """Those on which it may reserve room, however short it is."""
        for holder, slots, _, _ in self.by_holder.values():
            if isinstance(holder, Request) and self.yields(request, holder, now):
                among = among & ~self._nodes.mask_of(slots)
        return among

    def barring(
        self, request: Request, among: Mask, now: float
    ) -> Iterator[tuple[Gathering, Column]]:
        """The gatherings that keep it off some of these nodes, each with those nodes."""
        for gathering in self.by_holder.values():
            # A default estimate is no reason to risk keeping a gang frozen.
            is_trusted = request.estimate_known or isinstance(gathering.holder, Request)
            if is_trusted and request.estimate <= gathering.backfill_until - now:
                continue
            slots = gathering.slots[among[gathering.slots]]
            if len(slots) and self.yields(request, gathering.holder, now):
                kept, lacking = dict(gathering.amounts), slots < 0
                for resource, amount in request.shape.on_node:
                    if amount and resource in kept:
                        lacking |= self._nodes.free[resource][slots] < amount + kept[resource]
                if lacking.any():
                    yield gathering, slots[lacking]

    def yields(self, request: Request, holder: Request | Allocation, now: float) -> bool:
        if isinstance(holder, Request):
            if request.nodes > 1:
                return claim(holder, self._policy, now) < claim(request, self._policy, now)
            if now - holder.waiting_since < self._policy.reserve_after_seconds:
                return False
        return self._reservations.yields_to(request, holder, now)

    def may_spare_its_like(self, request: Request, tried: Container[Request], now: float) -> bool:
        """Whether a later request of the same demand might get nodes that this one did not."""
        demand = request.demand
        return any(
            demand.least_seconds <= gathering.backfill_until - now < request.estimate
            or (
                not request.estimate_known
                and isinstance(holder, Gang)
                and demand.least_seconds <= gathering.backfill_until - now
            )
            or (
                isinstance(holder, Request)
                and holder is not request
                and holder not in tried
                and holder.demand == demand
            )
            for holder, gathering in self.by_holder.items()
        )
