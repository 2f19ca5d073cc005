"""This module tells which shapes some node could hold, without a look at every node each time."""

from collections import deque
from collections.abc import Iterable

from slacktide_scheduler.model.nodes import Node, NodeTable
from slacktide_scheduler.model.resources import CORES, Shape
from slacktide_scheduler.model.work import Demand

_EXAMPLE_NODES_ASKED = 4
_MAX_REMEMBERED_SHAPES = 10_000


class Feasibility:
    """This caches example nodes, each of which could hold some shape. A few answer for most."""

    def __init__(self, nodes: NodeTable) -> None:
        self._nodes = nodes
        self._example_nodes: set[Node] = set()
        self._latest: deque[Node] = deque(maxlen=_EXAMPLE_NODES_ASKED)
        self._impossible: set[Shape] = set()
        self._counts: dict[Shape, int] = {}

    def settle(self) -> tuple[bool, bool]:
        """Follow the nodes. Returns whether a shape may have become possible, and impossible."""
        nodes = self._nodes
        gained, lost = nodes.peaks_rose, not self._example_nodes.isdisjoint(nodes.peaks_fell)
        nodes.peaks_rose = False
        nodes.peaks_fell.clear()
        if gained:
            self._impossible.clear()
        if lost:
            self._example_nodes.clear()
            self._latest.clear()
        if gained or lost:
            self._counts.clear()
        return gained, lost

    def has_example_node(self, shape: Shape) -> bool:
        """Whether one of the latest examples could hold it. False proves nothing."""
        for node in self._latest:  # noqa: SIM110 (a generator costs more than the check)
            if self._nodes.could_ever_hold(node, shape):
                return True
        return False

    def any_possible(self, demands: Iterable[Demand]) -> bool:
        for shape, _, count, _ in demands:
            if count > 1:
                if self.count_nodes(shape) >= count:
                    return True
            elif self.has_example_node(shape) or (
                shape not in self._impossible and self._find_example_node(shape)
            ):
                return True
        return False

    def count_nodes(self, shape: Shape) -> int:
        """How many nodes could hold it. All become examples, since a gang may need every one."""
        if shape not in self._counts:
            if len(self._counts) >= _MAX_REMEMBERED_SHAPES:
                self._counts.clear()
            able = self._nodes.among(self._nodes.could_ever_fit(shape))
            self._example_nodes.update(able)
            self._counts[shape] = len(able)
        return self._counts[shape]

    def _find_example_node(self, shape: Shape) -> bool:
        slots = self._nodes.could_ever_fit(shape).nonzero()[0]
        if not len(slots):
            if len(self._impossible) >= _MAX_REMEMBERED_SHAPES:
                self._impossible.clear()
            self._impossible.add(shape)
            return False
        node = self._nodes.at(slots[self._nodes.peak[CORES][slots].argmax()])
        self._example_nodes.add(node)
        self._latest.appendleft(node)
        return True
