"""The keeper's children, sorted into one tree for each task."""

import os
import signal
import time

from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.cgroup_pool import PooledCgroup
from slacktide_nodeagent.keeper.process_tree import KILLED_CODE, CgroupTree, ProcessTree
from slacktide_nodeagent.keeper.starter import Starter, Starters
from slacktide_nodeagent.keeper.vfork import FAILED_CODE

# A mark is the keeper's tag, followed by this many bits that count its tasks.
_SERIAL_BITS = 32
# The highest of them is set for a container's runner.
_RUNNER = 1 << (_SERIAL_BITS - 1)


class Reaper:
    def __init__(self, tag: int, open_files: int) -> None:
        procfs.adopt_orphans()
        self.has_strays = False
        self._tag = tag
        self.starters = Starters(tag << _SERIAL_BITS, open_files)
        # Children that are of no task: the guard, and those that were killed but never died.
        self.apart: set[int] = set()
        self._serial = 0
        self._by_mark: dict[int, ProcessTree] = {}
        self._by_child: dict[int, ProcessTree] = {}
        # Those whose last processes are known only by their cgroup.
        self._rootless: dict[str, ProcessTree] = {}
        # Those whose commands are not yet known to run.
        self._starting: dict[Starter, ProcessTree] = {}

    def new_mark(self, *, runner: bool) -> int:
        self._serial = (self._serial + 1) % _RUNNER
        return self._tag << _SERIAL_BITS | runner * _RUNNER | self._serial

    def add_tree(
        self, key: str, mark: int, starter: Starter, pooled: PooledCgroup | None
    ) -> ProcessTree:
        if pooled:
            tree: ProcessTree = CgroupTree(self, key, mark, starter, pooled)
        else:
            tree = ProcessTree(self, key, mark, starter)
        self._by_mark[mark] = self._starting[starter] = tree
        return tree

    def abandon(self, tree: ProcessTree) -> None:
        """Stop waiting for a tree that is doomed."""
        for guest in tree.guests:
            self.abandon(guest)
        if tree.starter:
            tree.starter.kill()
            self._end_start(tree, KILLED_CODE)
        for pid in tree.roots:
            del self._by_child[pid]
        self.apart |= tree.roots
        if tree.exit_code is None:
            tree.exit_code = KILLED_CODE
        self._rootless.pop(tree.key, None)
        del self._by_mark[tree.mark]

    def reap(self) -> list[tuple[str, bool]]:
        """The key of each tree that has begun or may have lost a process, and if it is empty."""
        touched, self._rootless = self._rootless, {}
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                self.has_strays = False
                break
            if not pid:
                for each in touched.values():
                    if each.exit_code is not None:
                        self.place_orphans()
                        break
                break
            self._claim_stand_ins()
            code = status and os.waitstatus_to_exitcode(status)
            code = code if code >= 0 else 128 - code
            if tree := self._by_child.pop(pid, None):
                if tree.starter and pid == tree.leader:
                    self._end_start(tree, code)
                tree.reaped(pid, code, usage)
                touched[tree.key] = tree
            elif starter := self.starters.reaped(pid):
                if (tree := self._starting.get(starter)) and not tree.leader:
                    self._end_start(tree, KILLED_CODE)
                    tree.exit_code, touched[tree.key] = KILLED_CODE, tree
            else:
                self.apart.discard(pid)
        for starter, tree in [*self._starting.items()]:
            if starter.command_runs:
                if not tree.leader:
                    self._claim_stand_ins()
                self._end_start(tree, 0)
                touched[tree.key] = tree
        changes = []
        for key, tree in touched.items():
            if empty := tree.empty:
                del self._by_mark[tree.mark]
            elif not (tree.roots or tree.starter):
                self._rootless[key] = tree
            changes.append((key, empty))
        return changes

    def place_orphans(self) -> None:
        self.has_strays = False
        children = procfs.own_children()
        self._claim_stand_ins()
        for pid in children:
            if pid in self._by_child or pid in self.starters.by_pid or pid in self.apart:
                continue
            if tree := self._by_mark.get(procfs.mark(pid)) or self._by_session(pid):
                self._by_child[pid] = tree
                tree.roots.add(pid)
            else:
                self.has_strays = True

    def clear(self) -> None:
        """Kill every descendant, even one that shed both its session and its mark."""
        procfs.signal_each(list(procfs.descend(procfs.own_children())), signal.SIGKILL)

    def _claim_stand_ins(self) -> None:
        for starter, tree in self._starting.items():
            if not tree.leader and (pid := starter.stand_in):
                tree.leader, self._by_child[pid] = pid, tree
                tree.roots.add(pid)

    def _end_start(self, tree: ProcessTree, code: int) -> None:
        """`code` is the stand-in's, or 0 if it runs on as the command."""
        starter, tree.starter = tree.starter, None
        assert starter
        del self._starting[starter]
        if not starter.reached_exec:
            tree.cut_short = code != FAILED_CODE
            tree.failure = None if tree.cut_short else starter.failure
        # One that was killed in Python, however near its exec, has left its starter unusable.
        self.starters.give_back(starter, sound=code < 128 or starter.command_runs)

    def _by_session(self, pid: int) -> ProcessTree | None:
        status = procfs.status(pid)
        trees = self._by_mark.values()
        return next((tree for tree in trees if status and tree.leader == status.session), None)


def kill_survivors(tag: int, *, spare_runners: bool = False) -> None:
    """Return once no process can run of the tasks of a dead keeper, which had this tag.

    A runner that is spared removes its container and exits.
    """
    while marked := [
        pid
        for pid in procfs.pids()
        if (mark := procfs.mark(pid)) >> _SERIAL_BITS == tag
        and not (spare_runners and mark & _RUNNER)
        and not procfs.doomed(pid)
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
