"""A small process that kills the keeper's tasks if the keeper dies, or hangs past its lease.

It needs no agent, so attempts cannot overlap even if the agent is gone too.
"""

import contextlib
import math
import mmap
import os
import select
import signal
import sys

from slacktide_nodeagent.keeper import cgroup_pool, offshoot, procfs
from slacktide_nodeagent.keeper.lockfile import Lockfile, read
from slacktide_nodeagent.keeper.protocol import lease_clock
from slacktide_nodeagent.keeper.reaper import kill_survivors

STEP_SECONDS = 0.1
# The server waits at least a second more than the lease before it requeues a task.
OVERDUE_STEPS = 5
# A keeper that wants the CPU is not stuck, and may be freezing thousands of tasks.
_BUSY_STEPS = 100
# A wait does not count the time that the machine sleeps, nor does it see a new deadline.
_LONGEST_WAIT_SECONDS = 1.0


class Guard:
    def __init__(self, lockfile: Lockfile) -> None:
        self.pid = 0
        self._lockfile = lockfile
        self._keeper = os.getpid()
        self._deadline = memoryview(mmap.mmap(-1, 8)).cast("d")
        # The keeper alone has the other end, so the guard sees it close when the keeper dies.
        self._lifeline, _ = os.pipe()
        self.expect_fence_by(math.inf)

    def expect_fence_by(self, at: float) -> None:
        """The time is on the lease clock, and infinite while the tasks are frozen."""
        self._deadline[0] = at

    def start(self) -> None:
        self.pid = offshoot.fork("slacktide-guard", self._lifeline, self._watch)

    def _watch(self) -> None:
        # Steps are counted and not time, since a paused machine pauses the keeper too.
        late_steps, lifeline = 0, select.poll()
        lifeline.register(self._lifeline)
        while not lifeline.poll(1000 * self._wait_seconds()):
            late_steps = late_steps + 1 if lease_clock() >= self._deadline[0] else 0
            if late_steps > (_BUSY_STEPS if procfs.runs(self._keeper) else OVERDUE_STEPS):
                print("killing a keeper that hangs past its lease", file=sys.stderr, flush=True)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._keeper, signal.SIGKILL)
                break
        # The next keeper replaces the record only when it has killed these tasks itself.
        if (last := read(self._lockfile.path)) and last[0] == self._lockfile.tag:
            cgroup_pool.destroy(last[1])
        kill_survivors(self._lockfile.tag, spare_runners=True)

    def _wait_seconds(self) -> float:
        return min(max(self._deadline[0] - lease_clock(), STEP_SECONDS), _LONGEST_WAIT_SECONDS)
