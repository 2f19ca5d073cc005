"""Tasks that wait to take the place of another, with no word from the agent."""

from slacktide_nodeagent.keeper.protocol import Spawn


class WaitingFollowers:
    """The followers that have not started, by the key of the task that leads their convoy."""

    def __init__(self) -> None:
        self._waiting: dict[str, dict[str, Spawn]] = {}
        self._leader_of: dict[str, str] = {}

    def add(self, order: Spawn) -> None:
        if order.key not in self._leader_of:
            self._leader_of[order.key] = order.behind
            self._waiting.setdefault(order.behind, {})[order.key] = order

    def remove(self, key: str) -> Spawn | None:
        if (leader := self._leader_of.pop(key, None)) is None:
            return None
        order = self._waiting[leader].pop(key)
        if not self._waiting[leader]:
            del self._waiting[leader]
        return order

    def take_next(self, leader: str) -> Spawn | None:
        waiting = self._waiting.get(leader)
        return self.remove(next(iter(waiting))) if waiting else None

    def clear(self) -> None:
        self._waiting.clear()
        self._leader_of.clear()
