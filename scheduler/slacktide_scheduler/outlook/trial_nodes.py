"""This module has the nodes and tasks of one trial, and finds room among them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from itertools import islice

from slacktide_scheduler.model.resources import Amounts
from slacktide_scheduler.model.work import JobEntry, Request
from slacktide_scheduler.outlook.picture import JobPicture, NodePicture, StagePicture

# A task takes the safest of the first so many nodes that have room for it.
_CHOICES = 12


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
    __slots__ = ("free", "free_cores", "millicores", "open", "slot", "swings", "tasks")

    def __init__(self, slot: int, picture: NodePicture) -> None:
        self.slot = slot
        self.millicores = self.free_cores = picture.millicores
        self.free = dict(picture.amounts)
        self.open, self.swings = picture.open, picture.swings
        self.tasks: dict[int, TrialTask] = {}

    def has(self, needs: Amounts) -> bool:
        return all(self.free.get(resource, 0) >= amount for resource, amount in needs)

    def take(self, needs: Amounts, times: int) -> None:
        for resource, amount in needs:
            self.free[resource] = self.free.get(resource, 0) - times * amount

    def risk(self, millicores: int) -> float:
        level = self.millicores - self.free_cores + millicores
        return self.swings.fall_rate(level) if self.swings else 0.0


class TrialNodes:
    def __init__(self) -> None:
        self.by_slot: dict[int, TrialNode] = {}
        # The open nodes with some free cores.
        self.roomy: dict[TrialNode, None] = {}
        # How many nodes have been looked at.
        self.looks = 0

    def add_cores(self, node: TrialNode, millicores: int) -> None:
        node.free_cores += millicores
        if node.free_cores > 0 and node.open:
            self.roomy[node] = None
        else:
            self.roomy.pop(node, None)

    def find(self, stage: StagePicture, needs: Amounts, barred: Set[TrialNode]) -> list[TrialNode]:
        """The nodes for one task, or none."""
        cores, slots, found = stage.shape.millicores, stage.slots, []
        for node in self.roomy:
            self.looks += 1
            if node.free_cores >= cores and node.slot in slots and node not in barred:  # noqa: SIM102
                if node.has(needs):
                    found.append(node)
                    if len(found) >= stage.nodes + _CHOICES:
                        break
        if len(found) > stage.nodes:
            found.sort(key=lambda node: node.risk(cores))
        return found[: stage.nodes] if len(found) >= stage.nodes else []

    def large_enough(self, stage: StagePicture, most: int) -> Iterable[TrialNode]:
        """Some of the open nodes that could hold a task if they were empty."""
        self.looks += most
        nodes = filter(None, map(self.by_slot.get, stage.slots))
        return islice((n for n in nodes if n.open and n.millicores >= stage.shape.millicores), most)
