"""Defines `download`, which `run` and `submit --wait` also do for a job that collects."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from slacktide._cli.arguments import job_argument, open_client, stage_option, task_option
from slacktide._cli.output import Column, json_option, print_json, print_table, remark, warn
from slacktide._client.job import Job
from slacktide._formats.bundles import WouldOverwrite
from slacktide._formats.units import counted, format_size
from slacktide.errors import Refused
from slacktide.results import Collected, CollectedFile
from slacktide.spec import JobSpec

_NAMES_SHOWN = 3
_WARNINGS_SHOWN = 5
_COLUMNS: list[Column[CollectedFile]] = [
    Column("STAGE", lambda file: file.stage),
    Column("TASK", lambda file: file.index, right=True),
    Column("BYTES", lambda file: file.bytes, right=True),
    Column("PATH", lambda file: file.path),
]


@click.command()
@job_argument
@click.option(
    "--to",
    metavar="DIR",
    type=click.Path(path_type=Path),
    default=".",
    help="The folder to write in. The default is the current one.",
)
@click.option("--overwrite", is_flag=True, help="Replace files that have other contents.")
@click.option("--list", "only_list", is_flag=True, help="Show the files, and write nothing.")
@stage_option
@task_option
@json_option
def download(
    job_id: int,
    to: Path,
    overwrite: bool,
    only_list: bool,
    stage: str | None,
    task: str | None,
    as_json: bool,
) -> None:
    """Get the files that a job's tasks brought back with --collect.

    A file keeps its path. If several tasks have the same one, each goes under STAGE/TASK.

    \b
    Examples:
      slacktide download 7
      slacktide download 7 --stage reduce --to results
      slacktide download 7 --list
    """
    job = open_client().job(job_id)
    state = job.status().state
    if only_list:
        collected = job.collected(stage=stage, task=task)
    else:
        with _advice(job):
            collected = job.download(to, stage=stage, task=task, overwrite=overwrite)
    if not state.ended:
        remark(f"job {job_id} is still {state}, so more files may come")
    if as_json:
        print_json(collected)
    elif only_list:
        print_table(_COLUMNS, collected.files)
        _warn(collected)
    elif collected.files:
        _report(collected, to)
    else:
        _warn(collected)
        picked = " for those tasks" if stage or task else ""
        raise Refused(f"job {job_id} has no files{picked}: tasks bring back what --collect names")


def bring_back(job: Job, spec: JobSpec) -> None:
    if any(stage.collect for stage in spec.stages):
        with _advice(job):
            _report(job.download(), Path())


@contextmanager
def _advice(job: Job) -> Iterator[None]:
    try:
        yield
    except WouldOverwrite as error:
        raise Refused(
            f"{error}\nGet the files with `slacktide download {job.id}` and --overwrite or --to DIR"
        ) from None


def _report(collected: Collected, folder: Path) -> None:
    _warn(collected)
    if files := collected.files:
        names = ", ".join(str(folder / file.path) for file in files[:_NAMES_SHOWN])
        size = format_size(sum(file.bytes for file in files))
        more = ", ..." if files[_NAMES_SHOWN:] else ""
        remark(f"downloaded {counted(len(files), 'file')} ({size}): {names}{more}")


def _warn(collected: Collected) -> None:
    warn(collected.warnings[:_WARNINGS_SHOWN])
    if rest := collected.warnings[_WARNINGS_SHOWN:]:
        warn([f"and {counted(len(rest), 'other task')}: --json lists them"])
