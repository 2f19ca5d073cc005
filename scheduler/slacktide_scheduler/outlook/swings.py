"""This module draws the future of a node's cores from its past."""

import math
from bisect import bisect_left, bisect_right
from random import Random
from typing import NamedTuple

import numpy as np

from slacktide_scheduler.forecast.shrink_rates import Floats

# A level that has hardly been seen standing, or fallen, is taken to have been so for this long.
_PRIOR_SECONDS = 1800.0
# Evidence that has faded to less than this is no evidence.
_LEAST_FALLS = 0.01
# Changes come in bursts. This is the spread of the logarithm of their pace.
_BURSTS = 1.2


class Swings(NamedTuple):
    """Each level of a node falls, and comes back, as often as it has lately."""

    # In millicores, from 0 up.
    levels: list[int]
    # Per second: how often the node falls below each level, which never decreases along the list,
    # and how often it rises to each, which never increases.
    falls: list[float]
    rises: list[float]

    @classmethod
    def of(cls, levels: list[int], falls: Floats, seconds_above: Floats) -> "Swings | None":
        """None for a node that has not shrunk lately."""
        if falls.max() < _LEAST_FALLS:
            return None
        down = np.maximum.accumulate(falls / (seconds_above + _PRIOR_SECONDS))
        up = falls / (seconds_above[0] - seconds_above + _PRIOR_SECONDS)
        return cls(levels, down.tolist(), [*np.maximum.accumulate(up[::-1])[::-1].tolist(), 0.0])

    def fall_rate(self, millicores: int) -> float:
        return self.falls[min(bisect_left(self.levels, millicores), len(self.levels) - 1)]

    def rise_rate(self, millicores: int) -> float:
        return self.rises[bisect_left(self.levels, millicores)]

    def next_change(
        self, millicores: int, gloom: float, random: Random, *, is_first: bool
    ) -> tuple[float, int]:
        """How soon it changes, and to what. `gloom` makes falls likelier, and rises less so."""
        at = bisect_right(self.levels, millicores) - 1
        down, up = self.falls[at] * gloom, self.rises[at + 1] / gloom
        if not down + up:
            return math.inf, millicores
        pick = random.random() * (down + up)
        if pick < down:
            at = bisect_right(self.falls, pick / gloom) - 1
        else:
            at = bisect_left(self.rises, (down - pick) * gloom, key=float.__neg__) - 1
        # A moment that is picked blindly tends to lie in a long gap between changes.
        lull = math.exp(random.gauss((0.5 if is_first else -0.5) * _BURSTS**2, _BURSTS))
        return lull * random.expovariate(down + up), self.levels[at]
