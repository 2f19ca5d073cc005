"""Steers the kernel's choice of what to kill when the node runs out of memory.

The kernel kills the process with the highest score: its size, plus its `oom_score_adj` in
thousandths of the node's memory. A task's adjustment is the whole node less its reservation. So
the scores of tasks differ by how far each is over its reservation, and all exceed a daemon's.
Raising an adjustment needs no privilege, whereas lowering the daemons' would.
"""

import functools
import math
import re
import time
from collections.abc import Collection
from dataclasses import dataclass

from slacktide_nodeagent.capacity.host import Host
from slacktide_nodeagent.keeper import cgroup_mounts, procfs

_WHOLE = 1000
# What the node keeps back for its daemons. Any task goes before a daemon of this size.
DAEMON_BYTES = 128 * 2**20
_FRESH_SECONDS = 1.0
_KILLS = re.compile(rb"^oom_kill ([0-9]+)", re.MULTILINE)


@dataclass(frozen=True)
class Footprint:
    """What a task's rank among the kernel's victims depends on."""

    reserved_bytes: int
    # What the kernel's score misses, since it is in other processes than the task's largest.
    scattered_bytes: int = 0


class NodeMemory:
    """The node's size in memory, and the kernel's count of kills for want of it."""

    def __init__(self) -> None:
        self._host = Host()
        self._total_bytes = 1
        self._read_at = -math.inf
        self._counters = [
            *(f"{group}/memory.oom_control" for group in cgroup_mounts.lineage("memory")[:1]),
            *(f"{group}/memory.events" for group in cgroup_mounts.lineage(cgroup_mounts.UNIFIED)),
            "/proc/vmstat",
        ]
        self._kills = self._count_kills()
        self._killed_at = -math.inf

    def adjustments(self, footprints: Collection[Footprint]) -> list[int]:
        return adjustments(footprints, self._total())

    def first_adjustment(self, reserved_bytes: int) -> int:
        return _adjustment(-reserved_bytes, self._total())

    def killed_lately(self) -> bool:
        """Call this every second. It is the only sign of such a kill of a task with no cgroup."""
        if (kills := self._count_kills()) != self._kills:
            self._kills, self._killed_at = kills, time.monotonic()
        return time.monotonic() < self._killed_at + 2 * _FRESH_SECONDS

    def _total(self) -> int:
        if time.monotonic() > self._read_at + _FRESH_SECONDS:
            self._total_bytes, self._read_at = self._host.memory_bytes() or 1, time.monotonic()
        return self._total_bytes

    def _count_kills(self) -> int:
        counts = (_KILLS.search(procfs.read(path)) for path in self._counters)
        return next((int(found[1]) for found in counts if found), 0)


def adjustments(footprints: Collection[Footprint], total_bytes: int) -> list[int]:
    extras = [each.scattered_bytes - each.reserved_bytes for each in footprints]
    # No adjustment can pass the whole, so the others come down instead.
    top = max([0, *extras])
    return [_adjustment(extra - top, total_bytes) for extra in extras]


@functools.lru_cache
def _adjustment(extra_bytes: int, total_bytes: int) -> int:
    return min(_WHOLE * max(total_bytes + extra_bytes, DAEMON_BYTES) // total_bytes, _WHOLE)
