"""This module estimates how often each node falls below each level. See docs/scheduling.md."""

import math
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from slacktide_scheduler.model.nodes import Column, Mask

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
# So many nodes' rates are worked out within the processor's cache.
_ROWS_AT_ONCE = 200
_MAX_UNCOUNTED = 20_000
# Counting in bulk takes as long as counting so many changes one by one.
_FEW_CHANGES = 10

# Levels are rounded up to a rung: each whole core up to 64, and then steps of 9%.
_RUNGS = [1000 * cores for cores in range(64)] + [int(64_000 * 2 ** (i / 8)) for i in range(65)]
_RUNG_COLUMN = np.array(_RUNGS[:-1])
_TOP_RUNG = len(_RUNGS) - 1


def _rung(millicores: int) -> int:
    return bisect_left(_RUNGS, millicores, 0, _TOP_RUNG)


def _decay(seconds: float) -> tuple[float, float]:
    """What is left of older evidence after so long, and what the time itself then counts for."""
    lost = -math.expm1(-seconds / _MEMORY_SECONDS) if seconds > 0 else 0.0
    return 1 - lost, lost * _MEMORY_SECONDS


def _kept(seconds: Floats) -> Floats:
    return np.exp(np.maximum(seconds, 0.0) / -_MEMORY_SECONDS)


def _rungs_between(low: Column, high: Column) -> tuple[Column, Column]:
    """Every i and rung with low[i] < rung <= high[i]."""
    counts = np.maximum(high - low, 0)
    pairs = np.arange(len(counts)).repeat(counts)
    return pairs, np.arange(len(pairs)) + (high + 1 - counts.cumsum())[pairs]


class ShrinkRates:
    """This table has decaying counts of falls, in a row for each node and a column per rung."""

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
        self._base_rates: Floats = np.zeros((0, 1))
        self._changed: set[int] = set()
        # Changes are counted in bulk, when a figure is next wanted. Each is a slot, a time, and the
        # millicores before and after.
        self._uncounted: list[tuple[int, float, int, int]] = []
        # For a slot that was taken meanwhile: how many of them came before its present node.
        self._joined_after: dict[int, int] = {}
        self._refreshed_at = -math.inf
        self._pool_nodes = 0
        self._pool_counted_at = -math.inf
        self._pool_seconds = 0.0
        # Entry i counts the shrinks of more than i rungs.
        self._pool_shrinks: Floats = np.zeros(len(_RUNGS))

    def join(self, slot: int, millicores: int, now: float) -> None:
        if self._uncounted:
            self._joined_after[slot] = len(self._uncounted)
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

    def change(self, slot: int, before: int, after: int, now: float) -> None:
        self._uncounted.append((slot, now, before, after))
        if len(self._uncounted) >= _MAX_UNCOUNTED:
            self._count()

    def shrinks(self, slot: int, now: float) -> tuple[float, float]:
        """The node's shrinks, and the seconds in which it had them, both decayed."""
        self._count()
        kept, seconds = _decay(now - self._counted_at.item(slot))
        return self._shrinks.item(slot) * kept, self._seconds_above.item(slot, 0) * kept + seconds

    def record(self, slot: int, now: float) -> tuple[list[int], Floats, Floats] | None:
        """Levels in millicores, the node's falls below each, and its seconds at or above each."""
        self._count()
        if slot >= len(self._top) or not self._shrinks.item(slot):
            return None
        kept, seconds = _decay(now - self._counted_at.item(slot))
        above = self._seconds_above[slot] * kept
        above[: self._top[slot] + 1] += seconds
        return _RUNGS[: len(above)], self._falls[slot] * kept, above

    def any_lately(self, now: float) -> bool:
        if self._uncounted:
            self._count()
        return self._pool_shrinks.item(0) * _decay(now - self._pool_counted_at)[0] >= 0.5

    def refresh(self, now: float, lag_seconds: float = 0.0) -> None:
        """Call this before asking for rates."""
        if self._uncounted and not (lag_seconds and now < self._uncounted[0][1] + lag_seconds):
            self._count()
        if now >= self._refreshed_at + _REFRESH_SECONDS:
            self._refreshed_at = now
            for first in range(0, len(self._top), _ROWS_AT_ONCE):
                self._compute(slice(first, first + _ROWS_AT_ONCE), now)
            self._changed.clear()
        elif self._changed:
            self._compute(np.array(list(self._changed)), now)
            self._changed.clear()

    def rate(self, slot: int, level: int, start: float, seconds: float) -> float:
        """Falls per second below a level, in millicores, over a task's run."""
        rung = bisect_left(_RUNGS, level, 0, self._base_rates.shape[1] - 1)
        age = start - self._regained_at.item(slot, rung) + _AGE_SECONDS
        by_age = _AGE_FALLS * math.log1p(seconds / age) / seconds
        return self._base_rates.item(slot, rung) * math.pow(by_age, _AGE_WEIGHT)

    def rates(self, slots: Column, levels: Column, start: float, seconds: float) -> Floats:
        """`rate` for many nodes at once. A level above a node's cores counts as its top."""
        rungs = np.minimum(_RUNG_COLUMN.searchsorted(levels), self._top[slots])
        entries = slots * self._base_rates.shape[1] + rungs
        age = start + _AGE_SECONDS - self._regained_at.take(entries)
        by_age = np.log1p(seconds / age) * (_AGE_FALLS / seconds)
        rates: Floats = self._base_rates.take(entries) * by_age**_AGE_WEIGHT
        return rates

    def _count(self) -> None:
        if len(self._uncounted) > _FEW_CHANGES or self._joined_after:
            self._count_in_bulk()
        else:
            for change in self._uncounted:
                self._count_one(*change)
        self._uncounted.clear()
        self._joined_after.clear()

    def _count_one(self, slot: int, at: float, before: int, after: int) -> None:
        shrank, before, after = after < before, _rung(before), _rung(after)
        self._make_room(0, after)
        kept, seconds = _decay(at - self._counted_at.item(slot))
        above, falls = self._seconds_above[slot], self._falls[slot]
        above *= kept
        above[: before + 1] += seconds
        falls *= kept
        if shrank:
            falls[after + 1 : before + 1] += 1.0
            self._age_pool(max(at, self._pool_counted_at))
            self._pool_shrinks[: max(before - after, 1)] += _decay(self._pool_counted_at - at)[0]
        else:
            self._regained_at[slot, before + 1 : after + 1] = at
        self._shrinks[slot] = self._shrinks.item(slot) * kept + shrank
        self._top[slot], self._counted_at[slot] = after, at
        self._changed.add(slot)

    def _count_in_bulk(self) -> None:
        slots, times, before, after = map(np.array, zip(*self._uncounted, strict=True))
        shrank = after < before
        before, after = _RUNG_COLUMN.searchsorted(before), _RUNG_COLUMN.searchsorted(after)
        self._make_room(0, int(after.max()))
        self._count_for_pool(times[shrank], (before - after)[shrank])
        by_slot = slots.argsort(kind="stable")
        if self._joined_after:
            first = np.zeros(len(self._top), np.int64)
            first[list(self._joined_after)] = list(self._joined_after.values())
            by_slot = by_slot[by_slot >= first[slots[by_slot]]]
        if len(by_slot):
            self._count_for_nodes(
                slots[by_slot], times[by_slot], before[by_slot], after[by_slot], shrank[by_slot]
            )

    def _count_for_pool(self, times: Floats, rungs_lost: Column) -> None:
        if len(times):
            self._age_pool(max(times.max(), self._pool_counted_at))
            kept = _kept(self._pool_counted_at - times)
            by_size = np.bincount(np.maximum(rungs_lost, 1) - 1, kept, len(_RUNGS))
            self._pool_shrinks += by_size[::-1].cumsum()[::-1]

    def _count_for_nodes(
        self, slots: Column, times: Floats, before: Column, after: Column, shrank: Mask
    ) -> None:
        """Each node's changes come together, and the oldest first."""
        edges = np.concatenate(([True], slots[1:] != slots[:-1], [True]))
        is_first, is_last = edges[:-1], edges[1:]
        rows, row_of = slots[is_last], is_first.cumsum() - 1
        previous = np.concatenate(([0.0], times[:-1]))
        previous[is_first] = self._counted_at[rows]
        kept = _kept(times[is_last] - previous[is_first])
        weights = _kept(times[is_last][row_of] - times)
        self._shrinks[rows] = self._shrinks[rows] * kept + np.bincount(row_of, weights * shrank)

        seconds_at = np.zeros((len(rows), self._falls.shape[1]))
        seconds = (1 - _kept(times - previous)) * _MEMORY_SECONDS
        np.add.at(seconds_at, (row_of, before), weights * seconds)
        self._seconds_above[rows] *= kept[:, None]
        self._seconds_above[rows] += seconds_at[:, ::-1].cumsum(axis=1)[:, ::-1]

        self._falls[rows] *= kept[:, None]
        changes, rungs = _rungs_between(after, before)
        np.add.at(self._falls, (slots[changes], rungs), weights[changes])
        changes, rungs = _rungs_between(before, after)
        np.maximum.at(self._regained_at, (slots[changes], rungs), times[changes])
        self._top[rows], self._counted_at[rows] = after[is_last], times[is_last]
        self._changed.update(rows.tolist())

    def _compute(self, slots: Column | slice, now: float) -> None:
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
        self._base_rates[slots] = (
            by_record**_RECORD_WEIGHT * (by_room + _LEAST_RATE) ** _ROOM_WEIGHT
        )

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
        self._base_rates = np.pad(self._base_rates, more)
