"""How long a task that a shrink froze waits for room before it starts over elsewhere."""

import math

from scheduler.history import History
from scheduler.nodes import NodeTable
from scheduler.work import Allocation


class Patience:
    def __init__(self, nodes: NodeTable, history: History) -> None:
        self._nodes = nodes
        self._history = history

    def deadline(self, allocation: Allocation, now: float) -> float:
        """When to give up on it. Each pass asks afresh."""
        return math.inf
