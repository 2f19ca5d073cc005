"""Reads job files: TOML whose keys are the options of a submit, with a table for each stage."""

import errno
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from slacktide._formats.job_rules import MAX_STAGES, earlier_stages
from slacktide._formats.toml import plain_key, read_toml
from slacktide._submit import options, values
from slacktide._submit.options import TASK_LISTS, Readers, Settings, without_task_list
from slacktide.errors import InvalidInput
from slacktide.spec import JobSpec, StageSpec

# In Python a bare number is seconds or bytes. Someone who types one may mean minutes or megabytes.
_NEED_A_UNIT = {
    name for name, read in options.ALL_OPTIONS.items() if read in (values.size, values.seconds)
}


def read_job_file(path: Path, overrides: Settings) -> tuple[JobSpec, bool]:
    """The job with `overrides` applied, and whether it does without the submitter's variables."""
    table = read_toml(path)
    try:
        typed = _plain_keys(table, "")
        replaced = bool(overrides.keys() & TASK_LISTS)
        top = options.read_options(without_task_list(typed) if replaced else typed, _TOP_KEYS)
        named = top.get("stage") or {"main": {}}
        tables = {name: _stage_table(name, keys) for name, keys in named.items()}
        stages = _read_stages(tables, top, overrides)
    except InvalidInput as error:
        missing = "nothing matches" in str(error) or os.strerror(errno.ENOENT) in str(error)
        elsewhere = missing and path.absolute().parent != Path.cwd()
        hint = ": paths start from the folder where you submit, not the file's" if elsewhere else ""
        raise InvalidInput(f"{path}: {error}{hint}") from None
    of_job = {name: top[name] for name in options.JOB_OPTIONS if name in top}
    spec = JobSpec(name=values.program_name([path.stem]), stages=stages)
    no_env = overrides.get("no_env", top.get("no_env", False))
    spec = options.apply_to_job(spec, {**of_job, **without_task_list(overrides)})
    return _with_heirs_in_scratch(spec, tables, {**top, **overrides}), no_env


def _with_heirs_in_scratch(
    spec: JobSpec, tables: Mapping[str, Mapping[str, object]], for_all: Settings
) -> JobSpec:
    """A stage finds what earlier ones collected in a scratch folder, unless it names its own."""
    collecting = {stage.name for stage in spec.stages if stage.collect}

    def is_heir(stage: StageSpec) -> bool:
        placed = {"cwd", "scratch"} & {*for_all, *tables[stage.name]}
        return not placed and not collecting.isdisjoint(earlier_stages(stage))

    stages = tuple(replace(stage, cwd=None) if is_heir(stage) else stage for stage in spec.stages)
    return replace(spec, stages=stages)


def _read_stages(
    tables: Mapping[str, Settings], top: Settings, overrides: Settings
) -> list[StageSpec]:
    """Of `overrides`, only a list of tasks is applied."""
    outlines = [_outline(name, table, top) for name, table in tables.items()]
    lists = {name: table.keys() & TASK_LISTS for name, table in tables.items()}
    flagged = {name: overrides[name] for name in TASK_LISTS if name in overrides}
    by_default = options.takers_of_task_list(outlines, dict.fromkeys(tables, ()), top)
    by_flag = options.takers_of_task_list(outlines, lists, flagged) if flagged else set()
    stages = []
    for outline, (name, table) in zip(outlines, tables.items(), strict=True):
        # A glob or sheet that a flag replaces need not exist.
        typed = without_task_list(table) if name in by_flag else table
        own = options.read_options(typed, _STAGE_KEYS, _prefix(name))
        defaults = top if name in by_default else without_task_list(top)
        stage = options.apply_to_stage(outline, defaults)
        stages.append(options.apply_to_stage(stage, {**own, **flagged} if name in by_flag else own))
    return stages


def _outline(name: str, table: Settings, top: Settings) -> StageSpec:
    """The stage before any option is applied."""
    given = {key: table[key] for key in _OUTLINE_KEYS if key in table}
    own = {
        "command": top.get("command"),
        **options.read_options(given, _OUTLINE_KEYS, _prefix(name)),
    }
    if own["command"] is None:
        # A mistyped key is the likelier cause.
        options.read_options(table, _STAGE_KEYS, _prefix(name))
        raise InvalidInput(f"{_prefix(name) if top.get('stage') else ''}command is missing")
    return StageSpec(name=name, cwd=values.absolute("."), **own)


def _stage_table(name: str, table: object) -> Settings:
    if not isinstance(table, dict):
        raise InvalidInput(f"stage.{name[:100]} is not in a stage: put it under [stage.NAME]")
    plain = _plain_keys(table, _prefix(name))
    if misplaced := sorted(options.JOB_OPTIONS.keys() & plain.keys() - _STAGE_KEYS.keys()):
        raise InvalidInput(
            f"{_prefix(name)}{misplaced[0]} is for the whole job: put it above the stages"
        )
    return plain


def _plain_keys(table: Mapping[str, object], prefix: str) -> Settings:
    plain: dict[str, object] = {}
    for typed_key, value in table.items():
        if (key := plain_key(typed_key)) in plain:
            raise InvalidInput(f"{prefix}{key} is set twice")
        plain[key] = str(value) if key in _NEED_A_UNIT else value
    return plain


def _prefix(stage: str) -> str:
    return f"stage.{stage[:100]}."


def _command(value: object) -> tuple[str, ...]:
    return values.shell_command(value) if isinstance(value, str) else values.texts(value)


def _stage_tables(value: object) -> object:
    if not isinstance(value, dict):
        raise InvalidInput("write each stage as a table with a name, like [stage.map]")
    if len(value) > MAX_STAGES:
        raise InvalidInput(f"{len(value):,} stages is above the limit of {MAX_STAGES:,}")
    return value


_TOP_KEYS = {
    "command": _command,
    "stage": _stage_tables,
    **options.JOB_OPTIONS,
    **options.STAGE_OPTIONS,
}
_OUTLINE_KEYS: Readers = {
    "command": _command,
    **dict.fromkeys(("after", "after_each", "after_any"), values.texts),
}
_STAGE_KEYS = {**_OUTLINE_KEYS, **options.STAGE_OPTIONS}
