"""This module has the nodes and tasks of one trial, and finds room among them."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from itertools import compress, count, islice

from slacktide_scheduler.model.resources import CORES, Amounts
from slacktide_scheduler.model.work import JobEntry, Request
from slacktide_scheduler.outlook.picture import JobPicture, NodePicture, StagePicture

# A task takes the safest of the first so many nodes that have room for it.
_CHOICES = 12
# How many nodes are weighed for a reservation or for victims, beyond those needed.
_NODES_WEIGHED = 32


@dataclass(slots=True, eq=False)
class TrialJob:
    picture: JobPicture
    entry: JobEntry
    # False for one that stands for a job yet to be submitted.
    is_real: bool
    stages: list[TrialStage] = field(default_factory=list)
    # How many jobs and times it waits for, and the jobs that wait for it.
    blockers: int = 0
    dependants: list[TrialJob] = field(default_factory=list)
    stages_left: int = 0
    placed: int = 0


@dataclass(slots=True, eq=False)
class TrialStage:
    picture: StagePicture
    job: TrialJob
    request: Request
    mean_seconds: float
    # What a task takes of each node, beside its cores.
    needs: Amounts
    # Its tasks that have not ended, and the places that they hold.
    left: int
    placed: int = 0
    blockers: int = 0
    dependants: list[TrialStage] = field(default_factory=list)
    partners: list[TrialStage] = field(default_factory=list)
    partner_of: list[TrialStage] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class TrialTask:
    attempt: int
    stage: TrialStage
    nodes: list[TrialNode]
    seconds: float
    progress: float = 0.0
    # It may stand for several that run one after another.
    count: int = 1
    # Infinite while it is suspended.
    ends_at: float = math.inf
    suspended_at: float | None = None


class TrialNode:
    __slots__ = ("ends_at", "free", "free_cores", "millicores", "open", "slot", "swings", "tasks")

    def __init__(self, slot: int, picture: NodePicture) -> None:
        self.slot = slot
        self.millicores = self.free_cores = picture.millicores
        self.free = dict(picture.amounts)
        self.open, self.swings, self.ends_at = picture.open, picture.swings, picture.ends_at
        self.tasks: dict[int, TrialTask] = {}

    def has(self, needs: Amounts) -> bool:
        return all(self.free.get(resource, 0) >= amount for resource, amount in needs)

    def take(self, needs: Amounts, times: int) -> None:
        for resource, amount in needs:
            self.free[resource] = self.free.get(resource, 0) - times * amount

    def risk(self, millicores: int) -> float:
        level = self.millicores - self.free_cores + millicores
        return self.swings.fall_rate(level) if self.swings else 0.0

    def seconds_to_grow(self, millicores: int) -> float:
        """The mean wait until it grows by enough."""
        level = self.millicores - self.free_cores + millicores
        rate = self.swings.rise_rate(level) if self.swings else 0.0
        return 1 / rate if rate else math.inf

    @property
    def next_end(self) -> float:
        return min((task.ends_at for task in self.tasks.values()), default=math.inf)


class TrialNodes:
    def __init__(self, narrowest: int) -> None:
        """No task asks for fewer millicores than `narrowest`."""
        self._narrowest = narrowest
        self.by_slot: dict[int, TrialNode] = {}
        # The open nodes with enough free cores for some task.
        self.roomy: dict[TrialNode, None] = {}
        # How many nodes have been looked at.
        self.looks = 0

    def add_cores(self, node: TrialNode, millicores: int) -> None:
        node.free_cores += millicores
        if node.free_cores >= self._narrowest and node.open:
            self.roomy[node] = None
        else:
            self.roomy.pop(node, None)

    def find(self, of: TrialStage, barred: Set[TrialNode], now: float) -> list[TrialNode]:
        """The nodes for one task, or none."""
        stage, needs = of.picture, of.needs
        until = now + stage.estimate * (stage.move_seconds is None)
        cores, slots, found = stage.shape.millicores, stage.slots, []
        for node in self.roomy:
            self.looks += 1
            if node.free_cores < cores or not slots[node.slot] or node in barred:
                continue
            if node.ends_at >= until and node.has(needs):
                found.append(node)
                if len(found) >= stage.nodes + _CHOICES:
                    break
        if len(found) > stage.nodes:
            found.sort(key=lambda node: node.risk(cores))
        return found[: stage.nodes] if len(found) >= stage.nodes else []

    def reserve(self, stage: StagePicture) -> tuple[Set[TrialNode], float]:
        """The nodes that are kept for a task, and by when others must have left them."""
        kept = heapq.nlargest(stage.nodes, self._large_enough(stage), lambda node: node.free_cores)
        if len(kept) < stage.nodes:
            return frozenset(), math.inf
        ends = (node.next_end for node in kept if node.free_cores < stage.shape.millicores)
        return frozenset(kept), max(ends, default=0.0)

    def find_victims(
        self, stage: TrialStage, *, by_priority: bool, reclaims: bool
    ) -> tuple[list[TrialNode], list[TrialTask]]:
        """A node for one task, and whom to suspend there."""
        priority, cores = stage.job.entry.priority, stage.request.shape.millicores
        for node in self._large_enough(stage.picture):
            taken, freed = [], 0
            for task in reversed(node.tasks.values()) if node.has(stage.needs) else ():
                self.looks += 1
                other, width = task.stage.job.entry, task.stage.request.shape.millicores
                if task.suspended_at is not None or not other.queue.settings.preemptible:
                    continue
                if (by_priority and other.priority < priority) or (
                    reclaims
                    and other.priority <= priority
                    and other.queue.fill_without({CORES: freed + width}) >= 1
                ):
                    taken.append(task)
                    if node.free_cores + (freed := freed + width) >= cores:
                        return [node], taken
        return [], []

    def _large_enough(self, stage: StagePicture) -> Iterable[TrialNode]:
        """Some of the open nodes that could hold a task if they were empty."""
        self.looks += (most := stage.nodes + _NODES_WEIGHED)
        nodes = filter(None, map(self.by_slot.get, compress(count(), stage.slots)))
        return islice((n for n in nodes if n.open and n.millicores >= stage.shape.millicores), most)
