"""This module learns how far estimates are from the truth, and draws run times to match."""

import enum
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from random import Random
from statistics import NormalDist
from typing import NamedTuple

from slacktide_scheduler.model.resources import Shape


class Basis(enum.Enum):
    """A basis is where an estimate came from."""

    GIVEN = enum.auto()
    # Tasks of the stage itself have succeeded, and the user gave none.
    MEASURED = enum.auto()
    REMEMBERED = enum.auto()
    TIME_LIMIT = enum.auto()
    NONE = enum.auto()


class PastStage(NamedTuple):
    """This is a stage whose tasks all succeeded."""

    user: str
    queue: str
    priority: int
    submitted_at: float
    shape: Shape
    nodes: int
    tasks: int
    basis: Basis
    estimate: float
    mean_seconds: float
    longest_seconds: float


class Bell(NamedTuple):
    """This is a normal distribution. All here are of the logarithm of a time or a ratio."""

    centre: float
    variance: float

    def updated(self, samples: Sequence[float], noise: float = 0.0) -> "Bell":
        """`noise` is the part of the samples' variance that is not this distribution's."""
        weight = len(samples) + _PRIOR_STAGES
        centre = (sum(samples) + _PRIOR_STAGES * self.centre) / weight
        squares = max(sum((each - centre) ** 2 for each in samples) - noise * len(samples), 0.0)
        return Bell(centre, (squares + _PRIOR_STAGES * self.variance) / weight)


# What is taken to hold until stages have ended, and how many stages that belief is worth. The
# first is a stage's mean run time over its estimate, and the second a task's over that mean.
_PRIOR_ERRORS = {
    Basis.GIVEN: Bell(0.0, 0.3**2),
    Basis.MEASURED: Bell(0.0, 1.0),
    Basis.REMEMBERED: Bell(0.0, 0.3**2),
    Basis.TIME_LIMIT: Bell(-1.0, 1.0),
    Basis.NONE: Bell(0.5, 2.0**2),
}
_PRIOR_SPREAD = 0.2
_PRIOR_STAGES = 2
_SHORTEST_SECONDS = 0.001
# A briefer stage was a trial or is mostly noise, and its ratio would drown the rest.
_TELLING_SECONDS = 1.0
_REDRAWS = 4
# A task that has outlived all likely run times goes on for this part of its progress.
_OVERTIME = Bell(-1.0, 1.3**2)


class RunTime(NamedTuple):
    """This is what is believed of a stage's run times."""

    # Of the mean of its tasks, and of one task about that mean.
    mean: Bell
    spread: float
    limit: float

    def draw_mean(self, random: Random) -> float:
        return _draw(self.mean, random)

    def draw(self, mean: float, random: Random, tasks: int = 1) -> float:
        """The time of so many tasks, one after another."""
        spread = self.spread / math.sqrt(tasks)
        return tasks * min(mean * math.exp(random.gauss(-spread * spread / 2, spread)), self.limit)

    def draw_beyond(self, mean: float, progress: float, random: Random) -> float:
        """The whole time of a task that has run so long already."""
        for _ in range(_REDRAWS):
            if (seconds := self.draw(mean, random)) > progress:
                return seconds
            mean = self.draw_mean(random)
        return max(min(progress * (1 + _draw(_OVERTIME, random)), self.limit), progress)


class EstimateErrors:
    """A user's estimates are judged by their own past stages, and at first by everybody's."""

    def __init__(self, past: Iterable[PastStage]) -> None:
        # None stands for all users.
        self._ratios = defaultdict[tuple[str | None, Basis], list[tuple[float, int]]](list)
        self._spreads = defaultdict[str | None, list[float]](list)
        self._known: dict[tuple[str | None, Basis], tuple[Bell, float]] = {}
        for stage in past:
            mean = max(stage.mean_seconds, _SHORTEST_SECONDS)
            for user in (None, stage.user):
                if stage.basis is not Basis.MEASURED and mean >= _TELLING_SECONDS:
                    ratio = math.log(mean / stage.estimate)
                    self._ratios[user, stage.basis].append((ratio, stage.tasks))
                if stage.tasks > 1:
                    excess = math.log(max(stage.longest_seconds / mean, 1.0))
                    self._spreads[user].append(excess / _expected_greatest(stage.tasks))

    def run_time(
        self, user: str, basis: Basis, estimate: float, limit: float, succeeded: int, mean: float
    ) -> RunTime:
        """So many of the stage's tasks have `succeeded`, in this `mean` time."""
        error, spread = self._of(user, basis)
        centre, variance = math.log(estimate) + error.centre, error.variance
        if succeeded:
            seen = math.log(max(mean, _SHORTEST_SECONDS))
            # The short tasks of a stage finish first, so a few say less than their number.
            doubt = spread**2 / math.sqrt(succeeded)
            # An estimate that is far off was wrong in kind, and then only the tasks count.
            variance = max(variance, (seen - centre) ** 2 - doubt)
            trust = variance / (variance + doubt)
            centre, variance = centre + trust * (seen - centre), trust * doubt
        return RunTime(Bell(centre, variance), spread, limit)

    def _of(self, user: str | None, basis: Basis) -> tuple[Bell, float]:
        if (user, basis) not in self._known:
            prior = _PRIOR_ERRORS[basis], _PRIOR_SPREAD
            error, spread = prior if user is None else self._of(None, basis)
            spreads, ratios = self._spreads[user], self._ratios[user, basis]
            spread = (sum(spreads) + _PRIOR_STAGES * spread) / (len(spreads) + _PRIOR_STAGES)
            noise = sum(spread**2 / tasks for _, tasks in ratios) / max(len(ratios), 1)
            self._known[user, basis] = error.updated([r for r, _ in ratios], noise), spread
        return self._known[user, basis]


def _draw(bell: Bell, random: Random) -> float:
    return math.exp(random.gauss(bell.centre, math.sqrt(bell.variance)))


def _expected_greatest(count: int) -> float:
    """Of so many draws from the standard normal distribution, by Blom's formula."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))
