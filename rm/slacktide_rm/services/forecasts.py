"""This module works out forecasts when somebody asks, in slices between the server's other work."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

import structlog

from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.errors import NotFound
from slacktide_jobmanager.records import JobRecord
from slacktide_rm.core.outlook import Forecaster, JobOutlook, Silence, plain_silence
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import batches, lookup
from slacktide_scheduler.outlook.picture import Steps
from slacktide_scheduler.outlook.ranges import Likely

_SLICE_SECONDS = 0.002
# The loop is left alone for this long after each slice.
_GAP_SECONDS = 0.001
# After a forecast, none is begun for so many times the CPU time that it took.
_REST = 4
# A forecast is used again for so long, or for so many times the time that it took.
_FRESH_SECONDS, _FRESH = 3.0, 2
# If no new one is ready in time, an older one will do.
_WAIT_SECONDS, _USABLE_SECONDS = 1.0, 600.0
# A fault is likely to come again, and must not fill the log.
_REST_AFTER_FAULT_SECONDS = 60.0

log = structlog.get_logger()


class Forecasts:
    """One forecast serves all jobs and all who ask, and only one is worked out at a time."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._latest: Forecaster | None = None
        self._fresh_until = self._rest_until = self._awaited_until = 0.0
        # Of the last try.
        self._cpu_seconds, self._has_failed = 0.0, False
        self._work: asyncio.Task[None] | None = None
        self._expiry: asyncio.TimerHandle | None = None

    async def answer(self, jobs: Sequence[int]) -> pb.ForecastResponse:
        batches.check_count(len(jobs))
        deadline = self._runtime.now() + _WAIT_SECONDS
        # One that was under way already may have missed a job, and then it takes a second.
        for _ in range(2):
            if self._is_fresh_for(jobs):
                break
            work = self._work_under_way()
            if (left := min(deadline, self._awaited_until) - self._runtime.now()) > 0:
                await asyncio.wait([work], timeout=left)
        reply = pb.ForecastResponse()
        await _in_slices(self._fill(reply, jobs))
        return reply

    def _work_under_way(self) -> asyncio.Task[None]:
        """Nobody waits for one that is overdue, or that would be if it went like the last."""
        if not self._work or self._work.done():
            now = self._runtime.now()
            is_quick = max(self._rest_until - now, 0) + self._cpu_seconds < _WAIT_SECONDS
            self._awaited_until = now + _WAIT_SECONDS * is_quick
            self._work = asyncio.create_task(self._work_out())
        return self._work

    def _live_record(self, job: int) -> JobRecord | None:
        manager = self._runtime.cluster.jobs.managers.get(job)
        return manager.record if manager and not manager.record.state.ended else None

    def _is_fresh_for(self, jobs: Sequence[int]) -> bool:
        latest = self._latest if self._runtime.now() < self._fresh_until else None
        records = filter(None, map(self._live_record, jobs))
        return all(plain_silence(each) or (latest and latest.knows(each)) for each in records)

    async def _work_out(self) -> None:
        runtime = self._runtime
        await asyncio.sleep(self._rest_until - runtime.now())
        began = runtime.now()
        try:
            forecaster = Forecaster(runtime.cluster, began)
            self._cpu_seconds = await _in_slices(forecaster.work_out())
        except Exception:
            log.exception("a forecast failed")
            now, self._has_failed = runtime.now(), True
            self._rest_until = now + max(_REST * (now - began), _REST_AFTER_FAULT_SECONDS)
            return
        now, self._latest, self._has_failed = runtime.now(), forecaster, False
        self._rest_until = now + _REST * self._cpu_seconds
        self._fresh_until = now + max(_FRESH_SECONDS, _FRESH * (now - began))
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(_USABLE_SECONDS, self._forget)

    def _forget(self) -> None:
        self._latest = None

    def _fill(self, reply: pb.ForecastResponse, jobs: Sequence[int]) -> Steps:
        for job in jobs:
            if record := self._live_record(job):
                reply.forecasts.append(
                    _forecast_to(job, self._outlook(record), self._runtime.now())
                )
            else:
                with contextlib.suppress(NotFound):
                    reply.forecasts.add(job=lookup.current_record(self._runtime, job).id)
            yield

    def _outlook(self, record: JobRecord) -> JobOutlook:
        if self._latest and self._latest.knows(record) and not plain_silence(record):
            return self._latest.of(record)
        missing = Silence.FAILED if self._has_failed else Silence.NOT_READY
        return JobOutlook(silence=plain_silence(record) or missing)


async def _in_slices(steps: Steps) -> float:
    """Returns the CPU time that they took."""
    cpu_seconds, until = -time.thread_time(), time.monotonic() + _SLICE_SECONDS
    for _ in steps:
        if time.monotonic() > until:
            cpu_seconds += time.thread_time()
            await asyncio.sleep(_GAP_SECONDS)
            cpu_seconds, until = cpu_seconds - time.thread_time(), time.monotonic() + _SLICE_SECONDS
    return cpu_seconds + time.thread_time()


def _forecast_to(job: int, outlook: JobOutlook, now: float) -> pb.JobForecast:
    def range_to(likely: Likely | None) -> pb.TimeRange | None:
        if likely is None:
            return None
        early, middle, late = (max(at, now) for at in likely)
        return pb.TimeRange(early=early, middle=middle, late=late)

    silence = outlook.silence
    return pb.JobForecast(
        job=job,
        start=range_to(outlook.start),
        end=range_to(outlook.end),
        reason=silence.name.lower() if silence else "",
        detail=silence.value if silence else "",
    )
