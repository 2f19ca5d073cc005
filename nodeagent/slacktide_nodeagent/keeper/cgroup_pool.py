"""Hands each task a cgroup, and removes it afterwards.

All of a keeper's lie below one, `slacktide-TAG`, which exists only while it is needed. The keeper
holds a lock on that, so that other keepers can tell it from one that has been abandoned.
"""

import contextlib
import errno
import fcntl
import os
import re
import resource
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.cgroup import (
    COUNTERS,
    Cgroup,
    kill_below,
    pids_below,
    remove_tree,
    write,
)
from slacktide_nodeagent.keeper.delegation import Delegation
from slacktide_nodeagent.keeper.protocol import Spawn

_BASE_NAME = re.compile(r"slacktide-[0-9a-f]{8}")
# Making and removing a cgroup costs more than a tiny task, so those of small tasks are used again.
REUSED_BELOW_BYTES = 8 * 2**20
_MAX_SPARE = 64
_DYING_SECONDS = 2.0
# A task may read its own limits, but no other account can open the base, and so hold its lock.
_UNLISTED = 0o711


@dataclass(slots=True, eq=False)
class PooledCgroup:
    """A task's cgroup, with what its earlier tasks have left in it."""

    cgroup: Cgroup
    millicores: int = 0
    earlier_cpu_seconds: float = 0.0
    limited: bool = False
    reusable: bool = True


class CgroupPool:
    def __init__(
        self, delegation: Delegation, tag: int, record: Callable[[Sequence[str]], None]
    ) -> None:
        """Raises OSError if tasks could not be put in cgroups here."""
        self.version = delegation.parent.version
        self.shortfall = delegation.shortfall
        self._base = delegation.parent.child(f"slacktide-{tag:08x}")
        self._locks: list[int] = []
        self._serial = 0
        self._in_use = 0
        self._used_lately = False
        self._spare: list[PooledCgroup] = []
        self._busy: list[Cgroup] = []
        # Those that have been used again, and keep their counters open.
        self._open: set[PooledCgroup] = set()
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most_open = files_for_counters(files) // COUNTERS
        record(self._base.folders)
        try:
            self._try_out(delegation.home)
        finally:
            self.close()
        remove_abandoned(delegation.parent.folders)

    def take(self, order: Spawn) -> PooledCgroup:
        limit = order.memory_limit_bytes if "memory" in self._base.controllers else None
        pooled = self._spare.pop() if self._spare and limit is None else self._new_cgroup()
        self._in_use += 1
        self._used_lately = True
        try:
            if pooled.millicores:
                if self._has_files_for(pooled):
                    pooled.cgroup.keep_counters_open()
                pooled.cgroup.reset_peak()
            else:
                pooled.cgroup.create()
            if pooled.millicores != order.millicores:
                pooled.cgroup.weigh(order.millicores)
                pooled.millicores = order.millicores
            if limit is not None:
                pooled.limited, pooled.reusable = True, False
                pooled.cgroup.limit_memory(limit)
        except OSError:
            self.discard(pooled)
            raise
        return pooled

    def give_back(self, pooled: PooledCgroup) -> None:
        self._in_use -= 1
        if pooled.reusable and len(self._spare) < _MAX_SPARE:
            self._spare.append(pooled)
        else:
            self._remove(pooled)

    def discard(self, pooled: PooledCgroup) -> None:
        pooled.reusable = False
        self.give_back(pooled)

    def tidy(self) -> None:
        """Call this about once a second."""
        while self._spare and not self._used_lately:
            self._remove(self._spare.pop())
        self._busy = [cgroup for cgroup in self._busy if not cgroup.remove()]
        if self._locks and not (self._in_use or self._spare or self._busy):
            self.close()
        self._used_lately = False

    def close(self) -> None:
        while self._spare:
            self._remove(self._spare.pop())
        _remove_soon(self._base.folders)
        _close_all(self._locks)

    def _remove(self, pooled: PooledCgroup) -> None:
        self._open.discard(pooled)
        if not pooled.cgroup.remove():
            self._busy.append(pooled.cgroup)

    def _has_files_for(self, pooled: PooledCgroup) -> bool:
        """Whether it is given descriptors for its counters now."""
        if pooled in self._open or len(self._open) >= self._most_open:
            return False
        self._open.add(pooled)
        return True

    def _try_out(self, home: Cgroup) -> None:
        self._make_base()
        base = self._base.folders[0]
        if self.version == "cgroup-v2" and not os.path.exists(f"{base}/cgroup.freeze"):
            raise OSError(0, "freezing in cgroup v2 needs Linux 5.2", base)
        # The right to move a process to where it already is shows the right to move it below.
        for entrance in home.entrances():
            write(entrance, 0)
        self.discard(self.take(Spawn("trial", [], {}, "/")))

    def _new_cgroup(self) -> PooledCgroup:
        self._make_base()
        self._serial += 1
        return PooledCgroup(self._base.child(str(self._serial)))

    def _make_base(self) -> None:
        """Until it is locked another keeper may remove it, and so may systemd while it is empty."""
        while not (self._locks and all(map(os.path.isdir, self._base.folders))):
            _close_all(self._locks)
            self._base.create(_UNLISTED)
            try:
                for folder in self._base.folders:
                    self._locks.append(os.open(folder, os.O_RDONLY))
                    fcntl.flock(self._locks[-1], fcntl.LOCK_EX)
                self._base.make_room_for_children()
            except OSError as error:
                _close_all(self._locks)
                if error.errno not in (errno.ENOENT, errno.ENODEV) or os.path.isdir(folder):
                    raise


def files_for_counters(open_files: int) -> int:
    """How many of the keeper's descriptors are set aside for the counters of cgroups."""
    return open_files // 128


def destroy(bases: Iterable[str]) -> None:
    """Return once the processes in a dead keeper's cgroups can run no more, and remove those."""
    ours = [base for base in bases if _BASE_NAME.fullmatch(os.path.basename(base))]
    ours = [base for base in ours if os.access(base, os.W_OK)]
    while crowded := [base for base in ours if pids_below(base)]:
        for base in crowded:
            kill_below(base)
        time.sleep(0.02)
        if all(procfs.doomed(pid) for base in crowded for pid in pids_below(base)):
            break
    _remove_soon(ours)


def remove_abandoned(parents: Iterable[str]) -> None:
    """The empty cgroups of dead keepers, which may never get a successor."""
    for parent in parents:
        for name in filter(_BASE_NAME.fullmatch, os.listdir(parent)):
            with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
                lock = os.open(f"{parent}/{name}", os.O_RDONLY)
                opened.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_tree(f"{parent}/{name}")


def _remove_soon(folders: Sequence[str]) -> None:
    """A process that is dying is no longer listed, but still keeps its cgroup in being."""
    deadline = time.monotonic() + _DYING_SECONDS
    for folder in folders:
        while not remove_tree(folder) and time.monotonic() < deadline:
            time.sleep(0.01)


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
