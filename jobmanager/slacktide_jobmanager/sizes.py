"""This module says how large a stage's tasks are, and follows what they turn out to need."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from slacktide.spec import StageSpec
from slacktide_jobmanager.records import StageRecord, Task
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.resources import Shape
from slacktide_scheduler.scheduler import Scheduler
from slacktide_scheduler.settings import Policy

# The CPU time of a shorter task says little about the cores that it keeps busy.
_MEASURABLE_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class NewLimits:
    """These are the limits that a retry or an update changes. None keeps the old value."""

    millicores: int | None = None
    memory_bytes: int | None = None
    # Infinity lifts it.
    time_limit_seconds: float | None = None

    def applied_to(self, spec: StageSpec) -> StageSpec:
        changes: dict[str, Any] = {
            k: None if v == math.inf else v for k, v in asdict(self).items() if v is not None
        }
        if spec.max_memory_bytes and self.memory_bytes:
            changes["max_memory_bytes"] = max(spec.max_memory_bytes, self.memory_bytes)
        return replace(spec, **changes) if changes else spec


def as_asked(spec: StageSpec, record: StageRecord) -> StageSpec:
    """Without a time limit that is only its queue's, and says nothing of its tasks."""
    return replace(spec, time_limit_seconds=None) if record.has_queues_limit else spec


def shape_of(spec: StageSpec, policy: Policy, raised_memory_bytes: int | None = None) -> Shape:
    memory = spec.memory_bytes or policy.memory_bytes_per_core * spec.millicores // 1000
    return sized_shape(spec, spec.millicores, raised_memory_bytes or memory)


def sized_shape(spec: StageSpec, millicores: int, memory_bytes: int) -> Shape:
    shape = Shape.of(millicores, memory_bytes, spec.resources, spec.require)
    if not (spec.only_nodes or spec.exclude_nodes or spec.exclusive):
        return shape
    return shape._replace(
        only_nodes=frozenset(spec.only_nodes),
        exclude_nodes=frozenset(spec.exclude_nodes),
        exclusive=spec.exclusive,
    )


def more_memory(spec: StageSpec, had: int, queue: Queue, scheduler: Scheduler) -> int | None:
    """What a task gets after it ran out with `had`. None if it may get no more."""
    if not spec.max_memory_bytes:
        return None
    # More than any node has would keep it waiting for ever.
    largest = scheduler.nodes.most_memory_ever(sized_shape(spec, spec.millicores, had), spec.nodes)
    allowed = (queue.settings.max_task_memory_bytes or 0) // spec.nodes
    limits = 2 * had, spec.max_memory_bytes, allowed, largest
    return more if (more := min(filter(None, limits))) > had else None


def note_use(stage: StageRecord, task: Task) -> None:
    """The task has succeeded."""
    attempt, seconds = task.attempt, task.run_seconds
    assert attempt
    stage.succeeded_seconds += seconds
    stage.longest_seconds = max(stage.longest_seconds or 0.0, seconds)
    if peak := max(member.peak_memory_bytes or 0 for member in attempt.members):
        stage.peak_memory_bytes = max(stage.peak_memory_bytes or 0, peak)
    if seconds >= _MEASURABLE_SECONDS and (cpu_seconds := task.cpu_seconds) is not None:
        busy = math.ceil(1000 * cpu_seconds / seconds / len(attempt.members))
        stage.used_millicores = max(stage.used_millicores, busy, 1)
