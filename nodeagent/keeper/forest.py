"""The keeper's children, sorted into one tree for each task."""

import ctypes
import os
import signal
import time

from nodeagent.keeper import procfs
from nodeagent.keeper.cells import Cell
from nodeagent.keeper.tree import CgroupTree, ProcessTree

_PR_SET_CHILD_SUBREAPER = 36
# A mark is the keeper's tag, followed by this many bits that count its tasks.
_SERIAL_BITS = 32


class Forest:
    def __init__(self, tag: int) -> None:
        if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
            raise OSError(ctypes.get_errno(), "cannot become a subreaper")
        self.has_strays = False
        self._tag = tag
        # This keeper may itself run within a task of another.
        self._own_mark = procfs.mark(os.getpid())
        self._serial = 0
        self._by_mark: dict[int, ProcessTree] = {}
        self._by_child: dict[int, ProcessTree] = {}
        # Those whose last processes are known only by their cgroup.
        self._rootless: dict[str, ProcessTree] = {}

    def put_on_mark(self) -> int:
        """A child that is spawned before `take_off_mark` inherits it."""
        self._serial = (self._serial + 1) % (1 << _SERIAL_BITS)
        mark = self._tag << _SERIAL_BITS | self._serial
        procfs.set_own_mark(mark)
        return mark

    def take_off_mark(self) -> None:
        procfs.set_own_mark(self._own_mark)

    def plant(self, key: str, mark: int, leader: int, cell: Cell | None) -> ProcessTree:
        tree = (
            CgroupTree(self, key, mark, leader, cell)
            if cell
            else ProcessTree(self, key, mark, leader)
        )
        self._by_mark[mark] = self._by_child[leader] = tree
        return tree

    def reap(self) -> list[tuple[str, bool]]:
        """The key of each tree that may have lost a process, and whether that was its last."""
        touched, self._rootless = self._rootless, {}
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                self.has_strays = False
                break
            if not pid:
                if touched:
                    self.place_orphans()
                break
            if tree := self._by_child.pop(pid, None):
                code = os.waitstatus_to_exitcode(status)
                tree.reaped(pid, code if code >= 0 else 128 - code, usage)
                touched[tree.key] = tree
        return [(key, self._fell_if_empty(tree)) for key, tree in touched.items()]

    def place_orphans(self) -> None:
        self.has_strays = False
        for pid in procfs.own_children():
            if pid in self._by_child:
                continue
            if tree := self._by_mark.get(procfs.mark(pid)) or self._by_session(pid):
                self._by_child[pid] = tree
                tree.roots.add(pid)
            else:
                self.has_strays = True

    def clear(self) -> None:
        """Kill every descendant, even one that shed both its session and its mark."""
        procfs.signal_each(list(procfs.descend(procfs.own_children())), signal.SIGKILL)

    def _fell_if_empty(self, tree: ProcessTree) -> bool:
        if tree.empty:
            del self._by_mark[tree.mark]
            return True
        if not tree.roots:
            self._rootless[tree.key] = tree
        return False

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
        procfs.signal_each(marked, signal.SIGSTOP)
        procfs.signal_each(set(procfs.descend(marked)), signal.SIGKILL)
        time.sleep(0.02)


def _may_signal(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
