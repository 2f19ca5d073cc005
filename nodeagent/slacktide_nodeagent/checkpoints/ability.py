"""Whether this node can move processes, as far as its probe has found out."""

import asyncio
from collections.abc import Callable

import structlog

from slacktide_nodeagent.keeper.checkpoint import movability

log = structlog.get_logger()

_FIRST_RETRY_SECONDS = 30.0
_LAST_RETRY_SECONDS = 3600.0
# Each part of a probe says this when its time runs out.
_TOO_SLOW = "did not finish in"


class MoveAbility:
    def __init__(self) -> None:
        # Why processes cannot move here. The node hopes for the best while it finds out.
        self.obstacle = ""
        self._known = asyncio.Event()

    async def known_obstacle(self) -> str:
        await self._known.wait()
        return self.obstacle

    async def find_out(self, on_change: Callable[[], None]) -> None:
        """A probe that was too slow is made again, since a node is often busiest as it starts."""
        pause = _FIRST_RETRY_SECONDS
        while True:
            before, self.obstacle = self.obstacle, await movability.checkpoint_obstacle()
            self._known.set()
            if self.obstacle != before:
                if self.obstacle:
                    log.info("processes cannot move to or from this node", because=self.obstacle)
                on_change()
            if _TOO_SLOW not in self.obstacle:
                return
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LAST_RETRY_SECONDS)
