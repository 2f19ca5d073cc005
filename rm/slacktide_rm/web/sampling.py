"""This module samples the cores in use, and hands the samples on to the next server."""

import asyncio
import contextlib
import math

from slacktide_rm.journal import JournalError, Reader, used_cores
from slacktide_rm.journal.database import Batch
from slacktide_rm.runtime import Runtime
from slacktide_rm.web.series import UsedCores

_SAMPLE_SECONDS = 2.0
# While cores are in use, a sample is saved this often though nothing has changed.
_STEADY_SECONDS = 10.0


class Sampler:
    """The sampler has the history of the cores in use. An idle cluster costs it no write."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.used = UsedCores()
        self._saved: used_cores.Sample = None
        self._saved_at = -math.inf
        self._resumed = False

    async def run(self) -> None:
        while True:
            # The commits of jobs say what is wrong with the journal.
            with contextlib.suppress(JournalError):
                if not self._resumed:
                    await self.resume()
            with contextlib.suppress(JournalError):
                await self.sample()
            await asyncio.sleep(_SAMPLE_SECONDS)

    async def resume(self) -> None:
        """Takes up what earlier servers saved."""
        used, last_at = await self._runtime.read(_replayed)
        # Nothing starts without a server, so an idle cluster stayed idle. Of a busy one, who knows?
        if used.total.last > 0:
            unknown_from = min(last_at + used_cores.FINEST_SECONDS, self._runtime.now())
            used.sample(None, unknown_from)
            await self._commit(used_cores.saving(unknown_from, None))
        self.used, self._resumed = used, True

    async def sample(self) -> None:
        now, nodes = self._runtime.now(), self._runtime.cluster.scheduler.nodes
        sample = {name: amount for name, amount in nodes.used_millicores().items() if amount > 0}
        self.used.sample(sample, now)
        due = sample != self._saved or (sample and now >= self._saved_at + _STEADY_SECONDS)
        if due and self._resumed:
            await self._commit(used_cores.saving(now, sample))
            self._saved, self._saved_at = sample, now

    async def _commit(self, batch: Batch) -> None:
        await self._runtime.write(lambda journal: journal.commit(batch))


def _replayed(reader: Reader) -> tuple[UsedCores, float]:
    used, at = UsedCores(), 0.0
    for at, sample in used_cores.samples(reader):
        used.sample(sample, at)
    return used, at
