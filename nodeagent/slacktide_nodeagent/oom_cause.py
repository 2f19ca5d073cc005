"""This module tells tasks that the kernel killed for a shrink from those that failed.

The kernel takes memory back at once, so it often kills a task before the agent can stop one.
"""

import signal
from collections.abc import Callable
from dataclasses import replace

from slacktide._protocol.messages import EndKind
from slacktide_nodeagent.core.attempts import MEMORY_SHRANK
from slacktide_nodeagent.keeper.protocol import PASSED_ITS_LIMIT, Event, Exited

# Without a cgroup of its own, this is all that shows of such a death.
_KILLED_CODE = 128 + signal.SIGKILL
# A task that is killed later than this has outgrown the node by itself.
_AFTERMATH_SECONDS = 10.0


def excused(event: Event, shrank_at: Callable[[], float], now: float) -> Event:
    """One that started after the shrink has no excuse, or it could be requeued for ever."""
    if (
        isinstance(event, Exited)
        and _was_killed(event)
        and event.started_at is not None
        and shrank_at() > max(event.started_at, now - _AFTERMATH_SECONDS)
    ):
        return replace(event, kind=EndKind.EVICTED, detail=MEMORY_SHRANK)
    return event


def _was_killed(exited: Exited) -> bool:
    if exited.kind == EndKind.EXITED:
        return exited.exit_code == _KILLED_CODE
    if exited.kind == EndKind.CROWDED_OUT:
        return True
    return exited.kind == EndKind.OUT_OF_MEMORY and not exited.detail.startswith(PASSED_ITS_LIMIT)
