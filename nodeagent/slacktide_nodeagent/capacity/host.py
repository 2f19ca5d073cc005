"""The cores and memory that the kernel lets this process have, under cgroups v1, v2 or both."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from slacktide_nodeagent.keeper import cgroup_mounts, procfs


@dataclass(frozen=True, slots=True)
class _CgroupFiles:
    """Each list runs from our own cgroup up to the highest that can be seen."""

    quotas: list[tuple[Path, ...]]
    cpusets: list[Path]
    memory_limits: list[Path]


class Host:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._membership_file = root / "proc/self/cgroup"
        self._online_file = root / "sys/devices/system/cpu/online"
        self._meminfo_file = root / "proc/meminfo"
        self._membership: str | None = None
        self._files = _CgroupFiles([], [], [])

    def millicores(self, affinity: set[int]) -> int:
        files = self._cgroup_files()
        # Only the nearest cpuset counts: a parent's leaves out what it gave a child exclusively.
        cpuset = next(filter(None, map(_read, files.cpusets)), "")
        cpus = affinity
        for listed in filter(None, (_read(self._online_file), cpuset)):
            cpus = cpus & _cpu_list(listed)
        limits = [len(cpus) * 1000]
        for paths in files.quotas:
            quota, _, period = " ".join(map(_read, paths)).partition(" ")
            # No quota is `max` in v2, and -1 in v1.
            if quota.isdecimal() and period.isdecimal():
                limits.append(int(quota) * 1000 // int(period))
        return min(limits)

    def memory_bytes(self) -> int:
        installed = re.findall(r"MemTotal: +([0-9]+) kB", _read(self._meminfo_file))
        limits = [
            int(limit)
            for limit in map(_read, self._cgroup_files().memory_limits)
            if limit.isdecimal()
        ]
        return min([int(size) * 1024 for size in installed] + limits, default=0)

    def _cgroup_files(self) -> _CgroupFiles:
        """A process can be moved to another cgroup at any time."""
        membership = _read(self._membership_file)
        if membership != self._membership:
            self._membership = membership
            unified = self._lineage(cgroup_mounts.UNIFIED)
            cpu, cpuset, memory = map(self._lineage, ("cpu", "cpuset", "memory"))
            self._files = _CgroupFiles(
                [(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us") for group in cpu]
                or [(group / "cpu.max",) for group in unified],
                [group / "cpuset.effective_cpus" for group in cpuset]
                or [group / "cpuset.cpus.effective" for group in unified],
                [group / "memory.limit_in_bytes" for group in memory]
                or [group / "memory.max" for group in unified],
            )
        return self._files

    def _lineage(self, controller: str) -> list[Path]:
        return list(map(Path, cgroup_mounts.lineage(controller, str(self._root))))


def _cpu_list(text: str) -> set[int]:
    spans = (part.split("-") for part in text.split(","))
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _read(path: Path) -> str:
    return os.fsdecode(procfs.read(str(path))).strip()
