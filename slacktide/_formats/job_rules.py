"""Checks a whole job, and how its stages fit. The client does so early, and the server again."""

import graphlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from slacktide._formats.bundles import MAX_COLLECTED_ENTRIES
from slacktide._formats.indices import Indices
from slacktide._formats.limits import LIMITS, UNLIMITED
from slacktide._formats.names import MAX_NAME, check_at_most, suggestion
from slacktide._formats.output_files import placeholders
from slacktide._formats.row_paths import check_row_paths
from slacktide._formats.stage_rules import (
    MAX_LISTED,
    MAX_TASKS,
    ONE_TASK,
    bytes_of,
    check_command,
    check_env,
    check_stage,
    output_files_of,
    stage_bytes,
    stage_indices,
)
from slacktide._formats.units import counted
from slacktide.errors import InvalidInput
from slacktide.spec import JobSpec, StageSpec

MAX_JOB_BYTES = 16 * 2**20
MAX_STAGES = 10_000
MAX_RANGES_IN_ALL = 100_000
MAX_PARTNERS = 100
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LATEST_BEGIN = 230 * 365.25 * 86400


def check_job_name(name: str) -> None:
    if len(name) > MAX_NAME or _CONTROL.search(name):
        raise InvalidInput(f"a job's name must be one line of at most {MAX_NAME} characters")


def check_begin(at: float | None) -> None:
    if at is not None and not 0 <= at <= _LATEST_BEGIN:
        raise InvalidInput("the time to begin must be between the years 1970 and 2200")


def check_priority(priority: int) -> None:
    if priority not in range(1, 6):
        raise InvalidInput(f"the priority must be from 1 (lowest) to 5, not {priority}")


def _check_notify(spec: JobSpec) -> None:
    if len(spec.notify) > 3 or not {"begin", "end", "fail"}.issuperset(spec.notify):
        raise InvalidInput("notify takes end, fail or begin, or several with commas")
    if spec.notify_to and not spec.notify:
        raise InvalidInput("notify_to says where to send a message: say when with notify")
    if len(spec.notify_to) > 10 or any(len(address) > 254 for address in spec.notify_to):
        raise InvalidInput("notify_to takes at most 10 addresses, of up to 254 characters each")


def check_job(spec: JobSpec, *, managed: bool = False) -> list[StageSpec]:
    """Returns its stages in running order, with the tasks that they take from their partners.

    A `managed` job starts with no stages, since its program adds them.
    """
    check_job_name(spec.name)
    check_begin(spec.begin_at)
    check_priority(spec.priority)
    _check_notify(spec)
    if awaited := (*spec.after, *spec.after_any):
        check_at_most(len(awaited), MAX_LISTED, "jobs to wait for")
        if not all(0 < job < 2**63 for job in awaited):
            raise InvalidInput("give the jobs to wait for by their ids, which count from 1")
    check_env(spec.env)
    if not 0 <= (spec.umask or 0) <= 0o777:
        raise InvalidInput("a umask is from 0 to 0o777")
    if not all(name in LIMITS and UNLIMITED <= n < 2**63 for name, n in spec.limits.items()):
        raise InvalidInput(f"a limit is one of {', '.join(LIMITS)}, with -1 for unlimited")
    if managed == bool(spec.stages):
        raise InvalidInput(
            "a job with its own manager is opened with no stages"
            if managed
            else "the job has nothing to run: give it a command"
        )
    check_at_most(len(spec.stages), MAX_STAGES, "stages")
    env_bytes = bytes_of((*spec.env, *spec.env.values()))
    tasks = ranges = collecting = 0
    checked: dict[str, StageSpec] = {}
    indices: dict[str, Indices] = {}
    for given in in_running_order(spec.stages):
        try:
            stage = _paired(given, checked, indices) if given.after_each else given
            tasks += check_stage(stage)
            check_command(stage.command, env_bytes + stage_bytes(stage))
        except InvalidInput as error:
            if len(spec.stages) == 1:
                raise
            raise InvalidInput(f"stage {given.name[:110]!r}: {error}") from None
        checked[stage.name], indices[stage.name] = stage, stage_indices(stage)[0]
        # As it goes, since a few characters of an array can stand for thousands of ranges.
        ranges += len(indices[stage.name].runs)
        collecting += len(indices[stage.name]) if stage.collect else 0
        check_at_most(ranges, MAX_RANGES_IN_ALL, "separate ranges of tasks")
    check_at_most(tasks, MAX_TASKS, "tasks")
    check_at_most(collecting, MAX_COLLECTED_ENTRIES, "tasks that collect files")
    if len(checked) > 1:
        if any(stage.interactive for stage in checked.values()):
            raise InvalidInput("an interactive job is a single task, so it cannot have stages")
        _check_own_outputs(checked.values(), indices)
    check_row_paths(checked.values())
    return list(checked.values())


def _check_own_outputs(stages: Iterable[StageSpec], indices: Mapping[str, Indices]) -> None:
    """Stages may share a path if all of them append, or if {task} keeps their files apart."""
    writers: dict[str, list[StageSpec]] = {}
    for stage in stages:
        for path in output_files_of(stage):
            writers.setdefault(path.replace("{stage}", stage.name), []).append(stage)
    for path, sharing in writers.items():
        if all(stage.append for stage in sharing):
            continue
        by_task = "task" in placeholders(path)
        spans = sorted(
            (span.start, span.stop, stage.name)
            for stage in sharing
            for span in (indices[stage.name] if by_task else ONE_TASK).spans()
        )
        for (_, stop, one), (start, _, other) in pairwise(spans):
            if start < stop and one != other:
                raise InvalidInput(
                    f"stages {one!r} and {other!r} would overwrite each other's output in "
                    f"{path!r}: put {{stage}} in the name"
                )


def _paired(
    stage: StageSpec, earlier: Mapping[str, StageSpec], indices: Mapping[str, Indices]
) -> StageSpec:
    check_at_most(len(stage.after_each), MAX_PARTNERS, "stages in after_each")
    if both := set(stage.after).intersection(stage.after_each):
        raise InvalidInput(f"{min(both)!r} is in both after and after_each: keep one")
    if stage.array is None and not (stage.each_input or stage.each_row):
        first = earlier[stage.after_each[0]]
        array = (first.array or f"1-{len(indices[first.name])}").partition("%")[0]
        stage, whose = replace(stage, array=array), f"stage {first.name!r}"
    else:
        whose = "it"
    own = stage_indices(stage)[0]
    for name in stage.after_each:
        if not own.same_as(other := indices[name]):
            raise InvalidInput(
                f"after_each pairs task i with task i, but {whose} has {_listed(own)} and stage "
                f"{name!r} has {_listed(other)}: give both the same tasks, or use after"
            )
    return stage


def _listed(indices: Indices) -> str:
    return f"{counted(len(indices), 'task')} ({indices.describe(4)})"


def launch_bytes(spec: JobSpec, stage: StageSpec) -> int:
    """About what a launch of this stage carries beside its command."""
    return bytes_of((*spec.env, *spec.env.values())) + stage_bytes(stage)


def earlier_stages(stage: StageSpec) -> tuple[str, ...]:
    """All that it waits for, in whatever way."""
    return (*stage.after, *stage.after_each, *stage.after_any)


def in_running_order(stages: Sequence[StageSpec]) -> list[StageSpec]:
    """The stages as given, but each after those that it waits for."""
    if len(stages) == 1 and not earlier_stages(stages[0]):
        return list(stages)
    by_name: dict[str, StageSpec] = {}
    for stage in stages:
        if by_name.setdefault(stage.name, stage) is not stage:
            raise InvalidInput(f"two stages are named {stage.name!r}")
    if len(by_name) < len(stages):
        raise InvalidInput("the same stage is listed twice")
    sorter = graphlib.TopologicalSorter[str](dict.fromkeys(by_name, ()))
    for stage in stages:
        for name in earlier_stages(stage):
            if name not in by_name:
                raise InvalidInput(
                    f"stage {stage.name!r} comes after {name[:110]!r}, which is not a stage"
                    + suggestion(name, by_name)
                )
        sorter.add(stage.name, *earlier_stages(stage))
    try:
        return [by_name[name] for name in sorter.static_order()]
    except graphlib.CycleError as error:
        cycle = " -> ".join(error.args[1][:20])
        raise InvalidInput(f"the stages wait for each other in a cycle: {cycle}") from None
