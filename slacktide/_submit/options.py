"""Declares each option of a submit, and applies options to a job.

The declarations give Python its typed keywords, `submit` and `run` their flags and help, and job
files their keys. docs/contributing.md shows how to add one.
"""

import enum
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from functools import partial
from itertools import combinations
from typing import Annotated, Any, NamedTuple, TypedDict

from slacktide._formats.names import suggestion
from slacktide._formats.signals import signal_name
from slacktide._submit import values
from slacktide.errors import InvalidInput
from slacktide.spec import Checkpoint, JobSpec, OnShrink, Sheet, StageSpec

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
    """This says how --help shows an option, and where in a job its value goes."""

    # Its heading in --help. With none, it has no flag.
    section: str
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


def _read_begin(value: object) -> float:
    from slacktide._formats.begin import read_begin

    return read_begin(value)


def _read_words(value: object) -> tuple[str, ...]:
    """Commas separate them too."""
    words = (word.strip() for text in values.texts(value) for word in text.split(","))
    return tuple(dict.fromkeys(word.lower() if "@" not in word else word for word in words if word))


# Each kind of value has a type in Python, and a function that reads it however it was given.
_Switch = Annotated[bool | None, values.switch]
_Text = Annotated[str | None, values.text]
_Number = Annotated[int | None, values.whole_number]
_Cores = Annotated[float | str | None, values.millicores]
_Size = Annotated[int | str | None, values.size]
_Time = Annotated[Duration | None, values.seconds]
_Moment = Annotated[str | date | timedelta | None, _read_begin]
_Path = Annotated[PathLike | None, values.absolute]
_Paths = Annotated[Paths | None, values.texts]
_Sources = Annotated[Paths | None, partial(values.several, values.source)]
_Globs = Annotated[Paths | None, values.files_matching]
_Indices = Annotated[str | Iterable[int] | None, values.indices]
_Sheet = Annotated[PathLike | Iterable[Mapping[str, object]] | Sheet | None, _read_sheet]
_JobIds = Annotated[object, values.job_ids]
_Counts = Annotated[Mapping[str, int] | None, partial(values.pairs, values.whole_number, "gpu=1")]
_Labels = Annotated[Mapping[str, str] | None, partial(values.pairs, values.text, "disk=ssd")]
_Variables = Annotated[Mapping[str, str] | None, partial(values.pairs, values.text, "SEED=7")]
_Script = Annotated[str | None, values.shell_command]
_Image = Annotated[PathLike | None, values.image]
_OnShrink = Annotated[str | None, partial(values.choice, OnShrink)]
_Checkpoint = Annotated[str | None, partial(values.choice, Checkpoint)]
_Words = Annotated[str | Iterable[str] | None, _read_words]
_Signal = Annotated[str | int | None, signal_name]


class WorkerOptions(TypedDict, total=False):
    """These are the options of a submit that also make sense for the workers of an Executor."""

    cores: Annotated[
        _Cores, _needs("N", "Cores, like 4 or 0.5. The default is 1.", field="millicores")
    ]
    memory: Annotated[
        _Size,
        _needs("SIZE", "Memory, like 2G. A task that uses more is stopped.", field="memory_bytes"),
    ]
    resource: Annotated[
        _Counts, _needs("NAME=N...", "A named resource, like gpu=1.", field="resources")
    ]
    require: Annotated[_Labels, _needs("LABEL=VALUE...", "Run only on nodes with this label.")]
    estimate: Annotated[
        _Time,
        _needs(
            "TIME",
            "How long it should take, like 10m. Helps to place it.",
            field="estimate_seconds",
        ),
    ]
    name: Annotated[
        _Text, _job("NAME", "Shown to all users. The default is the program's name.", Scope.JOB)
    ]
    queue: Annotated[_Text, _job("QUEUE", "The default is the server's choice.", Scope.JOB)]
    priority: Annotated[_Number, _job("1..5", "5 is the most urgent. The default is 3.", Scope.JOB)]
    on_shrink: Annotated[
        _OnShrink, _faults("suspend|restart", "What happens to a task whose node loses its cores.")
    ]
    at_most_once: Annotated[
        _Switch, _faults("", "Never rerun a task, even if its node is lost or faulty.")
    ]
    cwd: Annotated[_Path, _running("DIR", "The working folder. The default is the current one.")]
    scratch: Annotated[_Switch, _running("", "Work in a fresh folder on the node.")]
    env: Annotated[_Variables, _running("KEY=VALUE...", "Set a variable.")]
    no_env: Annotated[_Switch, _running("", "Pass on none of your variables but PATH.", Scope.JOB)]


class SubmitOptions(WorkerOptions, total=False):
    """These are all the options of a submit. None is the same as leaving one out."""

    nodes: Annotated[
        _Number, _needs("N", "Span N nodes, with the cores, memory and resources on each.")
    ]
    time_limit: Annotated[
        _Time,
        _needs("TIME", "Stop it after running this long, like 1h30m.", field="time_limit_seconds"),
    ]
    max_memory: Annotated[
        _Size,
        _needs(
            "SIZE", "If it runs out of memory, rerun with more, to this.", field="max_memory_bytes"
        ),
    ]
    array: Annotated[
        _Indices, _job("RANGE", "A task for each index: 1-100, 1,3,5-9, 0-99:10, 1-100%8.")
    ]
    each_input: Annotated[
        _Globs, _job("GLOB...", "A task for each file, named in SLACKTIDE_INPUT.")
    ]
    each_row: Annotated[
        _Sheet, _job("SHEET", "A task for each row of a CSV or .xlsx: SLACKTIDE_ROW_<COLUMN>.")
    ]
    after: Annotated[_JobIds, _job("ID...", "Start once this job has succeeded.", Scope.JOB)]
    after_any: Annotated[
        _JobIds, _job("ID...", "Start once this job has ended, in any way.", Scope.JOB)
    ]
    begin: Annotated[
        _Moment, _job("WHEN", "Start no sooner than this, like 22:00 or 2h.", Scope.JOB, "begin_at")
    ]
    singleton: Annotated[
        _Switch, _job("", "Start once your earlier jobs of this name have ended.", Scope.JOB)
    ]
    hold: Annotated[_Switch, _job("", "Start nothing until it is released.", Scope.JOB, "held")]
    notify: Annotated[
        _Words, _job("end|fail|begin...", "Send you a message when the job does this.", Scope.JOB)
    ]
    notify_to: Annotated[
        _Words, _job("ADDRESS...", "Send it here instead, if the cluster allows that.", Scope.JOB)
    ]
    request_id: Annotated[
        _Text, _job("KEY", "A second submit with this key returns the first job.", Scope.SUBMIT)
    ]
    retries: Annotated[
        _Number, _faults("N", "Run a failed task again, up to N times. The default is 0.")
    ]
    max_failures: Annotated[_Number, _faults("N", "Cancel the tasks that wait once N have failed.")]
    checkpoint: Annotated[
        _Checkpoint, _faults("process|self|none", "How a task takes its progress to another node.")
    ]
    checkpoint_every: Annotated[
        _Time,
        _faults("TIME", "With self: also save this often.", field="checkpoint_every_seconds"),
    ]
    signal: Annotated[
        _Signal, _faults("NAME", "Warns a task that is to be requeued. The default is TERM.")
    ]
    grace: Annotated[
        _Time, _faults("TIME", "How long it then has to save itself.", field="grace_seconds")
    ]
    shell: Annotated[
        _Script,
        _running("LINE", "Run this with bash, instead of a command after --.", Scope.SUBMIT),
    ]
    image: Annotated[
        _Image, _running("IMAGE", "Run in a Docker image or .sif file, with only --env.")
    ]
    input: Annotated[
        _Sources,
        _running(
            "PATH_OR_URL...", "What every task reads. A URL is fetched to the node.", field="inputs"
        ),
    ]
    cache: Annotated[
        _Switch, _running("", "Copy inputs to the node even if it can open them by path.")
    ]
    file: Annotated[
        _Paths,
        _running(
            "PATH...", "Send a file or folder along, to a fresh folder on the node.", field="files"
        ),
    ]
    collect: Annotated[
        _Paths, _running("GLOB...", "Work in a fresh folder, and bring back what matches.")
    ]
    stdout: Annotated[
        _Path, _running("PATH", "Write output here. It may hold {job}, {task} or {row.COLUMN}.")
    ]
    stderr: Annotated[_Path, _running("PATH", "The same, for errors.")]
    # `slacktide run` sets it.
    streamed: Annotated[_Switch, Option("", "", "", Scope.SUBMIT)]


_DECLARED = {name: kind.__metadata__ for name, kind in SubmitOptions.__annotations__.items()}
OPTIONS: Mapping[str, Option] = {name: option for name, (_, option) in _DECLARED.items()}
ALL_OPTIONS: Readers = {name: read for name, (read, _) in _DECLARED.items()}
JOB_OPTIONS = {name: ALL_OPTIONS[name] for name, o in OPTIONS.items() if o.scope is Scope.JOB}
STAGE_OPTIONS = {name: ALL_OPTIONS[name] for name, o in OPTIONS.items() if o.scope is Scope.STAGE}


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
