"""How wide a task may still find room on a large cluster, as a pass hands out the free cores."""

from slacktide_scheduler.model.nodes import Column
from slacktide_scheduler.model.resources import CORES
from slacktide_scheduler.state import SchedulerState


class Vacancies:
    """For one pass, in which free cores only fall unless it preempts."""

    def __init__(self, books: SchedulerState) -> None:
        self._books = books
        # These nodes had free cores.
        self._with_room: Column | None = None
        # The unreserved node with the most, and how many.
        self._roomiest: tuple[int, int] | None = None

    def note_freed(self) -> None:
        self._roomiest = self._with_room = None

    def widest(self) -> int:
        """The most millicores that are free on an unreserved node."""
        nodes, unreserved = self._books.nodes, self._books.reservations.unreserved()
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
