"""Who is using the machine: the cluster, or anybody else."""

import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from slacktide._host import processes
from slacktide_nodeagent.capacity.idle import Sample
from slacktide_nodeagent.containers.plan import SCRATCH
from slacktide_nodeagent.keeper import procfs

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# A container's first process exists for a while before it has its mounts.
_LOOKS_AT_A_NEW_PROCESS = 20


class _Stat(NamedTuple):
    runnable: bool
    # With those of the children that it has reaped.
    ticks: int
    threads: int
    cpu: int


class UsageProbe:
    def __init__(self, keeper_folder: Path, scratch: Path) -> None:
        self._scratch = scratch
        # One that this agent starts is its child. This finds one that it will adopt.
        self._keepers = [
            process
            for process in psutil.process_iter(["cmdline"])
            if processes.keeper_folder(process.info["cmdline"] or []) == str(keeper_folder)
        ]
        self._looks: dict[int, int] = {}
        self._contained: set[int] = set()
        self._owner_ticks: dict[int, int] = {}
        self._busy_ticks: dict[int, int] = {}
        self._ticks: dict[int, int] = {}
        self._our_ticks = 0
        self._sampled_at = 0.0
        self.sample(has_tasks=False)

    def sample(self, *, has_tasks: bool) -> Sample:
        cpus, now = os.sched_getaffinity(0), time.monotonic()
        busy, runnable = _machine()
        roots = [os.getpid(), *(keeper.pid for keeper in self._keepers if keeper.is_running())]
        ours = {*procfs.descend(roots), *self._in_our_containers()}
        stats = {pid: stat for pid in ours if (stat := _stat(pid))}
        # One that is waiting for a disk cannot be asked, and has what it had.
        self._ticks = {pid: self._ticks.get(pid, 0) for pid in ours}
        self._ticks.update((pid, stat.ticks) for pid, stat in stats.items())
        our_ticks = sum(self._ticks.values())
        per_core = max(now - self._sampled_at, 0.01) * procfs.TICKS_PER_SECOND
        spent = sum(busy[cpu] - self._busy_ticks.get(cpu, busy[cpu]) for cpu in cpus & busy.keys())
        our_cores = max(our_ticks - self._our_ticks, 0) / per_core
        self._busy_ticks, self._our_ticks, self._sampled_at = busy, our_ticks, now
        # This search is the costly part, and it matters only if the owner may be waiting for us.
        contended = has_tasks and runnable > max(len(cpus), _runnable_threads(stats))
        memory = psutil.virtual_memory()
        return Sample(
            cpus=len(cpus),
            busy_cores=spent / per_core,
            our_cores=our_cores,
            owner_threads=self._owner_threads(ours, cpus) if contended else 0,
            memory_bytes=memory.total,
            used_bytes=memory.total - memory.available,
            our_bytes=sum(map(_anonymous_bytes, ours)),
        )

    def _owner_threads(self, ours: set[int], cpus: Collection[int]) -> int:
        before, self._owner_ticks = self._owner_ticks, {}
        runnable: list[int] = []
        for pid in set(procfs.pids()) - ours:
            if not (stat := _stat(pid)):
                continue
            self._owner_ticks[pid] = stat.ticks
            worked = stat.threads > 1 and stat.ticks != before.get(pid)
            threads = _threads(pid) if worked else [stat]
            runnable += (pid for thread in threads if thread.runnable and thread.cpu in cpus)
        # Our tasks may have forked since they were listed.
        return sum(not _descends_from(pid, ours) for pid in runnable)

    def _in_our_containers(self) -> set[int]:
        """They descend from the engine, and are known by the scratch folder that they mount."""
        mounts = [
            os.fsencode(f"/{self._scratch.name}/{name} {SCRATCH} ")
            for name in os.listdir(self._scratch)
        ]
        self._looks = {pid: self._looks.get(pid, 0) + 1 for pid in procfs.pids()}
        self._contained &= self._looks.keys()
        for pid, looks in self._looks.items() if mounts else ():
            if looks <= _LOOKS_AT_A_NEW_PROCESS and pid not in self._contained:
                mounted = procfs.read(f"/proc/{pid}/mountinfo")
                if any(mount in mounted for mount in mounts):
                    self._contained.add(pid)
        return self._contained


def _machine() -> tuple[dict[int, int], int]:
    """The ticks that processes have had of each CPU, and how many threads want one now."""
    busy, runnable = {}, 0
    for line in procfs.read("/proc/stat").splitlines():
        name, *counts = line.split(maxsplit=4)
        if name.startswith(b"cpu") and name[3:]:
            busy[int(name[3:])] = sum(map(int, counts[:3]))
        elif name == b"procs_running":
            runnable = int(counts[0])
    return busy, runnable


def _stat(process: int | str) -> _Stat | None:
    fields = procfs.stat_fields(process)
    if not fields:
        return None
    return _Stat(fields[0] == b"R", sum(map(int, fields[11:15])), int(fields[17]), int(fields[36]))


def _threads(pid: int) -> Iterator[_Stat]:
    for thread in procfs.threads_of(pid):
        if stat := _stat(f"{pid}/task/{thread}"):
            yield stat


def _runnable_threads(processes: dict[int, _Stat]) -> int:
    return sum(
        thread.runnable
        for pid, stat in processes.items()
        for thread in (_threads(pid) if stat.threads > 1 else [stat])
    )


def _descends_from(pid: int, ancestors: set[int]) -> bool:
    while pid not in ancestors and (status := procfs.status(pid)):
        pid = status.parent
    return pid in ancestors


def _anonymous_bytes(pid: int) -> int:
    pages = procfs.read(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * _PAGE_BYTES if pages else 0
