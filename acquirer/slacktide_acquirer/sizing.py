"""This module decides how many nodes should be in service. It does no I/O."""

from collections.abc import Collection
from dataclasses import dataclass

from slacktide_acquirer.events import PoolDemand
from slacktide_acquirer.policy import MemberPhase, Pool


@dataclass(slots=True)
class Sizing:
    least: int
    most: int
    grow_after_seconds: float
    _wanted_since: float | None = None

    def size(self, pool: Pool, demand: PoolDemand, idle: Collection[str], now: float) -> int:
        """`idle` names the nodes that have had no work for long enough to be given up.

        It starts from the nodes that there are, not from the last answer. So demand that goes away
        takes its unfilled orders with it, and no busy node is ever the surplus.
        """
        if not demand.nodes:
            self._wanted_since = None
        elif self._wanted_since is None:
            self._wanted_since = now
        serving, outgoing = pool.named(MemberPhase.SERVING), pool.named(MemberPhase.OUTGOING)
        in_service = len(serving) + len(outgoing)
        coming = max(len(pool.named(MemberPhase.JOINING)) - len(outgoing), 0)
        size = in_service + coming
        if self._wanted_since is not None:
            if now >= self._wanted_since + self.grow_after_seconds:
                size = in_service + max(demand.nodes, coming)
        elif not demand.held_by_fraction:
            size -= sum(name in idle for name in (*serving, *outgoing))
        return min(max(size, self.least), self.most)
