"""This short cut follows how wide a task may still find room, as a pass hands out the cores."""

from slacktide_scheduler.model.nodes import Column
from slacktide_scheduler.model.resources import CORES
from slacktide_scheduler.state import SchedulerState


class RoomShortcut:
    """This caches the most free cores for one pass, in which they fall unless it preempts."""

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        # These nodes had free cores.
        self._with_room: Column | None = None
        # The unreserved node with the most, and how many.
        self._roomiest: tuple[int, int] | None = None

    def note_freed(self) -> None:
        self._roomiest = self._with_room = None

    def widest(self) -> int:
        """The most millicores that are free on an unreserved node."""
        nodes, unreserved = self._state.nodes, self._state.reservations.unreserved()
        free = nodes.free[CORES]
        if self._roomiest:
            slot, millicores = self._roomiest
            if free.item(slot) == millicores and unreserved.item(slot):
                return millicores
        if self._with_room is None:
            self._with_room = ((free > 0) & nodes.open).nonzero()[0]
        slots = self._with_room
        if not len(slots):
            return 0
        offered = free.take(slots) * unreserved.take(slots)
        best = offered.argmax()
        self._roomiest = slots.item(best), offered.item(best)
        return self._roomiest[1]
