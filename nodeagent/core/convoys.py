"""Tiny tasks that take one place on the node in turn, with no word from the RM in between.

A follower holds nothing and is unknown to the keeper. It starts only if its predecessor ended by
itself while all was well. Otherwise it goes back to the RM, at no cost to its task.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from nodeagent.core.attempts import BRIEF_SECONDS, Attempts
from nodeagent.core.messages import AttemptReport, Ending, EndKind, HoldOrder, Launch

# The RM plans a convoy to last well under this. One that does not has met a long task, and other
# nodes may be idle.
CONVOY_SECONDS = 0.25
_INTERRUPTED = "the task ahead of it was interrupted"


@dataclass(slots=True, eq=False)
class _Convoy:
    # The attempts that have had the place. The last has it now, or has just ended.
    holders: list[int]
    deadline: float
    followers: dict[int, Launch] = field(default_factory=dict)


class Convoys:
    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._by_holder: dict[int, _Convoy] = {}
        self._by_follower: dict[int, _Convoy] = {}

    @property
    def wake_at(self) -> float:
        return min((c.deadline for c in self._by_holder.values() if c.followers), default=math.inf)

    def line_up(self, launch: Launch, now: float) -> None:
        if launch.attempt in self._by_follower or self._attempts.knows(launch.attempt):
            return
        if launch.follows not in self._attempts.live:
            self._decline(launch.attempt, "the task ahead of it had gone")
            return
        convoy = self._by_holder.get(launch.follows)
        if convoy is None:
            convoy = _Convoy([launch.follows], now + CONVOY_SECONDS)
            self._by_holder[launch.follows] = convoy
        convoy.followers[launch.attempt] = launch
        self._by_follower[launch.attempt] = convoy

    def wait_behind(self, attempt_id: int) -> bool:
        convoy = self._by_holder.get(attempt_id)
        return bool(convoy and convoy.followers)

    def advance(self, now: float) -> None:
        """Pass on each place that has come free."""
        attempts = self._attempts
        for holder, convoy in list(self._by_holder.items()):
            if convoy.followers and (why := self._obstacle(convoy, now)):
                self.hand_back(convoy.followers, why)
            if holder in attempts.live:
                continue
            del self._by_holder[holder]
            if convoy.followers:
                self._promote(convoy, now)

    def hand_back(self, attempt_ids: Iterable[int], why: str) -> None:
        """Those of them that still wait."""
        for attempt_id in list(attempt_ids):
            if self.withdraw(attempt_id):
                self._decline(attempt_id, why)

    def hand_back_all(self, why: str) -> None:
        self.hand_back(self._by_follower, why)

    def withdraw(self, attempt_id: int) -> Launch | None:
        convoy = self._by_follower.pop(attempt_id, None)
        return convoy.followers.pop(attempt_id) if convoy else None

    def pass_on_suspensions(self, orders: Sequence[HoldOrder], now: float) -> None:
        """The RM wants the cores of an attempt, and has yet to hear who has them now."""
        victims = {order.attempt for order in orders if order.suspend}
        for holder, convoy in self._by_holder.items():
            if not victims.isdisjoint(convoy.holders):
                self.hand_back(convoy.followers, _INTERRUPTED)
                if holder not in victims:
                    self._attempts.preempt(holder, now)

    def validate(self) -> None:
        waiting = {f: convoy for convoy in self._by_holder.values() for f in convoy.followers}
        assert waiting == self._by_follower
        assert not any(map(self._attempts.knows, waiting))

    def _obstacle(self, convoy: _Convoy, now: float) -> str | None:
        holder = convoy.holders[-1]
        if attempt := self._attempts.live.get(holder):
            goes_well = not (attempt.stopping or attempt.standing.holds)
        else:
            report = self._attempts.ended.get(holder)
            goes_well = bool(report and report.ending and report.ending.kind is EndKind.EXITED)
        if not goes_well:
            return _INTERRUPTED
        return "the tasks ahead of it took too long" if now >= convoy.deadline else None

    def _promote(self, convoy: _Convoy, now: float) -> None:
        attempts, holder = self._attempts, next(iter(convoy.followers))
        launch = self.withdraw(holder)
        assert launch
        attempts.admit(launch, attempts.room())
        if holder not in attempts.live:
            self.hand_back(convoy.followers, "the node no longer has room for it")
            return
        # The report that frees its predecessor's place must show that the place is taken.
        attempts.tell(holder, now + BRIEF_SECONDS)
        convoy.holders.append(holder)
        self._by_holder[holder] = convoy

    def _decline(self, attempt_id: int, why: str) -> None:
        self._attempts.record(AttemptReport(attempt_id, ending=Ending(EndKind.NO_ROOM, why)))
