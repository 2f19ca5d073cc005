"""Finds, signals and measures every process of a task, with or without a cgroup.

The keeper is a subreaper, so each such process is its child or lies below one. Only those children
are remembered by pid, and a child's pid cannot pass to a stranger until the keeper reaps it.
"""

import contextlib
import os
import resource
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING

from slacktide_nodeagent.keeper import cgroup, procfs
from slacktide_nodeagent.keeper.apptainer import without_apptainer
from slacktide_nodeagent.keeper.cgroup_pool import REUSED_BELOW_BYTES, PooledCgroup
from slacktide_nodeagent.keeper.spawn import CannotStart
from slacktide_nodeagent.keeper.starter import Starter

if TYPE_CHECKING:
    from slacktide_nodeagent.keeper.reaper import Reaper

KILLED_CODE = 128 + signal.SIGKILL
_MAX_FREEZE_ROUNDS = 20
_NICEST = 19
# The kernel's counts of resident pages are approximate.
_SLACK_BYTES = 2**20


class ProcessTree:
    """A task's processes, known by their ancestry and controlled by signals."""

    def __init__(self, reaper: "Reaper", key: str, mark: int, starter: Starter | None) -> None:
        self.key = key
        self.mark = mark
        # It has one until the command is known to run.
        self.starter = starter
        # The pid of the stand-in and so of the command, once that is known.
        self.leader = 0
        self.roots: set[int] = set()
        # The trees of the processes that clients have started in it. They count as its own.
        self.guests: list[ProcessTree] = []
        # The folder of its cgroup in the hierarchy that freezes.
        self.freezer = ""
        # CRIU leaves every process under SIGSTOP, within a cgroup too.
        self.stopped_by_criu = False
        # A restored command lies below the leader and an init, which are not members of the task.
        self._restored_command = 0
        self._escort: set[int] = set()
        # Why the command never ran.
        self.failure: CannotStart | None = None
        # The stand-in was killed before it came to its exec.
        self.cut_short = False
        self.exit_code: int | None = None
        self.cpu_seconds: float | None = None
        self.peak_bytes: int | None = None
        # The kernel killed one of its processes for want of memory.
        self.starved = False
        self.has_memory_cgroup = False
        # The command may have ended because of something that the keeper did, and with any code.
        self._prompted = False
        self._reaper = reaper
        self._reaped_seconds = 0.0
        self._largest_reaped_bytes = 0

    @property
    def empty(self) -> bool:
        if self.roots or self.starter:
            return False
        return not self.guests or all(guest.empty for guest in self.guests)

    @property
    def doomed(self) -> bool:
        """What is left of it will never run again, though the kernel may never let it go."""
        return all(map(procfs.doomed, self.members()))

    @property
    def command(self) -> int:
        return self._restored_command or self.leader

    @property
    def command_is_over(self) -> bool:
        gone = bool(self._escort) and self.command not in self.members()
        return self.exit_code is not None or gone or procfs.exiting(self.command)

    @property
    def ended_unprompted(self) -> bool:
        """Whether the command's exit code is its own, in spite of `terminate` or `kill`."""
        return not self._prompted and self.exit_code != KILLED_CODE

    def take_restored(self, command: int) -> None:
        self._restored_command, self.stopped_by_criu = command, True
        self._escort = {self.leader, *procfs.children(self.leader)}

    def reaped(self, pid: int, exit_code: int, usage: resource.struct_rusage) -> None:
        self.roots.remove(pid)
        if pid == self.leader and self.exit_code is None:
            self.exit_code = exit_code
        self._reaped_seconds += usage.ru_utime + usage.ru_stime
        self._largest_reaped_bytes = max(self._largest_reaped_bytes, usage.ru_maxrss * 1024)

    def part_with(self, guest: "ProcessTree") -> None:
        self.guests.remove(guest)
        self._reaped_seconds += guest._reaped_seconds
        self._largest_reaped_bytes = max(self._largest_reaped_bytes, guest._largest_reaped_bytes)

    def freeze(self) -> None:
        self._stop_all()

    def thaw(self) -> None:
        for tree in (self, *self.guests):
            if tree.starter and tree.leader in tree.roots:
                # It may have entered its cgroup since it was stopped.
                procfs.signal_each([tree.leader], signal.SIGCONT)
        # Children first, so that no parent sees its child stopped.
        stopped = self._descendants() if self.stopped_by_criu else self._loose()
        procfs.signal_each(reversed(list(stopped)), signal.SIGCONT)
        self.stopped_by_criu = False

    def lower_weight(self) -> None:
        for pid in (members := self.members()):
            # Outside a cgroup, the kernel may share the cores by session first.
            cgroup.try_write(f"/proc/{pid}/autogroup", _NICEST)
        for thread in procfs.live_threads(members):
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, int(thread), _NICEST)

    def warn(self, number: int) -> None:
        procfs.signal_each(without_apptainer(self.members()), number)

    def terminate(self, number: int) -> None:
        self._prompted |= not self.command_is_over
        self.warn(number)

    def kill(self) -> None:
        stopped = self._stop_all()
        if self.starter and not self.leader:
            self.starter.kill()
        elif self.exit_code is None:
            # First, or a shell could see its child die, go on, and exit with 0.
            try:
                os.kill(self.leader, signal.SIGKILL)
            except PermissionError:
                self._prompted = True
        procfs.signal_each(stopped, signal.SIGKILL)
        for guest in self.guests:
            if guest.starter:
                guest.kill()

    def exceeds(self, memory_bytes: int) -> bool:
        members = self.members()
        if sum(map(procfs.resident_bytes, members)) <= memory_bytes:
            return False
        self._saw_memory(own_bytes := procfs.own_bytes(members))
        return own_bytes > memory_bytes

    def measure(self) -> None:
        members = self.members()
        seconds = self._reaped_seconds + sum(map(procfs.cpu_seconds, members))
        self.cpu_seconds = max(self.cpu_seconds or 0.0, seconds)
        self._measure_memory(members)

    def scattered_bytes(self) -> int:
        """The memory that it holds beyond that of its largest process."""
        if len(members := self.members()) < 2:
            return 0
        return max(self._held_bytes(members) - max(map(procfs.resident_bytes, members)), 0)

    def set_oom_score_adj(self, value: int) -> None:
        for pid in self.members():
            cgroup.try_write(f"/proc/{pid}/oom_score_adj", value)

    def _held_bytes(self, members: list[int]) -> int:
        return procfs.own_bytes(members)

    def measure_last(self) -> None:
        self.cpu_seconds = max(self.cpu_seconds or 0.0, self._reaped_seconds)
        # A child begins as the keeper, so the kernel never gives a smaller peak than the keeper's.
        floor = self.peak_bytes and procfs.peak_resident_bytes(os.getpid()) + _SLACK_BYTES
        if self._largest_reaped_bytes >= (floor or 0):
            self._saw_memory(self._largest_reaped_bytes)

    def _measure_memory(self, members: list[int]) -> None:
        peaks = list(map(procfs.peak_resident_bytes, members))
        self._saw_memory(max(peaks, default=0))
        if sum(peaks) > (self.peak_bytes or 0):
            self._saw_memory(procfs.own_bytes(members))

    def _saw_memory(self, size: int) -> None:
        self.peak_bytes = max(self.peak_bytes or 0, size)

    def members(self) -> list[int]:
        return [pid for pid in self._descendants() if pid not in self._escort]

    def _loose(self) -> Iterator[int]:
        """Those that only a signal can freeze."""
        return self._descendants()

    def _descendants(self) -> Iterator[int]:
        self._reaper.place_orphans()
        return procfs.descend(self.roots.union(*(guest.roots for guest in self.guests)))

    def _stop_all(self) -> set[int]:
        """Parents first, and again until no new process turns up."""
        stopped: set[int] = set()
        for _ in range(_MAX_FREEZE_ROUNDS):
            before = len(stopped)
            for pid in self._loose():
                if pid not in stopped:
                    procfs.signal_each([pid], signal.SIGSTOP)
                    stopped.add(pid)
            if len(stopped) == before:
                break
        return stopped


class CgroupTree(ProcessTree):
    """A task's processes in a cgroup. Ancestry still counts, since sudo can move one out."""

    def __init__(
        self, reaper: "Reaper", key: str, mark: int, starter: Starter | None, pooled: PooledCgroup
    ) -> None:
        super().__init__(reaper, key, mark, starter)
        self.pooled = pooled
        self._cgroup = pooled.cgroup
        self.has_memory_cgroup = "memory" in self._cgroup.controllers
        self.freezer = self._cgroup.folders[0]
        self._most_cached_bytes = 0

    @property
    def empty(self) -> bool:
        # Any process that is left lies below a child of the keeper, so only a stray can hide one.
        return super().empty and not (self._reaper.has_strays and self._cgroup.pids())

    def freeze(self) -> None:
        self.pooled.reusable = False
        self._cgroup.set_frozen(True)
        super().freeze()

    def thaw(self) -> None:
        super().thaw()
        self._cgroup.set_frozen(False)

    def lower_weight(self) -> None:
        self.pooled.reusable = False
        with contextlib.suppress(OSError):
            self._cgroup.weigh(0)
        super().lower_weight()

    def kill(self) -> None:
        self.pooled.reusable = False
        # No parent within it may see a loose child being stopped.
        self._cgroup.set_frozen(True)
        super().kill()
        self._cgroup.kill()

    def exceeds(self, memory_bytes: int) -> bool:
        if not self.pooled.limited:
            return super().exceeds(memory_bytes)
        return bool(self._cgroup.oom_kills()) and self._cgroup.met_own_limit(memory_bytes)

    def measure(self) -> None:
        self._read_cpu()
        self.starved = bool(self._cgroup.oom_kills())
        if (peak := self._cgroup.peak_bytes()) is None:
            self._measure_memory(self.members())
        else:
            self._discount_cache(peak)

    def measure_last(self) -> None:
        if (peak := self._cgroup.peak_bytes()) is None:
            super().measure_last()
        else:
            self._saw_memory(min(peak, self._largest_reaped_bytes))
            if peak > self._largest_reaped_bytes:
                self._discount_cache(peak)
        self.pooled.earlier_cpu_seconds = self._read_cpu()
        self.starved = bool(self._cgroup.oom_kills())
        if self.starved or (peak or 0) >= REUSED_BELOW_BYTES:
            self.pooled.reusable = False

    def _held_bytes(self, members: list[int]) -> int:
        if self.has_memory_cgroup:
            return self._cgroup.memory_in_use()[0]
        return super()._held_bytes(members)

    def _read_cpu(self) -> float:
        total = self._cgroup.cpu_seconds() or 0.0
        self.cpu_seconds = max(total - self.pooled.earlier_cpu_seconds, self._reaped_seconds)
        return total

    def _discount_cache(self, peak: int) -> None:
        """The kernel's peak includes the page cache, which a task can do without."""
        held_bytes, cached_bytes = self._cgroup.memory_in_use()
        self._most_cached_bytes = max(self._most_cached_bytes, cached_bytes)
        self._saw_memory(max(peak - self._most_cached_bytes, held_bytes))

    def members(self) -> list[int]:
        return list({*super().members(), *self._cgroup.pids()})

    def _loose(self) -> Iterator[int]:
        descendants = list(self._descendants())
        inside = self._cgroup.pids()
        return (pid for pid in descendants if pid not in inside)
