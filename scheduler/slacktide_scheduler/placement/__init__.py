"""A placement decides where a task goes, and whether it waits for a better node."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from slacktide_scheduler.forecast.history import History
from slacktide_scheduler.model.nodes import Mask, Node, NodeTable
from slacktide_scheduler.model.work import Request, WeighedNode


class Choice(NamedTuple):
    """A choice is the node that a placement picked for one task."""

    node: Node
    # The node is busy, and worth waiting for. Its place is booked for the rest of the pass.
    wait: bool = False
    # The chance that no shrink hits the task there.
    chance: float | None = None
    candidates: tuple[WeighedNode, ...] = ()
    # How much later shrinks are expected to make it end there.
    loss_seconds: float = 0.0


class Run(NamedTuple):
    """A run is the free places for several tasks. Each field of `Choice` is a column here."""

    nodes: Sequence[Node]
    chances: Sequence[float | None]
    candidates: Sequence[tuple[WeighedNode, ...]]
    losses: Sequence[float]

    @classmethod
    def of(cls, choice: Choice) -> "Run":
        return cls([choice.node], [choice.chance], [choice.candidates], [choice.loss_seconds])

    def first(self) -> Choice:
        return Choice(self.nodes[0], False, self.chances[0], self.candidates[0], self.losses[0])


class Placement(Protocol):
    def begin_pass(self, now: float) -> None: ...

    def choose(self, request: Request, room: Mask, busy: Mask | None) -> Choice:
        """Place one task on a node in `room`, which is never empty, or wait for one in `busy`."""
        ...

    def preview(self, request: Request, room: Mask, busy: Mask | None) -> Choice:
        """Answer as `choose` might, but book nothing and expect no task to start."""
        ...


PlacementFactory = Callable[[NodeTable, History, np.random.Generator], Placement]
