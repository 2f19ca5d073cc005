"""This module finds the jobs, stages and pages that a request names."""

from collections.abc import Iterable
from dataclasses import replace

from slacktide._formats.indices import Indices, parse_selection
from slacktide._formats.output_files import columns_in, with_row
from slacktide.errors import InvalidInput, NotFound, Refused
from slacktide.spec import JobState, StageSpec
from slacktide_jobmanager.manager import JobManager
from slacktide_jobmanager.records import JobRecord, StageRecord, Task
from slacktide_rm.core.jobs.registry import no_such_stage
from slacktide_rm.journal import Reader
from slacktide_rm.runtime import Runtime

MAX_PAGE = 1_000
_MAX_SEARCHES = 50_000


def stored_record(reader: Reader, job: int) -> JobRecord:
    record = reader.job(job)
    if record is None:
        raise NotFound(f"there is no job {job}: `slacktide jobs` lists them")
    return record


def current_record(runtime: Runtime, job: int) -> JobRecord:
    """As the core has it, which may be a step ahead of the journal."""
    if record := runtime.cluster.jobs.record_of(job):
        return record
    with runtime.reader.one_moment() as reader:
        return stored_record(reader, job)


def live_manager(runtime: Runtime, job: int) -> JobManager:
    record = current_record(runtime, job)
    if record.state.ended:
        raise Refused(f"job {job} has already ended: it is {record.state}")
    return runtime.cluster.jobs.managers[job]


def ended_states(runtime: Runtime, jobs: Iterable[int]) -> dict[int, JobState]:
    """Of those that the journal knows."""
    with runtime.reader.one_moment() as reader:
        return {job: record.state for job in jobs if (record := reader.job(job))}


def stages_named(reader: Reader, job: int, name: str) -> list[StageRecord]:
    """No name means all."""
    if not name:
        return reader.stages(job)
    if stage := reader.stage(job, name):
        return [stage]
    raise no_such_stage(job, name, [stage.name for stage in reader.stages(job)])


def picked_tasks(reader: Reader, job: int, stage: str, tasks: str) -> Indices:
    """Each range is looked for in each stage, so it is their product that has a limit."""
    among = parse_selection(tasks)
    ranges = len(among.runs)
    if not stage and ranges > 1 and ranges * (stages := reader.stage_count(job)) > _MAX_SEARCHES:
        raise InvalidInput(
            f"{ranges:,} ranges of tasks in each of {stages:,} stages is above the limit of "
            f"{_MAX_SEARCHES:,} in all: name a stage"
        )
    return among


def for_its_row(reader: Reader, stage: StageSpec, task: Task) -> StageSpec:
    """The stage, with the task's cells in the place of the columns in its output paths."""
    if not columns_in(f"{stage.stdout}/{stage.stderr}"):
        return stage
    row = reader.items(task.job, task.stage).variables(task.index)
    stdout, stderr = (path and with_row(path, row) for path in (stage.stdout, stage.stderr))
    return replace(stage, stdout=stdout, stderr=stderr)


def page_size(requested: int) -> int:
    return min(requested or MAX_PAGE, MAX_PAGE)


def page_numbers(token: str, count: int) -> list[int]:
    """The numbers in a page token such as `3:1001`. All are 0 for the first page."""
    parts = token.split(":") if token else ["0"] * count
    if len(parts) != count or not all(p.isascii() and p.isdigit() and len(p) < 19 for p in parts):
        raise InvalidInput("the page token is not one that this call returned")
    return [int(part) for part in parts]
