"""How long the processes that a command leaves behind may go on before they are signalled.

They may be finishing its output, as the `gzip` in `tee >(gzip > file)` is.
"""

import os
from collections.abc import Sequence

from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.capture import Capture
from slacktide_nodeagent.keeper.listener import READER_PATIENCE_SECONDS

QUIET_SECONDS = 2.0
_LONGEST_SECONDS = 60.0


class LeftoverWait:
    """The wait for one task's leftovers. Its times are those that the task has run for."""

    def __init__(self, captures: Sequence[Capture], now: float) -> None:
        self._captures = captures
        self._since = self._busy_at = now
        self._written = 0

    def is_over(self, pids: Sequence[int], now: float) -> bool:
        streams = {pid: [_open_as(pid, number) for number in range(3)] for pid in pids}
        # Daemons have nothing to finish.
        if all(names == [os.devnull] * 3 for names in streams.values()):
            return True
        if any(capture.waits_for_reader for capture in self._captures):
            self._busy_at = now
            return now > self._since + READER_PATIENCE_SECONDS
        written = sum(capture.size for capture in self._captures)
        filters = (pid for pid, names in streams.items() if names[0].startswith("pipe:"))
        if written != self._written or any(map(procfs.works, filters)):
            self._written, self._busy_at = written, now
        return now > min(self._busy_at + QUIET_SECONDS, self._since + _LONGEST_SECONDS)


def _open_as(pid: int, descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return ""
