"""Makes a complete, checked job of what was typed and of the submitter's own process."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from slacktide._formats.job_rules import check_job, earlier_stages, launch_bytes
from slacktide._formats.located import located
from slacktide._formats.stage_rules import check_command
from slacktide._formats.text import is_utf8
from slacktide._host import inherited
from slacktide._submit import values
from slacktide._submit.options import ALL_OPTIONS, PathLike, Settings, apply_to_job, read_options
from slacktide.errors import InvalidInput
from slacktide.spec import JobSpec, StageSpec

Work = Sequence[PathLike] | os.PathLike[str] | JobSpec | None
_EnvReader = Callable[[bool], tuple[dict[str, str], tuple[str, ...]]]

_COLUMN_USED = re.compile(r"\$SLACKTIDE_ROW_(\w+)|\$\{SLACKTIDE_ROW_(\w+)[}%#/]", re.ASCII)


@dataclass(frozen=True, slots=True)
class Submission:
    """A submission is a checked job, with the key that makes sending it twice harmless."""

    spec: JobSpec
    request_id: str
    warnings: tuple[str, ...]


def prepare(work: Work, options: Mapping[str, object]) -> Submission:
    settings = read_options(options, ALL_OPTIONS)
    request_id = settings.get("request_id") or os.urandom(16).hex()
    return _prepare(work, settings, _inherited_env, request_id)


def prepare_each(works: Iterable[Work], settings: Settings, key: str) -> Iterator[Submission]:
    """What they share is read and checked only once. Their request ids are KEY/1 and so on."""
    inherited_env = functools.cache(_inherited_env)
    model, other_bytes = None, 0
    for number, work in enumerate(works, 1):
        request_id = f"{key}/{number}"
        if not isinstance(work, list | tuple):
            yield _prepare(work, settings, inherited_env, request_id)
        elif model is None:
            yield (model := _prepare(work, settings, inherited_env, request_id))
            other_bytes = launch_bytes(model.spec, model.spec.stages[0])
        else:
            check_command(command := _command(work), other_bytes)
            _check_columns_used(stages := (replace(model.spec.stages[0], command=command),))
            name = settings["name"] if "name" in settings else values.program_name(command)
            spec = replace(model.spec, name=name, stages=stages)
            yield Submission(spec, request_id, model.warnings)


def _prepare(
    work: Work, settings: Settings, inherited_env: _EnvReader, request_id: str
) -> Submission:
    if (work is None) == ("shell" not in settings):
        raise InvalidInput("give one thing to run: a command, a shell line or a job file")
    warnings: tuple[str, ...] = ()
    if isinstance(work, JobSpec):
        spec = apply_to_job(work, settings)
    else:
        if isinstance(work, os.PathLike):
            from slacktide._submit.jobfile import read_job_file

            spec, no_env = read_job_file(Path(work), settings)
        else:
            spec, no_env = _job_of_one_stage(work, settings), settings.get("no_env", False)
        env = spec.env
        if not all(stage.image for stage in spec.stages):
            env, warnings = inherited_env(no_env)
        spec = replace(spec, env=env, umask=inherited.umask(), limits=inherited.soft_limits())
    try:
        _check_columns_used(check_job(spec))
    except InvalidInput as error:
        raise InvalidInput(f"{work}: {error}") if isinstance(work, Path) else error from None
    warnings += _unclaimed_results(spec)
    return Submission(spec, request_id, warnings)


def _job_of_one_stage(arguments: object, settings: Settings) -> JobSpec:
    if isinstance(arguments, str | bytes):
        raise InvalidInput(
            "a command is a list of arguments, not one string: pass a list, "
            "shell='...' for a shell line, or a Path for a job file"
        )
    command = settings.get("shell") or _command(arguments)
    here = None if settings.keys() & {"cwd", "scratch"} else values.absolute(".")
    stage = StageSpec(command=command, cwd=here)
    spec = JobSpec(name=values.program_name(command), stages=(stage,))
    return apply_to_job(spec, settings) if settings else spec


def _command(arguments: object) -> tuple[str, ...]:
    with located("in the command"):
        return values.texts(arguments)


def _check_columns_used(stages: Sequence[StageSpec]) -> None:
    """The shell would put nothing in the place of a mistyped column, in every task."""
    if not any(stage.each_row for stage in stages):
        return
    columns: dict[str, Sequence[str]] = {}
    for stage in stages:
        taken = next(filter(None, map(columns.get, stage.after_each)), ())
        known = columns[stage.name] = stage.each_row.columns if stage.each_row else taken
        used = (found[1] or found[2] for found in _COLUMN_USED.finditer("\n".join(stage.command)))
        if name := next((name[:100] for name in used if name not in known), None):
            who = f"stage {stage.name}" if len(stages) > 1 else "the command"
            fault = (
                f"the sheet's columns are {', '.join(known[:20])}{', ...' * (len(known) > 20)}: "
                f"correct it, or write ${{SLACKTIDE_ROW_{name}-}} if it may be absent"
                if known
                else "it has no rows: give it each_row, or after_each with a stage that has"
            )
            raise InvalidInput(f"{who} uses $SLACKTIDE_ROW_{name}, but {fault}")


def _unclaimed_results(spec: JobSpec) -> tuple[str, ...]:
    """Such a stage may be in a scratch folder without having asked for one."""
    if not (collecting := {stage.name for stage in spec.stages if stage.collect}):
        return ()
    return tuple(
        f"stage {stage.name} collects nothing, so the files that it writes in its scratch folder "
        "will be deleted"
        for stage in spec.stages
        if collecting.intersection(earlier_stages(stage))
        and not (stage.cwd or stage.collect or stage.stdout)
    )


def _inherited_env(only_path: bool) -> tuple[dict[str, str], tuple[str, ...]]:
    # Decoding the variables costs more than the rest of a submit's checks, and they seldom change.
    undecoded = tuple(getattr(os.environ, "_data", os.environ).items())
    env, warnings = _decoded_env(undecoded, only_path)
    return env | ({} if only_path else inherited.origin()), warnings


@functools.lru_cache(maxsize=1)
def _decoded_env(
    variables: tuple[tuple[bytes, bytes], ...], only_path: bool
) -> tuple[dict[str, str], tuple[str, ...]]:
    env, warnings = {}, []
    for name, value in (map(os.fsdecode, variable) for variable in variables):
        if not name or (only_path and name != "PATH"):
            continue
        if is_utf8(name + value):
            env[name] = value
        else:
            warnings.append(f"the variable {name!a} is not UTF-8, so tasks do not get it")
    return env, tuple(warnings)
