"""One cgroup, in either of the kernel's two interfaces. A counter that it lacks reads as None."""

import abc
import contextlib
import mmap
import os
import signal
from collections.abc import Mapping, Sequence

from slacktide_nodeagent.keeper import procfs

V1_CONTROLLERS = ("freezer", "memory", "cpu", "cpuacct")
V2_CONTROLLERS = ("cpu", "memory")
COUNTERS = 3


class Cgroup(abc.ABC):
    version: str
    # One in each hierarchy. The first is the one that freezes.
    folders: Sequence[str]
    # Those of `V2_CONTROLLERS` that it has.
    controllers: Sequence[str] = V2_CONTROLLERS
    # The folder of the memory controller, and the names that differ between the two interfaces.
    _memory: str
    _entrance: str
    _peak: str
    _peak_access = os.O_RDONLY
    _kills: str
    _usage: str
    _stat_prefix: str

    @abc.abstractmethod
    def child(self, name: str) -> "Cgroup": ...
    @abc.abstractmethod
    def weigh(self, millicores: int) -> None: ...
    @abc.abstractmethod
    def limit_memory(self, limit_bytes: int) -> None: ...
    @abc.abstractmethod
    def set_frozen(self, frozen: bool) -> None: ...
    @abc.abstractmethod
    def cpu_seconds(self) -> float | None: ...
    @abc.abstractmethod
    def met_own_limit(self, limit_bytes: int) -> bool:
        """Whether the kernel has had to kill for this cgroup's limit, and not for one above."""

    def __init__(self) -> None:
        # The descriptors of its counters, by path, if it keeps those open.
        self._counters: dict[str, int] = {}
        self._entrances: list[str] = []

    def keep_counters_open(self) -> None:
        """Opening one costs far more than reading it. It takes up to `COUNTERS` descriptors."""
        wanted = {self._peak: self._peak_access, self._kills: os.O_RDONLY, self._usage: os.O_RDONLY}
        for path, access in wanted.items():
            with contextlib.suppress(OSError):
                self._counters[path] = os.open(path, access)

    def create(self, mode: int = 0o755) -> None:
        for folder in self.folders:
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, mode)

    def entrances(self) -> list[str]:
        """A process with one thread moves itself in by writing 0 to each."""
        if not self._entrances:
            self._entrances = [f"{folder}/{self._entrance}" for folder in self.folders]
        return self._entrances

    def peak_bytes(self) -> int | None:
        return _number(self._read(self._peak))

    def oom_kills(self) -> int | None:
        return _field(self._read(self._kills), b"oom_kill")

    def memory_in_use(self) -> tuple[int, int]:
        """The bytes that the kernel could not simply drop, and those of the page cache."""
        words = procfs.read(f"{self._memory}/memory.stat").decode().split()
        sizes = dict(zip(words[::2], words[1::2], strict=True))

        def total(*names: str) -> int:
            return sum(int(sizes.get(self._stat_prefix + name, 0)) for name in names)

        held = total("active_anon", "inactive_anon", "unevictable")
        return held, total("active_file", "inactive_file")

    def reset_peak(self) -> None:  # noqa: B027
        """In v2 it cannot be, before Linux 6.12."""

    def make_room_for_children(self) -> None:  # noqa: B027
        """In v1 a child has its parent's controllers anyway."""

    def kill(self) -> None:
        kill_below(self.folders[0])

    def pids(self) -> set[int]:
        return pids_below(self.folders[0])

    def remove(self) -> bool:
        """False while a process is in it."""
        self.close()
        return all([remove_tree(folder) for folder in self.folders])  # noqa: C419

    def close(self) -> None:
        while self._counters:
            os.close(self._counters.popitem()[1])

    def _read(self, counter: str) -> bytes:
        """All that is needed lies near the start."""
        if (descriptor := self._counters.get(counter)) is None:
            return procfs.read(counter)
        try:
            return os.pread(descriptor, procfs.SHORT_BYTES, 0)
        except OSError:
            return b""


class V1(Cgroup):
    version = "cgroup-v1"
    # Moving one's own thread spares the lock on all forks that cgroup.procs takes.
    _entrance = "tasks"
    _peak_access = os.O_RDWR
    _stat_prefix = "total_"

    def __init__(self, by_controller: Mapping[str, str]) -> None:
        super().__init__()
        self._by_controller = by_controller
        in_order = [by_controller[controller] for controller in V1_CONTROLLERS]
        self._freezer, self._memory, self._cpu, self._cpuacct = in_order
        self.folders = list(dict.fromkeys(in_order))
        self._peak = f"{self._memory}/memory.max_usage_in_bytes"
        self._kills = f"{self._memory}/memory.oom_control"
        self._usage = f"{self._cpuacct}/cpuacct.usage"
        # One counts the times that this cgroup ran out of memory, and one those of its parent.
        self._alarms: list[int] = []

    def child(self, name: str) -> "V1":
        return V1({key: f"{folder}/{name}" for key, folder in self._by_controller.items()})

    def weigh(self, millicores: int) -> None:
        write(f"{self._cpu}/cpu.shares", min(max(millicores * 1024 // 1000, 2), 2**18))

    def limit_memory(self, limit_bytes: int) -> None:
        write(f"{self._memory}/memory.limit_in_bytes", limit_bytes)
        # The first is missing if swap is not counted. The second may have been inherited as 1.
        try_write(f"{self._memory}/memory.memsw.limit_in_bytes", limit_bytes)
        try_write(f"{self._memory}/memory.oom_control", 0)
        # A real-time kernel has no such alarms.
        with contextlib.suppress(OSError):
            for folder in (os.path.dirname(self._memory), self._memory):
                self._alarms.append(_alarm(folder))

    def set_frozen(self, frozen: bool) -> None:
        try_write(f"{self._freezer}/freezer.state", "FROZEN" if frozen else "THAWED")

    def cpu_seconds(self) -> float | None:
        nanoseconds = _number(self._read(self._usage))
        return None if nanoseconds is None else nanoseconds / 1e9

    def reset_peak(self) -> None:
        if (descriptor := self._counters.get(self._peak)) is None:
            write(self._peak, 0)
        else:
            os.write(descriptor, b"0")

    def met_own_limit(self, limit_bytes: int) -> bool:
        if len(self._alarms) < 2:
            return (self.peak_bytes() or limit_bytes) >= limit_bytes - mmap.PAGESIZE
        # An alarm rings in every cgroup below the one that ran out, parents first.
        own, parents = map(_rings, reversed(self._alarms))
        return own > parents

    def close(self) -> None:
        while self._alarms:
            os.close(self._alarms.pop())
        super().close()


class V2(Cgroup):
    version = "cgroup-v2"
    _entrance = "cgroup.procs"
    _stat_prefix = ""

    def __init__(self, folder: str, controllers: Sequence[str]) -> None:
        super().__init__()
        self._folder = self._memory = folder
        self._peak, self._kills = f"{folder}/memory.peak", f"{folder}/memory.events"
        self._usage = f"{folder}/cpu.stat"
        self.folders = [folder]
        self.controllers = controllers

    def child(self, name: str) -> "V2":
        return V2(f"{self._folder}/{name}", self.controllers)

    def make_room_for_children(self) -> None:
        if self.controllers:
            wanted = " ".join(f"+{controller}" for controller in self.controllers)
            write(f"{self._folder}/cgroup.subtree_control", wanted)

    def weigh(self, millicores: int) -> None:
        if "cpu" in self.controllers:
            # The range ends at 10,000, so the default of 100 for a core would end at 100 cores.
            write(f"{self._folder}/cpu.weight", min(max(millicores // 50, 1), 10_000))

    def limit_memory(self, limit_bytes: int) -> None:
        write(f"{self._folder}/memory.max", limit_bytes)
        write(f"{self._folder}/memory.oom.group", 1)
        try_write(f"{self._folder}/memory.swap.max", 0)

    def set_frozen(self, frozen: bool) -> None:
        try_write(f"{self._folder}/cgroup.freeze", int(frozen))

    def cpu_seconds(self) -> float | None:
        microseconds = _field(self._read(self._usage), b"usage_usec")
        return None if microseconds is None else microseconds / 1e6

    def met_own_limit(self, limit_bytes: int) -> bool:
        return bool(_field(self._read(self._kills), b"oom"))


def pids_below(top: str) -> set[int]:
    lists = (procfs.read(f"{folder}/cgroup.procs") for folder, _, _ in os.walk(top))
    # One from another pid namespace is listed as 0, which to kill(2) means our own group.
    return {int(pid) for listed in lists for pid in listed.split()} - {0}


def kill_below(top: str) -> None:
    """In either version. A process that was forking may need a second call."""
    if try_write(f"{top}/cgroup.kill", 1):
        return
    try_write(f"{top}/cgroup.freeze", 1)
    frozen = try_write(f"{top}/freezer.state", "FROZEN")
    procfs.signal_each(pids_below(top), signal.SIGKILL)
    # In v1 even SIGKILL waits for the thaw.
    for folder, _, _ in os.walk(top) if frozen else ():
        try_write(f"{folder}/freezer.state", "THAWED")


def remove_tree(top: str) -> bool:
    """False if something is left. The kernel keeps a cgroup that has a process."""
    try:
        os.rmdir(top)
    except OSError:
        for folder, _, _ in os.walk(top, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        return not os.path.exists(top)
    return True


def write(path: str, value: int | str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, str(value).encode())
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)


def try_write(path: str, value: int | str) -> bool:
    try:
        write(path, value)
    except OSError:
        return False
    return True


def _alarm(folder: str) -> int:
    with open(f"{folder}/memory.oom_control") as control:
        alarm = os.eventfd(0)
        try:
            write(f"{folder}/cgroup.event_control", f"{alarm} {control.fileno()}")
        except OSError:
            os.close(alarm)
            raise
    return alarm


def _rings(alarm: int) -> int:
    """Reading the alarm itself would reset it."""
    words = procfs.read(f"/proc/self/fdinfo/{alarm}").split()
    return int(words[words.index(b"eventfd-count:") + 1], 16) if words else 0


def _number(text: bytes) -> int | None:
    return int(text) if text else None


def _field(text: bytes, name: bytes) -> int | None:
    words = text.split()
    return int(words[words.index(name) + 1]) if name in words else None
