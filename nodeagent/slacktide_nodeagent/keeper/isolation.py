"""Starts each task as the agent wants it contained, and as far as this machine allows."""

import time

from slacktide_nodeagent.keeper import delegation
from slacktide_nodeagent.keeper.cgroup_pool import CgroupPool, PooledCgroup
from slacktide_nodeagent.keeper.lockfile import Lockfile
from slacktide_nodeagent.keeper.memory import Footprint, NodeMemory
from slacktide_nodeagent.keeper.protocol import Isolation, Spawn
from slacktide_nodeagent.keeper.reaper import Reaper
from slacktide_nodeagent.keeper.spawn import CannotStart, Setting
from slacktide_nodeagent.keeper.streams import TaskStreams
from slacktide_nodeagent.keeper.task import KeptTask


class Isolator:
    def __init__(self, forest: Reaper, record: Lockfile) -> None:
        self.memory = NodeMemory()
        self._forest = forest
        self._record = record
        # Tasks that have a cgroup keep it, even if the next agent wants none.
        self._cells: CgroupPool | None = None
        self._wanted = False
        self._cell_of: dict[str, PooledCgroup] = {}

    def choose(self, *, cgroups: bool) -> Isolation:
        self._wanted = cgroups
        if not cgroups:
            return Isolation("none")
        obstacles = []
        for found in [] if self._cells else delegation.candidates():
            try:
                self._cells = CgroupPool(found, self._record.tag, self._record.add_cgroups)
                break
            except OSError as error:
                obstacles.append(f"{error.filename or found.home.folders[0]}: {error.strerror}")
        if self._cells:
            return Isolation(self._cells.version, self._cells.shortfall)
        return Isolation("none", obstacles[0] if obstacles else "no cgroup file system is mounted")

    def start(self, order: Spawn) -> KeptTask:
        since, cell, streams = time.monotonic(), self._take_cell(order), TaskStreams()
        mark = self._forest.new_mark(runner=bool(order.container))
        [adjustment] = self.memory.adjustments([Footprint(order.reserved_memory_bytes)])
        # A helper or a runner counts among the daemons.
        own_adjustment = None if order.channel or order.container else adjustment
        if order.container:
            order.container["oom_score_adj"] = adjustment
        try:
            streams.open(order)
            entrances = cell.cgroup.entrances() if cell else []
            setting = Setting(mark, entrances, own_adjustment, list(streams.given))
            starter = self._forest.starters.begin(order, setting, list(streams.given.values()))
        except (OSError, ValueError) as error:
            streams.close_kept()
            if cell and self._cells:
                self._cells.discard(cell)
            raise CannotStart.on_this_node(error) from None
        finally:
            streams.close_given()
        if cell:
            self._cell_of[order.key] = cell
        tree = self._forest.plant(order.key, mark, starter, cell)
        return KeptTask(order, streams, tree, since, own_adjustment)

    def release(self, key: str) -> None:
        if self._cells and (cell := self._cell_of.pop(key, None)):
            self._cells.give_back(cell)

    def tidy(self) -> None:
        self._forest.starters.tidy()
        if self._cells:
            self._cells.tidy()

    def close(self) -> None:
        if self._cells:
            self._cells.close()

    def _take_cell(self, order: Spawn) -> PooledCgroup | None:
        # A helper is no task, and a container has its cgroup from the engine.
        if not (self._wanted and self._cells) or order.channel or order.container:
            return None
        try:
            return self._cells.take(order.millicores, order.memory_limit_bytes)
        except OSError as error:
            raise CannotStart("start_failed", f"the node cannot make a cgroup: {error}") from None
