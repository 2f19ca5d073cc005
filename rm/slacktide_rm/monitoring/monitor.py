"""The monitor listens to the runtime, and logs and counts what has become durable."""

import asyncio
import importlib
from collections.abc import Callable

import structlog

from slacktide._host.log_options import chosen
from slacktide.spec import JobState
from slacktide_jobmanager.records import Move
from slacktide_rm.core.instructions import Changes, Instructions
from slacktide_rm.monitoring.census import Census, take_census
from slacktide_rm.monitoring.counters import Counters
from slacktide_rm.monitoring.task_log import TaskLog
from slacktide_rm.runtime import Runtime

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# A census serves for this long for each node and job, which keeps its cost to a few percent.
_FRESH_SECONDS_EACH = 50e-6
# Launches and answers leave first, since a line costs as much as sending one.
_LOG_DELAY_SECONDS = 0.02

log = structlog.get_logger()


class Monitor:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        nodes = [member.record for member in runtime.cluster.members.by_name.values()]
        self._counters = Counters(nodes)
        self._tasks = TaskLog(everything=chosen.log_level == "debug")
        self._unlogged: list[Move] = []
        self._stepped = asyncio.Event()
        self._quarantined = {node.name for node in nodes if node.quarantined}
        self._stepped_at = runtime.now()
        self._census: Census | None = None
        self._counting = asyncio.Lock()

    async def census(self) -> Census:
        async with self._counting:
            cluster, now = self._runtime.cluster, self._runtime.now()
            size = len(cluster.members.by_name) + len(cluster.jobs.managers)
            if self._census is None or now - self._census.at > size * _FRESH_SECONDS_EACH:
                self._census = await take_census(cluster, now)
            return self._census

    async def scrape(self) -> bytes:
        # A server that nobody scrapes need not hold prometheus_client.
        await asyncio.to_thread(importlib.import_module, "slacktide_rm.monitoring.metrics")
        from slacktide_rm.monitoring.metrics import exposition

        census = await self.census()
        return exposition(self._runtime, census, self._counters)

    async def log_to_the_last(self) -> None:
        try:
            while await self._stepped.wait():
                await asyncio.sleep(_LOG_DELAY_SECONDS)
                self._stepped.clear()
                self.log_moves()
        finally:
            self.log_moves()
            self._tasks.close()

    def log_moves(self) -> None:
        moves, self._unlogged = self._unlogged, []
        self._tasks.add(moves, self._runtime.now())

    def prepare(self, instructions: Instructions) -> Callable[[], None]:
        changes = instructions.changes
        # A job that ended earlier is saved again by a retry that finds nothing to do.
        since, self._stepped_at = self._stepped_at, self._runtime.now()
        ended = [job for job in changes.jobs.jobs.values() if (job.ended_at or 0) >= since]
        endings = [(job.queue, job.state) for job in ended]

        def note() -> None:
            self._counters.add(changes, endings)
            self._log_nodes(changes)
            self._unlogged += changes.jobs.moves
            self._stepped.set()
            for job in ended:
                if job.state in (JobState.FAILED, JobState.CANCELLED):
                    self.log_moves()
                    self._tasks.job_ended(job)

        return note

    def reset(self) -> None:
        self._census = None

    def _log_nodes(self, changes: Changes) -> None:
        for change in changes.capacity:
            if change.millicores is not None:
                log.info("node capacity", node=change.node, cores=change.millicores / 1000)
        for name, record in changes.nodes.items():
            quarantine = record.quarantined if record else None
            if quarantine and name not in self._quarantined:
                self._quarantined.add(name)
                log.warning("node quarantined", node=name, cause=quarantine.reason)
            elif not quarantine and name in self._quarantined:
                self._quarantined.remove(name)
                log.info("node out of quarantine", node=name)
