"""Stops a task before the kernel would kill the whole node for want of memory.

Where a cgroup has `memory.oom.group` set, as Kubernetes does for each container, the kernel picks
no victim: it kills the agent, the keeper and every task. So the keeper must be quicker.
"""

import math
import re
import time
from collections.abc import Collection

from slacktide_nodeagent.capacity.host import group_kill_cgroups, group_kill_margin
from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.task import KeptTask

# The next look comes before tasks that fill memory this fast could have used up the room.
_BYTES_PER_SECOND = 4 * 2**30
_LEAST_SECONDS, _MOST_SECONDS = 0.01, 1.0
# A killed task that has not gone by then is stuck, and another must make room.
_DYING_SECONDS = 1.0
_RECLAIMABLE = re.compile(rb"^(?:active_file|inactive_file|slab_reclaimable) ([0-9]+)", re.M)


class GroupKillWatch:
    """This watches the room that is left under each limit at which the whole node would die."""

    def __init__(self) -> None:
        self._cgroups = group_kill_cgroups()
        # When to call `look`.
        self.due = 0.0 if self._cgroups else math.inf
        self._victim: KeptTask | None = None
        self._killed_at = -math.inf

    def look(self, tasks: Collection[KeptTask]) -> None:
        room, now = min(map(_room_bytes, self._cgroups)), time.monotonic()
        seconds = room / _BYTES_PER_SECOND if tasks or room > 0 else _MOST_SECONDS / 10
        self.due = now + min(max(seconds, _LEAST_SECONDS), _MOST_SECONDS)
        if room > 0 or (self._victim in tasks and now < self._killed_at + _DYING_SECONDS):
            return
        # A container's memory is the engine's, and not the node's.
        others = [t for t in tasks if not (t.helper or t.runner or t is self._victim)]
        if victim := max(others, key=_bytes_over_reservation, default=None):
            victim.stop_for_the_nodes_memory()
            self._victim, self._killed_at = victim, now


def _room_bytes(cgroup: str) -> float:
    """What may yet be used before the margin is, were the page cache dropped."""
    limit, used = (procfs.read(f"{cgroup}/memory.{name}").strip() for name in ("max", "current"))
    if not (limit.isdigit() and used.isdigit()):
        return math.inf
    cached = sum(map(int, _RECLAIMABLE.findall(procfs.read(f"{cgroup}/memory.stat"))))
    return int(limit) - group_kill_margin(int(limit)) - int(used) + cached


def _bytes_over_reservation(task: KeptTask) -> int:
    # Shares of shared pages take too long to add up.
    used = sum(map(procfs.resident_bytes, task.tree.members()))
    return used - task.order.reserved_memory_bytes
