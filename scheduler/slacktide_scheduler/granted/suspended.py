"""This module keeps the suspended tasks, and says which of them a pass looks at."""

import heapq
import math

from slacktide_scheduler.model.nodes import Node, NodeTable
from slacktide_scheduler.model.resources import tally
from slacktide_scheduler.model.work import Allocation, Gang

_LOOKS_IN_A_PASS = 4
# Between two looks at one task.
_LEAST_SECONDS, _MOST_SECONDS = 10.0, 120.0


class SuspendedTasks:
    """These are the tasks that are suspended.

    A pass looks at them all or, as a short cut, at those whose node has changed and at a few whose
    time has come.
    """

    def __init__(self, nodes: NodeTable) -> None:
        self.by_id: dict[int, Allocation] = {}
        # Gangs are kept apart, each with how many of its members are suspended.
        self.gangs: dict[Gang, int] = {}
        # Nodes where a reservation to resume may have gone stale. Whoever checks them clears it.
        self.disturbed: set[Node] = set()
        self._nodes = nodes
        self._changed: dict[Node, None] = {}
        # A heap of times and ids, and the ids in it. Some may no longer be suspended.
        self._looks: list[tuple[float, int]] = []
        self._planned: set[int] = set()

    @property
    def next_look(self) -> float:
        return (
            self._looks[0][0]
            if self._looks and self._nodes.shortcuts.samples_suspended
            else math.inf
        )

    def add(self, allocation: Allocation) -> None:
        if allocation.gang:
            tally(self.gangs, allocation.gang, 1)
            return
        self.by_id[allocation.id] = allocation
        allocation.node.suspended[allocation.id] = allocation
        self._changed[allocation.node] = None
        self._plan_look(allocation.id, allocation.since)

    def remove(self, allocation: Allocation) -> None:
        if allocation.gang:
            tally(self.gangs, allocation.gang, -1)
            return
        node = allocation.node
        self.disturbed.add(node)
        del self.by_id[allocation.id], node.suspended[allocation.id]
        if not node.suspended:
            self._changed.pop(node, None)
        if not self.by_id:
            self._looks.clear()
            self._planned.clear()

    def note_change(self, node: Node) -> None:
        """Note that the node may have more room, or be back."""
        if node.suspended:
            self._changed[node] = None
            self.disturbed.add(node)

    def on_changed_nodes(self) -> list[Allocation]:
        if not self._nodes.shortcuts.samples_suspended:
            return list(self.by_id.values())
        return [allocation for node in self._changed for allocation in node.suspended.values()]

    def take_due(self, now: float) -> list[Allocation]:
        """Those that may start over in this pass. Give them back to `end_pass`."""
        if not self._nodes.shortcuts.samples_suspended:
            return list(self.by_id.values())
        due: list[Allocation] = []
        while self._looks and self._looks[0][0] <= now and len(due) < _LOOKS_IN_A_PASS:
            _, attempt = heapq.heappop(self._looks)
            self._planned.remove(attempt)
            if allocation := self.by_id.get(attempt):
                due.append(allocation)
                self.note_change(allocation.node)
        return due

    def end_pass(self, looked_at: list[Allocation], now: float) -> None:
        if not self._nodes.shortcuts.samples_suspended:
            # The looks stay due, for when the cluster has grown.
            if len(self._looks) > 2 * len(self.by_id):
                self._looks = sorted(look for look in self._looks if look[1] in self.by_id)
                self._planned &= self.by_id.keys()
            return
        for allocation in looked_at:
            _, deadline = allocation.patience or (0, now)
            seconds = deadline - now if deadline > now else (now - allocation.since) / 4
            self._plan_look(allocation.id, now + min(max(seconds, _LEAST_SECONDS), _MOST_SECONDS))
        # A task that has room, and that a limit holds back, may resume though its node is the same.
        self._changed = dict.fromkeys(filter(self._has_room, self._changed))

    def _has_room(self, node: Node) -> bool:
        free = self._nodes.free_cores(node) * self._nodes.connected.item(node.slot)
        return any(each.shape.millicores <= free for each in node.suspended.values())

    def _plan_look(self, attempt: int, at: float) -> None:
        if attempt not in self._planned:
            self._planned.add(attempt)
            heapq.heappush(self._looks, (at, attempt))
