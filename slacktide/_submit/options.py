"""Declares each option of a submit, and applies options to a job.

The declarations give Python its typed keywords, `submit` and `run` their flags and help, and job
files their keys. docs/contributing.md shows how to add one.
"""

import enum
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import combinations
from typing import Annotated, Any, NamedTuple, TypedDict

from slacktide._formats.job_rules import suggestion
from slacktide._submit import values
from slacktide.errors import InvalidInput
from slacktide.spec import JobSpec, OnShrink, Sheet, StageSpec

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Duration = str | float | timedelta
Readers = Mapping[str, Callable[[object], object]]
# Options that have been read: values as the fields of a spec hold them, by the option's name.
Settings = Mapping[str, Any]

# The ways to give a stage several tasks. Each replaces the others.
TASK_LISTS = ("array", "each_input", "each_row")


class Scope(enum.Enum):
    """A scope is what an option applies to. Job files have no keys for those of one SUBMIT."""

    STAGE = enum.auto()
    JOB = enum.auto()
    SUBMIT = enum.auto()


class Option(NamedTuple):
    """An option is how a value is read, what --help says of it, and where in a job it goes."""

    # Its heading in --help. With none, it has no flag.
    section: str
    read: Callable[[object], object]
    # What --help calls its value. A switch has none, and one that ends in "..." may repeat.
    metavar: str
    help: str
    scope: Scope = Scope.STAGE
    # The spec's field that takes the value, if it is not named as the option is.
    field: str = ""


_needs = partial(Option, "What each task needs")
_job = partial(Option, "The job")
_faults = partial(Option, "When things go wrong")
_running = partial(Option, "Where and how it runs")


def _read_sheet(value: object) -> Sheet:
    from slacktide._submit.sheets import read_sheet

    return read_sheet(value)


class WorkerOptions(TypedDict, total=False):
    """These are the options of a submit that also make sense for the workers of an Executor."""

    cores: Annotated[
        float | str | None,
        _needs(
            values.millicores, "N", "Cores, like 4 or 0.5. The default is 1.", field="millicores"
        ),
    ]
    memory: Annotated[
        int | str | None,
        _needs(
            values.size,
            "SIZE",
            "Memory, like 2G. A task that uses more is stopped.",
            field="memory_bytes",
        ),
    ]
    resource: Annotated[
        Mapping[str, int] | None,
        _needs(
            partial(values.pairs, values.whole_number, "gpu=1"),
            "NAME=N...",
            "A named resource, like gpu=1.",
            field="resources",
        ),
    ]
    require: Annotated[
        Mapping[str, str] | None,
        _needs(
            partial(values.pairs, values.text, "disk=ssd"),
            "LABEL=VALUE...",
            "Run only on nodes with this label.",
        ),
    ]
    estimate: Annotated[
        Duration | None,
        _needs(
            values.seconds,
            "TIME",
            "How long it should take, like 10m. Helps to place it.",
            field="estimate_seconds",
        ),
    ]
    name: Annotated[
        str | None,
        _job(
            values.text, "NAME", "Shown to all users. The default is the program's name.", Scope.JOB
        ),
    ]
    queue: Annotated[
        str | None, _job(values.text, "QUEUE", "The default is the server's choice.", Scope.JOB)
    ]
    priority: Annotated[
        int | None,
        _job(values.whole_number, "1..5", "5 is the most urgent. The default is 3.", Scope.JOB),
    ]
    on_shrink: Annotated[
        str | None,
        _faults(
            partial(values.choice, OnShrink),
            "suspend|restart",
            "What happens to a task whose node loses its cores.",
        ),
    ]
    at_most_once: Annotated[
        bool | None,
        _faults(values.switch, "", "Never rerun a task, even if its node is lost or faulty."),
    ]
    cwd: Annotated[
        PathLike | None,
        _running(values.absolute, "DIR", "The working folder. The default is the current one."),
    ]
    scratch: Annotated[
        bool | None, _running(values.switch, "", "Work in a fresh folder on the node.")
    ]
    env: Annotated[
        Mapping[str, str] | None,
        _running(partial(values.pairs, values.text, "SEED=7"), "KEY=VALUE...", "Set a variable."),
    ]
    no_env: Annotated[
        bool | None,
        _running(values.switch, "", "Pass on none of your variables but PATH.", Scope.JOB),
    ]


class SubmitOptions(WorkerOptions, total=False):
    """These are all the options of a submit. None is the same as leaving one out."""

    time_limit: Annotated[
        Duration | None,
        _needs(
            values.seconds,
            "TIME",
            "Stop it after running this long, like 1h30m.",
            field="time_limit_seconds",
        ),
    ]
    array: Annotated[
        str | Iterable[int] | None,
        _job(values.indices, "RANGE", "A task for each index: 1-100, 1,3,5-9, 0-99:10, 1-100%8."),
    ]
    each_input: Annotated[
        Paths | None,
        _job(values.files_matching, "GLOB...", "A task for each file, named in SLACKTIDE_INPUT."),
    ]
    each_row: Annotated[
        PathLike | Iterable[Mapping[str, object]] | Sheet | None,
        _job(
            _read_sheet, "SHEET", "A task for each row of a CSV or .xlsx: SLACKTIDE_ROW_<COLUMN>."
        ),
    ]
    after: Annotated[
        object, _job(values.job_ids, "ID...", "Start once this job has succeeded.", Scope.JOB)
    ]
    after_any: Annotated[
        object,
        _job(values.job_ids, "ID...", "Start once this job has ended, in any way.", Scope.JOB),
    ]
    singleton: Annotated[
        bool | None,
        _job(values.switch, "", "Start once your earlier jobs of this name have ended.", Scope.JOB),
    ]
    request_id: Annotated[
        str | None,
        _job(
            values.text, "KEY", "A second submit with this key returns the first job.", Scope.SUBMIT
        ),
    ]
    retries: Annotated[
        int | None,
        _faults(
            values.whole_number, "N", "Run a failed task again, up to N times. The default is 0."
        ),
    ]
    shell: Annotated[
        str | None,
        _running(
            values.shell_command,
            "LINE",
            "Run this with bash, instead of a command after --.",
            Scope.SUBMIT,
        ),
    ]
    image: Annotated[
        str | None,
        _running(
            lambda value: values.text(value).strip(),
            "IMAGE",
            "Run in a Docker container, with a fresh folder and only --env.",
        ),
    ]
    input: Annotated[
        Paths | None,
        _running(
            partial(values.several, values.source),
            "PATH_OR_URL...",
            "What every task reads. A URL is fetched to the node.",
            field="inputs",
        ),
    ]
    cache: Annotated[
        bool | None,
        _running(values.switch, "", "Copy inputs to the node even if it can open them by path."),
    ]
    file: Annotated[
        Paths | None,
        _running(
            values.texts,
            "PATH...",
            "Send a file or folder along, to a fresh folder on the node.",
            field="files",
        ),
    ]
    collect: Annotated[
        Paths | None,
        _running(values.texts, "GLOB...", "Work in a fresh folder, and bring back what matches."),
    ]
    stdout: Annotated[
        PathLike | None,
        _running(
            values.absolute,
            "PATH",
            "Write output here. It may hold {job}, {stage}, {task}, {attempt}.",
        ),
    ]
    stderr: Annotated[PathLike | None, _running(values.absolute, "PATH", "The same, for errors.")]
    # `slacktide run` sets it.
    streamed: Annotated[bool | None, Option("", values.switch, "", "", Scope.SUBMIT)]


OPTIONS: Mapping[str, Option] = {
    name: annotated.__metadata__[0] for name, annotated in SubmitOptions.__annotations__.items()
}
ALL_OPTIONS: Readers = {name: option.read for name, option in OPTIONS.items()}
JOB_OPTIONS: Readers = {name: o.read for name, o in OPTIONS.items() if o.scope is Scope.JOB}
STAGE_OPTIONS: Readers = {name: o.read for name, o in OPTIONS.items() if o.scope is Scope.STAGE}


def read_options(given: Mapping[str, object], readers: Readers, prefix: str = "") -> Settings:
    settings = {}
    for name, value in given.items():
        if name not in readers:
            hint = suggestion(name, readers) or f"; the options are {', '.join(readers)}"
            raise InvalidInput(f"unknown option {prefix + name[:100]!r}{hint}")
        try:
            if value is not None:
                settings[name] = readers[name](value)
        except InvalidInput as error:
            raise InvalidInput(f"{prefix}{name}: {error}") from None
    for one, other in (*combinations(TASK_LISTS, 2), ("cwd", "scratch")):
        if settings.get(one) and settings.get(other):
            raise InvalidInput(f"give either {prefix}{one} or {prefix}{other}, not both")
    return settings


def apply_to_stage(stage: StageSpec, settings: Settings) -> StageSpec:
    changes = _changes(stage, settings, STAGE_OPTIONS)
    if not changes.keys().isdisjoint(TASK_LISTS):
        changes = {"array": None, "each_input": (), "each_row": None, **changes}
    if "scratch" in changes:
        keep = changes.get("cwd") or stage.cwd
        changes["cwd"] = None if changes.pop("scratch") else keep or values.absolute(".")
    in_scratch = changes.get("image", stage.image) or changes.get("files") or changes.get("collect")
    if in_scratch and "cwd" not in settings:
        changes["cwd"] = None
    return replace(stage, **changes) if changes else stage


def apply_to_job(spec: JobSpec, settings: Settings) -> JobSpec:
    changes = _changes(spec, settings, {*JOB_OPTIONS, "streamed"})
    changes.pop("no_env", None)
    lists = {s.name: [key for key in TASK_LISTS if getattr(s, key)] for s in spec.stages}
    takers, rest = takers_of_task_list(spec.stages, lists, settings), without_task_list(settings)
    stages = tuple(apply_to_stage(s, settings if s.name in takers else rest) for s in spec.stages)
    return replace(spec, stages=stages, **changes)


def _changes(spec: object, settings: Settings, names: Collection[str]) -> dict[str, Any]:
    """Returns new values by field. Tables are merged by name, and all else is replaced."""
    changes = {}
    for name, value in settings.items():
        if name in names:
            field = OPTIONS[name].field or name
            changes[field] = {**getattr(spec, field), **value} if isinstance(value, dict) else value
    return changes


def without_task_list(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if name not in TASK_LISTS}


def takers_of_task_list(
    stages: Sequence[StageSpec], own_lists: Mapping[str, Collection[str]], settings: Settings
) -> set[str]:
    """The stages that a job-wide list is meant for: a joint step must not run for each sample.

    `own_lists` has the keys of TASK_LISTS that each stage sets itself.
    """
    partners = {name for stage in stages for name in stage.after_each}

    def is_meant(stage: StageSpec) -> bool:
        own = own_lists[stage.name]
        if stage.after_each:
            return bool(own)
        return stage.name in partners or ("each_row" in own and "each_row" in settings)

    return {stage.name for stage in list(filter(is_meant, stages)) or stages}
