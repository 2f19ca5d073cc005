"""The cores and memory that the kernel lets this process have, under cgroups v1, v2 or both."""

import os
import re
from itertools import dropwhile
from pathlib import Path

from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.cgroup_mounts import UNIFIED, lineage

_MARGIN_BYTES, _MARGIN_SHARE, _LARGEST_MARGIN_SHARE = 64 * 2**20, 0.03, 0.125


class Host:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._membership_file = root / "proc/self/cgroup"
        self._online_file = root / "sys/devices/system/cpu/online"
        self._meminfo_file = root / "proc/meminfo"
        self._membership: str | None = None
        # Each list runs from our own cgroup up to the highest that can be seen.
        self._quotas: list[list[Path]] = []
        self._cpusets: list[Path] = []
        self._memory_limits: list[Path] = []

    def millicores(self, affinity: set[int]) -> int:
        self._find_files()
        # Only the nearest cpuset counts: a parent's leaves out what it gave a child exclusively.
        cpuset = next(filter(None, map(_read, self._cpusets)), "")
        cpus = affinity
        for listed in filter(None, (_read(self._online_file), cpuset)):
            cpus = cpus & _cpu_list(listed)
        return min([len(cpus) * 1000, *self._quota_millicores()])

    def limits_cores(self) -> bool:
        """Whether a quota or a cpuset holds the process to less than the machine."""
        online = _read(self._online_file)
        cpus = _cpu_list(online) if online else os.sched_getaffinity(0)
        return self.millicores(cpus) < len(cpus) * 1000 or bool(self._quota_millicores())

    def limits_memory(self) -> bool:
        return self.memory_bytes() < self._installed_bytes()

    def _quota_millicores(self) -> list[int]:
        limits = []
        for paths in self._quotas:
            quota, _, period = " ".join(map(_read, paths)).partition(" ")
            # No quota is `max` in v2, and -1 in v1.
            if quota.isdecimal() and period.isdecimal():
                limits.append(int(quota) * 1000 // int(period))
        return limits

    def memory_bytes(self) -> int:
        self._find_files()
        limits = [int(limit) for limit in map(_read, self._memory_limits) if limit.isdecimal()]
        installed = self._installed_bytes()
        return min([installed, *limits] if installed else limits, default=0)

    def _installed_bytes(self) -> int:
        found = re.search(r"MemTotal: +([0-9]+) kB", _read(self._meminfo_file))
        return int(found[1]) * 1024 if found else 0

    def _find_files(self) -> None:
        """A process can be moved to another cgroup at any time."""
        if (membership := _read(self._membership_file)) != self._membership:
            self._membership = membership
            self._quotas = [
                [path, path.with_name("cpu.cfs_period_us")] if path.name != "cpu.max" else [path]
                for path in self._files("cpu", "cpu.cfs_quota_us", "cpu.max")
            ]
            self._cpusets = self._files("cpuset", "cpuset.effective_cpus", "cpuset.cpus.effective")
            self._memory_limits = self._files("memory", "memory.limit_in_bytes", "memory.max")

    def _files(self, controller: str, v1_name: str, v2_name: str) -> list[Path]:
        root = str(self._root)
        v1 = [Path(group, v1_name) for group in lineage(controller, root)]
        return v1 or [Path(group, v2_name) for group in lineage(UNIFIED, root)]


def group_kill_cgroups(root: str = "/") -> list[str]:
    """The cgroups at whose limit the kernel would kill all our processes, and not just one."""
    groups = lineage(UNIFIED, root)
    return list(dropwhile(lambda group: _read(Path(group, "memory.oom.group")) != "1", groups))


def group_kill_margin(limit_bytes: int) -> int:
    """How far short of such a limit a task is stopped."""
    margin = _MARGIN_BYTES + limit_bytes * _MARGIN_SHARE
    return int(min(margin, limit_bytes * _LARGEST_MARGIN_SHARE))


def _cpu_list(text: str) -> set[int]:
    spans = (part.split("-") for part in text.split(","))
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _read(path: Path) -> str:
    return os.fsdecode(procfs.read(str(path))).strip()
