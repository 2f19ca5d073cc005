"""This module keeps cores over time, as step functions that a chart can ask for at any width."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

DAY_SECONDS = 86400
_UNKNOWN = -1
_NODE_SAMPLES = 400
_TOTAL_SAMPLES = 20_000


@dataclass(slots=True)
class StepSeries:
    """This is a step function: a value holds until the next. None is known before the first."""

    times: "array[float]" = field(default_factory=lambda: array("d"))
    millicores: "array[int]" = field(default_factory=lambda: array("q"))

    @property
    def last(self) -> int:
        return self.millicores[-1] if self.millicores else 0

    def set(self, at: float, millicores: int) -> None:
        if not self.times:
            self.times.append(at)
            self.millicores.append(millicores)
        elif millicores != self.last:
            self.times.append(max(at, self.times[-1]))
            self.millicores.append(millicores)

    def thin(self, limit: int) -> None:
        """Past the limit, the older half loses every other rise and fall."""
        if len(self.times) > limit:
            for column in (self.times, self.millicores):
                del column[1 : limit // 2 : 4]
                del column[1 : limit // 2 * 3 // 4 : 3]

    def lows(self, start: float, end: float, count: int) -> list[float | None]:
        """The fewest cores in each of `count` equal spans, so that a brief shrink still shows."""
        if not self.times:
            return [None] * count
        times, values = np.frombuffer(self.times), np.frombuffer(self.millicores, np.int64)
        edges = np.searchsorted(times, np.linspace(start, end, count + 1), side="right") - 1
        known = np.maximum(edges, 0)
        lows = np.minimum(np.minimum.reduceat(values, known)[:-1], values[known[1:]]) / 1000
        unknown = int(np.count_nonzero(edges[1:] < 0))
        return [*[None] * unknown, *lows[unknown:].tolist()]

    def at_ends(self, start: float, end: float, count: int) -> list[float | None]:
        """The cores at the end of each of `count` equal spans."""
        times, values = np.frombuffer(self.times), np.frombuffer(self.millicores, np.int64)
        found = np.searchsorted(times, np.linspace(start, end, count + 1)[1:], side="right") - 1
        known = values[found[found >= 0]].tolist()
        cores = [None if millicores == _UNKNOWN else millicores / 1000 for millicores in known]
        return [*[None] * (count - len(known)), *cores]


class UsedCores:
    """These are samples of the cores in use. A node that a sample leaves out is idle."""

    def __init__(self) -> None:
        self.total = StepSeries()
        self._by_node: dict[str, StepSeries] = {}
        # 0 while a server was looking, and otherwise unknown.
        self._idle = StepSeries()

    def of(self, node: str) -> StepSeries:
        return self._by_node.get(node, self._idle)

    def sample(self, used: Mapping[str, int] | None, now: float) -> None:
        """None says that nothing is known from now on."""
        rest, used = _UNKNOWN if used is None else 0, used or {}
        for name in used.keys() - self._by_node.keys():
            self._by_node[name] = StepSeries(self._idle.times[:], self._idle.millicores[:])
        for name, steps in list(self._by_node.items()):
            if (millicores := used.get(name, rest)) != steps.last or not steps.times:
                steps.set(now, millicores)
                steps.thin(_NODE_SAMPLES)
            elif not millicores and steps.times[-1] < now - DAY_SECONDS:
                del self._by_node[name]
        self._idle.set(now, rest)
        self._idle.thin(_NODE_SAMPLES)
        self.total.set(now, rest + sum(used.values()))
        self.total.thin(_TOTAL_SAMPLES)
