"""A convoy is a line of tiny tasks that take one place in turn, with no word from the RM.

A follower holds nothing, and waits at the keeper, which passes the place on by itself. So what is
done to the holder of a place may come too late, and is then done again to its successor. Followers
that should not go on waiting are recalled, and go back to the RM at no cost to their tasks.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from slacktide._protocol.messages import NO_HOLDS, AttemptReport, Ending, EndKind, HoldOrder, Launch
from slacktide_nodeagent.core.attempt import HeldAttempt, Holding, Phase, terms_of
from slacktide_nodeagent.core.attempts import BRIEF_SECONDS, HeldAttempts
from slacktide_nodeagent.core.instructions import Instruction, LineUp, RecallFollowers, Release

# The RM plans a convoy to last well under this. One that does not has met a long task, and other
# nodes may be idle.
LATE_SECONDS = 0.5
_INTERRUPTED = "the task ahead of it was interrupted"


@dataclass(slots=True, eq=False)
class _Convoy:
    # The attempts that have had the place. The last has it now, or has ended.
    holders: list[int]
    holding: Holding
    deadline: float
    followers: dict[int, Launch] = field(default_factory=dict)
    # All its followers have been recalled, though the keeper may have started some.
    closed: bool = False
    # The RM has given its cores to other work.
    preempted: bool = False
    # What the RM has ordered for followers, in case they had started.
    stopped: set[int] = field(default_factory=set)
    priorities: dict[int, int] = field(default_factory=dict)


class NodeConvoys:
    def __init__(self, attempts: HeldAttempts, outbox: list[Instruction]) -> None:
        # Those that the keeper has, and has not yet been heard to start or return.
        self.followers: dict[int, _Convoy] = {}
        self._attempts = attempts
        self._outbox = outbox
        self._arrivals: dict[int, Launch] = {}
        self._by_leader: dict[int, _Convoy] = {}
        self._passed_on: dict[_Convoy, None] = {}

    @property
    def wake_at(self) -> float:
        convoys = self._by_leader.values()
        return min((c.deadline for c in convoys if c.followers and not c.closed), default=math.inf)

    def arrive(self, launch: Launch) -> None:
        if launch.attempt not in self.followers and not self._attempts.knows(launch.attempt):
            self._arrivals[launch.attempt] = launch

    def settle(self, now: float, closed_because: str | None) -> None:
        """Call this once the leaders that can start have done so."""
        arrivals, self._arrivals = self._arrivals, {}
        for launch in arrivals.values():
            self._line_up(launch, now)
        for leader, convoy in list(self._by_leader.items()):
            holder = self._attempts.live.get(convoy.holders[-1])
            if holder is None or holder.stopping or holder.holding.frozen:
                self._close(convoy, closed_because or _INTERRUPTED)
            elif closed_because or now >= convoy.deadline:
                self._close(convoy, closed_because or "the tasks ahead of it took too long")
            if holder is None and not convoy.followers:
                del self._by_leader[leader]

    def promote(self, attempt_id: int) -> None:
        """The keeper has started a follower. Most have ended too by the time that it says so."""
        convoy = self.followers.pop(attempt_id)
        launch = convoy.followers.pop(attempt_id)
        self._attempts.live[attempt_id] = HeldAttempt(
            attempt_id, convoy.holding, Phase.RUNNING, launch
        )
        convoy.holders.append(attempt_id)
        self._passed_on[convoy] = None

    def take_up_successors(self, now: float) -> list[HeldAttempt]:
        """Those that still run. Returns the ones whose convoys were closed too late for them."""
        attempts, late = self._attempts, []
        for convoy in self._passed_on:
            if attempt := attempts.live.get(convoy.holders[-1]):
                attempt.clock(now, fenced=attempts.fenced)
                # The report that frees its predecessor's place must show that the place is taken.
                attempts.tell(attempt.id, now + BRIEF_SECONDS)
                if priority := convoy.priorities.get(attempt.id):
                    attempts.set_priority(attempt.id, priority)
                if attempt.id in convoy.stopped:
                    attempts.stop(attempt.id)
                elif convoy.preempted:
                    attempts.preempt(attempt.id, now)
                if convoy.closed:
                    late.append(attempt)
        self._passed_on.clear()
        return late

    def returned(self, attempt_id: int, ending: Ending) -> None:
        """A follower has ended without ever having the place."""
        self._drop(attempt_id)
        self._attempts.record(AttemptReport(attempt_id, ending=ending))

    def recall(self, attempt_ids: Iterable[int], why: str) -> None:
        waiting = []
        for attempt_id in attempt_ids:
            if self._arrivals.pop(attempt_id, None):
                self._decline(attempt_id, why)
            elif attempt_id in self.followers:
                waiting.append(attempt_id)
        if waiting:
            self._outbox.append(RecallFollowers(waiting, why))

    def stop(self, attempt_ids: Sequence[int]) -> list[int]:
        """Returns those that are not followers."""
        self.recall(attempt_ids, "it was stopped")
        # Urgent work may be waiting for the place.
        self._interrupt(set(attempt_ids))
        for attempt_id in filter(self.followers.__contains__, attempt_ids):
            self.followers[attempt_id].stopped.add(attempt_id)
        return [attempt_id for attempt_id in attempt_ids if attempt_id not in self.followers]

    def reprioritise(self, priorities: Mapping[int, int]) -> None:
        """The place was granted to the old priority."""
        self.recall(priorities, "its priority changed")
        for attempt_id in filter(self.followers.__contains__, priorities):
            self.followers[attempt_id].priorities[attempt_id] = priorities[attempt_id]

    def pass_on_suspensions(self, orders: Sequence[HoldOrder], now: float) -> None:
        """The RM wants the cores of an attempt, and may have yet to hear who has them now."""
        victims = {order.attempt for order in orders if order.suspend}
        for convoy in self._interrupt(victims):
            convoy.preempted = True
            if convoy.holders[-1] not in victims:
                self._attempts.preempt(convoy.holders[-1], now)

    def abandon(self) -> None:
        """Their keeper has died, and nobody knows which of them it had started."""
        for attempt_id in list(self.followers):
            self._drop(attempt_id)
        self._by_leader.clear()

    def validate(self) -> None:
        waiting = {f: convoy for convoy in self._by_leader.values() for f in convoy.followers}
        assert waiting == self.followers
        assert not any(map(self._attempts.knows, waiting))

    def _line_up(self, launch: Launch, now: float) -> None:
        convoy = self._by_leader.get(launch.follows)
        if not convoy and (leader := self._attempts.live.get(launch.follows)) and leader.spawned:
            holding = replace(leader.holding, holds=NO_HOLDS, revision=launch.revision)
            if holding.terms:
                holding = replace(
                    holding, terms=terms_of(launch), departure=None, paused=False, saved=None
                )
            convoy = self._by_leader[leader.id] = _Convoy([leader.id], holding, now + LATE_SECONDS)
        if not convoy or convoy.closed or launch.saved:
            self._decline(launch.attempt, "the task ahead of it did not start at once")
            return
        convoy.followers[launch.attempt] = launch
        self.followers[launch.attempt] = convoy
        self._outbox.append(LineUp(launch, convoy.holding))

    def _interrupt(self, holders: set[int]) -> list[_Convoy]:
        """Close the convoys whose places these have or had."""
        convoys = [c for c in self._by_leader.values() if not holders.isdisjoint(c.holders)]
        for convoy in convoys:
            self._close(convoy, _INTERRUPTED)
        return convoys

    def _close(self, convoy: _Convoy, why: str) -> None:
        if not convoy.closed:
            convoy.closed = True
            self.recall(convoy.followers, why)

    def _drop(self, attempt_id: int) -> None:
        del self.followers.pop(attempt_id).followers[attempt_id]
        self._outbox.append(Release(attempt_id))

    def _decline(self, attempt_id: int, why: str) -> None:
        self._attempts.record(AttemptReport(attempt_id, ending=Ending(EndKind.NO_ROOM, detail=why)))
