"""These are the figures that a simulation measured."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

CALIBRATION_BINS = 10


class Forecast(NamedTuple):
    """A forecast is the chance that placement gave an attempt of escaping every shrink."""

    chance: float
    spared: bool


class Bin(NamedTuple):
    predicted: float
    actual: float
    attempts: int


@dataclass(frozen=True, slots=True)
class Calibration:
    bins: Sequence[Bin]
    # The mean gap between predicted and actual, weighted by the attempts in each bin.
    error: float
    brier: float
    # Of always guessing the share that was in fact spared.
    constant_brier: float


@dataclass(frozen=True, slots=True)
class PoolFigures:
    """These are a pool's figures. Cores and shrinks are of the nodes in service only."""

    mean_cores: float
    shrinks_per_node_day: float
    swaps_per_day: float
    node_hours: float
    draining_node_hours: float


@dataclass(slots=True)
class CoreTimeline:
    """A timeline has the millicores offered and used, as step functions of time."""

    times: list[float] = field(default_factory=list)
    capacity: list[int] = field(default_factory=list)
    used: list[int] = field(default_factory=list)

    def record(self, time: float, capacity: int, used: int) -> None:
        if self.times and self.times[-1] == time:
            self.capacity[-1], self.used[-1] = capacity, used
        else:
            self.times.append(time)
            self.capacity.append(capacity)
            self.used.append(used)


@dataclass(slots=True)
class SimulationResult:
    choices: Mapping[str, str]
    seed: int
    tasks: int = 0
    # In the order in which the jobs ended.
    job_ids: list[str] = field(default_factory=list)
    jcts: list[float] = field(default_factory=list)
    useful_core_seconds: float = 0.0
    wasted_core_seconds: float = 0.0
    shrinks: int = 0
    suspensions: int = 0
    requeues: int = 0
    moves: int = 0
    moved_core_seconds: float = 0.0
    usage: CoreTimeline = field(default_factory=CoreTimeline)
    forecasts: list[Forecast] = field(default_factory=list)
    pool: PoolFigures | None = None
    # What became of jobs that did not run as they asked, as sentences for the user.
    notes: Sequence[str] = ()
    # What the simulation itself cost.
    cpu_seconds: float = field(default=0.0, compare=False)

    @property
    def mean_jct(self) -> float:
        return float(np.mean(self.jcts))

    def jct_percentile(self, percent: float) -> float:
        return float(np.percentile(self.jcts, percent))

    @property
    def waste(self) -> float:
        return self.wasted_core_seconds / (self.useful_core_seconds or 1)

    def summary(self) -> dict[str, object]:
        """As `--json` prints it."""
        calibration = calibrate(self.forecasts)
        return {
            **self.choices,
            "seed": self.seed,
            "jobs": len(self.jcts),
            "tasks": self.tasks,
            "mean_jct": self.mean_jct,
            "median_jct": self.jct_percentile(50),
            "p90_jct": self.jct_percentile(90),
            "max_jct": max(self.jcts),
            "useful_core_seconds": self.useful_core_seconds,
            "wasted_core_seconds": self.wasted_core_seconds,
            "shrinks": self.shrinks,
            "suspensions": self.suspensions,
            "requeues": self.requeues,
            "moves": self.moves,
            "moved_core_seconds": self.moved_core_seconds,
            "calibration_error": calibration and calibration.error,
            "brier": calibration and calibration.brier,
            "constant_brier": calibration and calibration.constant_brier,
            **({"pool": dataclasses.asdict(self.pool)} if self.pool else {}),
        }


def calibrate(forecasts: Sequence[Forecast]) -> Calibration | None:
    if not forecasts:
        return None
    chance, spared = np.array(forecasts, dtype=float).T
    place = np.minimum((chance * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    bins = [
        Bin(float(chance[inside].mean()), float(spared[inside].mean()), int(inside.sum()))
        for inside in (place == each for each in np.unique(place))
    ]
    return Calibration(
        bins,
        error=sum(abs(each.predicted - each.actual) * each.attempts for each in bins) / len(chance),
        brier=float(np.mean((chance - spared) ** 2)),
        constant_brier=float(spared.var()),
    )
