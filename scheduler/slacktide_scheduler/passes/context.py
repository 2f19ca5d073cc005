"""The context is what the phases of a pass share: the state, the time and the decisions so far."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from slacktide_scheduler.decisions import Decision, Requeue
from slacktide_scheduler.model.queues import Limit
from slacktide_scheduler.model.work import Allocation, Request
from slacktide_scheduler.passes.shortcut_room import RoomShortcut
from slacktide_scheduler.state import SchedulerState


@dataclass(slots=True)
class PassContext:
    state: SchedulerState
    now: float
    free_room: RoomShortcut
    decisions: list[Decision] = field(default_factory=list)
    # When a pass may decide something new though no event has come.
    wake_at: float = math.inf
    met_user_limit: bool = False

    def wake(self, at: float) -> None:
        if at < self.wake_at:
            self.wake_at = at

    def requeue(self, allocation: Allocation) -> None:
        self.state.allocations.note_stopping(allocation)
        self.decisions.append(Requeue(allocation))

    def hold_back(self, holder: Request | Allocation, limits: Iterable[Limit]) -> None:
        self.met_user_limit |= any(limit.user for limit in limits)
        self.drop_reservation(holder)

    def drop_reservation(self, holder: Request | Allocation) -> None:
        if self.state.reservations.drop(holder):
            self.wake(self.now)

    def stop_keeping_room(self, holder: Request | Allocation) -> None:
        self.drop_reservation(holder)
        if self.state.limit_reservations.give_back(holder):
            self.wake(self.now)
