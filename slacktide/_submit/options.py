"""The options of a submit, and how each changes a job. Flags, job files and Python share them."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import combinations, islice
from typing import Any, TypedDict

from slacktide._formats.job_rules import MAX_EACH_INPUT, MAX_PATH, is_url, suggestion
from slacktide._formats.text import is_utf8, quoted
from slacktide._submit import values
from slacktide.errors import InvalidInput
from slacktide.spec import JobSpec, OnShrink, Sheet, StageSpec

PathLike = str | os.PathLike[str]
Duration = str | float | timedelta
# Options that have been read: values as the fields of a spec hold them, by the option's name.
Settings = Mapping[str, Any]

# The ways to give a stage several tasks. Each replaces the others.
TASK_LISTS = ("array", "each_input", "each_row")

_SHELL = ("bash", "-o", "pipefail", "-c")


class SubmitOptions(TypedDict, total=False):
    """Named as the flags of `slacktide submit` are. None is the same as leaving one out."""

    name: str | None
    queue: str | None
    priority: int | None
    after: object
    after_any: object
    singleton: bool | None
    no_env: bool | None
    request_id: str | None
    # It has no flag, since `slacktide run` sets it.
    streamed: bool | None
    shell: str | None
    cores: float | str | None
    memory: int | str | None
    resource: Mapping[str, int] | None
    require: Mapping[str, str] | None
    estimate: Duration | None
    time_limit: Duration | None
    retries: int | None
    on_shrink: str | None
    at_most_once: bool | None
    array: str | Iterable[int] | None
    each_input: PathLike | Iterable[PathLike] | None
    each_row: PathLike | Iterable[Mapping[str, object]] | Sheet | None
    input: PathLike | Iterable[PathLike] | None
    cache: bool | None
    cwd: PathLike | None
    scratch: bool | None
    image: str | None
    file: PathLike | Iterable[PathLike] | None
    collect: PathLike | Iterable[PathLike] | None
    env: Mapping[str, str] | None
    stdout: PathLike | None
    stderr: PathLike | None


def shell_command(script: object) -> tuple[str, ...]:
    if not (typed := values.text(script)).strip():
        raise InvalidInput("the command is empty")
    return (*_SHELL, typed)


def program_name(command: Iterable[str]) -> str:
    """Other users see a job's name, so it never comes from an argument."""
    words = tuple(command)
    program = words[0] if words else ""
    if words[:-1] == _SHELL and (first := re.match(r"\s*([\w./+-]+)(?:\s|$)", words[-1])):
        program = first[1]
    name = os.path.basename(program)[:100]
    return name if name.isprintable() else ""


def absolute(value: object) -> str:
    if not (path := values.text(value)):
        raise InvalidInput("the path is empty")
    try:
        path = os.path.abspath(os.path.expanduser(path))
    except FileNotFoundError:
        raise InvalidInput("the current folder has been deleted: change to another") from None
    if not is_utf8(path):
        raise InvalidInput("the name of the current folder is not UTF-8: change to another")
    return path


def _source(value: object) -> str:
    return value if isinstance(value, str) and is_url(value) else absolute(value)


def _matches(value: object) -> list[str]:
    pattern = values.text(value)
    if len(pattern) > MAX_PATH or "\0" in pattern:
        raise InvalidInput(f"{quoted(pattern)} is too long for a path, or holds a NUL character")
    if is_url(pattern):
        found = _remote_matches(pattern) if "*" in pattern else [pattern]
    elif os.path.exists(pattern):
        found = [pattern]
    else:
        matches = glob.iglob(os.path.expanduser(pattern), recursive=True)
        found = list(islice(matches, MAX_EACH_INPUT + 1))
    if not found:
        raise InvalidInput(f"nothing matches {_source(pattern)!r}")
    if len(found) > MAX_EACH_INPUT:
        raise InvalidInput(f"{pattern!r} matches more than the limit of {MAX_EACH_INPUT:,} files")
    if strange := next((path for path in found if not is_utf8(path)), None):
        raise InvalidInput(f"the name of {os.fsencode(strange)!r} is not UTF-8: rename it")
    return sorted(map(_source, found))


def _remote_matches(pattern: str) -> list[str]:
    import fsspec

    try:
        storage, path = fsspec.url_to_fs(pattern)
        return [storage.unstrip_protocol(match) for match in storage.glob(path)]
    except Exception as error:  # Each kind of storage has errors of its own.
        raise InvalidInput(f"cannot list {pattern!r}: {error}") from None


def _each_input(value: object) -> tuple[str, ...]:
    if not (groups := values.several(_matches, value)):
        raise InvalidInput("the list is empty")
    return tuple(dict.fromkeys(path for group in groups for path in group))


def _each_row(value: object) -> Sheet:
    from slacktide._submit.sheets import read_sheet

    return read_sheet(value)


def _job_ids(value: object) -> tuple[int, ...]:
    listed = values.several(lambda job: str(getattr(job, "id", job)).split(","), value)
    return tuple(dict.fromkeys(values.whole_number(job) for jobs in listed for job in jobs))


Readers = Mapping[str, Callable[[object], object]]

JOB_OPTIONS: Readers = {
    "name": values.text,
    "queue": values.text,
    "priority": values.whole_number,
    "after": _job_ids,
    "after_any": _job_ids,
    "singleton": values.switch,
    "no_env": values.switch,
}
STAGE_OPTIONS: Readers = {
    "cores": values.millicores,
    "memory": values.size,
    "resource": lambda value: values.pairs(values.whole_number, value, "gpu=1"),
    "require": lambda value: values.pairs(values.text, value, "disk=ssd"),
    "estimate": values.seconds,
    "time_limit": values.seconds,
    "retries": values.whole_number,
    "on_shrink": lambda value: values.choice(OnShrink, value),
    "at_most_once": values.switch,
    "array": values.indices,
    "each_input": _each_input,
    "each_row": _each_row,
    "input": lambda value: values.several(_source, value),
    "cache": values.switch,
    "file": lambda value: values.several(values.text, value),
    "collect": lambda value: values.several(values.text, value),
    "cwd": absolute,
    "scratch": values.switch,
    "image": lambda value: values.text(value).strip(),
    "env": lambda value: values.pairs(values.text, value, "SEED=7"),
    "stdout": absolute,
    "stderr": absolute,
}
# Where the field of a StageSpec is not named as its option is.
_FIELDS = {
    "cores": "millicores",
    "memory": "memory_bytes",
    "resource": "resources",
    "estimate": "estimate_seconds",
    "time_limit": "time_limit_seconds",
    "input": "inputs",
    "file": "files",
}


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
    """Tables are merged by name. Every other option replaces what was there."""
    changes = {
        _FIELDS.get(name, name): settings[name] for name in STAGE_OPTIONS if name in settings
    }
    for table in {"resources", "require", "env"} & changes.keys():
        changes[table] = {**getattr(stage, table), **changes[table]}
    if not changes.keys().isdisjoint(TASK_LISTS):
        changes = {"array": None, "each_input": (), "each_row": None, **changes}
    if "scratch" in changes:
        keep = changes.get("cwd") or stage.cwd
        changes["cwd"] = None if changes.pop("scratch") else keep or absolute(".")
    if changes.get("image", stage.image) and "cwd" not in settings:
        changes["cwd"] = None
    if (changes.get("files") or changes.get("collect")) and "cwd" not in settings:
        changes["cwd"] = None
    return replace(stage, **changes) if changes else stage


def apply_to_job(spec: JobSpec, settings: Settings) -> JobSpec:
    changes = {name: settings[name] for name in (*JOB_OPTIONS, "streamed") if name in settings}
    changes.pop("no_env", None)
    lists = {s.name: [key for key in TASK_LISTS if getattr(s, key)] for s in spec.stages}
    takers, rest = takers_of_task_list(spec.stages, lists, settings), without_task_list(settings)
    stages = tuple(apply_to_stage(s, settings if s.name in takers else rest) for s in spec.stages)
    return replace(spec, stages=stages, **changes)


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
