"""How often each node falls below each level of cores. docs/placement.md has the formulas."""

import math
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from scheduler.nodes import Column

Floats = NDArray[np.float64]

_MEMORY_SECONDS = 36 * 3600.0
# How much observation a prior is worth.
_PRIOR_SECONDS = 3 * 3600.0
# A pool that has shown nothing yet is taken to shrink once in a node-day.
_UNSEEN_POOL_SECONDS = 24 * 3600.0
_UNSEEN_POOL_SHRINKS = 1.0
# No level is taken to be quite safe, so that every factor of the mean below has its say.
_LEAST_RATE = 1e-7

# The rate is a weighted geometric mean of three guesses: the level's own record, the node's pace
# with the room above the level, and how lately the level came back.
_RECORD_WEIGHT, _ROOM_WEIGHT, _AGE_WEIGHT = 0.64, 0.16, 0.2
# A level that has stood for a time a is guessed to fall at the rate 0.5 / (a + 10 minutes).
_AGE_FALLS, _AGE_SECONDS = 0.5, 600.0

# Between a node's changes its rates drift only slowly.
_REFRESH_SECONDS = 300.0

# Levels are rounded up to a rung: each whole core up to 64, and then steps of 9%.
_RUNGS = [1000 * cores for cores in range(64)] + [int(64_000 * 2 ** (i / 8)) for i in range(65)]
_RUNG_COLUMN = np.array(_RUNGS[:-1])
_TOP_RUNG = len(_RUNGS) - 1


def _rung(millicores: int) -> int:
    return bisect_left(_RUNGS, millicores, hi=_TOP_RUNG)


def _decay(seconds: float) -> tuple[float, float]:
    """What is left of older evidence after so long, and what the time itself then counts for."""
    lost = -math.expm1(-max(seconds, 0.0) / _MEMORY_SECONDS)
    return 1 - lost, lost * _MEMORY_SECONDS


class Falls:
    """Decaying counts, in a row for each slot of the node table and a column for each rung."""

    def __init__(self) -> None:
        # By node, as of `_counted_at`. `_top` is the rung that it stands at.
        self._top: Column = np.zeros(0, np.int64)
        self._counted_at: Floats = np.zeros(0)
        self._shrinks: Floats = np.zeros(0)
        # By node and rung. Every node is always at or above rung 0.
        self._falls: Floats = np.zeros((0, 1))
        self._seconds_above: Floats = np.zeros((0, 1))
        self._regained_at: Floats = np.zeros((0, 1))
        # The factors of the rate that do not depend on the task.
        self._standing: Floats = np.zeros((0, 1))
        self._changed: set[int] = set()
        self._refreshed_at = -math.inf
        self._pool_nodes = 0
        self._pool_counted_at = -math.inf
        self._pool_seconds = 0.0
        # Entry i counts the shrinks of more than i rungs.
        self._pool_shrinks: Floats = np.zeros(len(_RUNGS))

    def join(self, slot: int, millicores: int, now: float) -> None:
        top = _rung(millicores)
        self._make_room(slot, top)
        self._age_pool(now)
        self._pool_nodes += 1
        self._top[slot], self._counted_at[slot], self._regained_at[slot] = top, now, now
        self._shrinks[slot] = self._falls[slot] = self._seconds_above[slot] = 0.0
        self._changed.add(slot)

    def leave(self, now: float) -> None:
        self._age_pool(now)
        self._pool_nodes -= 1

    def change(self, slot: int, millicores: int, now: float, *, shrank: bool) -> None:
        before, after = self._top.item(slot), _rung(millicores)
        self._make_room(slot, after)
        kept, seconds = _decay(now - self._counted_at.item(slot))
        self._falls[slot] *= kept
        self._seconds_above[slot] *= kept
        self._seconds_above[slot, : before + 1] += seconds
        self._shrinks[slot] = self._shrinks[slot] * kept + shrank
        self._top[slot], self._counted_at[slot] = after, now
        if shrank:
            self._falls[slot, after + 1 : before + 1] += 1
            self._age_pool(now)
            self._pool_shrinks[: max(before - after, 1)] += 1
        else:
            self._regained_at[slot, before + 1 : after + 1] = now
        self._changed.add(slot)

    def shrinks(self, slot: int, now: float) -> tuple[float, float]:
        """The node's shrinks, and the seconds in which it had them, both decayed."""
        kept, seconds = _decay(now - self._counted_at.item(slot))
        return self._shrinks.item(slot) * kept, self._seconds_above.item(slot, 0) * kept + seconds

    def any_lately(self, now: float) -> bool:
        return self._pool_shrinks.item(0) * _decay(now - self._pool_counted_at)[0] >= 0.5

    def refresh(self, now: float) -> None:
        """Call this before asking for rates."""
        if now >= self._refreshed_at + _REFRESH_SECONDS:
            self._refreshed_at = now
            self._compute(np.arange(len(self._top)), now)
        elif self._changed:
            self._compute(np.array(list(self._changed)), now)
        self._changed.clear()

    def rate(self, slot: int, level: int, start: float, seconds: float) -> float:
        """Falls per second below a level, in millicores, over a task's run."""
        rung = min(_rung(level), self._standing.shape[1] - 1)
        age = start - self._regained_at.item(slot, rung) + _AGE_SECONDS
        by_age = _AGE_FALLS * math.log1p(seconds / age) / seconds
        return self._standing.item(slot, rung) * math.pow(by_age, _AGE_WEIGHT)

    def rates(self, slots: Column, levels: Column, start: float, seconds: float) -> Floats:
        """`rate` for many nodes at once. A level above a node's cores counts as its top."""
        rungs = np.minimum(_RUNG_COLUMN.searchsorted(levels), self._top[slots])
        cells = slots * self._standing.shape[1] + rungs
        age = start + _AGE_SECONDS - self._regained_at.take(cells)
        by_age = np.log1p(seconds / age) * (_AGE_FALLS / seconds)
        rates: Floats = self._standing.take(cells) * by_age**_AGE_WEIGHT
        return rates

    def _compute(self, slots: Column, now: float) -> None:
        self._age_pool(now)
        rungs = np.arange(self._falls.shape[1])
        room = self._top[slots, None] - rungs
        kept = np.exp((self._counted_at[slots, None] - now) / _MEMORY_SECONDS)
        above = self._seconds_above[slots] * kept + (room >= 0) * (1 - kept) * _MEMORY_SECONDS

        larger = self._pool_shrinks[: len(rungs)] + _UNSEEN_POOL_SHRINKS / (1 + rungs)
        pool_pace = larger[0] / (self._pool_seconds + _UNSEEN_POOL_SECONDS)
        shrinks = self._shrinks[slots, None] * kept
        pace = (shrinks + _PRIOR_SECONDS * pool_pace) / (above[:, :1] + _PRIOR_SECONDS)
        by_room = pace * (larger / larger[0])[np.maximum(room, 0)]
        by_record = (self._falls[slots] * kept + _PRIOR_SECONDS * by_room) / (
            above + _PRIOR_SECONDS
        )
        self._standing[slots] = by_record**_RECORD_WEIGHT * (by_room + _LEAST_RATE) ** _ROOM_WEIGHT

    def _age_pool(self, now: float) -> None:
        kept, seconds = _decay(now - self._pool_counted_at)
        self._pool_counted_at = now
        self._pool_shrinks *= kept
        self._pool_seconds = self._pool_seconds * kept + self._pool_nodes * seconds

    def _make_room(self, slot: int, rung: int) -> None:
        rows, columns = self._falls.shape
        if slot < rows and rung < columns:
            return
        more_rows = slot + 1 - rows + rows // 4 if slot >= rows else 0
        more = (0, more_rows), (0, max(rung + 1 - columns, 0))
        self._top = np.pad(self._top, more[0])
        self._counted_at = np.pad(self._counted_at, more[0], constant_values=-math.inf)
        self._shrinks = np.pad(self._shrinks, more[0])
        self._falls = np.pad(self._falls, more)
        self._seconds_above = np.pad(self._seconds_above, more)
        self._regained_at = np.pad(self._regained_at, more)
        self._standing = np.pad(self._standing, more)
