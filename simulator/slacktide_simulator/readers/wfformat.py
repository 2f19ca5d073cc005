"""This module reads a workflow in the WfFormat of WfCommons, from version 1.5, as one job."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec

from slacktide._formats.job_rules import MAX_STAGES
from slacktide._formats.located import located
from slacktide._formats.units import MAX_BYTES, MAX_MILLICORES, MAX_SECONDS, counted
from slacktide.errors import InvalidInput
from slacktide_simulator.readers.text import check_count
from slacktide_simulator.traces import MAX_TASKS, TraceJob, TraceStage, Workload


class _Command(msgspec.Struct):
    program: str = ""


class _TaskRun(msgspec.Struct, rename="camel"):
    id: str
    runtime_in_seconds: Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)]
    core_count: Annotated[float, msgspec.Meta(ge=0, le=MAX_MILLICORES // 1000)] | None = None
    memory_in_bytes: Annotated[float, msgspec.Meta(ge=0, le=MAX_BYTES)] | None = None
    command: _Command = msgspec.field(default_factory=_Command)


class _Task(msgspec.Struct):
    id: str
    parents: list[str] = []
    children: list[str] = []


class _Specification(msgspec.Struct):
    tasks: list[_Task]


class _Execution(msgspec.Struct):
    tasks: list[_TaskRun]


class _Workflow(msgspec.Struct):
    specification: _Specification
    execution: _Execution


class _Instance(msgspec.Struct):
    workflow: _Workflow
    name: str = "workflow"


def parse_wfformat(text: str, source: object) -> Workload:
    try:
        instance = msgspec.json.decode(text, type=_Instance, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidInput(f"{source} is not WfFormat 1.5 with run times: {error}") from None
    runs = {run.id: run for run in instance.workflow.execution.tasks}
    with located(source):
        stages = _stages(instance.workflow.specification.tasks, runs)
    notes = ["WfFormat has no estimates, so each task's is the mean run time of its program."]
    if unsized := sum(not run.core_count for run in runs.values()):
        notes.append(f"Gave one core to {counted(unsized, 'task')} with no coreCount.")
    return Workload([TraceJob(id=instance.name, submit=0, stages=stages)] if stages else [], notes)


def _stages(tasks: Sequence[_Task], runs: Mapping[str, _TaskRun]) -> list[TraceStage]:
    """Tasks are one array only if they share parents and children, so the graph is kept exactly."""
    check_count(len(tasks), MAX_TASKS, "tasks")
    parents, children = _edges(tasks)
    arrays: dict[object, list[_TaskRun]] = {}
    by_program: dict[str, list[float]] = {}
    for task in tasks:
        if (run := runs.get(task.id)) is None:
            raise InvalidInput(f"task {task.id[:100]!r} has no run time under execution.tasks")
        neighbours = frozenset(parents[task.id]), frozenset(children[task.id])
        arrays.setdefault((run.command.program, run.core_count, neighbours), []).append(run)
        by_program.setdefault(run.command.program, []).append(run.runtime_in_seconds)
    check_count(len(arrays), MAX_STAGES, "stages")
    means = {program: statistics.fmean(seconds) for program, seconds in by_program.items()}
    stage_of = {run.id: f"s{at}" for at, array in enumerate(arrays.values()) for run in array}
    return [
        TraceStage(
            name=stage_of[array[0].id],
            millicores=max(round((array[0].core_count or 1) * 1000), 1),
            memory_bytes=round(max(run.memory_in_bytes or 0 for run in array)) or None,
            estimate_seconds=means[array[0].command.program] or None,
            durations=[run.runtime_in_seconds for run in array],
            after=sorted({stage_of[parent] for parent in parents[array[0].id]}),
        )
        for array in arrays.values()
    ]


def _edges(tasks: Sequence[_Task]) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
    """Each task's parents and children, whichever end of an edge names it."""
    parents = {task.id: set[str]() for task in tasks}
    children = {task.id: set[str]() for task in tasks}
    if len(parents) < len(tasks):
        raise InvalidInput("two tasks have the same id")
    for task in tasks:
        edges = [(parent, task.id) for parent in task.parents]
        for parent, child in edges + [(task.id, child) for child in task.children]:
            if unknown := [end for end in (parent, child) if end not in parents]:
                raise InvalidInput(
                    f"task {task.id[:100]!r} refers to {unknown[0][:100]!r}, which is not a task"
                )
            parents[child].add(parent)
            children[parent].add(child)
    return parents, children
