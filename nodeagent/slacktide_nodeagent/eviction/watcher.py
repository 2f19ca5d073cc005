"""The watcher polls for an eviction notice, and says when tasks must stop because of it."""

import asyncio
from collections.abc import Callable

import structlog

from slacktide._formats.units import format_duration
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.core.instructions import Eviction
from slacktide_nodeagent.eviction import clouds
from slacktide_nodeagent.keeper.protocol import lease_clock

log = structlog.get_logger()

# For the delay in hearing of the notice, and for telling the RM that the tasks have stopped.
_MARGIN_SECONDS = 5.0


class Watcher:
    def __init__(
        self, settings: AgentSettings, on_change: Callable[[Eviction | None], None]
    ) -> None:
        assert settings.eviction_notices
        assert settings.eviction_url
        self._cloud = settings.eviction_notices
        self._url = settings.eviction_url
        self._grace_seconds = settings.kill_grace
        self._on_change = on_change
        self._eviction: Eviction | None = None
        self._trouble = ""
        # Or an earlier answer could overtake a later one.
        self._asking = asyncio.Lock()

    @property
    def remark(self) -> str:
        return self._trouble and f"it cannot hear eviction notices: {self._trouble}"

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(clouds.POLL_SECONDS[self._cloud])
            await self.look()

    async def look(self) -> None:
        """With no answer, what was last heard stays in force."""
        try:
            async with self._asking:
                notice = await asyncio.to_thread(clouds.ask, self._cloud, self._url)
        except clouds.CloudSilent as error:
            if self._trouble != str(error):
                self._trouble = str(error)
                log.warning("cannot read eviction notices; will keep trying", cause=error)
        else:
            self._trouble = ""
            self._take(notice)

    def _take(self, notice: clouds.Notice | None) -> None:
        if notice is None:
            if self._eviction:
                log.info("the eviction notice is gone, so the node takes tasks again")
                self._eviction = None
                self._on_change(None)
            return
        seconds = max(notice.seconds_left - self._grace_seconds - _MARGIN_SECONDS, 0.0)
        stop_at = lease_clock() + seconds
        # The time only comes nearer, and by more than the second that clouds round it to.
        if self._eviction is None or stop_at < self._eviction.stop_at - 1:
            log.warning(notice.reason, tasks_stop_in=format_duration(seconds))
            self._eviction = Eviction(notice.reason, stop_at)
            self._on_change(self._eviction)
