"""Job files: TOML whose keys are the options of a submit, with a table for each stage."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from slacktide import _options, _values
from slacktide._options import JOB_OPTIONS, STAGE_OPTIONS, Settings
from slacktide._tomlfile import plain_key, read_toml
from slacktide._validation import MAX_STAGES
from slacktide.errors import InvalidInput
from slacktide.spec import JobSpec, StageSpec

# In Python a bare number is seconds or bytes. Someone who types one may mean minutes or megabytes.
_NEED_A_UNIT = ("memory", "estimate", "time_limit")


def read_job_file(path: Path, overrides: Settings) -> tuple[JobSpec, bool]:
    """The job with `overrides` applied, and whether it does without the submitter's variables."""
    table = read_toml(path)
    try:
        top = _read_table(table, _TOP_KEYS, overrides, "")
        tables = top.get("stage") or {"main": {}}
        stages = [_read_stage(name, keys, top, overrides) for name, keys in tables.items()]
    except InvalidInput as error:
        elsewhere = "nothing matches" in str(error) and path.absolute().parent != Path.cwd()
        hint = ": paths start from the folder where you submit, not the file's" if elsewhere else ""
        raise InvalidInput(f"{path}: {error}{hint}") from None
    of_job = {name: top[name] for name in JOB_OPTIONS if name in top}
    spec = JobSpec(name=_options.program_name([path.stem]), stages=stages)
    no_env = overrides.get("no_env", top.get("no_env", False))
    spec = _options.apply_to_job(spec, {**of_job, **overrides})
    return _with_heirs_in_scratch(spec, tables, {**top, **overrides}), no_env


def _with_heirs_in_scratch(
    spec: JobSpec, tables: Mapping[str, Mapping[str, object]], for_all: Settings
) -> JobSpec:
    """A stage finds what earlier ones collected in a scratch folder, unless it names its own."""
    collecting = {stage.name for stage in spec.stages if stage.collect}

    def is_heir(stage: StageSpec) -> bool:
        placed = {"cwd", "scratch"} & {*for_all, *map(plain_key, tables[stage.name])}
        return not placed and not collecting.isdisjoint(stage.after)

    stages = tuple(replace(stage, cwd=None) if is_heir(stage) else stage for stage in spec.stages)
    return replace(spec, stages=stages)


def _read_stage(name: str, table: object, top: Settings, overrides: Settings) -> StageSpec:
    if not isinstance(table, dict):
        raise InvalidInput(f"stage.{name[:100]} is not in a stage: put it under [stage.NAME]")
    prefix = f"stage.{name[:100]}."
    if misplaced := sorted(JOB_OPTIONS.keys() & map(plain_key, table) - _STAGE_KEYS.keys()):
        raise InvalidInput(f"{prefix}{misplaced[0]} is for the whole job: put it above the stages")
    own = _read_table(table, _STAGE_KEYS, overrides, prefix)
    command = own.get("command", top.get("command"))
    if command is None:
        raise InvalidInput(f"{prefix if top.get('stage') else ''}command is missing")
    stage = StageSpec(
        name=name, command=command, after=own.get("after", ()), cwd=_options.absolute(".")
    )
    return _options.apply_to_stage(_options.apply_to_stage(stage, top), own)


def _read_table(
    table: Mapping[str, object], keys: _options.Readers, overrides: Settings, prefix: str
) -> Settings:
    plain: dict[str, object] = {}
    for typed_key, value in table.items():
        if (key := plain_key(typed_key)) in plain:
            raise InvalidInput(f"{prefix}{key} is set twice")
        plain[key] = str(value) if key in _NEED_A_UNIT else value
    # A glob that a flag replaces need not match anything.
    if overrides.keys() & {"array", "each_input"}:
        plain.pop("each_input", None)
    return _options.read_options(plain, keys, prefix)


def _command(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        return _options.shell_command(value)
    return _values.several(_values.text, value)


def _stage_tables(value: object) -> object:
    if not isinstance(value, dict):
        raise InvalidInput("write each stage as a table with a name, like [stage.map]")
    if len(value) > MAX_STAGES:
        raise InvalidInput(f"{len(value):,} stages is above the limit of {MAX_STAGES:,}")
    return value


_TOP_KEYS = {"command": _command, "stage": _stage_tables, **JOB_OPTIONS, **STAGE_OPTIONS}
_STAGE_KEYS: _options.Readers = {
    "command": _command,
    "after": lambda value: _values.several(_values.text, value),
    **STAGE_OPTIONS,
}
