"""This module remembers what cores have done and moves have taken, for placement and patience."""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from slacktide_scheduler.forecast.shrink_rates import Floats, ShrinkRates
from slacktide_scheduler.model.moves import MoveTimes, Saving
from slacktide_scheduler.model.nodes import Column, Node
from slacktide_scheduler.model.work import Request

_DAY_SECONDS = 24 * 3600.0
_MAX_GAPS = 50_000
_NODE_OUTAGES = 20
_POOL_OUTAGES = 200
_MAX_OPEN_SHRINKS = 64
# A node that has not shrunk shows a rate of 0 only once it has been watched for this long.
_LEAST_WATCHED_SECONDS = 3600.0


class Gaps:
    """A gap is the time between two changes of a node's cores. These are the last day's."""

    def __init__(self) -> None:
        self._changes: deque[tuple[float, float, bool]] = deque()
        # Only some placements read the gaps, so they are sorted from the first reading on.
        self._kept_sorted: array[float] | None = None
        self._shrinks = 0

    def add(self, now: float, gap: float, *, shrank: bool) -> None:
        self._changes.append((now, gap, shrank))
        if self._kept_sorted is not None:
            insort(self._kept_sorted, gap)
        self._shrinks += shrank
        self.expire(now)

    def expire(self, now: float) -> None:
        changes = self._changes
        while changes and (changes[0][0] < now - _DAY_SECONDS or len(changes) > _MAX_GAPS):
            _, gap, shrank = changes.popleft()
            if self._kept_sorted is not None:
                del self._kept_sorted[bisect_left(self._kept_sorted, gap)]
            self._shrinks -= shrank

    @property
    def _sorted(self) -> Sequence[float]:
        if self._kept_sorted is None:
            self._kept_sorted = array("d", sorted(gap for _, gap, _ in self._changes))
        return self._kept_sorted

    @property
    def shrink_share(self) -> float:
        return self._shrinks / max(len(self._changes), 1)

    def count_longer(self, seconds: float) -> int:
        return len(self._sorted) - bisect_right(self._sorted, seconds)

    def counts_longer(self, seconds: Floats) -> Column:
        return len(self._sorted) - np.searchsorted(self._sorted, seconds, side="right")


@dataclass(slots=True)
class _NodeHistory:
    millicores: int
    # The shrinks that it has not yet recovered from, as the time and the millicores before.
    # Each began lower than the one before it, and so ends no later.
    open_shrinks: list[tuple[float, int]] = field(default_factory=list)
    outages: list[float] = field(default_factory=list)


class History:
    """This holds the recent changes of all nodes. A restarted RM replays them, oldest first.

    An outage is the time from a shrink until the node again has the cores that it had before.
    """

    def __init__(self) -> None:
        self.shrink_rates = ShrinkRates()
        self.gaps = Gaps()
        # By slot.
        self.changed_at: Floats = np.zeros(0)
        self.pool_outages: list[float] = []
        self._records: dict[Node, _NodeHistory] = {}
        self._move_times = {saving: MoveTimes() for saving in Saving}

    def record(self, node: Node, millicores: int, now: float) -> None:
        """The first call for a node is its joining, and each later one is a change."""
        record = self._records.get(node)
        if record is None:
            self._records[node] = _NodeHistory(millicores)
            self.shrink_rates.join(node.slot, millicores, now)
            if node.slot >= len(self.changed_at):
                self.changed_at = np.pad(self.changed_at, (0, node.slot + 1))
        elif millicores == record.millicores:
            return
        else:
            shrank = millicores < record.millicores
            self.shrink_rates.change(node.slot, record.millicores, millicores, now)
            self.gaps.add(now, now - self.changed_at.item(node.slot), shrank=shrank)
            self._follow_outages(record, millicores, now)
            record.millicores = millicores
        self.changed_at[node.slot] = now

    def forget(self, node: Node, now: float) -> None:
        """Note that the node is gone. Its slot may go to another."""
        if self._records.pop(node, None):
            self.shrink_rates.leave(now)

    def outages(self, node: Node) -> list[float]:
        return self._records[node].outages

    def shrinks_per_day(self, node: Node, now: float) -> float | None:
        """Recent days count most. None while there is too little to tell from."""
        if node not in self._records:
            return None
        shrinks, seconds = self.shrink_rates.shrinks(node.slot, now)
        if not shrinks and seconds < _LEAST_WATCHED_SECONDS:
            return None
        return shrinks / max(seconds, _LEAST_WATCHED_SECONDS) * _DAY_SECONDS

    def move_times_of(self, request: Request) -> tuple[MoveTimes, MoveTimes]:
        """Its own, and those of all tasks that are saved in the same way."""
        request.move_times = request.move_times or MoveTimes()
        return request.move_times, self._move_times[request.saving]

    def move_seconds(self, request: Request) -> float:
        own, common = self.move_times_of(request)
        return own.seconds(common)

    def _follow_outages(self, record: _NodeHistory, millicores: int, now: float) -> None:
        shrinks = record.open_shrinks
        if millicores < record.millicores:
            shrinks.append((now, record.millicores))
            del shrinks[:-_MAX_OPEN_SHRINKS]
            return
        while shrinks and shrinks[-1][1] <= millicores:
            outage = now - shrinks.pop()[0]
            record.outages.append(outage)
            self.pool_outages.append(outage)
        del record.outages[:-_NODE_OUTAGES]
        del self.pool_outages[:-_POOL_OUTAGES]
