"""Starts each task as the agent wants it contained, and as far as this machine allows."""

import os
import time

from slacktide_nodeagent.keeper import delegation
from slacktide_nodeagent.keeper.cgroup_pool import CgroupPool, PooledCgroup
from slacktide_nodeagent.keeper.checkpoint.orders import HELPER_COMMAND
from slacktide_nodeagent.keeper.lockfile import Lockfile
from slacktide_nodeagent.keeper.memory import NodeMemory
from slacktide_nodeagent.keeper.process_tree import CgroupTree, ProcessTree
from slacktide_nodeagent.keeper.protocol import Isolation, Spawn
from slacktide_nodeagent.keeper.reaper import Reaper
from slacktide_nodeagent.keeper.spawn import CannotStart, Setting
from slacktide_nodeagent.keeper.streams import TaskStreams
from slacktide_nodeagent.keeper.task import KeptTask


class Isolator:
    def __init__(self, reaper: Reaper, lockfile: Lockfile) -> None:
        self.memory = NodeMemory()
        self._reaper = reaper
        self._lockfile = lockfile
        # Tasks that have a cgroup keep it, even if the next agent wants none.
        self._pool: CgroupPool | None = None
        self._wanted = False

    def choose(self, *, cgroups: bool) -> Isolation:
        self._wanted = cgroups
        if not cgroups:
            return Isolation("none")
        obstacles = []
        for found in [] if self._pool else delegation.candidates():
            try:
                self._pool = CgroupPool(found, self._lockfile.tag, self._lockfile.add_cgroups)
                break
            except OSError as error:
                obstacles.append(f"{error.filename or found.home.folders[0]}: {error.strerror}")
        if self._pool:
            return Isolation(self._pool.version, self._pool.shortfall)
        return Isolation("none", obstacles[0] if obstacles else "no cgroup file system is mounted")

    def start(self, order: Spawn) -> KeptTask:
        since, pooled, streams = time.monotonic(), self._take_cgroup(order), TaskStreams()
        mark = self._reaper.new_mark(runner=bool(order.container))
        adjustment = self.memory.first_adjustment(order.reserved_memory_bytes)
        # A helper or a runner counts among the daemons, and so does the helper that restores.
        own_adjustment = None if order.channel or order.container or order.image else adjustment
        if order.container:
            order.container["oom_score_adj"] = adjustment
        try:
            entrances, first = pooled.cgroup.entrances() if pooled else [], order
            streams.open(order, entrances)
            if order.image:
                entrances = []
                first = Spawn(order.key, [*HELPER_COMMAND, "restore"], dict(os.environ), "/")
            setting = Setting(mark, entrances, own_adjustment, list(streams.given))
            starter = self._reaper.starters.begin(first, setting, list(streams.given.values()))
        except (OSError, ValueError) as error:
            streams.close_kept()
            if pooled and self._pool:
                self._pool.discard(pooled)
            raise CannotStart.on_this_node(error) from None
        finally:
            streams.close_given()
        tree = self._reaper.add_tree(order.key, mark, starter, pooled)
        return KeptTask(order, streams, tree, since, own_adjustment)

    @property
    def is_crowded(self) -> bool:
        return self._reaper.starters.crowded

    def start_guest(self, task: KeptTask, order: Spawn, given: dict[int, int]) -> ProcessTree:
        """It has a tree of its own within the task's, so that it can also be ended alone."""
        host, mark = task.tree, self._reaper.new_mark(runner=False)
        entrances = host.pooled.cgroup.entrances() if isinstance(host, CgroupTree) else []
        setting = Setting(mark, entrances, task.oom_score_adj, list(given))
        starter = self._reaper.starters.begin(order, setting, list(given.values()))
        host.guests.append(self._reaper.add_tree(f"{task.key}/{mark}", mark, starter, None))
        return host.guests[-1]

    def rank_restored(self, task: KeptTask) -> None:
        """It has come back with the rank that it had on its last node."""
        task.oom_score_adj = self.memory.first_adjustment(task.order.reserved_memory_bytes)
        task.tree.set_oom_score_adj(task.oom_score_adj)

    def release(self, task: KeptTask) -> None:
        if self._pool and isinstance(task.tree, CgroupTree):
            self._pool.give_back(task.tree.pooled)

    def tidy(self) -> None:
        self._reaper.starters.tidy()
        if self._pool:
            self._pool.tidy()

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _take_cgroup(self, order: Spawn) -> PooledCgroup | None:
        # A helper is no task, and a container has its cgroup from the engine.
        if not (self._wanted and self._pool) or order.channel or order.container:
            return None
        try:
            return self._pool.take(order)
        except OSError as error:
            raise CannotStart("start_failed", f"the node cannot make a cgroup: {error}") from None
