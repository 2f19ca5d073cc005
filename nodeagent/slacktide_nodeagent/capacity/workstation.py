"""Holds a node's offer to what the machine's owner leaves idle."""

import asyncio
import time

from slacktide_nodeagent.capacity.idle import SAMPLES, IdleShare
from slacktide_nodeagent.capacity.usage import UsageProbe
from slacktide_nodeagent.workdir import WorkDir

_FIRST_SAMPLE_SECONDS = 0.2


class Workstation:
    def __init__(self, work: WorkDir, quiet_seconds: float) -> None:
        self._probe = UsageProbe(work.state, work.scratch)
        self._idle_share = IdleShare(quiet_seconds)

    async def first_reading(self) -> None:
        """Nothing is offered before the owner's use is known."""
        for _ in range(SAMPLES):
            await asyncio.sleep(_FIRST_SAMPLE_SECONDS)
            self._idle(has_tasks=False)

    def within_idle(
        self, millicores: int, memory_bytes: int, *, has_tasks: bool
    ) -> tuple[int, int]:
        idle_millicores, idle_bytes = self._idle(has_tasks=has_tasks)
        return min(millicores, idle_millicores), min(memory_bytes, idle_bytes)

    def _idle(self, *, has_tasks: bool) -> tuple[int, int]:
        return self._idle_share.update(self._probe.sample(has_tasks=has_tasks), time.monotonic())
