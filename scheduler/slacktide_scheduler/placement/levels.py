"""This placement counts a shrink only if it takes the node below the task's level.

docs/scheduling.md has the formulas and the reasons for them.
"""

import math

import numpy as np

from slacktide_scheduler.forecast.shrink_rates import Floats
from slacktide_scheduler.model.nodes import Column, Node
from slacktide_scheduler.model.resources import CORES
from slacktide_scheduler.model.work import Request
from slacktide_scheduler.placement.matching import Matching, Risk

# The middle of each third of a task's run.
_THIRDS = (1 / 6, 1 / 2, 5 / 6)
# So short a task has too little to lose for its neighbours' ends to be worth a look.
_BRIEF_SECONDS = 60.0
# A job ends with its last task. Its tasks wait side by side, while a hit on any one delays it.
_CAUTION_POWER, _MAX_CAUTIOUS_TASKS = 1 / 3, 64
# A job's tasks on one node tend to be hit together, which delays the job only once.
_SIBLING_POWER = 0.5
# The rough score misses nodes whose levels will soon sink, which matters where choice is scarce.
_PLENTY_OF_NODES = 256
# Falls come in bursts, and the place that looks safest has had some luck. So few expected hits
# understate the risk and many overstate it. These two are fitted to simulations.
_CHANCE_SCALE, _CHANCE_POWER = 1.1, 0.85
# A task that can move gives up this part of its run time to leave steadier cores to those that
# cannot, if one of those has been placed so lately.
_COURTESY, _COURTESY_SECONDS = 0.02, 24 * 3600.0


class Levels(Matching):
    tie_seconds = 2.0

    def _risk(self, node: Node, request: Request, wait: float) -> Risk:
        shrink_rates, slot, seconds = self._history.shrink_rates, node.slot, request.estimate
        shrink_rates.refresh(self._now)
        start = self._now + wait
        if seconds <= _BRIEF_SECONDS:
            used = self._nodes.used_cores(node)
            hits = (
                shrink_rates.rate(slot, used + request.shape.millicores, start, seconds) * seconds
            )
            return Risk(_chance(hits), hits * self._cost_of_hit(request))
        times = [wait + part * seconds for part in _THIRDS]
        levels, siblings = self._timelines.company(node, request, times)
        hits = loss = hits_then = level_before = 0.0
        for part, level in zip(_THIRDS, levels, strict=True):
            if level != level_before:
                level_before = level
                hits_then = shrink_rates.rate(slot, level, start, seconds) * seconds / 3
            hits += hits_then
            # A hit costs at most the progress made by then.
            loss += hits_then * part * seconds
        if self._move_seconds is not None:
            return Risk(_chance(hits), hits * self._cost_of_hit(request))
        return Risk(_chance(hits), loss, math.pow(1 + siblings, -_SIBLING_POWER))

    def _rough_losses(self, slots: Column, request: Request, siblings: Column | int = 0) -> Floats:
        shrink_rates, seconds = self._history.shrink_rates, request.estimate
        shrink_rates.refresh(self._now, self._nodes.shortcuts.rates_lag_seconds)
        used = self._nodes.capacity[CORES].take(slots) - self._nodes.free[CORES].take(slots)
        levels = used + (siblings + 1) * request.shape.millicores
        rates = shrink_rates.rates(slots, levels, self._now, seconds)
        return rates * (seconds * self._cost_of_hit(request))

    def _rough_chances(self, losses: Floats, request: Request) -> Floats:
        return np.exp(-_CHANCE_SCALE * (losses / self._cost_of_hit(request)) ** _CHANCE_POWER)

    def _rough_shares(self, siblings: Column) -> Floats:
        return (1.0 + siblings) ** -_SIBLING_POWER

    def _cost_of_hit(self, request: Request) -> float:
        """A hit costs a move, or else on average half of the task."""
        half = request.estimate / 2
        return half if self._move_seconds is None else min(max(self._move_seconds, 1.0), half)

    def _tie(self, request: Request) -> float:
        if self._move_seconds is None or self._now > self._unmovable_placed_at + _COURTESY_SECONDS:
            return super()._tie(request)
        return max(_COURTESY * request.estimate, self.tie_seconds)

    def _caution(self, request: Request) -> float:
        if self._move_seconds is not None:
            return 1.0
        tasks = request.unplaced + len(request.job.allocations)
        return math.pow(min(max(tasks, 1), _MAX_CAUTIOUS_TASKS), _CAUTION_POWER)

    def _shortlist_size(self, request: Request, nodes_with_room: int) -> int:
        if request.estimate > _BRIEF_SECONDS and nodes_with_room < _PLENTY_OF_NODES:
            return self._nodes.shortcuts.long_shortlist
        return super()._shortlist_size(request, nodes_with_room)

    def _may_wait(self, request: Request) -> bool:
        return request.estimate_known and self._history.shrink_rates.any_lately(self._now)


def _chance(hits: float) -> float:
    return math.exp(-_CHANCE_SCALE * math.pow(hits, _CHANCE_POWER))
