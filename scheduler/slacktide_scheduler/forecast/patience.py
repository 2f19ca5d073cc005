"""Patience is how long a suspended task waits for room before it moves or starts over."""

import math
from collections.abc import Iterable

from slacktide_scheduler.forecast.history import History
from slacktide_scheduler.forecast.timeline import seconds_left
from slacktide_scheduler.model.nodes import NodeTable
from slacktide_scheduler.model.work import Allocation

# The pool's outages together count for this many of the node's own.
_POOL_WEIGHT = 5.0
_POOL_SAMPLES = 20
# Two guesses always count beside what was seen: the outage lasts as long again, or for ever.
# With nothing else to go by, a task thus waits about as long as starting over would cost.
_AGAIN_WEIGHT, _ENDLESS_WEIGHT = 0.5, 0.25
_SHORTEST_SECONDS = 2.0
# What stopping a task and launching it again is taken to cost, beside its progress.
_RELAUNCH_SECONDS = 10.0

# One guess at how many more seconds a task would stay suspended, and its weight.
Outage = tuple[float, float]


def best_patience(outages: Iterable[Outage], restart_seconds: float) -> float:
    """The t that minimises mean(min(T, t)) + P(T > t) * R, for outages T and a restart R."""
    ordered = sorted(outages)
    remaining = sum([weight for _, weight in ordered])
    best, least_cost, cost_of_ended = 0.0, remaining * restart_seconds, 0.0
    for seconds, weight in ordered:
        if seconds == math.inf:
            break
        cost_of_ended += weight * seconds
        remaining -= weight
        cost = cost_of_ended + remaining * (seconds + restart_seconds)
        if cost < least_cost:
            best, least_cost = seconds, cost
    return best


class Patience:
    def __init__(self, nodes: NodeTable, history: History) -> None:
        self._nodes = nodes
        self._history = history

    def earliest_deadline(self, allocation: Allocation, now: float) -> float:
        """The deadline for a perfectly safe place. It is kept until the free cores change."""
        free = self._nodes.free_cores(allocation.node)
        known = allocation.patience
        if known is None or known[0] != free or known[1] <= now:
            known = allocation.patience = free, self.deadline(allocation, now, 0.0)
        return known[1]

    def deadline(self, allocation: Allocation, now: float, loss_seconds: float) -> float:
        """When to ask again, or `now` to give up, for a place where shrinks would cost so much."""
        room_in = self._until_neighbours_end(allocation, now)
        outages = [
            (seconds if seconds < room_in else room_in, weight)
            for seconds, weight in self._outages(allocation, now - allocation.since)
        ]
        restart = allocation.progress_at_risk(now) + _RELAUNCH_SECONDS
        if allocation.can_move:
            restart = self._history.move_seconds(allocation.request)
        elif loss_seconds:
            restart += max(loss_seconds - self._loss_in_place(allocation, now), 0.0)
        seconds = best_patience(outages, restart)
        return now + max(seconds, _SHORTEST_SECONDS) if seconds else now

    def _loss_in_place(self, allocation: Allocation, now: float) -> float:
        """What later shrinks would cost it if it resumed where it is."""
        slot, shrink_rates = allocation.node.slot, self._history.shrink_rates
        used = self._nodes.used_cores(allocation.node)
        left = seconds_left(allocation, now)
        shrink_rates.refresh(now, self._nodes.shortcuts.rates_lag_seconds)
        return (
            shrink_rates.rate(slot, used + allocation.shape.millicores, now, left) * left * left / 2
        )

    def _outages(self, allocation: Allocation, suspended_for: float) -> list[Outage]:
        """What would be left of each known outage that lasted longer than this one has."""
        pool = self._history.pool_outages
        pool = pool[:: -max(len(pool) // _POOL_SAMPLES, 1)]
        pool_weight = min(_POOL_WEIGHT / max(len(pool), 1), 1.0)
        own = self._history.outages(allocation.node)
        return [
            (max(suspended_for, _SHORTEST_SECONDS), _AGAIN_WEIGHT),
            (math.inf, _ENDLESS_WEIGHT),
            *[(seconds - suspended_for, 1.0) for seconds in own if seconds > suspended_for],
            *[
                (seconds - suspended_for, pool_weight)
                for seconds in pool
                if seconds > suspended_for
            ],
        ]

    def _until_neighbours_end(self, allocation: Allocation, now: float) -> float:
        """The seconds until there is room for it, and for those that resume before it."""
        lacking = allocation.shape.millicores - self._nodes.free_cores(allocation.node)
        ends = []
        for other in allocation.node.allocations.values():
            if not other.suspended:
                ends.append((seconds_left(other, now), other.shape.millicores))
            elif not other.stopping and _resume_order(other) < _resume_order(allocation):
                lacking += other.shape.millicores
        for seconds, millicores in sorted(ends):
            lacking -= millicores
            if lacking <= 0:
                return seconds
        return math.inf


def _resume_order(task: Allocation) -> tuple[int, float, int]:
    return -task.job.priority, -task.progress_seconds, task.id
