"""Trends are what the page shows of the last day, read from the journal a piece at a time."""

import asyncio
import math
from bisect import bisect_left
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from itertools import islice

from slacktide_jobmanager.records import JobRecord
from slacktide_rm.core.records import CapacityChange
from slacktide_rm.journal import history
from slacktide_rm.runtime import Runtime
from slacktide_rm.web.series import DAY_SECONDS, StepSeries

# Older changes of cores are left out, even if they are of the last day.
_MAX_CHANGES = 100_000
_PIECE = 1_000
_SHRINKS_KEPT = 200
_SAVINGS_FRESH_SECONDS_PER_JOB = 0.001


@dataclass(frozen=True, slots=True)
class Shrink:
    at: float
    node: str
    before: float
    after: float


@dataclass(frozen=True, slots=True)
class Savings:
    saved_core_seconds: float = 0.0
    wasted_core_seconds: float = 0.0
    suspensions: int = 0
    requeues: int = 0
    moves: int = 0
    moved_core_seconds: float = 0.0


class CapacityTrend:
    def __init__(self) -> None:
        self.total = StepSeries()
        self.by_node: defaultdict[str, StepSeries] = defaultdict(StepSeries)
        self.shrinks: deque[Shrink] = deque(maxlen=_SHRINKS_KEPT)
        self._shrinks_by_node: dict[str, list[Shrink]] = {}

    def shrinks_of(self, node: str, now: float) -> list[Shrink]:
        """Those of the last day, oldest first."""
        shrinks = self._shrinks_by_node.get(node, [])
        return shrinks[bisect_left(shrinks, now - DAY_SECONDS, key=lambda shrink: shrink.at) :]

    def add(self, change: CapacityChange) -> None:
        steps, millicores = self.by_node[change.node], change.millicores or 0
        if millicores < steps.last:
            shrink = Shrink(change.at, change.node, steps.last / 1000, millicores / 1000)
            self.shrinks.append(shrink)
            self._shrinks_by_node.setdefault(change.node, []).append(shrink)
        self.total.set(change.at, self.total.last + millicores - steps.last)
        steps.set(change.at, millicores)


class Trends:
    """This is the cache of the trends. It serves one caller at a time."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._capacity = CapacityTrend()
        # How many changes are held, and the last one's sequence. Sequences skip at a restore.
        self._held, self._last = math.inf, 0
        # The jobs that ended with anything to count, and the end and id of the last one read.
        self._ended: dict[int, tuple[float, Savings]] = {}
        self._ended_until = 0.0, 0
        self._savings, self._savings_fresh_until = Savings(), 0.0

    async def capacity(self) -> CapacityTrend:
        runtime = self._runtime
        latest = await runtime.read(history.latest_change)
        if self._held + latest - self._last > 2 * _MAX_CHANGES:
            since = runtime.now() - DAY_SECONDS
            first, baseline = await runtime.read(
                partial(history.baseline, since=since, limit=_MAX_CHANGES)
            )
            self._capacity, self._held, self._last = CapacityTrend(), 0, first
            for change in baseline:
                self._capacity.add(change)
        while self._last < latest:
            piece = await runtime.read(lambda reader: reader.capacity_changes(self._last, _PIECE))
            for _, change in piece:
                self._capacity.add(change)
            self._held += len(piece)
            self._last = piece[-1][0] if piece else latest
        return self._capacity

    async def savings(self) -> Savings:
        """Of the jobs that have not ended, or did within a day. Many jobs are counted seldom."""
        now = self._runtime.now()
        if now < self._savings_fresh_until:
            return self._savings
        await self._follow_ended(now - DAY_SECONDS)
        by_job = {job: savings for job, (_, savings) in self._ended.items()}
        managers = list(self._runtime.cluster.jobs.managers.values())
        rest = iter(managers)
        while piece := list(islice(rest, 5 * _PIECE)):
            by_job |= {m.record.id: found for m in piece if (found := _savings_of(m.record))}
            await asyncio.sleep(0)
        self._savings = Savings(
            sum(each.saved_core_seconds for each in by_job.values()),
            sum(each.wasted_core_seconds for each in by_job.values()),
            sum(each.suspensions for each in by_job.values()),
            sum(each.requeues for each in by_job.values()),
            sum(each.moves for each in by_job.values()),
            sum(each.moved_core_seconds for each in by_job.values()),
        )
        jobs = len(managers) + len(by_job)
        self._savings_fresh_until = now + jobs * _SAVINGS_FRESH_SECONDS_PER_JOB
        return self._savings

    async def _follow_ended(self, since: float) -> None:
        self._ended_until = max(self._ended_until, (since, 0))
        while piece := await self._runtime.read(
            partial(history.ended_after, mark=self._ended_until, limit=_PIECE)
        ):
            for record in piece:
                self._ended_until = record.ended_at or 0.0, record.id
                if found := _savings_of(record):
                    self._ended[record.id] = self._ended_until[0], found
        self._ended = {job: entry for job, entry in self._ended.items() if entry[0] >= since}


def _savings_of(job: JobRecord) -> Savings | None:
    if not (job.suspensions or job.requeues or job.moves or job.wasted_core_seconds):
        return None
    return Savings(
        job.saved_core_seconds,
        job.wasted_core_seconds,
        job.suspensions,
        job.requeues,
        job.moves,
        job.moved_core_seconds,
    )
