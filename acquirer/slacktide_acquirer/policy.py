"""The policy decides which nodes to give up, and when to ask for more. It does no I/O.

Whoever drives a `Pool` tells it of each change of cores with `observe`, calls `plan` with what the
RM says of the nodes, and carries the plan out, answering with `requested` and `released`. A plan
repeats what is still to be done, so a step that failed is simply tried again. A pool is plain data
and can be stored as it is. Its times are seconds on any one clock that outlives a restart.
"""

import enum
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

from slacktide_acquirer.ranking import NodeScore

TRIALS_KEPT = 64
# How many standard errors a node must be worse by. With none, equal nodes would swap for ever.
DOUBT = 1.0
# The deadline of a drain makes a node save its tasks, so it is kept this much longer for that.
SAVE_SECONDS = 600.0


class Rule(enum.StrEnum):
    MEASURED = "measured"
    RECENT = "recent"
    FIXED = "fixed"


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolSettings:
    # How many nodes should be in service.
    size: int
    # The most that may exist at once, those joining and draining included. A swap needs a spare.
    max_nodes: int
    rule: Rule = Rule.MEASURED
    review_seconds: float = 3600.0
    # The part of the pool that one review may replace.
    swap_fraction: float = 0.1
    # A node is judged, and counts as evidence about the provider, once it has served this long.
    trial_seconds: float = 2 * 3600.0
    drain_seconds: float = 6 * 3600.0
    # How long a node may be unknown to the RM before it is given up.
    join_seconds: float = 600.0


class MemberPhase(enum.StrEnum):
    JOINING = "joining"
    SERVING = "serving"
    # Still in service, until its replacement has joined.
    OUTGOING = "outgoing"
    DRAINING = "draining"
    # To be deleted, and counted against the maximum until it is.
    SPENT = "spent"


@dataclass(frozen=True, slots=True, kw_only=True)
class Sighting:
    """A sighting is what the RM says of a node that has joined."""

    millicores: int
    # Running, suspended or about to start.
    tasks: int
    # Those of them that would take their progress to another node.
    movable: int = 0
    draining: bool = False
    lost: bool = False
    quarantined: bool = False
    # One of its tasks could not run again elsewhere.
    irreplaceable: bool = False
    # The time until its known end.
    seconds_left: float = math.inf

    @property
    def is_tied_down(self) -> bool:
        """Whether one of its tasks must finish there, or else start over."""
        return self.tasks > self.movable


@dataclass(slots=True)
class PoolMember:
    phase: MemberPhase
    # When it was requested, joined or began to drain, whichever was last.
    since: float
    record: NodeScore | None = None
    tried: bool = False


@dataclass(frozen=True, slots=True)
class PoolPlan:
    acquire: int
    # Each with the seconds that its tasks have left.
    drain: Mapping[str, float]
    release: tuple[str, ...]


@dataclass(slots=True)
class Pool:
    members: dict[str, PoolMember] = field(default_factory=dict)
    # The shrinks per core-hour that the provider's latest nodes showed when they were new.
    trials: list[float] = field(default_factory=list)
    reviewed_at: float | None = None
    # The fraction of a swap that the last review could not make, so that small pools swap too.
    allowance: float = 0.0
    swaps: int = 0

    def requested(self, name: str, now: float) -> None:
        self.members[name] = PoolMember(MemberPhase.JOINING, now)

    def released(self, name: str) -> None:
        self.members.pop(name, None)

    def observe(self, name: str, millicores: int, at: float) -> None:
        if (member := self.members.get(name)) and member.record:
            member.record.observe(millicores, at)

    def plan(self, settings: PoolSettings, seen: Mapping[str, Sighting], now: float) -> PoolPlan:
        """Nodes in `seen` that were never `requested` are someone else's, and are left alone."""
        for name, member in self.members.items():
            _follow(member, seen.get(name), settings, now)
        if self.reviewed_at is None:
            self.reviewed_at = now
        elif now >= self.next_review(settings):
            self._review(settings, seen, now)
        self._retire_surplus(settings, seen, now)
        wanted = settings.size - len(self.named(MemberPhase.JOINING, MemberPhase.SERVING))
        return PoolPlan(
            acquire=max(min(wanted, settings.max_nodes - len(self.members)), 0),
            drain={
                name: self.members[name].since + settings.drain_seconds - now
                for name in self.named(MemberPhase.DRAINING)
                if name in seen and not seen[name].draining
            },
            release=tuple(self.named(MemberPhase.SPENT)),
        )

    def next_review(self, settings: PoolSettings) -> float:
        return (self.reviewed_at or 0.0) + settings.review_seconds

    def named(self, *phases: MemberPhase) -> list[str]:
        return [name for name, member in self.members.items() if member.phase in phases]

    def _records(self, *phases: MemberPhase) -> dict[str, NodeScore]:
        return {
            name: record for name in self.named(*phases) if (record := self.members[name].record)
        }

    def _review(self, settings: PoolSettings, seen: Mapping[str, Sighting], now: float) -> None:
        self.reviewed_at = now
        # A node whose replacement never came is judged afresh.
        for name in self.named(MemberPhase.OUTGOING)[len(self.named(MemberPhase.JOINING)) :]:
            self.members[name].phase = MemberPhase.SERVING
        records = self._records(MemberPhase.SERVING)
        for name, record in records.items():
            member = self.members[name]
            if not member.tried and now - member.since >= settings.trial_seconds:
                member.tried = True
                self.trials = [*self.trials[1 - TRIALS_KEPT :], record.shrinks_per_core_hour()]
        self.allowance, swaps = math.modf(self.allowance + settings.size * settings.swap_fraction)
        unwanted = self._unwanted(settings.rule, records)
        # A node whose tasks all can move is swapped in minutes, and no work is lost.
        unwanted.sort(key=lambda name: not _can_all_move(seen.get(name)))
        for name in unwanted[: int(swaps)]:
            self.members[name].phase = MemberPhase.OUTGOING

    def _unwanted(self, rule: Rule, records: Mapping[str, NodeScore]) -> list[str]:
        """The worst first."""
        if rule is Rule.RECENT:
            changes = {n: r.changed_at for n, r in records.items() if r.changed_at is not None}
            return sorted(changes, key=lambda name: -changes[name])
        if rule is Rule.FIXED or not self.trials:
            return []
        # The median, since a bad replacement is soon replaced in turn and a good one is kept. The
        # margin keeps rounding from telling equal nodes apart.
        bar = statistics.median(self.trials) * 1.01
        rates = {
            name: record.shrinks_per_core_hour(doubt=DOUBT)
            for name, record in records.items()
            if self.members[name].tried
        }
        return sorted((name for name in rates if rates[name] > bar), key=lambda name: -rates[name])

    def _retire_surplus(
        self, settings: PoolSettings, seen: Mapping[str, Sighting], now: float
    ) -> None:
        """Those replaced go first. Then go the idle, those whose tasks can move, the unsteady."""
        records = self._records(MemberPhase.SERVING, MemberPhase.OUTGOING)

        def claim_to_stay(name: str) -> tuple[bool, bool, bool, float]:
            serving = self.members[name].phase is MemberPhase.SERVING
            busy = name in seen and seen[name].tasks > 0
            tied_down = name in seen and seen[name].is_tied_down
            return serving, tied_down, busy, -records[name].shrinks_per_core_hour()

        if (surplus := len(records) - settings.size) > 0:
            for name in sorted(records, key=claim_to_stay)[:surplus]:
                member = self.members[name]
                self.swaps += member.phase is MemberPhase.OUTGOING
                member.phase, member.since = MemberPhase.DRAINING, now


def _can_all_move(seen: Sighting | None) -> bool:
    return bool(seen and seen.tasks and not seen.is_tied_down)


def _follow(member: PoolMember, seen: Sighting | None, settings: PoolSettings, now: float) -> None:
    """Bring one member up to date with what the RM says of it."""
    if member.record is None:
        if seen and not seen.lost and member.phase is MemberPhase.JOINING:
            member.phase, member.since = MemberPhase.SERVING, now
            member.record = NodeScore(seen.millicores, updated_at=now)
        elif now >= member.since + settings.join_seconds:
            member.phase = MemberPhase.SPENT
    elif seen is None:
        if now >= member.record.updated_at + settings.join_seconds:
            member.phase = MemberPhase.SPENT
    else:
        member.record.observe(seen.millicores, now)
        member.record.advance(now)
        if seen.quarantined and member.phase in (MemberPhase.SERVING, MemberPhase.OUTGOING):
            # It does no work, so there is no point in waiting for its replacement.
            member.phase, member.since = MemberPhase.DRAINING, now
        # Not before half its life, or short-lived nodes would be replaced as fast as they joined.
        lead = min(settings.join_seconds + SAVE_SECONDS, now - member.since)
        if seen.seconds_left <= lead and member.phase in (
            MemberPhase.SERVING,
            MemberPhase.OUTGOING,
        ):
            member.phase = MemberPhase.OUTGOING
            if seen.draining:
                member.phase, member.since = MemberPhase.DRAINING, now
        deadline = member.since + settings.drain_seconds + (SAVE_SECONDS if seen.movable else 0)
        overdue = now >= deadline and not seen.irreplaceable
        # Until the RM says that it drains, an idle node could still be given a task.
        done = (seen.draining and not seen.tasks) or overdue
        if seen.lost or (member.phase is MemberPhase.DRAINING and done):
            member.phase = MemberPhase.SPENT
