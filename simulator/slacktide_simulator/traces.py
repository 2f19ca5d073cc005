"""Traces are a simulation's input: the cores that nodes have over time, and the jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slacktide.spec import Checkpoint

MAX_TASKS = 2_000_000
MAX_NODES = 10_000


class Step(NamedTuple):
    """A step is what a node has from `time` until its next step."""

    time: float
    millicores: int
    # None is as much as any task asks for.
    memory_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class CapacityTrace:
    """This has each node's steps in order. It joins at the first, and the last holds for ever."""

    nodes: Mapping[str, Sequence[Step]]

    @property
    def start(self) -> float:
        return min(steps[0].time for steps in self.nodes.values())

    @property
    def end(self) -> float:
        return max(steps[-1].time for steps in self.nodes.values())

    @property
    def takes_nodes_back(self) -> bool:
        return any(step.memory_bytes == 0 for steps in self.nodes.values() for step in steps)

    def mean_cores(self) -> float:
        """Of all nodes together, from the first step to the last."""
        start, end = self.start, self.end
        if start == end:
            return sum(steps[-1].millicores for steps in self.nodes.values()) / 1000
        delivered = sum(
            step.millicores * (following.time - step.time)
            for steps in self.nodes.values()
            for step, following in zip(steps, [*steps[1:], Step(end, 0)], strict=True)
        )
        return delivered / 1000 / (end - start)


@dataclass(frozen=True, slots=True, kw_only=True)
class TraceStage:
    """A stage is tasks of one size and estimate. The scheduler never sees their `durations`."""

    name: str
    millicores: int
    durations: Sequence[float]
    estimate_seconds: float | None = None
    memory_bytes: int | None = None
    after: Sequence[str] = ()
    # Each task stands for many processes, which need not share a node.
    divisible: bool = False
    # Each task takes its cores and memory on so many nodes at once.
    nodes: int = 1
    # None follows the scenario.
    checkpoint: Checkpoint | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class TraceJob:
    id: str
    submit: float
    stages: Sequence[TraceStage]
    # A job with no estimate borrows one from earlier jobs of the same user and name.
    name: str = ""
    user: str = "user"
    priority: int = 3
    queue: str | None = None

    @property
    def tasks(self) -> int:
        return sum(len(stage.durations) for stage in self.stages)

    @property
    def core_seconds(self) -> float:
        return sum(s.millicores * s.nodes * sum(s.durations) for s in self.stages) / 1000


@dataclass(frozen=True, slots=True)
class Workload:
    # In order of submission.
    jobs: Sequence[TraceJob]
    # What was skipped, split or assumed on the way here, as sentences for the user.
    notes: Sequence[str] = ()
