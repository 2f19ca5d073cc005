"""This module answers questions about the scheduler's nodes."""

from collections.abc import Iterable

from slacktide_scheduler.model.nodes import Node
from slacktide_scheduler.model.resources import CORES, MEMORY, Shape
from slacktide_scheduler.model.work import Request
from slacktide_scheduler.placement.saved import restorers
from slacktide_scheduler.state import SchedulerState


class NodeReport:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._nodes = state.nodes

    def find(self, name: str) -> Node | None:
        return self._nodes.by_name.get(name)

    def free(self, node: Node, resource: str) -> int:
        free = self._nodes.free
        return max(free[resource].item(node.slot), 0) if resource in free else 0

    def total_millicores(self) -> int:
        return int(self._nodes.capacity[CORES].sum())

    def used_millicores(self) -> dict[str, int]:
        used = (self._nodes.capacity[CORES] - self._nodes.free[CORES]).tolist()
        return {name: used[node.slot] for name, node in self._nodes.by_name.items()}

    def shrinks_per_day(self, node: Node | None, now: float) -> float | None:
        return self._state.history.shrinks_per_day(node, now) if node else None

    def could_ever_hold(self, shape: Shape, besides: Iterable[str]) -> list[Node]:
        """The nodes that have been large enough at some time."""
        return self._nodes.among(self._nodes.could_ever_fit(shape) & ~self._nodes.named(besides))

    def most_memory_ever(self, shape: Shape, nodes: int) -> int:
        """The most that so many suitable nodes each have had."""
        peaks = self._nodes.peak[MEMORY][self._nodes.could_ever_fit(shape)]
        peaks.sort()
        return int(peaks[-nodes:].min()) if len(peaks) else 0

    def would_last(self, node: Node, request: Request) -> bool:
        """Whether the node's end, if it has one, lets it take a task of the request."""
        return bool(self._state.ends.lasting(request, self._nodes.mask_of([node.slot])).any())

    def any_would_take(self, request: Request, besides: Iterable[str]) -> bool:
        """Whether other nodes would take a task of the request, once they are empty."""
        others = self._nodes.fits_when_empty(request.shape) & ~self._nodes.named(besides)
        return int(self._state.willing(request, others).sum()) >= request.nodes

    def any_would_restore(self, request: Request, index: int, *, ever: bool = False) -> bool:
        """Whether some node is left to try a saved task. With `ever`, shrunk or closed ones too."""
        nodes, shape = self._nodes, request.shape
        large_enough = nodes.could_ever_fit(shape) if ever else nodes.fits_when_empty(shape)
        large_enough = large_enough & ~nodes.named(request.refusals.get(None, ()))
        return int(restorers(nodes, request, index, large_enough).sum()) >= request.nodes

    def least_charged(self, shape: Shape) -> Shape:
        return self._nodes.least_charged(shape)
