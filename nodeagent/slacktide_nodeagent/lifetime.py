"""This module keeps the end of an agent's `lifetime`, which a restart must not put off."""

import asyncio
import contextlib
import time

import msgspec

from slacktide._host.home import write_private
from slacktide._protocol.messages import EvictionNotice
from slacktide_nodeagent.workdir import WorkDir

# To stop the last tasks and say farewell, it leaves this early, or by this part of a short life.
_LEAVING_SECONDS, _LEAVING_SHARE = 10.0, 1 / 8
_LOOK_SECONDS = 1.0


class Lifetime:
    """It goes by the time of day, which outlives a reboot."""

    def __init__(self, work: WorkDir, seconds: float | None) -> None:
        self._file = work.state / "lifetime"
        self._seconds = seconds
        self._ends_at = 0.0
        if seconds is None:
            self.forget()
            return
        self._ends_at = time.time() + seconds
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            before, end = msgspec.json.decode(self._file.read_bytes(), type=tuple[float, float])
            if before == seconds and end > time.time():
                self._ends_at = min(end, self._ends_at)
        write_private(self._file, msgspec.json.encode((float(seconds), self._ends_at)))
        work.preserve(self._file)

    @property
    def notice(self) -> EvictionNotice | None:
        if self._seconds is None:
            return None
        return EvictionNotice("the agent's lifetime", max(self._ends_at - time.time(), 0.0))

    async def run_out(self) -> None:
        """Returns when the agent must leave, which may be never."""
        if self._seconds is None:
            return await asyncio.Future()
        leaves_at = self._ends_at - min(_LEAVING_SECONDS, self._seconds * _LEAVING_SHARE)
        # A sleep does not count the time for which the machine is suspended.
        while (left := leaves_at - time.time()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(min(left, _LOOK_SECONDS))
        return None

    def forget(self) -> None:
        """The next agent begins a life of its own."""
        with contextlib.suppress(OSError):
            self._file.unlink()
