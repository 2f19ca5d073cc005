"""Finds and signals every process of a task, with no help from cgroups.

The keeper is a subreaper, so each such process is its child or lies below one. Only those children
are remembered by pid, and a child's pid cannot pass to a stranger until the keeper reaps it.
"""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Iterable, Iterator
from typing import Protocol

from nodeagent.keeper import procfs

_PR_SET_CHILD_SUBREAPER = 36
_MAX_FREEZE_ROUNDS = 20
# A mark is the keeper's tag, followed by this many bits that count its tasks.
_SERIAL_BITS = 32


class Containment(Protocol):
    """All that the keeper needs of a task's processes, however they are held together."""

    # The command's own, once that has ended.
    exit_code: int | None

    @property
    def empty(self) -> bool: ...
    def freeze(self) -> None: ...
    def thaw(self) -> None: ...
    def warn(self, number: int) -> None: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...
    def exceeds(self, memory_bytes: int) -> bool: ...


class ProcessTree:
    def __init__(self, forest: "Forest", key: str, mark: int, leader: int) -> None:
        self.key = key
        self.mark = mark
        self.leader = leader
        self.roots = {leader}
        self.exit_code: int | None = None
        self._forest = forest

    @property
    def empty(self) -> bool:
        return not self.roots

    def freeze(self) -> None:
        self._stop_all()

    def thaw(self) -> None:
        # Children first, so that no parent sees its child stopped.
        _signal(reversed(list(self._members())), signal.SIGCONT)

    def warn(self, number: int) -> None:
        _signal(list(self._members()), number)

    def terminate(self) -> None:
        _signal(list(self._members()), signal.SIGTERM)

    def kill(self) -> None:
        _signal(self._stop_all(), signal.SIGKILL)

    def exceeds(self, memory_bytes: int) -> bool:
        members = list(self._members())
        return all(
            sum(map(measure, members)) > memory_bytes
            for measure in (procfs.resident_bytes, procfs.own_bytes)
        )

    def _members(self) -> Iterator[int]:
        self._forest.place_orphans()
        return procfs.descend(self.roots)

    def _stop_all(self) -> set[int]:
        """Parents first, and again until no new process turns up."""
        stopped: set[int] = set()
        for _ in range(_MAX_FREEZE_ROUNDS):
            before = len(stopped)
            for pid in self._members():
                if pid not in stopped:
                    _signal([pid], signal.SIGSTOP)
                    stopped.add(pid)
            if len(stopped) == before:
                break
        return stopped


class Forest:
    """The keeper's children, sorted into trees."""

    def __init__(self, tag: int) -> None:
        if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
            raise OSError(ctypes.get_errno(), "cannot become a subreaper")
        self._tag = tag
        # This keeper may itself run within a task of another.
        self._own_mark = procfs.mark(os.getpid())
        self._serial = 0
        self._by_mark: dict[int, ProcessTree] = {}
        self._by_child: dict[int, ProcessTree] = {}

    @contextlib.contextmanager
    def marking(self) -> Iterator[int]:
        """A child that is spawned within this inherits the mark."""
        self._serial = (self._serial + 1) % (1 << _SERIAL_BITS)
        mark = self._tag << _SERIAL_BITS | self._serial
        procfs.set_own_mark(mark)
        try:
            yield mark
        finally:
            procfs.set_own_mark(self._own_mark)

    def plant(self, key: str, mark: int, leader: int) -> ProcessTree:
        tree = self._by_mark[mark] = self._by_child[leader] = ProcessTree(self, key, mark, leader)
        return tree

    def reap(self) -> list[str]:
        """The keys of the trees that lost a process."""
        touched = {}
        for pid, code in _exited_children():
            if tree := self._by_child.pop(pid, None):
                tree.roots.remove(pid)
                if pid == tree.leader and tree.exit_code is None:
                    tree.exit_code = code
                touched[tree.key] = tree
        if touched:
            self.place_orphans()
        for tree in touched.values():
            if tree.empty:
                del self._by_mark[tree.mark]
        return list(touched)

    def place_orphans(self) -> None:
        for pid in procfs.own_children():
            if pid in self._by_child:
                continue
            if tree := self._by_mark.get(procfs.mark(pid)) or self._by_session(pid):
                self._by_child[pid] = tree
                tree.roots.add(pid)

    def clear(self) -> None:
        """Kill every descendant, even one that shed both its session and its mark."""
        _signal(list(procfs.descend(procfs.own_children())), signal.SIGKILL)

    def _by_session(self, pid: int) -> ProcessTree | None:
        status = procfs.status(pid)
        trees = self._by_mark.values()
        return next((tree for tree in trees if status and tree.leader == status.session), None)


def kill_survivors(tag: int) -> None:
    """Return once no process is left of the tasks of a dead keeper, which had this tag."""
    while marked := [
        pid
        for pid in procfs.pids()
        if procfs.mark(pid) >> _SERIAL_BITS == tag
        and (status := procfs.status(pid))
        and not status.zombie
        and _may_signal(pid)
    ]:
        _signal(marked, signal.SIGSTOP)
        _signal(set(procfs.descend(marked)), signal.SIGKILL)
        time.sleep(0.02)


def _exited_children() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(exited[1])
            yield exited[0], code if code >= 0 else 128 - code


def _may_signal(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
