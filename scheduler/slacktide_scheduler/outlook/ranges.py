"""This module plays many trials of a picture, and makes ranges of what they come to."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from slacktide_scheduler.outlook.picture import Picture, Steps
from slacktide_scheduler.outlook.trial import Trial

# No trial begins once the least have been played and the steps are spent.
_LEAST_TRIALS, _MOST_TRIALS = 7, 30
_STEPS = 25_000
# What a trial may take beyond setting up. Jobs that it has not reached by then get no range.
_STEPS_PER_TRIAL = 150_000
_EARLY, _MIDDLE, _LATE = 0.1, 0.5, 0.9


class Likely(NamedTuple):
    """A time should fall between `early` and `late` 8 times in 10."""

    early: float
    middle: float
    late: float


class Outlook:
    """An outlook is what the trials of one picture came to."""

    def __init__(self, picture: Picture) -> None:
        self.picture = picture
        self._starts: list[dict[int, float]] = []
        self._ends: list[dict[int, float]] = []
        self._guessed: list[set[int]] = []

    def work_out(self) -> Steps:
        steps = 0
        for seed in range(_MOST_TRIALS):
            if seed >= _LEAST_TRIALS and steps > _STEPS:
                return
            trial = Trial(self.picture, seed)
            yield from trial.play(_STEPS_PER_TRIAL)
            steps += trial.steps
            self._starts.append(trial.starts)
            self._ends.append(trial.ends)
            self._guessed.append(trial.guessed)

    def start(self, job: int) -> Likely | None:
        return _range([times.get(job, math.inf) for times in self._starts])

    def end(self, job: int) -> Likely | None:
        return _range([times.get(job, math.inf) for times in self._ends])

    def start_is_a_guess(self, job: int) -> bool:
        """Whether it mostly waited for a task of whose length nothing is known."""
        return 2 * sum(job in guessed for guessed in self._guessed) > len(self._guessed)


def _range(times: list[float]) -> Likely | None:
    times.sort()
    likely = Likely(*(_quantile(times, part) for part in (_EARLY, _MIDDLE, _LATE)))
    return likely if likely.late < math.inf else None


def _quantile(times: Sequence[float], part: float) -> float:
    """So that a further draw falls below it with the chance `part`. Times may be infinite."""
    place = min(max(part * (len(times) + 1) - 1, 0), len(times) - 1)
    low, high = times[math.floor(place)], times[math.ceil(place)]
    return high if high == math.inf else low + (high - low) * (place % 1)
