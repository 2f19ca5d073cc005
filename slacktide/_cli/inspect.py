"""Defines `jobs` and `status`, which list jobs and tasks."""

import shlex
import sys
import time
from collections.abc import Iterator
from itertools import islice

import click

from slacktide._cli.arguments import (
    job_argument,
    open_client,
    stage_option,
    state_option,
    task_option,
)
from slacktide._cli.columns import JOB_DONE, JOB_STATE
from slacktide._cli.follow import FAILURES
from slacktide._cli.forecast import forecast_if_any, forecast_lines
from slacktide._cli.lost_work import checkpoint_advice
from slacktide._cli.output import (
    Column,
    compact_size,
    fields_of,
    json_option,
    moment,
    print_json,
    print_table,
    remark,
    say,
    tally,
)
from slacktide._formats.units import counted, format_duration
from slacktide.results import JobForecast, JobStatus, StageStatus, TaskStatus

_JOBS_ON_A_TERMINAL = 40
_TASKS_SHOWN = 1_000


def _elapsed(job: JobStatus) -> str | None:
    if job.started_at is None:
        return None
    return format_duration(max((job.ended_at or time.time()) - job.started_at, 0))


def _time(seconds: float | None) -> str | None:
    return format_duration(seconds) if seconds else None


def _cpu(task: TaskStatus) -> str | None:
    return None if task.cpu_seconds is None else format_duration(task.cpu_seconds)


def _missing_log(task: TaskStatus) -> str | None:
    return f"{compact_size(size)}-missing" if (size := task.log_missing_bytes) else None


def _size(size: int | None) -> str | None:
    return None if size is None else compact_size(size)


def _memory_asked(stage: StageStatus) -> str | None:
    raised = stage.raised_memory_bytes
    return (
        _size(stage.memory_bytes)
        if raised is None
        else f"{_size(stage.memory_bytes)}->{_size(raised)}"
    )


def _row(task: TaskStatus) -> str | None:
    """A row of one cell is its ITEM already."""
    if len(task.row) < 2:
        return None
    return " ".join(f"{column}={shlex.quote(cell)}" for column, cell in task.row.items())


_JOB_COLUMNS: list[Column[JobStatus]] = [
    Column("ID", lambda job: job.id, right=True),
    Column("USER", lambda job: job.user),
    Column("QUEUE", lambda job: job.queue),
    Column("PRI", lambda job: job.priority, right=True),
    JOB_STATE,
    JOB_DONE,
    Column("SUBMITTED", lambda job: moment(job.submitted_at)),
    Column("TIME", _elapsed, right=True),
    Column("NAME", lambda job: job.name),
]
_STAGE_COLUMNS: list[Column[StageStatus]] = [
    Column("STAGE", lambda stage: stage.name),
    Column("CORES", lambda stage: stage.cores, right=True),
    Column(
        "NODES", lambda stage: stage.nodes if stage.nodes > 1 else None, right=True, optional=True
    ),
    Column(
        "BUSY",
        lambda stage: round(stage.used_cores, 2) if stage.used_cores else None,
        right=True,
        optional=True,
    ),
    Column("MEMORY", _memory_asked, right=True, optional=True),
    Column("PEAK", lambda stage: _size(stage.peak_memory_bytes), right=True, optional=True),
    Column("LIMIT", lambda stage: _time(stage.time_limit_seconds), right=True, optional=True),
    Column("LONGEST", lambda stage: _time(stage.longest_seconds), right=True, optional=True),
    Column("CHECKPOINT", lambda stage: stage.checkpoint, optional=True),
    Column("TASKS", lambda stage: tally(stage.counts)),
    Column("COMMAND", lambda stage: shlex.join(stage.command), optional=True),
]
_TASK_COLUMNS: list[Column[TaskStatus]] = [
    Column("STAGE", lambda task: task.stage),
    Column("TASK", lambda task: task.index, right=True),
    Column("ITEM", lambda task: task.item, optional=True),
    Column("STATE", lambda task: task.state),
    Column("NODE", lambda task: ",".join(task.nodes) or task.node),
    Column("ATTEMPTS", lambda task: task.attempts, right=True),
    Column("MOVES", lambda task: task.moves or None, right=True, optional=True),
    Column("TIME", lambda task: _time(task.run_seconds), right=True),
    Column("KEPT", lambda task: _time(task.kept_seconds), right=True, optional=True),
    Column("SUSPENDED", lambda task: _time(task.suspended_seconds), right=True, optional=True),
    Column("CPU", _cpu, right=True, optional=True),
    Column("MEMORY", lambda task: _size(task.peak_memory_bytes), right=True, optional=True),
    Column("EXIT", lambda task: task.exit_code, right=True),
    Column("LOG", _missing_log, optional=True),
    Column("REASON", lambda task: task.reason and (task.detail or task.reason), optional=True),
    Column("ROW", _row, optional=True),
]


@click.command()
@click.option("--name", metavar="NAME", help="Only jobs with this whole name.")
@click.option("--user", metavar="NAME", help="Only this user's jobs.")
@click.option("--queue", metavar="QUEUE", help="Only jobs in this queue, or below it.")
@click.option("--node", metavar="NODE", help="Only jobs that have a task on this node now.")
@state_option("jobs")
@click.option("--all", "everything", is_flag=True, help="On a terminal, go on past the newest 40.")
@json_option
def jobs(states: list[str], everything: bool, as_json: bool, **filters: str | None) -> None:
    """List jobs, newest first.

    \b
    Examples:
      slacktide jobs
      slacktide jobs --name align --queue long
      slacktide jobs --user ana --state pending,running --json
    """
    listed = open_client().jobs(state=states, **filters)
    if as_json:
        print_json(listed)
        return
    limit = _JOBS_ON_A_TERMINAL if sys.stdout.isatty() and not everything else None
    print_table(_JOB_COLUMNS, islice(listed, limit))
    if next(listed, None):
        remark("There are older jobs. --all lists them.")


@click.command()
@job_argument
@stage_option
@task_option
@state_option("tasks")
@click.option("--all", "everything", is_flag=True, help="Go on past the first 1,000 tasks.")
@json_option
def status(
    job_id: int,
    stage: str | None,
    task: str | None,
    states: list[str],
    everything: bool,
    as_json: bool,
) -> None:
    """Show a job, its stages and its tasks.

    For each stage, CORES, MEMORY and LIMIT are what a task asked for. BUSY, PEAK and LONGEST
    beside them are the most that one used, of those that succeeded.

    MOVES is how often a task went on from a checkpoint. TIME and CPU add up over its moves, and
    KEPT is the part of TIME that they kept. MEMORY is the peak of its latest attempt.
    LOG says how much of its log was cut out, or is gone.

    \b
    Examples:
      slacktide status 7
      slacktide status 7 --state failed --json
    """
    job = open_client().job(job_id)
    summary = job.status()
    forecast = forecast_if_any(job, summary)
    listed = job.tasks(stage=stage, task=task, state=states, check_logs=True)
    first = list(islice(listed, _TASKS_SHOWN))
    more = not everything and next(listed, None) is not None

    def tasks() -> Iterator[TaskStatus]:
        yield from first
        yield from listed if everything else ()

    if as_json:
        print_json(
            {**fields_of(summary), "forecast": forecast, "more_tasks": more, "tasks": tasks()}
        )
    else:
        _print_summary(summary, forecast)
        print_table(_TASK_COLUMNS, tasks())
        if more and not states and not summary.counts.keys().isdisjoint(FAILURES):
            _print_later_failures(job.tasks(stage=stage, task=task, state=FAILURES), first)
    if more:
        sys.stdout.flush()
        remark(f"There are more tasks than these {_TASKS_SHOWN:,}. --all lists them.")


def _print_later_failures(failures: Iterator[TaskStatus], shown: list[TaskStatus]) -> None:
    known = {(task.stage, task.index) for task in shown}
    others = (task for task in failures if (task.stage, task.index) not in known)
    if later := list(islice(others, _TASKS_SHOWN)):
        say()
        say("Later tasks that failed:")
        print_table(_TASK_COLUMNS, later)


def _print_summary(job: JobStatus, forecast: JobForecast | None) -> None:
    say(f"Job {job.id}" + (f" ({job.name})" if job.name else "") + f": {JOB_STATE.cell(job)}")
    times = {"Submitted": job.submitted_at, "started": job.started_at, "ended": job.ended_at}
    say(f"User {job.user}, queue {job.queue}, priority {job.priority}")
    say(", ".join(f"{event} {moment(at)}" for event, at in times.items() if at is not None))
    if job.begin_at is not None and not job.state.ended:
        say(f"It begins no sooner than {moment(job.begin_at)}")
    for line in forecast_lines(forecast):
        say(line)
    if job.suspensions or job.requeues:
        say(
            f"{counted(job.suspensions, 'suspension')}, {counted(job.requeues, 'requeue')}, "
            f"{format_duration(job.wasted_core_seconds)} of core time wasted"
        )
    if job.moves:
        kept = format_duration(job.moved_core_seconds)
        say(f"{counted(job.moves, 'move')} kept {kept} of core time")
    if advice := checkpoint_advice(job):
        say(f"Note: {advice}")
    say()
    print_table(_STAGE_COLUMNS, job.stages)
    say()
