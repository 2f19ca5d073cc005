"""The watcher polls for an eviction notice, and says when tasks must stop because of it."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import replace

import structlog

from slacktide._formats.units import format_duration
from slacktide._protocol.messages import EvictionNotice
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.core.instructions import Eviction
from slacktide_nodeagent.eviction import clouds
from slacktide_nodeagent.keeper.protocol import lease_clock

log = structlog.get_logger()

# For the delay in hearing of the notice, and for telling the RM that the tasks have stopped.
_MARGIN_SECONDS = 5.0
# A planned event is near this long before the last moment at which a save could begin.
_NEAR_SECONDS = 300.0
_APPROVAL_PAUSE_SECONDS = 600.0


class Watcher:
    def __init__(
        self,
        settings: AgentSettings,
        on_change: Callable[[Eviction | None], None],
        may_go: Callable[[], bool] = lambda: False,
        on_plan: Callable[[], None] = lambda: None,
    ) -> None:
        """`may_go` says whether nothing would be lost if the machine went now.

        `on_plan` is called when maintenance is announced, put off or called off.
        """
        assert settings.eviction_notices
        assert settings.eviction_url
        self._cloud = settings.eviction_notices
        self._url = settings.eviction_url
        self._settings = settings
        self._on_change = on_change
        self._may_go = may_go
        self._on_plan = on_plan
        self._heard_at = 0.0
        self._plan = ""
        self._eviction: Eviction | None = None
        self._notice: clouds.Notice | None = None
        self._approved = ""
        self._approval_due = -math.inf
        # Why the service cannot be heard, if it cannot.
        self.trouble = ""
        # Or an earlier answer could overtake a later one.
        self._asking = asyncio.Lock()

    @property
    def remark(self) -> str:
        return f"it cannot hear eviction notices: {self.trouble}" if self.trouble else ""

    @property
    def planned_end(self) -> EvictionNotice | None:
        if not (self._notice and self._plan):
            return None
        left = self._notice.seconds_left - (lease_clock() - self._heard_at)
        return EvictionNotice(self._plan, max(left, 0.0))

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(clouds.POLL_SECONDS[self._cloud])
            await self.look()

    async def look(self) -> None:
        """With no answer, what was last heard stays in force."""
        async with self._asking:
            try:
                notice = await asyncio.to_thread(clouds.ask, self._cloud, self._url)
            except clouds.CloudSilent as error:
                if self.trouble != str(error):
                    self.trouble = str(error)
                    log.warning("cannot read eviction notices; will keep trying", cause=error)
                return
            if notice and self._cloud == "google":
                seconds = notice.seconds_left + self._settings.preemption_notice_duration
                notice = replace(notice, seconds_left=seconds)
            self.trouble, self._notice, self._heard_at = "", notice, lease_clock()
            # Once an eviction is near, that says all there is to say, and the link is needed.
            if not (notice and self._is_near(notice)):
                self._tell_plan(notice.plan if notice else "")
            # It must have taken no tasks since the last look, so that the server knows.
            if notice and self._eviction and self._wants_to_approve(notice):
                await self._approve(notice)
            self._take(notice if notice and self._closes_the_node(notice) else None)

    async def use_the_shutdown(self, has_tasks: Callable[[], bool]) -> None:
        """Google's last 30 s come after the shutdown has begun. Let the tasks have them."""
        if self._cloud != "google" or not self._eviction:
            return
        self._take(clouds.Notice(self._eviction.reason, clouds.GOOGLE_SHUTDOWN_SECONDS))
        while has_tasks() and self._eviction and lease_clock() < self._eviction.stop_at:  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    def _tell_plan(self, plan: str) -> None:
        if plan != self._plan:
            self._plan = plan
            self._on_plan()

    def _is_near(self, notice: clouds.Notice) -> bool:
        return not notice.plan or notice.seconds_left <= self._settings.save_timeout + _NEAR_SECONDS

    def _closes_the_node(self, notice: clouds.Notice) -> bool:
        is_approved = bool(self._approved) and notice.event_id == self._approved
        return self._is_near(notice) or is_approved or self._wants_to_approve(notice)

    def _wants_to_approve(self, notice: clouds.Notice) -> bool:
        is_open = notice.event_id not in ("", self._approved)
        return is_open and lease_clock() >= self._approval_due and self._may_go()

    async def _approve(self, notice: clouds.Notice) -> None:
        try:
            await asyncio.to_thread(clouds.approve, self._url, notice.event_id)
        except clouds.CloudSilent as error:
            # Meanwhile the node works on, rather than stand idle for days.
            self._approval_due = lease_clock() + _APPROVAL_PAUSE_SECONDS
            log.warning("cannot approve the event; will try again", cause=error)
        else:
            self._approved = notice.event_id
            log.info("approved the event, since the node is empty", plan=notice.plan)

    def _take(self, notice: clouds.Notice | None) -> None:
        if notice is None:
            if self._eviction:
                log.info("no eviction is near any more, so the node takes tasks again")
                self._eviction = None
                self._on_change(None)
            return
        seconds = max(notice.seconds_left - self._settings.kill_grace - _MARGIN_SECONDS, 0.0)
        stop_at = lease_clock() + seconds
        # The time only comes nearer, and by more than the second that clouds round it to.
        if self._eviction is None or stop_at < self._eviction.stop_at - 1:
            log.warning(notice.reason, tasks_stop_in=format_duration(seconds))
            self._eviction = Eviction(notice.reason, stop_at)
            self._on_change(self._eviction)
