"""What the nodes' cores have done, as far as placement and patience need to know."""

from scheduler.nodes import Node


class History:
    """A restarted RM rebuilds this by calling `record` for the recent changes, oldest first."""

    def __init__(self) -> None:
        self._millicores: dict[str, int] = {}

    def record(self, node: Node, millicores: int, now: float) -> None:
        """The first call for a node is its joining, and each later one is a change."""
        self._millicores[node.name] = millicores

    def forget(self, node: Node, now: float) -> None:
        """It is gone, and its slot may go to another."""
        self._millicores.pop(node.name, None)

    def shrinks_per_day(self, node: Node, now: float) -> float | None:
        return None
