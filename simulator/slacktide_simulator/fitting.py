"""This module makes a workload fit the nodes of a trace, and says what that took."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence

from slacktide._formats.units import counted, format_cores, format_duration
from slacktide.errors import InvalidInput
from slacktide_simulator.readers.text import check_count
from slacktide_simulator.traces import (
    MAX_TASKS,
    CapacityTrace,
    Step,
    TraceJob,
    TraceStage,
    Workload,
)

_SUSPICIOUSLY_FEW_BYTES = 2**20


def fit(workload: Workload, capacity: CapacityTrace, *, gangs: bool = False) -> Workload:
    """Split the parallel jobs that no node could hold, and skip the other jobs that none could.

    With `gangs`, the pieces of a job must run together.
    """
    sizes = _largest([step for steps in capacity.nodes.values() for step in steps])
    end = capacity.end
    usuals = Counter(_usual(steps, end)._replace(time=0) for steps in capacity.nodes.values())
    usual = _largest(list(usuals))[0]
    piece = usual if usual.millicores >= 1000 else sizes[0]
    jobs, skipped, split, tasks = [], [], 0, 0
    for job in workload.jobs:
        stages = [
            (_spread(stage, usuals) if gangs else _divided(stage, piece))
            if stage.divisible
            else _respread(stage, usuals)
            for stage in job.stages
        ]
        if all(any(_holds(size, stage) for size in sizes) for stage in stages):
            jobs.append(dataclasses.replace(job, stages=stages))
            split += jobs[-1].tasks > job.tasks or any(
                new.nodes > old.nodes for new, old in zip(stages, job.stages, strict=True)
            )
            tasks += jobs[-1].tasks
            check_count(tasks, MAX_TASKS, "tasks, once wide jobs are split,")
        else:
            skipped.append(job)
    notes = list(workload.notes)
    if split:
        together = gangs or not any(s.divisible for job in jobs for s in job.stages)
        notes.append(
            f"Split {counted(split, 'job')} wider than any node usually is "
            f"({counted(format_cores(piece.millicores), 'core')}) into "
            f"{'equal parts that run together' if together else 'equal tasks'}."
        )
    if skipped:
        notes.append(f"Skipped {counted(len(skipped), 'job')} {_too_large(skipped[0], sizes)}.")
    if not jobs:
        raise InvalidInput(f"no job can run on these nodes. {notes[-1]}")
    return Workload(jobs, [*notes, *_mismatches(jobs, capacity)])


def _usual(steps: Sequence[Step], end: float) -> Step:
    """What a node has for at least half of its time, and also at the end, which lasts for ever."""
    ends = [*(step.time for step in steps[1:]), end]
    spans = sorted(zip(steps, ends, strict=True), key=lambda span: -span[0].millicores)
    covered = itertools.accumulate(until - step.time for step, until in spans)
    half = (end - steps[0].time) / 2
    median = next(step for (step, _), total in zip(spans, covered, strict=True) if total >= half)
    return min(median, steps[-1], key=lambda step: step.millicores)


def _memory(step: Step) -> float:
    return math.inf if step.memory_bytes is None else step.memory_bytes


def _largest(steps: Sequence[Step]) -> list[Step]:
    """Those that no other beats in both cores and memory, the widest first."""
    front: list[Step] = []
    for step in sorted(steps, key=lambda step: (-step.millicores, -_memory(step))):
        if not front or _memory(step) > _memory(front[-1]):
            front.append(step)
    return front


def _holds(size: Step, stage: TraceStage) -> bool:
    return stage.millicores <= size.millicores and (stage.memory_bytes or 0) <= _memory(size)


def _divided(stage: TraceStage, node: Step) -> TraceStage:
    processes = stage.millicores // 1000
    memory_each = (stage.memory_bytes or 0) // processes
    room = int(min(node.millicores / 1000, _memory(node) / max(memory_each, 1)))
    if not 0 < room < processes:
        return stage
    pieces = math.ceil(processes / room)
    return dataclasses.replace(
        stage,
        # Rounded down, so that no piece outgrows the node.
        millicores=stage.millicores // pieces,
        memory_bytes=stage.memory_bytes and stage.memory_bytes // pieces,
        durations=[seconds for seconds in stage.durations for _ in range(pieces)],
    )


def _spread(stage: TraceStage, nodes: Counter[Step]) -> TraceStage:
    """Over the fewest nodes that are usually large enough. Unchanged if there are too few."""
    widest = max(max(node.millicores for node in nodes), 1)
    fewest = math.ceil(stage.millicores / widest)
    for span in range(fewest, min(stage.millicores // 1000, nodes.total()) + 1):
        part = dataclasses.replace(
            stage,
            nodes=span,
            millicores=stage.millicores // span,
            memory_bytes=stage.memory_bytes and stage.memory_bytes // span,
        )
        if sum(count for node, count in nodes.items() if _holds(node, part)) >= span:
            return part
    return stage


def _respread(stage: TraceStage, nodes: Counter[Step]) -> TraceStage:
    """A task keeps its nodes if enough are usually that large. Else its total is spread anew."""
    if (
        stage.nodes == 1
        or sum(n for node, n in nodes.items() if _holds(node, stage)) >= stage.nodes
    ):
        return stage
    whole = dataclasses.replace(
        stage,
        nodes=1,
        millicores=stage.millicores * stage.nodes,
        memory_bytes=stage.memory_bytes and stage.memory_bytes * stage.nodes,
    )
    return _spread(whole, nodes)


def _too_large(job: TraceJob, sizes: Sequence[Step]) -> str:
    widest = max(stage.millicores * stage.nodes for stage in job.stages)
    if widest <= sizes[0].millicores:
        return f"with a task too large for any node: job {job.id[:40]!r} asks for too much memory"
    return (
        f"with a task wider than any node: job {job.id[:40]!r} asks for "
        f"{counted(format_cores(widest), 'core')}, and the most that a node has is "
        f"{format_cores(sizes[0].millicores)}"
    )


def _mismatches(jobs: Sequence[TraceJob], capacity: CapacityTrace) -> list[str]:
    """Signs that the two files do not measure what the user thinks."""
    notes = []
    start, end = capacity.start, capacity.end
    if jobs[0].submit < start:
        early = format_duration(start - jobs[0].submit)
        notes.append(f"The first job arrives {early} before the first node: do the clocks agree?")
    late = sum(job.submit > end for job in jobs)
    if end > start and late * 10 > len(jobs):
        notes.append(
            f"The capacity trace ends before {late:,} of {counted(len(jobs), 'job')} arrive. "
            "No node changes after that."
        )
    most = max(stage.memory_bytes or 0 for job in jobs for stage in job.stages)
    if most and all(steps[-1].memory_bytes is None for steps in capacity.nodes.values()):
        notes.append("The capacity trace has no memory column, so memory holds no task back.")
    elif 0 < most < _SUSPICIOUSLY_FEW_BYTES:
        notes.append("Memory with no unit was read as bytes. For megabytes, write 512M.")
    return notes
