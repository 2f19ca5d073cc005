"""A picture is a copy of all that a forecast needs, so that the cluster can go on meanwhile."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slacktide_scheduler.model.resources import CORES, Shape
from slacktide_scheduler.model.work import JobEntry, Request
from slacktide_scheduler.outlook.run_times import Basis, PastStage, RunTime
from slacktide_scheduler.outlook.swings import Swings
from slacktide_scheduler.settings import Policy
from slacktide_scheduler.state import SchedulerState

# Long work is a generator that yields often, so that whoever drives it can do other things.
Steps = Iterator[None]


class NodePicture(NamedTuple):
    millicores: int
    # All its other resources.
    amounts: dict[str, int]
    open: bool
    swings: Swings | None
    ends_at: float = math.inf


class TaskPicture(NamedTuple):
    """This is a task that is on its nodes, which are named by their slots."""

    attempt: int
    slots: tuple[int, ...]
    progress: float
    # None while it runs.
    suspended_at: float | None


@dataclass(slots=True)
class StagePicture:
    shape: Shape
    nodes: int
    estimate: float
    basis: Basis
    run_time: RunTime
    # By slot: whether that node could ever hold one of its tasks.
    slots: bytes
    unplaced: int
    waiting_since: float
    placed: Sequence[TaskPicture] = ()
    # The run time that its unplaced tasks have in checkpoints, in the mean.
    kept_seconds: float = 0.0
    # None if its tasks cannot move.
    move_seconds: float | None = None
    restarts: bool = False
    at_most_once: bool = False
    at_once: int | None = None
    # By their places in the job: the stages that must end first, and those that it follows task
    # by task.
    after: Sequence[int] = ()
    partners: Sequence[int] = ()


@dataclass(slots=True)
class JobPicture:
    # A copy, of which the requests, allocations and queue must not be used.
    entry: JobEntry
    queue: str
    stages: list[StagePicture]
    not_before: float = 0.0
    after: Sequence[int] = ()
    # It is on hold or the like, so only its placed tasks go on.
    stalled: bool = False


@dataclass(slots=True)
class Picture:
    now: float
    policy: Policy
    totals: dict[str, float]
    past: Sequence[PastStage]
    # As in the root queue. A trial does not add to it.
    past_use: dict[str, float]
    cores_per_past_use: float
    nodes: dict[int, NodePicture] = field(default_factory=dict)
    jobs: dict[int, JobPicture] = field(default_factory=dict)
    # Stages that ended lately, which stand for those that are yet to be submitted.
    arrivals: list[tuple[PastStage, StagePicture]] = field(default_factory=list)
    arrivals_per_second: float = 0.0
    # No task asks for fewer millicores.
    narrowest: int = sys.maxsize


class Camera:
    """A camera reads the scheduler's state for a picture, and changes nothing."""

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._slots: dict[Shape, bytes] = {}
        # Most shapes fit the same nodes, and one copy does for them all.
        self._masks: dict[bytes, bytes] = {}

    def blank(self, now: float, past: Sequence[PastStage]) -> Picture:
        state, root = self._state, self._state.queues.root
        use = dict(root.past_use), root.cores_per_past_use
        return Picture(now, state.policy, state.nodes.totals(), past, *use)

    def add_nodes(self, picture: Picture) -> Steps:
        table, rates = self._state.nodes, self._state.history.shrink_rates
        ends = self._state.ends.by_node
        for node in list(table.by_name.values()):
            if table.by_slot[node.slot] is node:
                amounts = {name: each.item(node.slot) for name, each in table.capacity.items()}
                record = rates.record(node.slot, picture.now)
                swings = record and Swings.of(*record)
                picture.nodes[node.slot] = NodePicture(
                    amounts.pop(CORES), amounts, node.open, swings, ends.get(node, math.inf)
                )
            yield

    def slots(self, shape: Shape) -> bytes:
        if shape not in self._slots:
            mask = self._state.nodes.could_ever_fit(shape).tobytes()
            self._slots[shape] = self._masks.setdefault(mask, mask)
        return self._slots[shape]

    def move_seconds(self, request: Request) -> float | None:
        return self._state.history.move_seconds(request) if request.can_move else None
